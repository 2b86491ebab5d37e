"""From a loss per row to one number, over the rows of all replicas that count."""

import fractions
import math
from typing import Any

import tensorflow as tf

from keras_layers import _replicas
from tf_ops import kth_value


def ceil_share(share: float, total: Any) -> Any:
    """`ceil(share * total)` in integers: 0.07 of 100 is 7, though the float product is more."""
    exact = fractions.Fraction(share).limit_denominator(10**9)
    return -(-total * exact.numerator // exact.denominator)


def _hardest_rows(losses: tf.Tensor, counted: tf.Tensor, share: float) -> tf.Tensor:
    """Marks the largest `share` of the counted losses. Of equal ones, the first win."""
    infinity = tf.constant(math.inf, losses.dtype)
    own = tf.where(tf.math.is_nan(losses), infinity, tf.stop_gradient(losses))
    keys = _replicas.gather(tf.reshape(tf.where(counted, own, -infinity), [-1]))
    wanted = ceil_share(share, tf.math.count_nonzero(keys > -infinity))
    size = tf.size(keys, tf.int64)
    threshold, _ = kth_value(tf.concat([keys, [infinity]], 0), size - wanted + 1)
    above, level = keys > threshold, tf.equal(keys, threshold)
    room = wanted - tf.math.count_nonzero(above)
    chosen = above | (level & (tf.cumsum(tf.cast(level, tf.int64)) <= room))
    if _replicas.count() > 1:
        rows = tf.size(own, tf.int64)
        chosen = tf.slice(chosen, [_replicas.first_row(rows)], [rows])
    return tf.reshape(chosen, tf.shape(losses))


def reduce_rows(
    losses: tf.Tensor,
    counted: tf.Tensor,
    weights: tf.Tensor | None = None,
    reduction: str | None = "mean",
    hardest: float | None = None,
) -> tf.Tensor:
    """Reduces as Keras' `reduction` says.

    Each of N replicas gets 1/N of the global value, with the gradient of its own rows: the sum of
    either over the replicas is what one device would find.
    """
    zero = tf.zeros([], losses.dtype)
    if weights is not None:
        weights = tf.where(counted, weights, zero)
        losses *= weights
    if hardest is not None:
        counted = _hardest_rows(losses, counted, hardest)
    losses = tf.where(counted, losses, zero)
    if reduction in (None, "none"):
        return losses
    if weights is None or reduction != "mean_with_sample_weight":
        weights = tf.ones([], losses.dtype)
    own, size = tf.reduce_sum(losses), tf.reduce_sum(tf.where(counted, weights, zero))
    total, size = tf.unstack(_replicas.total(tf.stop_gradient(tf.stack([own, size]))))
    factor = 1.0 if reduction == "sum" else tf.math.divide_no_nan(zero + 1, size)
    if _replicas.count() == 1:
        return own * factor
    return _valued(own * factor, total * factor / _replicas.count())


@tf.custom_gradient
def _valued(_: tf.Tensor, value: tf.Tensor) -> tuple[tf.Tensor, Any]:
    """The second argument's value, with the first one's gradient."""
    return tf.identity(value), lambda upstream: (upstream, None)
