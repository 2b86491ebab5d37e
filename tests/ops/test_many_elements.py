"""Past 2^31 elements, the last row equals that row computed alone. Each test needs up to 13 GB."""

import numpy as np
import pytest
import tensorflow as tf

import tf_ops
from tf_ops._gather_rows import RowSource
from tf_ops._update_rows import update_rows

pytestmark = [pytest.mark.slow, pytest.mark.large]

ROWS, WIDTH = 2**19 + 1, 2**12


def last_row():
    return tf.constant(np.random.default_rng(0).uniform(0.1, 0.9, (1, WIDTH)), tf.float16)


def matrix():
    """Equal rows, and then `last_row()`."""
    two = tf.concat([tf.fill([1, WIDTH], tf.constant(0.5, tf.float16)), last_row()], 0)
    return RowSource.of(two).gather(tf.range(ROWS, dtype=tf.int64) // (ROWS - 1))


def with_gradient(function, x, *arguments):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x, *arguments)
    gradient = RowSource.of(tape.gradient(y, x)).gather(tf.constant([x.shape[0] - 1], tf.int64))
    return y[-1].numpy(), gradient.numpy()


@pytest.mark.parametrize(
    "function",
    [
        tf_ops.softmax_cross_entropy,
        tf_ops.margin_cross_entropy,
        tf_ops.cross_entropy,
        lambda x, _: tf_ops.kth_value(x, 100)[0],
    ],
    ids=["softmax", "margin", "probabilities", "kth_value"],
)
def test_rows_and_their_gradients(function):
    found = with_gradient(function, matrix(), tf.fill([ROWS], 7))
    alone = with_gradient(function, last_row(), tf.fill([1], 7))
    assert np.any(alone[1])
    for one, other in zip(found, alone, strict=True):
        np.testing.assert_array_equal(one, other)


def test_kth_value_along_the_first_axis():
    values, indices = tf_ops.kth_value(matrix(), ROWS, axis=0)
    np.testing.assert_array_equal(values, np.maximum(last_row()[0], 0.5))
    np.testing.assert_array_equal(indices, np.where(last_row()[0] > 0.5, ROWS - 1, 0))


def test_a_table_is_scored_and_updated_at_its_last_row():
    table, row, last = tf.Variable(matrix()), last_row(), tf.constant([ROWS - 1], tf.int64)
    z = np.sum(row.numpy().astype(np.float64) ** 2) / 1024
    loss = tf_ops.nce_loss(row / 1024, table, last, last[None], activation="exp")
    odds = z + np.log(ROWS)
    np.testing.assert_allclose(loss, np.logaddexp(0, odds) + np.logaddexp(0, -odds), 1e-4)
    update_rows(table, tf.IndexedSlices(row, last), "sgd", rate=0.5)
    np.testing.assert_array_equal(RowSource.of(table).gather(last), row / 2)
