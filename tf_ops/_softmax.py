"""The hard-label softmax kernels, for whole rows or for parts of them.

cc/common/softmax_cross_entropy.h describes spans, statistics and slopes.
"""

import dataclasses
from typing import Any, NamedTuple

import tensorflow as tf

from tf_ops._arguments import IMPOSSIBLE, as_int64, as_wide, in_range, sum_along, wide
from tf_ops._gradients import derivatives, with_gradient
from tf_ops._library import raw
from tf_ops._margins import with_margins

STATS_SIZE = 5
SHIFT, SUM, TARGET, TOTAL, AHEAD = range(STATS_SIZE)


class RowLosses(NamedTuple):
    """What one pass finds for each row. Only `loss` has a gradient."""

    loss: tf.Tensor
    plain_loss: tf.Tensor  # Without margin, smoothing or z-loss.
    rank: tf.Tensor  # How many classes beat the label.


def span_of(first: Any, end: Any, num_classes: Any, ids: tf.Tensor | None = None) -> tf.Tensor:
    """Says that the columns hold the classes `[first, end)` of `num_classes`, then padding.

    Among equal scores, the earlier column ranks first. If `ids` is given, the lower id does.
    """
    span = tf.stack([as_int64(bound) for bound in (first, end, num_classes)])
    return span if ids is None else tf.concat([span, ids], 0)


def capped(scores: tf.Tensor, cap: float | None) -> tf.Tensor:
    """Returns `cap * tanh(scores / cap)`. A score of `-inf` bans its class, and is left as is."""
    if not cap:
        return scores
    return tf.where(scores < scores.dtype.min, scores, cap * tf.tanh(scores / cap))


def merged(parts: tf.Tensor) -> tf.Tensor:
    """Merges the statistics `[P, B, 5]` of P parts into the statistics `[B, 5]` of whole rows."""
    shifts = tf.stop_gradient(parts[..., :SUM])
    shift = tf.reduce_max(shifts, 0)
    sums = sum_along(parts[..., SUM:TARGET] * tf.exp(shifts - shift), 0)
    return tf.concat([shift, sums, sum_along(parts[..., TARGET:], 0)], -1)


