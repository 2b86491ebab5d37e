"""Tests that fail when an undocumented Keras interface that the project uses moves."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers
from op_support import assert_equal, in_mode

from keras_layers import EmbeddingModel, LazyAdagrad, LazyAdam, LazySGD, _internals
from keras_layers import _optimizer_internals as optimizer_internals

ONES = np.ones((4, 2), np.float32)


def two_replicas():
    ops = tf.distribute.ReductionToOneDevice()
    return tf.distribute.MirroredStrategy(["/CPU:0", "/CPU:1"], cross_device_ops=ops)


def dense_model():
    return keras.Sequential([keras.Input([2]), layers.Dense(1)])


@pytest.mark.parametrize(
    ("ours", "stock", "names"),
    [
        (optimizer_internals.Base, optimizers.Optimizer, None),
        (_internals.Weight, keras.Variable, None),
        (EmbeddingModel, keras.Model, ["_maybe_symbolic_build"]),
    ],
)
def test_private_methods_that_we_override_still_take_the_same_arguments(ours, stock, names):
    names = names or [n for n, f in vars(ours).items() if n[0] == "_" and inspect.isfunction(f)]
    assert names
    for name in names:
        theirs = inspect.signature(getattr(stock, name)).parameters.values()
        positional = [p for p in theirs if p.kind == p.POSITIONAL_OR_KEYWORD]
        inspect.signature(getattr(ours, name)).bind(*positional)


def test_keeping_added_losses():
    layer, other = layers.ActivityRegularization(l1=1), layers.ActivityRegularization(l1=1)
    layer(ONES)
    (own,) = layer.losses
    with _internals.keeping_added_losses():
        layer(3 * ONES), other(ONES)
        assert layer.losses != [own] and other.losses
    assert layer.losses == [own] and not other.losses


def test_stored():
    layer, seen = layers.Dense(1, dtype="mixed_float16"), []
    layer.call = lambda x: seen.extend([layer.kernel.value, _internals.stored(layer.kernel)]) or x
    layer(ONES)
    assert seen[0].dtype == tf.float16
    assert isinstance(seen[1], tf.Variable) and seen[1] is layer.kernel.value


def test_only_tracing_shapes():
    seen = []

    class Layer(keras.Layer):
        def call(self, x):
            seen.append(_internals.only_tracing_shapes())
            return x

    layer = Layer()
    layer(keras.Input([2]))
    assert seen and all(seen)
    tf.function(layer)(ONES)
    assert not seen[-1]


def test_mask_of():
    assert_equal(_internals.mask_of(layers.Masking()(np.array([[[1.0], [0.0]]]))), [[1, 0]])
    assert _internals.mask_of(tf.ones([2])) is None


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_logits_behind(mode):
    found = in_mode(mode, lambda x: _internals.logits_behind(layers.Softmax()(x)))(tf.eye(2))
    assert_equal(found, np.eye(2))


def test_take_any_inputs():
    layer, labels = layers.Layer(), [1, 2]
    layer.call = lambda x: x
    _internals.take_any_inputs(layer)
    assert [type(x) for x in layer(labels)] == [int, int]
    assert isinstance(layer(ONES), np.ndarray)


@pytest.mark.parametrize("saved", [False, True])
def test_hold_untracked_and_set_saved(tmp_path, saved):
    model, part = dense_model(), dense_model()
    (_internals.set_saved if saved else _internals.hold_untracked)(model, "part", part)
    assert (model.part if saved else model.part()) is part and len(model.weights) == 2
    model.save_weights(tmp_path / "model.weights.h5")
    part.layers[0].bias.assign([1.0])
    model.load_weights(tmp_path / "model.weights.h5")
    assert_equal(part.layers[0].bias, [0 if saved else 1])
    path = tf.train.Checkpoint(model=model).write(tmp_path / "checkpoint")
    assert any("/part/" in name for name, _ in tf.train.list_variables(path)) == saved


@pytest.mark.parametrize("rising", [False, True])
def test_set_direction_and_monitored(rising):
    metric = keras.metrics.Mean("figure")
    _internals.set_direction(metric, rising)

    class Model(keras.Model):
        metrics = [_internals.Monitored(metric)]

    callback = keras.callbacks.EarlyStopping("figure", patience=9)
    callback.set_model(Model())
    for epoch, value in enumerate([1.0, 2.0]):
        callback.on_epoch_end(epoch, {"figure": value})
    assert callback.best == (2 if rising else 1)


def test_graph_inputs():
    inputs = {"a": keras.Input([2])}
    assert _internals.graph_inputs(keras.Model(inputs, inputs["a"] + 1))["a"] is inputs["a"]
    assert _internals.graph_inputs(dense_model()).shape == (None, 2)
    assert _internals.graph_inputs(keras.Sequential([layers.Dense(1)])) is None


def test_layers_of_and_layers_before():
    inputs, inner, last = keras.Input([2]), dense_model(), layers.Dense(1)
    middle = inner(inputs) + 1
    model = keras.Model(inputs, last(middle))
    assert {model, inner, inner.layers[0], last} <= set(_internals.layers_of(model))
    before = _internals.layers_before([middle])
    assert inner.layers[0] in before and last not in before


def test_replica_ids_scope_of_model_and_added_loss():
    strategy = two_replicas()
    with strategy.scope():
        model = dense_model()
    assert _internals.replica_ids(strategy) == [0, 1]
    with _internals.scope_of_model(model):
        assert tf.distribute.get_strategy() is strategy
        assert _internals.added_loss(model, tf.constant([1.0, 3.0])) == 2


def test_first_batch_model_loss_and_loss_tracker():
    seen = {}

    class Model(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            return sample_weight

        def _maybe_symbolic_build(self, iterator=None, data_batch=None):
            seen["first"] = _internals.first_batch(self, iterator)

        def test_step(self, data):
            _internals.loss_tracker(self).update_state(
                _internals.model_loss(self, 1, 2, 3, 4, True)
            )
            seen["steps"] = seen.get("steps", 0) + 1
            return self.get_metrics_result()

    model = Model([keras.Input([2]), layers.Dense(1)])
    model.compile(run_eagerly=True, jit_compile=False)
    assert model.evaluate(ONES, np.arange(4), batch_size=3, verbose=0) == 4
    assert_equal(seen["first"][1], [0, 1, 2])
    assert seen["steps"] == 2


def test_keras_and_tensorflow_call_the_hooks_of_a_weight(tmp_path):
    calls = []

    class Weight(_internals.Weight):
        def create(self, initializer):
            return tf.Variable([1.0])

        def fill(self, initializer):
            self.assign_add(initializer([1]))

        def refuse_stock_optimizer(self):
            calls.append("optimizer")

        def refuse_tensorflow_checkpoint(self):
            calls.append("checkpoint")

    def hooks(action):
        calls.clear()
        action()
        return set(calls)

    weight, optimizer = Weight(keras.initializers.Ones(), [1]), optimizers.SGD(momentum=0.9)
    assert_equal(weight, [2])
    assert hooks(lambda: optimizer.build([weight])) == {"optimizer"}
    assert hooks(lambda: optimizer.apply([tf.ones([1])])) == {"optimizer"}
    checkpoint, path = tf.train.Checkpoint(weight=weight), str(tmp_path / "checkpoint")
    assert hooks(lambda: checkpoint.write(path)) == {"checkpoint"}
    assert hooks(lambda: checkpoint.read(path)) == {"checkpoint"}
    assert hooks(lambda: tf.saved_model.save(checkpoint, tmp_path / "model")) == {"checkpoint"}


@pytest.mark.parametrize(
    ("make", "rule", "names"),
    [
        (LazySGD, "sgd", []),
        (lambda: LazySGD(momentum=0.9), "momentum", ["momentum"]),
        (lambda: LazySGD(momentum=0.9, nesterov=True), "nesterov", ["momentum"]),
        (LazyAdam, "adam", ["momentum", "velocity"]),
        (lambda: LazyAdam(amsgrad=True), "amsgrad", ["momentum", "velocity", "velocity_hat"]),
        (LazyAdagrad, "adagrad", ["accumulator"]),
    ],
)
def test_slots(make, rule, names):
    optimizer, variables = make(), [keras.Variable(ONES, name=name) for name in "ab"]
    optimizer.build(variables)
    by_name = {v.name: v.value for v in optimizer.variables}
    found = optimizer.slots(variables[1], rule)
    assert [id(slot) for slot in found] == [id(by_name[f"b_{name}"]) for name in names]


def test_the_joints_of_the_step():
    optimizer = LazySGD(0.5, weight_decay=1.0, clipvalue=1e-3)
    a, b, stranger = (keras.Variable([4.0]) for _ in range(3))
    optimizer.exclude_from_weight_decay([b])
    assert optimizer.built_for == []
    optimizer.build([a, b])
    assert [id(v) for v in optimizer.built_for] == [id(a), id(b)]
    assert optimizer.decays(a) and not optimizer.decays(b)
    with pytest.raises(ValueError, match="Unknown variable"):
        optimizer.check_known([stranger])
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        assert optimizer.present([None, 7], [a, b]) == ([7], [b])
    optimizer.stock_step([tf.ones([1])] * 2, [a, b])  # It decays, but neither clips nor counts.
    assert_equal([a[0], b[0], optimizer.iterations.numpy()], [1.5, 3.5, 0])
    optimizer.count_step()
    assert int(optimizer.iterations) == 1
    assert optimizer.track(stranger) is optimizer.variables[-1]


def test_the_stock_step_does_not_sum_over_replicas():
    strategy = two_replicas()
    with strategy.scope():
        optimizer, variable = LazySGD(1.0), keras.Variable([0.0])
        optimizer.build([variable])
    strategy.run(lambda: optimizer.stock_step([tf.ones([1])], [variable]))
    assert_equal(variable, [-1])


def test_view_of_and_replace_inner():
    stock = optimizers.Adam()
    view = optimizer_internals.view_of(stock, optimizer_internals.Base)
    view.learning_rate = 0.5
    assert float(stock.learning_rate) == 0.5 and isinstance(view, optimizer_internals.Base)
    assert optimizers.serialize(view) == optimizers.serialize(stock)
    scaler = optimizers.LossScaleOptimizer(stock)
    optimizer_internals.replace_inner(scaler, view)
    assert scaler.inner_optimizer is view


def test_loss_scaling_hands_our_optimizers_the_sparse_gradient():
    table, scaler = keras.Variable(ONES), optimizers.LossScaleOptimizer(LazySGD(1.0), 4.0)
    scaler.apply_gradients([(tf.IndexedSlices(tf.fill([1, 2], 4.0), tf.constant([2])), table)])
    assert_equal(table.numpy()[:, 0], [1, 1, 0, 1])
    assert int(scaler.step_counter) == 1


def test_replicas_can_branch():
    reduction = tf.distribute.ReductionToOneDevice()
    assert _internals.replicas_can_branch()
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], reduction).scope():
        assert not _internals.replicas_can_branch()
