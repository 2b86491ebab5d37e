"""In `fit`, a head's update computes the table's gradient itself, and nothing else changes."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import replicas as support

from keras_layers import (
    Embedding,
    EmbeddingModel,
    LazyAdagrad,
    LazySGD,
    LinearSigmoid,
    LinearSoftmax,
    PartialFC,
    SampledSoftmax,
)

CLASSES, WIDTH = 300, 256


class WithItsOwnApply(LazySGD):
    def apply(self, grads, trainable_variables=None):
        super().apply(grads, trainable_variables)


def model_around(head, optimizer, width=WIDTH, **options):
    dense = keras.layers.Dense(width, kernel_initializer=keras.initializers.RandomNormal(seed=1))
    backbone = keras.Sequential([keras.Input([support.FEATURES]), dense])
    return support.compiled(head, optimizer(), backbone, **options)


def new_model(head, optimizer, width=WIDTH, **options):
    return model_around(support.partial_fc(0.5, CLASSES, **head), optimizer, width, **options)


def traced_step(model):
    x, y, _ = support.batches()[0]
    model.train_on_batch(x, y)
    step = tf.function(model.train_step, autograph=False, jit_compile=model.jit_compile)
    return step.get_concrete_function((x, y)).graph


def updates_from_products(graph):
    return any(op.type.endswith("ProductRows") for op in graph.get_operations())


def writes_the_gradient(graph):
    """Whether any op that runs reads the rows of the largest product's gradient."""
    needed, waiting = set(), [*graph.control_outputs, *(x.op for x in graph.outputs)]
    while waiting:
        if (op := waiting.pop()) not in needed:
            needed.add(op)
            waiting += [*op.control_inputs, *(x.op for x in op.inputs)]
    first = next(op for op in graph.get_operations() if op.type.endswith("RowScoresGrad"))
    return any(op in needed for op in first.outputs[1].consumers())


@pytest.mark.parametrize(
    ("head", "optimizer"),
    [
        ({}, support.sgd),
        ({"unbiased": True}, lambda: keras.optimizers.AdamW(0.01, epsilon=1e-3)),
        ({"storage": "bfloat16"}, lambda: LazyAdagrad(0.1, row_wise=True)),
    ],
)
def test_it_equals_the_eager_step_and_writes_no_gradient(head, optimizer):
    fused, eager = (new_model(head, optimizer, run_eagerly=flag) for flag in (False, True))
    for model in (fused, eager):
        support.fit(model, support.batches())
    support.assert_close(support.state(fused), support.state(eager), 1e-5)
    graph = traced_step(fused)
    assert updates_from_products(graph) and not writes_the_gradient(graph)


@pytest.mark.parametrize(
    "head",
    [
        lambda: SampledSoftmax(CLASSES, 200, seed=1),  # Many of its draws repeat.
        lambda: LinearSigmoid(CLASSES, 50, seed=1),
        lambda: LinearSoftmax(CLASSES, seed=1, label_smoothing=0.1, soft_cap=5.0),
        lambda: LinearSigmoid(CLASSES, seed=1),
        lambda: support.partial_fc(1.0, CLASSES),
    ],
    ids=["sampled_softmax", "sampled_sigmoid", "softmax", "sigmoid", "partial_fc_rate_1"],
)
def test_other_heads_equal_their_eager_steps_and_write_no_gradient(head):
    fused, eager = (model_around(head(), support.sgd, run_eagerly=flag) for flag in (False, True))
    x, y, weights = support.batches()[0]
    y = np.concatenate([[-100], y[1:]])
    data = tf.data.Dataset.from_tensors((x, y, weights)).repeat(3)
    logs = [model.fit(data, shuffle=False, verbose=0).history for model in (fused, eager)]
    assert logs[0] == {name: pytest.approx(values, 1e-5) for name, values in logs[1].items()}
    support.assert_close(support.state(fused), support.state(eager), 1e-5)
    graph = traced_step(fused)
    assert updates_from_products(graph) and not writes_the_gradient(graph)