@dataclasses.dataclass(frozen=True)
class Softmax:
    """The settings of a softmax loss, with methods that turn scores and labels into losses."""

    ignore_index: int
    scale: float = 1.0
    smoothing: float = 0.0
    filter: float | None = None
    margins: tuple[float, float, float] | None = None
    cap: float | None = None
    z_loss: float = 0.0

    @property
    def cap_and_z_loss(self) -> list[float]:
        """The optional settings that follow the kernels' other settings. Empty if both are off."""
        return [self.cap or 0.0, self.z_loss] if self.cap or self.z_loss else []

    def _leading(self, scores: tf.Tensor, labels: tf.Tensor, span: tf.Tensor) -> list[tf.Tensor]:
        limit = wide(scores.dtype).max if self.filter is None else self.filter
        settings = [self.scale, self.smoothing, limit, *self.cap_and_z_loss]
        return [scores, labels, span, as_wide(settings, scores.dtype)]

    def logits(self, scores: tf.Tensor) -> tf.Tensor:
        """Returns the logits that the kernels compute for classes other than the label."""
        if self.filter is not None:
            scores = tf.where(scores > self.filter, tf.zeros_like(scores), scores)
        return self.scale * capped(scores, self.cap)

    def relabelled(self, stats: tf.Tensor, scores: tf.Tensor, changes: tf.Tensor) -> tf.Tensor:
        """Returns the statistics `[n, 5]` for a different label, in the rows where `changes`.

        `scores` holds the new labels' scores. A new label's logit must not exceed the old label's,
        or the subtraction would lose precision. The new label's rank is unknown, so it is set too
        high for any metric to count.
        """
        shift, others, target, total, _ = tf.unstack(stats, STATS_SIZE, -1)
        scores, shift = tf.where(changes, scores, target), tf.stop_gradient(shift)
        old, new = self.logits(target), self.logits(scores)
        top = tf.stop_gradient(tf.maximum(shift, old))
        others = others * tf.exp(shift - top) + tf.exp(old - top) - tf.exp(new - top)
        columns = [
            top,
            tf.maximum(others, 0),
            scores,
            total + old - new,
            tf.zeros_like(top) - IMPOSSIBLE,
        ]
        return tf.where(changes[:, None], tf.stack(columns, -1), stats)

    def weighted(self, stats: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
        """Weights each wrong class by `weight` in the statistics `[B, 5]`. Ranks are unchanged."""
        is_sum = tf.constant([column in (SUM, TOTAL) for column in range(STATS_SIZE)])
        return stats * tf.where(is_sum, tf.cast(weight, stats.dtype), tf.ones([], stats.dtype))

    def _losses(self, leading: list[tf.Tensor], parts: tf.Tensor) -> RowLosses:
        loss, plain_loss, rank, _ = raw.manyclass_softmax_cross_entropy(
            *leading,
            parts,
            as_wide(self.margins or (1.0, 0.0, 0.0), parts.dtype),
            ignore_index=self.ignore_index,
            margin="none" if self.margins is None else "falling",
        )
        return RowLosses(loss, tf.stop_gradient(plain_loss), tf.stop_gradient(rank))

    def losses(
        self, scores: tf.Tensor, labels: tf.Tensor, span: tf.Tensor | None = None
    ) -> RowLosses:
        """Returns the losses for scores that cover all classes. A `span` allows for padding."""
        if scores.shape.rank == 0:
            raise ValueError("The scores must have an axis of classes, got a scalar.")
        if span is None:
            columns = tf.shape(scores, tf.int64)[-1]
            span = span_of(0, columns, columns)
        return self._losses(self._leading(scores, labels, span), tf.zeros([0], wide(scores.dtype)))

    def stats(
        self, scores: tf.Tensor, labels: tf.Tensor, span: tf.Tensor, level: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Returns the differentiable statistics of the classes in `span`.

        Ranks need each label's own score, `level`, unless the label is in this span. `level` is
        `[B]`, or `[B, 2]` for the lowest and the highest score that tie with the label's score.
        """
        level = tf.zeros([0], wide(scores.dtype)) if level is None else tf.stop_gradient(level)
        leading = self._leading(scores, labels, span)
        return raw.manyclass_softmax_stats(*leading, level, self.ignore_index)

    def finish(self, parts: tf.Tensor, labels: tf.Tensor, num_classes: Any) -> RowLosses:
        """Returns the losses, given the statistics `[P, B, 5]` of all parts."""
        no_scores = tf.zeros([tf.shape(labels)[0], 0], parts.dtype)
        return self._losses(self._leading(no_scores, labels, span_of(0, 0, num_classes)), parts)

    def gradient(
        self, scores: tf.Tensor, labels: tf.Tensor, span: tf.Tensor, slopes: list[tf.Tensor]
    ) -> tf.Tensor:
        """Returns the gradient of the scores in `span`, given the whole rows' `slopes_of`."""
        leading = self._leading(scores, labels, span)
        return raw.manyclass_softmax_cross_entropy_grad(*leading, *slopes, self.ignore_index)


def check_labels(labels: tf.Tensor, num_classes: int, ignore_index: int) -> tf.Tensor:
    """Checks the labels `[B]`, and returns 0 for each valid or ignored label.

    A label out of range raises on the CPU. On a GPU or under XLA it gives NaN.
    """
    no_rivals = tf.zeros([1, tf.shape(labels)[0], STATS_SIZE])
    return Softmax(ignore_index).finish(no_rivals, labels, num_classes).loss


def slopes_of(stats: tf.Tensor, upstream: Any, scale: Any) -> list[tf.Tensor]:
    """Converts the statistics' gradient to slopes, and a 1 for each row whose gradient is not 0."""
    _, for_sum, for_target, for_total, _ = tf.unstack(upstream, STATS_SIZE, -1)
    slopes = [tf.stop_gradient(stats[..., SHIFT]), scale * for_sum, scale * for_total, for_target]
    moves = tf.reduce_any(tf.not_equal(upstream, 0), -1)
    return [tf.stack(slopes, -1), tf.cast(moves, stats.dtype)]


@tf.RegisterGradient("Manyclass>SoftmaxStats")
def _stats_gradient(op: Any, upstream: Any) -> list[tf.Tensor | None]:
    upstream = tf.convert_to_tensor(upstream)
    slopes = slopes_of(op.outputs[0], upstream, op.inputs[3][0])
    ignore_index = op.get_attr("ignore_index")
    gradient = raw.manyclass_softmax_cross_entropy_grad(*op.inputs[:4], *slopes, ignore_index)
    return [gradient] + [None] * 4


@tf.RegisterGradient("Manyclass>SoftmaxCrossEntropy")
def _gradient(op: Any, upstream: Any, *_: Any) -> list[tf.Tensor | None]:
    # Copy the inputs into the backward graph. A second derivative can reach only tensors of that
    # graph.
    scores, labels, span, settings, parts, margins = map(tf.identity, op.inputs)
    ignore_index, margin = op.get_attr("ignore_index"), op.get_attr("margin")
    whole, scale, smoothing = parts.shape.rank == 1, settings[0], settings[1]

    def loss_of(stats: tf.Tensor) -> tf.Tensor:
        shift, total, target = (
            tf.stop_gradient(stats[..., SHIFT]),
            stats[..., SUM],
            stats[..., TARGET],
        )
        if margin != b"none":
            target = with_margins(target, tf.unstack(margins, 3, -1), margin == b"falling")
        top = tf.stop_gradient(tf.maximum(shift, scale * target))
        normalizer = tf.math.log(total * tf.exp(shift - top) + tf.exp(scale * target - top))
        share = smoothing / tf.cast(span[2], smoothing.dtype)
        return normalizer - (1 - smoothing + share) * scale * target - share * stats[..., TOTAL]

    def slopes_from(source: tf.Tensor) -> tf.Tensor:
        """Recomputes the op's last output, the slopes. Only a second derivative runs this."""
        if whole:
            no_level = tf.zeros([0], settings.dtype)
            stats = raw.manyclass_softmax_stats(
                source, labels, span, settings, no_level, ignore_index
            )
        else:
            stats = merged(source)
        (first,) = derivatives(loss_of, [stats], tf.ones_like(stats[..., SUM]))
        return slopes_of(stats, first, scale)[0]

    source, upstream = scores if whole else parts, tf.convert_to_tensor(upstream)
    slopes = with_gradient(op.outputs[3], [source], lambda g: derivatives(slopes_from, [source], g))
    gradients: list[tf.Tensor | None] = [None] * 6
    if scores.shape.rank is None or scores.shape[-1] != 0 or whole:
        gradients[0] = raw.manyclass_softmax_cross_entropy_grad(
            scores, labels, span, settings, slopes, upstream, ignore_index
        )
    if not whole:
        shift, others, uniform, target = tf.unstack(slopes, 4, -1)
        for_sums = others / scale * tf.exp(tf.stop_gradient(parts[..., SHIFT] - shift))
        zeros = tf.zeros_like(for_sums)
        each = tf.stack([zeros, for_sums, zeros + target, zeros + uniform / scale, zeros], -1)
        gradients[4] = tf.math.multiply_no_nan(each, upstream[..., None])
    return gradients


@tf.RegisterGradient("Manyclass>SoftmaxCrossEntropyGrad")
def _second_gradient(op: Any, upstream: Any) -> list[tf.Tensor | None]:
    scores, labels, span, settings, slopes, factors = op.inputs
    column = tf.concat([tf.shape(scores)[:-1], [1]], 0)
    labels = tf.reshape(labels, column)
    classes = span[0] + tf.cast(tf.range(tf.shape(scores)[-1]), tf.int64)
    counts = tf.not_equal(labels, op.get_attr("ignore_index")) & in_range(labels, span[2])
    own = counts & (classes < span[1]) & tf.equal(classes, labels)

    def gradient(scores: tf.Tensor, slopes: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
        shift, others, uniform, target = (tf.reshape(x, column) for x in tf.unstack(slopes, 4, -1))
        scores, zero = tf.cast(scores, slopes.dtype), tf.zeros([], slopes.dtype)
        rival = counts & (classes < span[1]) & ~own & ~(scores > settings[2])
        powers = tf.exp(tf.where(rival, settings[0] * scores - tf.stop_gradient(shift), zero))
        each = tf.where(rival, others * powers + uniform, tf.where(own, target, zero))
        return each * tf.reshape(factors, column)

    for_scores, for_slopes, for_factors = derivatives(gradient, [scores, slopes, factors], upstream)
    return [for_scores, None, None, None, for_slopes, for_factors]
