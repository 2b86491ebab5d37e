"""The checks of kernels and waits find faults that are put in their way, and pass their cures."""

import dataclasses
import inspect

import keras
import pytest
import tensorflow as tf
from gpu import steps
from gpu.exemptions import not_exempt
from gpu.graphs import describe, functions_of, gpu_kernel
from gpu.placement import Placement
from gpu.steps import CLASSES, F16, WIDTH, Case
from tensorflow.python.util import _pywrap_kernel_registry

import keras_layers

pytestmark = steps.needs_cuda


def placed(function):
    rows = tf.TensorSpec([None, 4])
    return Placement(tf.function(function, autograph=False).get_concrete_function(rows).graph)


def count(x):
    """An int32 that the device computes."""
    return tf.cast(tf.reduce_sum(x), tf.int32)


def repeated(body, x, times):
    return tf.while_loop(lambda i, _: i < times, lambda i, x: (i + 1, body(x)), (0, x))[1]


def on_the_host(function):
    with tf.device("CPU"):
        return function()


def half_softplus(x):
    return tf.cast(tf.nn.softplus(tf.cast(x, tf.bfloat16)), x.dtype)


@pytest.mark.parametrize(
    ("function", "ops"),
    [
        (lambda x: tf.pad(tf.cast(x, tf.int64), [[1, 0], [0, 0]]), ["Pad"]),
        (lambda x: tf.pad(x, [[1, 0], [0, 0]]), []),
        (half_softplus, ["Softplus"]),
        (lambda x: tf.function(half_softplus, autograph=False)(x), ["Softplus"]),
        (lambda x: repeated(half_softplus, x, 3), ["Softplus"]),
        (lambda x: tf.cond(tf.size(x) > 4, lambda: x, lambda: half_softplus(x)), ["Softplus"]),
        (lambda x: [half_softplus(x), x][1], []),
        (lambda x: x * half_softplus(tf.constant(2.0)), []),
    ],
    ids=["int64", "float32", "bfloat16", "call", "loop", "branch", "pruned", "folded"],
)
def test_nodes_without_a_kernel(function, ops):
    assert [node.type for node in placed(function).missing] == ops


WAITS = {
    "where": (lambda x: tf.where(x > 0), ["Where"]),
    "select": (lambda x: tf.where(x > 0, x, 0.0), []),
    "unique": (lambda x: tf.unique(x[0]).y, ["Unique"]),
    "segments": (lambda x: tf.math.segment_sum(x, tf.argmax(x, 1)), ["SegmentSum"]),
    "range": (lambda x: tf.range(count(x)), ["Range"]),
    "range_of_a_shape": (lambda x: tf.range(tf.shape(x)[0] * 2 + 1), []),
    "range_of_an_int64_shape": (lambda x: tf.range(tf.shape(x, tf.int64)[0]), ["Range"]),
    "pinned_shape": (lambda x: tf.range(on_the_host(lambda: tf.size(x, tf.int64))), ["Size"]),
    "pinned_arithmetic": (
        lambda x: (lambda n: tf.range(on_the_host(lambda: n + 1)))(tf.size(x, tf.int64)),
        [],
    ),
    "slice": (lambda x: x[: count(x)], ["Pack"]),
    "reshape": (lambda x: tf.reshape(x, tf.cast(x[0], tf.int64)), ["Reshape"]),
    "branch": (lambda x: tf.cond(x[0, 0] > 0, lambda: x, lambda: -x), ["StatelessIf"]),
    "branch_on_a_shape": (lambda x: tf.cond(tf.size(x) > 4, lambda: x, lambda: -x), []),
    "loop": (
        lambda x: tf.while_loop(lambda x: x[0, 0] < 9, lambda x: [x + 1], [x]),
        ["StatelessWhile"],
    ),
    "loop_over_a_shape": (lambda x: repeated(tf.tanh, x, tf.shape(x)[0]), []),
    "loop_to_a_count": (lambda x: repeated(tf.tanh, x, count(x)), ["StatelessWhile"]),
    "in_a_loop": (lambda x: repeated(lambda x: x + tf.reduce_sum(x[: count(x)]), x, 3), ["Pack"]),
    "through_a_call": (lambda x: tf.range(tf.function(count, autograph=False)(x)), ["Range"]),
    "assert": (lambda x: [tf.raw_ops.Assert(condition=x[0, 0] > 0, data=["no"]), x][1], ["Assert"]),
    "assert_on_a_shape": (lambda x: [tf.debugging.Assert(tf.size(x) > 0, ["no"]), x][1], []),
    "no_kernel": (half_softplus, ["Softplus"]),
}


