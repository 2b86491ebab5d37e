"""The launches, copies and collectives of a step are no more than the manual says."""

import keras
import pytest
import tensorflow as tf
from gpu import cases, events, models, placement
from gpu.cases import WIDTH, Case
from support.replicas import slow

from keras_layers import (
    NCE,
    Embedding,
    EmbeddingModel,
    LazyAdagrad,
    LazySGD,
    LinearSoftmax,
    PartialFC,
)


def with_dense_backbone(make_head):
    def make(optimizer, jit_compile):
        backbone = keras.Sequential([keras.Input([WIDTH]), keras.layers.Dense(WIDTH)])
        model = EmbeddingModel(backbone, make_head())
        model.compile(optimizer, jit_compile=jit_compile)
        return model

    return make


def one_step(case, jit_compile=False):
    model = models.build(case, jit_compile)
    step = models.step(case, model)
    if not jit_compile:
        return placement.of(step).events
    step()
    with events.recorded(values=False) as seen:
        step()
    return seen


def launches(seen):
    """Returns the number of our launches, and of all other launches and cuBLAS products."""
    ours = seen.our_launches.total()
    return ours, seen.of("launch", "product").total() - ours


# The table of docs/contributing.md, with some room for the stock kernels.
@pytest.mark.parametrize(
    ("head", "replicas", "jit_compile", "most"),
    [
        (lambda: PartialFC(100_000), 1, False, (10, 65)),
        (lambda: PartialFC(100_000), 1, True, (10, 30)),
        (lambda: PartialFC(100_000, sharded=True), 2, False, (24, 480)),
        (lambda: NCE(100_000), 1, False, (13, 95)),
        (lambda: NCE(100_000), 1, True, (13, 15)),
    ],
    ids=["partial_fc", "partial_fc_xla", "partial_fc_sharded", "nce", "nce_xla"],
)
def test_launches_in_a_step(head, replicas, jit_compile, most):
    seen = one_step(Case(with_dense_backbone(head), cases.momentum, replicas=replicas), jit_compile)
    assert not seen.waits
    found = launches(seen)
    assert all(0 < n <= limit for n, limit in zip(found, most, strict=True)), found
    assert max(seen.sizes("copy"), default=0) <= 8 * 10_000  # The sample's ids, but not its rows.


def traced(function, *inputs):
    """The events of a steady call, without XLA."""
    function = tf.function(function, autograph=False)
    for _ in range(2):
        with events.recorded(values=False) as seen:
            function(*inputs)
    return seen


def product_sizes(seen):
    sizes = {int(size) for name in seen.of("product") for size in name.split()[2:]}
    assert sizes
    return sizes


def head_step(head, optimizer):
    """With a batch of 1,024."""
    optimizer.build(head.trainable_weights)

    def step(x, labels):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_mean(head([x, labels], training=True))
        for_x, gradients = tape.gradient(loss, (x, head.trainable_weights))
        optimizer.apply(gradients, head.trainable_weights)
        return for_x

    return traced(step, tf.zeros([1024, WIDTH]), tf.zeros([1024], tf.int64))


@pytest.mark.parametrize(("clipnorm", "most"), [(None, 10), (1.0, 11)])
def test_partial_fc_sorts_only_its_labels(clipnorm, most):
    head = PartialFC(125_650, 0.1, embedding_dim=WIDTH)
    seen = head_step(head, LazySGD(momentum=0.9, clipnorm=clipnorm))
    ours, others = launches(seen)
    assert ours <= most and (clipnorm or others <= 60)
    assert sum(n for name, n in seen.our_launches.items() if "::Sort" in name) == 1
    assert not seen.of("scratch UpdateRows", "scratch SquareRows")
    assert product_sizes(seen) == {1024, WIDTH, 12_568}


def test_a_full_softmax_multiplies_in_multiples_of_8():
    seen = head_step(LinearSoftmax(12_565, embedding_dim=WIDTH), LazySGD())
    assert product_sizes(seen) == {1024, WIDTH, 12_568}


def test_top_100_reads_each_score_once():
    """A chunk takes three launches: one gathers its rows, one reads its scores, and one merges."""
    head = LinearSoftmax(300_001, use_bias=False, embedding_dim=WIDTH)
    seen = traced(lambda x: head.top_k(x, 100), tf.zeros([256, WIDTH]))
    chunks = seen["op TopScores"]
    assert chunks == 2 and seen.our_launches.total() == 3 * chunks
    assert sum(n for name, n in seen.our_launches.items() if "::Scores<" in name) == chunks
    assert sum(seen.sizes("scratch")) < 0.05 * 256 * 300_001
    assert product_sizes(seen) == {256, WIDTH, 150_008}


def test_top_100_adds_a_bias_without_a_kernel_for_the_scores():
    def stock_launches(use_bias):
        head = LinearSoftmax(300_001, use_bias=use_bias, embedding_dim=WIDTH)
        return launches(traced(lambda x: head.top_k(x, 100), tf.zeros([256, WIDTH])))[1]

    assert stock_launches(True) == stock_launches(False)


def test_a_pooled_step_does_not_write_out_its_gradient():
    layer, optimizer = Embedding(10_000, 128, combiner="sum"), LazyAdagrad(clipnorm=1.0)
    layer.build()
    optimizer.build(layer.weights)

    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.nn.l2_loss(layer(ids))
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

    seen = traced(step, tf.zeros([4096, 50], tf.int64))
    assert set(seen.of("op")) == {"op PoolRows", "op SquareRows", "op UpdateOuterRows"}
    rows = 4096 * 50 * 128 * 4
    for op in ("SquareRows", "UpdateOuterRows"):  # The sort, and room for a frequent id's sums.
        assert 0 < sum(seen.sizes(f"scratch {op}")) < rows / 7


@pytest.mark.parametrize(
    "head",
    [
        lambda classes: PartialFC(classes, sharded=True),
        slow(lambda classes: LinearSoftmax(classes, sharded=True)),
    ],
    ids=["partial_fc", "linear_softmax"],
)
def test_the_traffic_between_shards_does_not_grow_with_the_classes(head):
    few, many = (
        one_step(Case(with_dense_backbone(lambda n=n: head(n)), cases.momentum, replicas=2))
        for n in (1000, 9000)
    )
    assert few.of("collective", "copy peer") == many.of("collective", "copy peer")
    on_each_gpu, for_the_backbone = few.of("collective").total() / 2, 1
    assert 0 < on_each_gpu - for_the_backbone <= 5
