"""The bytes that cross replicas in a step are those that docs/distribution.md gives."""

import pytest
import replica_support as support
import tensorflow as tf
from replica_support import WIDTH as D

import keras_layers

N, B, C, K = 2, 12, 200, 3
S = C // 10
BACKBONE = 4 * support.FEATURES * D


@pytest.fixture
def sizes(monkeypatch):
    """The bytes of each collective's result on the first replica."""
    found = []

    def record(kind, name):
        stock = getattr(kind, name)

        def recorded(context, *args, **kwargs):
            result = stock(context, *args, **kwargs)
            if int(context.replica_id_in_sync_group) == 0:
                found.extend(x.numpy().nbytes for x in tf.nest.flatten(result))
            return result

        monkeypatch.setattr(kind, name, recorded)

    for name in ("all_reduce", "all_gather"):
        record(tf.distribute.ReplicaContext, name)
    return found


@pytest.mark.parametrize(
    ("make_head", "expected"),
    [
        (lambda: support.partial_fc(0.1, C, sharded=True), 8 * B * D + B * (16 + 20 * N)),
        (lambda: support.partial_fc(0.5, 9 * C, sharded=True), 8 * B * D + B * (16 + 20 * N)),
        (lambda: support.partial_fc(1.0, C, sharded=True), 8 * B * D + B * (20 + 20 * N)),
        (lambda: support.partial_fc(0.1, C), 8 * B + N * S * (4 * D + 8)),
        (lambda: support.partial_fc(1.0, C), 4 * C * D),
        (lambda: keras_layers.LinearSoftmax(C), 4 * C * (D + 1)),
        (lambda: keras_layers.SampledSoftmax(C, S), (B + N * S) * (4 * D + 20)),
        (lambda: keras_layers.NCE(C, K, shared_negatives=True), (B + N * K) * (4 * D + 20)),
        (lambda: keras_layers.NCE(C, K), B * (K + 1) * (4 * D + 20)),
    ],
)
def test_bytes_in_a_step(sizes, make_head, expected):
    with support.strategy(N).scope():
        model = support.compiled(make_head(), run_eagerly=True)
    support.fit(model, support.batches([range(0, 15 * B, 15)]))
    counts_and_sums = 48
    assert 0 < sum(sizes) - BACKBONE - expected <= counts_and_sums, sizes