@pytest.mark.parametrize("name", WAITS)
def test_nodes_that_wait(name):
    function, ops = WAITS[name]
    assert [wait.node.type for wait in placed(function).waits] == ops


class Planted(keras.layers.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        return self.function(x)

    def compute_output_shape(self, shape):
        return shape


def stock(*layers, inputs="float32"):
    """A model with nothing of ours in it."""

    def make(optimizer, jit_compile):
        own = [keras.Input([WIDTH], dtype=inputs), *(layer() for layer in layers)]
        model = keras.Sequential([*own, keras.layers.Flatten(), keras.layers.Dense(1)])
        model.compile(optimizer, lambda y, x: (y - x)[:, 0] ** 2, jit_compile=jit_compile)
        return model

    return Case(make, steps.sgd, labels="float32", label_shape=(1,))


def waits_in(case):
    model = steps.build(case)
    waits = Placement(steps.traced(case, model, training=True)).waits
    return waits, not_exempt(waits)


def test_a_fault_in_a_model_is_named_with_its_types_and_its_line():
    def make(optimizer, jit_compile):
        body = keras.Sequential([keras.Input([WIDTH]), Planted(half_softplus)])
        model = keras_layers.EmbeddingModel(body, keras_layers.PartialFC(CLASSES))
        model.compile(optimizer, jit_compile=jit_compile)
        return model

    case = Case(make, steps.sgd)
    placement = Placement(steps.traced(case, steps.build(case), training=True))
    line = f"tests/gpu/test_planted_faults.py:{inspect.getsourcelines(half_softplus)[1] + 1} "
    for found in (map(describe, placement.missing), map(str, placement.waits)):
        with pytest.raises(pytest.fail.Exception, match=rf"Softplus\(bfloat16\).*\s+at {line}"):
            steps.report("faults", list(found))


@pytest.mark.parametrize(
    "changes", [{"policy": F16}, {"optimizer": steps.averaging}], ids=["scaling", "accumulation"]
)
def test_stock_keras_has_the_exempt_branches(changes):
    waits, others = waits_in(dataclasses.replace(stock(), **changes))
    assert waits and not others


def test_tensorflows_own_gather_waits_for_the_sizes():
    case = stock(lambda: keras.layers.Embedding(CLASSES, 2), inputs="int32")
    _, others = waits_in(dataclasses.replace(case, replicas=2))
    assert any(wait.source.type == "CollectiveGatherV2" for wait in others)


def if_finite(x):
    return tf.cond(tf.reduce_all(tf.math.is_finite(x)), lambda: x, lambda: -x)


def test_a_layers_own_branch_is_not_exempt():
    case = stock(lambda: Planted(if_finite))
    assert len(waits_in(dataclasses.replace(case, policy=F16))[1]) == 1


def nodes_in(graph):
    for node in graph.get_operations():
        yield node
        for inner in tf.nest.flatten(functions_of(node)):
            yield from nodes_in(inner)


def test_the_kernel_that_is_chosen_exists_where_tensorflows_own_search_finds_one():
    case = steps.CASES["nce_several_labels_bf16"]
    nodes = [
        *nodes_in(steps.traced(case, steps.build(case), False)),
        *placed(half_softplus).missing,
    ]
    answers = set()
    for node in nodes:
        definition = node.node_def
        definition.device = "/device:GPU:0"
        theirs = _pywrap_kernel_registry.TryFindKernelClass(definition.SerializeToString())
        assert bool(gpu_kernel(node.type, node.get_attr)) == bool(theirs), describe(node)
        answers.add(bool(theirs))
    assert answers == {True, False}