@pytest.mark.parametrize(("classes", "batch"), [(CLASSES, None), (CLASSES, 17), (2**20 + 1, 16)])
def test_an_exact_head_keeps_its_scores_only_if_they_are_known_to_be_few(classes, batch):
    model = model_around(LinearSoftmax(classes, embedding_dim=16), LazySGD, width=16)
    model.optimizer.build(model.trainable_weights)
    specs = tf.TensorSpec([batch, support.FEATURES]), tf.TensorSpec([batch], tf.int64)
    graph = tf.function(model.train_step, autograph=False).get_concrete_function(specs).graph
    assert not updates_from_products(graph)


def test_a_train_step_of_ones_own_still_gets_an_exact_heads_dense_gradient():
    gradients = []

    class Model(EmbeddingModel):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(*data[:2], self(data[0]))
            gradients.extend(tape.gradient(loss, self.head.trainable_weights))
            return {"loss": loss}

    model = Model(keras.layers.Dense(WIDTH), LinearSoftmax(CLASSES))
    model.compile(support.sgd(), jit_compile=False)
    model.train_on_batch(*support.batches()[0][:2])
    assert gradients and all(isinstance(gradient, tf.Tensor) for gradient in gradients)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: support.sgd(clipvalue=0.1),
        lambda: support.sgd(gradient_accumulation_steps=2),
        lambda: keras.optimizers.LossScaleOptimizer(support.sgd()),
        WithItsOwnApply,
    ],
)
def test_an_exact_head_keeps_its_own_kernel_where_the_gradient_is_needed(optimizer):
    graph = traced_step(model_around(LinearSoftmax(CLASSES), optimizer))
    assert any(op.type == "Manyclass>LinearCrossEntropy" for op in graph.get_operations())


def test_shards_equal_the_step_that_writes_the_gradient():
    states = []
    for optimizer in (LazySGD, WithItsOwnApply):
        with support.strategy(2).scope():
            model = new_model({"sharded": True}, functools.partial(optimizer, 0.1, 0.9))
        support.fit(model, support.batches()[:3])
        states.append(support.state(model))
    support.assert_close(*states, 1e-5)


def test_a_batch_larger_than_the_width_writes_the_gradient():
    assert not updates_from_products(traced_step(new_model({}, support.sgd, width=6)))


def test_a_tied_table_adds_its_lookups_to_the_same_update():
    states = []
    for run_eagerly in (True, False):
        start = keras.initializers.RandomNormal(seed=1)
        layer = Embedding(CLASSES, WIDTH, embeddings_initializer=start)
        backbone = keras.Sequential([keras.Input([], dtype="int64"), layer])
        head = PartialFC(CLASSES, 0.5, scale=8.0, seed=1, tie_to=layer)
        model = EmbeddingModel(backbone, head)
        model.compile(support.sgd(), run_eagerly=run_eagerly)
        x, y = np.array([3, 3, 9, 250]), np.array([9, 4, 3, 3])
        model.fit(x, y, epochs=3, shuffle=False, verbose=0)
        states.append(support.state(model))
    support.assert_close(*states, 1e-5)
    step = tf.function(model.train_step, autograph=False)
    assert updates_from_products(step.get_concrete_function((x, y)).graph)


@pytest.mark.parametrize(
    ("head", "optimizer", "jit_compile"),
    [
        ({}, lambda: support.sgd(clipnorm=0.1), False),
        ({}, lambda: support.sgd(gradient_accumulation_steps=2), False),
        ({}, lambda: keras.optimizers.LossScaleOptimizer(support.sgd()), False),
        ({}, WithItsOwnApply, False),
        ({"sub_centers": 2}, support.sgd, False),
        ({}, support.sgd, True),
    ],
)
def test_a_step_that_needs_the_whole_gradient_computes_it_once(head, optimizer, jit_compile):
    graph = traced_step(new_model(head, optimizer, jit_compile=jit_compile))
    assert writes_the_gradient(graph) and not updates_from_products(graph)
