"""Arithmetic on a list of gradients that keeps sparse ones sparse and knows of shards."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_layers import _replicas
from keras_layers._table import is_sharded
from tf_ops._arguments import wide
from tf_ops._update_rows import sum_rows


def values_of(gradient: Any) -> tf.Tensor:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def map_values(function: Callable[[tf.Tensor], tf.Tensor], gradient: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(function(gradient.values), gradient.indices, gradient.dense_shape)
    return function(tf.convert_to_tensor(gradient))


def scaled(gradient: Any, factor: Any) -> Any:
    return map_values(lambda values: values * tf.cast(factor, values.dtype), gradient)


def summed(gradients: list[Any], variables: list[Any]) -> list[Any]:
    """Summed over the replicas, but for those of shards, which are complete already."""
    shared = [g for g, v in zip(gradients, variables, strict=True) if not is_sharded(v)]
    sums = iter(_replicas.sum_gradients(shared))
    return [g if is_sharded(v) else next(sums) for g, v in zip(gradients, variables, strict=True)]


def finite_everywhere(gradients: list[Any]) -> tf.Tensor:
    flags = [tf.reduce_all(tf.math.is_finite(values_of(g))) for g in gradients]
    return tf.equal(_replicas.total(tf.cast(~tf.reduce_all(flags), tf.float32)), 0)


def clipped(gradients: list[Any], variables: list[Any], optimizer: Any) -> list[Any]:
    """Clips as the optimizer's settings ask. A sparse gradient may gain rows of id -1."""
    limit = optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue
    if not limit or limit < 0:
        return gradients
    gradients = [
        sum_rows(g, v.shape[0]) if isinstance(g, tf.IndexedSlices) else g
        for g, v in zip(gradients, variables, strict=True)
    ]
    if optimizer.clipvalue:
        return [map_values(lambda x: tf.clip_by_value(x, -limit, limit), g) for g in gradients]
    squares = []
    for gradient, variable in zip(gradients, variables, strict=True):
        values = values_of(gradient)
        own = tf.cast(2 * tf.nn.l2_loss(tf.cast(values, wide(values.dtype))), tf.float64)
        squares.append(_replicas.total(own) if is_sharded(variable) else own)
    if optimizer.global_clipnorm:
        squares = [tf.add_n(squares)] * len(squares)
    return [
        scaled(gradient, limit / tf.maximum(tf.sqrt(square), limit))
        for gradient, square in zip(gradients, squares, strict=True)
    ]
