"""The other heads, tied tables and half precision on replicas, against the same on one device."""

import keras
import numpy as np
import pytest
from support import replicas as support
from support.replicas import CLASSES, WIDTH

import keras_layers

HEADS = {
    "nce": lambda **more: keras_layers.NCE(CLASSES, 3, noise="log_uniform", **more),
    "shared_nce": lambda **more: keras_layers.NCE(CLASSES, 3, shared_negatives=True, **more),
    "sampled_softmax": lambda **more: keras_layers.SampledSoftmax(CLASSES, 6, **more),
    "linear_softmax": lambda **more: keras_layers.LinearSoftmax(
        CLASSES, label_smoothing=0.1, **more
    ),
    "partial_fc": lambda **more: keras_layers.PartialFC(CLASSES, 0.3, scale=8.0, **more),
}


def run(replicas, make_model, parts, evaluates=True):
    strategy = support.strategy(replicas)
    with strategy.scope():
        model = make_model()
    found = [support.fit(model, parts), support.state(model)]
    for weight in model.weights:
        first, *others = support.copies(strategy, weight)
        support.assert_close(others, [first] * len(others), 0)
    if evaluates:
        found.append(model.evaluate(support.dataset(parts[:1]), verbose=0))
        found.append(model.predict(parts[0][0], batch_size=8, verbose=0))
    return found


@pytest.mark.parametrize(
    "name",
    [
        "nce",
        support.slow("shared_nce"),
        support.slow("sampled_softmax"),
        support.slow("linear_softmax"),
    ],
)
def test_fit_evaluate_and_predict_equal_one_device(name):
    def make_model():
        return support.compiled(
            HEADS[name](**support.head_options()),
            support.sgd(weight_decay=0.1, clipnorm=1.0),
            metrics=["accuracy", "perplexity"],
            weighted_metrics=["recall@3"],
        )

    parts, evaluates = support.batches(), name == "nce"
    support.assert_close(*(run(n, make_model, parts, evaluates) for n in (2, 1)))


@pytest.mark.parametrize("name", [support.slow("sampled_softmax"), "linear_softmax"])
def test_a_tied_table_on_padded_sequences_equals_one_device(name):
    def make_model():
        start = keras.initializers.RandomNormal(0, 0.5, seed=1)
        embedding = keras.layers.Embedding(CLASSES, WIDTH, start, mask_zero=True)
        backbone = keras.Sequential([keras.Input([3], dtype="int64"), embedding])
        head = HEADS[name](tie_to=embedding, seed=support.SEED)
        return support.compiled(head, support.sgd(global_clipnorm=0.5), backbone)

    tokens = np.array([[4, 9, 0], [7, 0, 0], [9, 9, 2]]), np.array([[21, 4, 0]])
    parts = [(x, (3 * x + 1) % CLASSES) for x in tokens]
    support.assert_close(*(run(n, make_model, parts, False) for n in (2, 1)))


def test_several_true_classes_equal_one_device():
    def make_model():
        return support.compiled(HEADS["nce"](**support.head_options()))

    parts = support.batches([[[3, 4], [-100, 9], [-100, -100]], [[21, 0]]])
    support.assert_close(*(run(n, make_model, parts, False) for n in (2, 1)))


@pytest.mark.parametrize(
    ("policy", "name", "options"),
    [
        ("mixed_bfloat16", "partial_fc", {"sharded": True}),
        ("mixed_bfloat16", "nce", {}),
        support.slow("mixed_bfloat16", "linear_softmax", {}),
        support.slow("mixed_float16", "partial_fc", {}),
        ("mixed_float16", "sampled_softmax", {}),
    ],
)
def test_half_precision_follows_float32(policy, name, options):
    found, parts = [], support.batches()[:1]
    for own in (policy, "float32"):
        with support.policy(own), support.strategy(2 if own == policy else 1).scope():
            head = HEADS[name](**support.head_options(), **options)
            head.sample_rate = 1.0 if options else 0.3
            optimizer = support.sgd()
            if own == "mixed_float16":
                optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=64.0)
            model = support.compiled(head, optimizer)
        before = [weight.numpy() for weight in model.trainable_weights]
        support.fit(model, parts, epochs=2)
        assert {weight.dtype for weight in model.trainable_weights} == {"float32"}
        found.append([w.numpy() - b for w, b in zip(model.trainable_weights, before, strict=True)])
    for half, full in zip(*found, strict=True):
        assert np.linalg.norm(half - full) < 0.04 * np.linalg.norm(full)


def test_an_overflow_on_one_replica_skips_the_step_on_all():
    found = support.around_an_overflow(support.strategy(2), lambda: HEADS["nce"](seed=1))
    support.assert_skips_the_second_step(*found)


@pytest.mark.parametrize("counted", [0, support.slow(1)], ids=["no row counts", "one row counts"])
@pytest.mark.parametrize(
    "make_head",
    [
        lambda classes, **more: keras_layers.PartialFC(classes, 0.002, **more),
        lambda classes, **more: keras_layers.SampledSoftmax(
            classes, 8, noise="uniform", in_batch=True, **more
        ),
        lambda classes, **more: keras_layers.NCE(classes, 4, noise="uniform", **more),
        lambda classes, **more: keras_layers.LinearSigmoid(classes, 8, **more),
    ],
    ids=["partial_fc", "sampled_softmax", "nce", "linear_sigmoid"],
)
def test_a_replica_whose_rows_are_all_ignored_moves_no_class_outside_the_sample(make_head, counted):
    """Class 0 is the id most likely to replace padding, and weight decay shows any step on it."""
    labels = np.full((2, 2), -100)
    labels[2 - counted :] = [1234, 4321]
    targets = {"labels": labels, "label_weights": np.full((2, 2), 0.5, np.float32)}
    with support.strategy(2).scope():
        head = make_head(5000, embedding_dim=WIDTH, **support.head_options())
        model = support.compiled(head, support.sgd(weight_decay=0.1))
    before = head.table.numpy()
    model.fit(np.ones((2, support.FEATURES), np.float32), targets, verbose=0)
    moved = np.flatnonzero(np.any(head.table.numpy() != before, 1))
    assert len(moved) and 0 not in moved
