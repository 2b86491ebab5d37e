"""`PartialFC`'s `unbiased`, `neighbours` and given negatives, on several replicas."""

import pickle

import numpy as np
import pytest
import tensorflow as tf
from support import replicas as support
from support import sample_worker
from support.heads import cosines_of, with_margin
from support.replicas import slow

pytestmark = pytest.mark.filterwarnings("ignore:A batch can have")


@pytest.mark.parametrize(
    ("replicas", "sharded", "mixed"),
    [(2, False, False), slow(2, True, True), slow(2, False, True), slow(4, True, False)],
)
def test_replicas_learn_what_one_device_does(replicas, sharded, mixed):
    """Shards draw other samples than one device, unless the samples hold every class."""
    rate, strategy = 0.999 if sharded else 0.6, support.strategy(replicas)
    expected = sample_worker.trained(support.strategy(1), rate, False, mixed)
    model = sample_worker.trained(strategy, rate, sharded, mixed)
    support.assert_close(support.state(model), support.state(expected), 1e-4)
    copies = support.copies(strategy, model.head.weights[-1])
    known = expected.head.weights[-1].numpy()
    assert (known >= 0).sum() > 15
    for copy in [np.concatenate(copies)[: sample_worker.CLASSES]] if sharded else copies:
        np.testing.assert_array_equal(copy, known)


@pytest.mark.parametrize(("classes", "replicas", "has_room"), [(90, 3, True), slow(5, 4, False)])
def test_each_shard_brings_neighbours_and_weighs_its_own_draws(classes, replicas, has_room):
    """Five classes on four replicas leave one shard empty, and no room to bring a neighbour."""
    labels = np.array([3, 41, 8, 44, 3]) % classes
    x = np.random.default_rng(0).standard_normal((5, support.WIDTH), np.float32)
    known = np.full((classes, 2), -1)
    if has_room:
        known[labels] = (labels[:, None] + [1, 30]) % classes
    with support.strategy(replicas).scope():
        options = {"sharded": True, "unbiased": True, "neighbours": 2}
        head = support.partial_fc(0.6, classes, embedding_dim=support.WIDTH, **options)
    head.weights[-1].assign(known)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = head([x, y], training=True)
        return loss, tape.gradient(loss, head.table.value).indices

    found, size = support.on_each(replicas, step, x, labels), -(-classes // replicas)
    weights, sampled = np.zeros(classes), []
    for shard, (_, ids) in enumerate(found):
        ids, own = np.unique(ids) + shard * size, np.arange(classes) // size == shard
        certain = np.intersect1d([*labels, *known[labels].flat], np.flatnonzero(own))
        assert set(certain) <= set(ids) and len(ids) == np.ceil(0.6 * own.sum())
        weights[ids] = (own.sum() - len(certain)) / max(len(ids) - len(certain), 1)
        weights[certain] = 1
        sampled += ids.tolist()
    cosines = cosines_of(np.float64(x), np.float64(head.table.numpy())).numpy()
    logits = with_margin(tf.constant(cosines), labels).numpy()
    expected = np.log(np.exp(logits) @ weights) - logits[range(5), labels]
    support.assert_close(np.concatenate([loss for loss, _ in found]), expected, 1e-4)
    for row in reversed(range(5)):
        ranked = [c for c in np.argsort(-cosines[row]) if c in sampled and c != labels[row]]
        known[labels[row]] = ranked[:2]
    np.testing.assert_array_equal(head.weights[-1].numpy(), known)


@pytest.mark.slow
def test_two_workers_learn_and_restore_the_neighbours_of_one_device(tmp_path):
    addresses = support.free_addresses(2)
    support.run_together(*([sample_worker.__file__, tmp_path, i, *addresses] for i in range(2)))
    model = sample_worker.trained(support.strategy(1), 0.999, False, False)
    turned = model.resized(sample_worker.CLASSES, keep=sample_worker.KEEP)
    for index in "01":
        found = pickle.loads((tmp_path / f"{index}.pickle").read_bytes())
        support.assert_close(found, [model.get_weights(), turned.get_weights()] * 2, 1e-4)
