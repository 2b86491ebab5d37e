"""The named margins, and the unit vectors that they work on."""

from typing import Any

import numpy as np
import tensorflow as tf

from tf_ops._arguments import wide
from tf_ops._cross_entropy import as_margins

_NAMED = {"arcface": (1.0, 0.5, 0.0), "cosface": (1.0, 0.0, 0.4)}
_LEAST_SQUARED_NORM = 1e-24


def margin_triple(margin: Any, other_names: tuple[str, ...] = ()) -> tuple[float, float, float]:
    if margin is None:
        return (1.0, 0.0, 0.0)
    if isinstance(margin, str) and margin in _NAMED:
        return _NAMED[margin]
    if np.shape(margin) != (3,):
        raise ValueError(
            f"`margin` must be one of {[*_NAMED, *other_names]}, three numbers or None, "
            f"got {margin!r}."
        )
    return as_margins(*margin)


def margin_config(margin: Any) -> Any:
    return margin if margin is None or isinstance(margin, str) else margin_triple(margin)


def unit_vectors(vectors: tf.Tensor) -> tf.Tensor:
    """Normalises the last axis, in float32 at least. A zero vector stays, with gradient 1."""
    vectors = tf.cast(vectors, wide(vectors.dtype))
    squares = tf.reduce_sum(tf.square(vectors), -1, keepdims=True)
    return vectors * tf.math.rsqrt(
        tf.where(squares < _LEAST_SQUARED_NORM, tf.ones_like(squares), squares)
    )
