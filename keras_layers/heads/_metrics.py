"""A head's metrics, from what its loss finds anyway."""

import math
import re
import warnings
from collections.abc import Iterable

import keras
import tensorflow as tf

from keras_layers import _compat
from keras_layers.heads._batch import Losses
from tf_ops.parts import TrueClasses

KIND = re.compile(r"acc|accuracy|perplexity|(recall|ndcg|mrr)@([1-9]\d*)")
KINDS = '"accuracy", "perplexity", "recall@K", "ndcg@K" or "mrr@K"'


class HeadMetric(keras.metrics.Mean):
    """One of `KINDS`. It averages over rows, or over true classes that have no weights."""

    def __init__(self, kind: str, weighted: bool = False, prefix: str = "") -> None:
        known = isinstance(kind, str) and KIND.fullmatch(kind)
        if not known:
            raise ValueError(f"`metrics` must hold {KINDS}, got {kind!r}.")
        super().__init__(name=prefix + kind.replace("@", "_at_"), dtype="float32")
        self.name, self.weighted = prefix + kind, weighted  # No variable's name may hold an @.
        self.family, self.places = known[1], None if kind == "perplexity" else int(known[2] or 1)
        _compat.set_direction(self, rising=self.places is not None)

    def _worth(self, ranks: tf.Tensor) -> tf.Tensor:
        """Of a label at each of these ranks."""
        if self.family == "ndcg":
            worth = math.log(2) / tf.math.log(ranks + 2)
        else:
            worth = 1 / (ranks + 1) if self.family == "mrr" else tf.ones_like(ranks)
        return tf.where(ranks < self.places, worth, tf.zeros_like(worth))

    def _of_rows(self, true: TrueClasses, values: tf.Tensor, gains: tf.Tensor) -> tf.Tensor:
        values = tf.where(gains > 0, values, tf.zeros_like(values))
        if self.family == "mrr":
            return tf.maximum(
                tf.math.unsorted_segment_max(values, true.line_rows, true.num_rows), 0
            )
        if self.family != "ndcg":
            return tf.math.divide_no_nan(true.collect(gains * values), true.collect(gains))
        ideal = true.collect(gains * self._worth(true.places(gains)))
        return tf.minimum(tf.math.divide_no_nan(true.collect(gains * values), ideal), 1)

    def sums(self, found: Losses) -> tf.Tensor:
        """The weighted sum of the values of these rows, and the sum of the weights."""
        true, dtype = found.true, found.loss.dtype
        values = found.plain_loss if self.places is None else self._worth(found.rank)
        weights = tf.cast(true.present[:, 0], dtype)
        by_rows = true.gains is not None or (
            true.rows is not None and self.family in ("ndcg", "mrr")
        )
        if by_rows:
            gains = weights if true.gains is None else weights * tf.cast(true.gains, dtype)
            values, weights = (
                self._of_rows(true, values, gains),
                tf.cast(true.collect(gains) > 0, dtype),
            )
        if self.weighted and true.weights is not None:
            weights *= true.weights if by_rows else true.spread(true.weights)
        return tf.stop_gradient(tf.reduce_sum([values * weights, weights], 1))

    def add(self, sums: tf.Tensor) -> None:
        self.total.assign_add(tf.cast(sums[0], self.dtype))
        self.count.assign_add(tf.cast(sums[1], self.dtype))

    def result(self) -> tf.Tensor:
        return tf.exp(super().result()) if self.places is None else super().result()


def depth_of(metrics: Iterable[HeadMetric]) -> int:
    """How many of the first places the metrics look at."""
    return max((metric.places or 0 for metric in metrics), default=0)


def warn_of_small_samples(metrics: Iterable[HeadMetric], draws: int | None) -> None:
    """Among few draws, almost any label is among the best K."""
    names = [m.name for m in metrics if draws and "@" in m.name and 10 * (m.places or 0) > draws]
    if names:
        warnings.warn(
            f"{' and '.join(names)} will rank each label among only {draws} sampled classes, and "
            "so look far too good. Judge by exact validation: pass `validation_data`, with "
            '`evaluation="exact"`.',
            stacklevel=2,
        )
