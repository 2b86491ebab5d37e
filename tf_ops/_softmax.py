"""The hard-label softmax kernels, for whole rows or for parts of them.

cc/common/softmax_cross_entropy.h describes spans, statistics and slopes.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import tensorflow as tf

from tf_ops._arguments import as_wide, wide
from tf_ops._library import raw

STATS_SIZE = 5

tf.no_gradient("Manyclass>SoftmaxStats")


class RowLosses(NamedTuple):
    """What one pass finds for each row. Only `loss` has a gradient."""

    loss: tf.Tensor
    plain_loss: tf.Tensor  # Without margin or smoothing.
    ahead: tf.Tensor  # How many classes outscore the label.
    slopes: tf.Tensor


def span_of(first: Any, end: Any, num_classes: Any) -> tf.Tensor:
    """Says that the columns hold the classes `[first, end)` of `num_classes`, then padding."""
    bounds = (first, end, num_classes)
    return tf.stack(
        [tf.cast(tf.convert_to_tensor(x, dtype_hint=tf.int64), tf.int64) for x in bounds]
    )


@dataclasses.dataclass(frozen=True)
class Softmax:
    """How scores and int64 labels become losses."""

    ignore_index: int
    scale: float = 1.0
    smoothing: float = 0.0
    filter: float = math.inf
    margin: str = "none"
    margins: Any = (1.0, 0.0, 0.0)  # A triple, or one for each row.

    def _leading(self, scores: tf.Tensor, labels: tf.Tensor, span: tf.Tensor) -> list[tf.Tensor]:
        settings = as_wide([self.scale, self.smoothing, self.filter], scores.dtype)
        return [scores, labels, span, settings]

    def stats(
        self, scores: tf.Tensor, labels: tf.Tensor, span: tf.Tensor, reference: tf.Tensor
    ) -> tf.Tensor:
        """The statistics of one part of the rows. `reference` holds the labels' own scores."""
        inputs = self._leading(tf.stop_gradient(scores), labels, span)
        return raw.manyclass_softmax_stats(*inputs, reference, self.ignore_index)

    def losses(
        self,
        scores: tf.Tensor,
        labels: tf.Tensor,
        span: tf.Tensor | None = None,
        parts: tf.Tensor | None = None,
    ) -> RowLosses:
        """The losses, with a gradient for `scores`.

        `parts` stacks the statistics of all parts, when `scores` is only one of them.
        """
        if span is None:
            if scores.shape.rank == 0:
                raise ValueError("The scores must have an axis of classes, got a scalar.")
            columns = tf.shape(scores, tf.int64)[-1]
            span = span_of(0, columns, columns)
        outputs = raw.manyclass_softmax_cross_entropy(
            *self._leading(scores, labels, span),
            tf.zeros([0], wide(scores.dtype)) if parts is None else parts,
            as_wide(self.margins, scores.dtype),
            ignore_index=self.ignore_index,
            margin=self.margin,
        )
        return RowLosses(outputs[0], *map(tf.stop_gradient, outputs[1:]))

    def gradient(
        self,
        scores: tf.Tensor,
        labels: tf.Tensor,
        span: tf.Tensor,
        slopes: tf.Tensor,
        upstream: tf.Tensor,
    ) -> tf.Tensor:
        """The gradient for any part of the scores."""
        inputs = self._leading(scores, labels, span)
        return raw.manyclass_softmax_cross_entropy_grad(
            *inputs, slopes, upstream, self.ignore_index
        )


@tf.RegisterGradient("Manyclass>SoftmaxCrossEntropy")
def _gradient(op: Any, upstream: Any, *_: Any) -> list[tf.Tensor | None]:
    gradient = raw.manyclass_softmax_cross_entropy_grad(
        *op.inputs[:4], op.outputs[3], upstream, op.get_attr("ignore_index")
    )
    return [gradient] + [None] * 5
