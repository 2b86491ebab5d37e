"""The k-th smallest element along an axis."""

from typing import Any

import tensorflow as tf

from tf_ops._arguments import FLOATS, INTEGERS, as_bool, as_ids, as_int, as_tensor
from tf_ops._library import raw


def kth_value(
    x: Any, k: Any, axis: int = -1, *, keepdims: bool = False
) -> tuple[tf.Tensor, tf.Tensor]:
    """Finds `tf.sort(x, axis)[k - 1]` and its index, in linear time.

    NaN sorts last, and -0.0 equals 0.0. Among equal elements the index is the lowest, and the
    gradient goes to that element alone.

    Args:
        x: A tensor of float16, bfloat16, float32, float64, int32 or int64.
        k: The rank, counting from 1: an integer or a scalar tensor. On a GPU and under XLA, a
            tensor that is out of range gives index -1 and value NaN, or 0 for integers.
        axis: The axis to select along.
        keepdims: Whether that axis stays, with length 1.

    Returns:
        `(values, indices)`, the latter int64.

    >>> values, indices = kth_value([2.0, 1.0, 2.0, 2.0], 3)
    >>> float(values), int(indices)
    (2.0, 0)
    """
    x = as_tensor("x", x, INTEGERS + FLOATS)
    k = as_ids("k", k)
    axis = as_int("axis", axis)
    values, indices = raw.manyclass_kth_value(
        x, k, axis=axis, keepdims=as_bool("keepdims", keepdims)
    )
    known = tf.get_static_value(k)
    if known is not None and x.shape.rank is not None:
        as_int("k", known.item(), 1, x.shape[axis] or k.dtype.max)
    return values, indices


@tf.RegisterGradient("Manyclass>KthValue")
def _gradient(op: Any, upstream: Any, _: Any) -> list[tf.Tensor | None]:
    if not op.inputs[0].dtype.is_floating:
        return [None, None]
    attrs = {name: op.get_attr(name) for name in ("axis", "keepdims")}
    return [raw.manyclass_kth_value_grad(op.inputs[0], op.outputs[1], upstream, **attrs), None]


@tf.RegisterGradient("Manyclass>KthValueGrad")
def _second_gradient(op: Any, upstream: Any) -> list[tf.Tensor | None]:
    x, indices, first = op.inputs
    attrs = {name: op.get_attr(name) for name in ("axis", "keepdims")}
    chosen = raw.manyclass_kth_value_grad(x, indices, tf.ones_like(first), **attrs) > 0
    kept = tf.where(chosen, tf.convert_to_tensor(upstream), tf.zeros([], x.dtype))
    return [None, None, tf.reduce_sum(kept, **attrs)]
