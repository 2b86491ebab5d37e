"""A linear layer and its softmax cross entropy, in bounded memory."""

from typing import Any

import tensorflow as tf

from tf_ops._arguments import (
    LARGEST_SETTING,
    as_cap,
    as_float,
    as_ids,
    as_int,
    as_tensor,
    with_shape,
)
from tf_ops._fused_softmax import linear_losses
from tf_ops._scores import checked_scores
from tf_ops._softmax import Softmax


def linear_cross_entropy(
    inputs: Any,
    weights: Any,
    labels: Any,
    *,
    bias: Any = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    soft_cap: float | None = None,
    z_loss: float = 0.0,
) -> tf.Tensor:
    """`softmax_cross_entropy(inputs @ weights.T + bias, labels)`, without holding all the logits.

    The loss and every gradient are exact, up to rounding.

    Args:
        inputs: Shape `[..., D]`.
        weights: A tensor or variable of shape `[C, D]`. It may be float32 beside half inputs.
        labels: int32 or int64 ids of shape `[...]` or `[..., 1]`.
        bias: None, or shape `[C]`.
        ignore_index: A label that gives no loss and no gradient.
        label_smoothing: The share of each label that is spread evenly over all classes.
        soft_cap: If given, each logit `z` becomes `soft_cap * tanh(z / soft_cap)`.
        z_loss: The loss gains this times the square of the logits' logsumexp.

    Returns:
        The loss, in the shape of `labels`.

    >>> linear_cross_entropy(tf.ones([1, 8]), tf.ones([4, 8]), [2]).numpy().round(3)
    array([1.386], dtype=float32)
    """
    inputs, labels = as_tensor("inputs", inputs), as_ids("labels", labels)
    if not inputs.shape.rank:
        raise ValueError(f"`inputs` must have shape [..., D], got {inputs.shape}.")
    marks = tf.zeros(tf.shape(inputs)[:-1], tf.bool)
    marks = marks[..., None] if labels.shape.rank == inputs.shape.rank else marks
    flat_labels = tf.reshape(with_shape("labels", labels, marks, "one id for each input"), [-1])
    flat_inputs = tf.reshape(inputs, [tf.size(marks), inputs.shape[-1] or tf.shape(inputs)[-1]])
    scores = checked_scores([flat_inputs], [weights], bias)
    softmax = Softmax(
        as_int("ignore_index", ignore_index),
        smoothing=as_float("label_smoothing", label_smoothing, 0, 1),
        cap=None if soft_cap is None else as_cap("soft_cap", soft_cap),
        z_loss=as_float("z_loss", z_loss, 0, LARGEST_SETTING),
    )
    return tf.reshape(linear_losses(scores, flat_labels, softmax).loss, tf.shape(labels))
