"""A head's metrics, computed from the losses and ranks that the head has already found."""

import math
import re
import warnings
from collections.abc import Iterable

import keras
import tensorflow as tf

from keras_layers import _compat
from keras_layers.heads._batch import Losses

KIND = re.compile(r"acc|accuracy|perplexity|(recall|precision|map|ndcg|mrr)@([1-9]\d*)")
KINDS = '"accuracy", "perplexity", "recall@K", "precision@K", "map@K", "ndcg@K" or "mrr@K"'


class HeadMetric(keras.metrics.Mean):
    """A metric named in `KINDS`.

    The metric is a mean over rows. The exception is NCE with several unweighted labels in a row,
    where accuracy, recall and perplexity are means over the labels.
    """

    def __init__(self, kind: str, weighted: bool = False, prefix: str = "") -> None:
        known = isinstance(kind, str) and KIND.fullmatch(kind)
        if not known:
            raise ValueError(f"`metrics` must hold {KINDS}, got {kind!r}.")
        super().__init__(name=prefix + kind.replace("@", "_at_"), dtype="float32")
        self.name, self.weighted = prefix + kind, weighted  # No variable's name may hold an @.
        self.family, self.places = known[1], 0 if kind == "perplexity" else int(known[2] or 1)
        self._warned = False
        _compat.set_direction(self, rising=self.places > 0)

    def _worth(self, ranks: tf.Tensor) -> tf.Tensor:
        """Returns the metric's value for a label at each of these ranks."""
        if self.family not in ("ndcg", "mrr"):
            return tf.cast(ranks < self.places, ranks.dtype)
        worth = 1 / (ranks + 1) if self.family == "mrr" else math.log(2) / tf.math.log(ranks + 2)
        return tf.where(ranks < self.places, worth, tf.zeros_like(worth))

    def _of_rows(self, found: Losses, values: tf.Tensor, gains: tf.Tensor) -> tf.Tensor:
        """Combines the values of each row's labels. A label with a gain of 0 is padding."""
        true = found.true
        values = tf.where(gains > 0, values, tf.zeros_like(values))
        if self.family == "mrr":
            best = tf.math.unsorted_segment_max(values, true.line_rows, true.num_rows)
            return tf.maximum(best, 0)
        if self.family == "ndcg":
            ideal = true.collect(gains * self._worth(true.places(gains)))
            return tf.minimum(tf.math.divide_no_nan(true.collect(gains * values), ideal), 1)
        if self.family in ("precision", "map"):
            return self._precision(found, tf.cast(gains > 0, gains.dtype))
        return tf.math.divide_no_nan(true.collect(gains * values), true.collect(gains))

    def _precision(self, found: Losses, is_label: tf.Tensor) -> tf.Tensor:
        """Returns each row's precision, or its average precision, in the first K places."""
        true, rank = found.true, tf.where(found.rank < self.places, found.rank, self.places)
        labels_before = true.places(-rank)
        if found.draws and true.gains is None:  # NCE ranks each label among the negatives alone.
            rank += labels_before
        rank = tf.maximum(rank, labels_before)
        hits = is_label * self._worth(rank)
        if self.family == "precision":
            return true.collect(hits) / self.places
        most_hits = tf.minimum(true.collect(is_label), self.places)
        return tf.math.divide_no_nan(
            true.collect(hits * (labels_before + 1) / (rank + 1)), most_hits
        )

    def sums(self, found: Losses) -> tf.Tensor:
        """Returns the weighted sum of these rows' values, and the sum of the weights."""
        if not self.places and found.plain_loss is None:
            raise ValueError(
                'The metric "perplexity" needs a softmax, but this head has no softmax.'
            )
        self._warn_of_small_sample(found.draws)
        true, dtype = found.true, found.loss.dtype
        values = self._worth(found.rank) if self.places else found.plain_loss
        one_in_each_row = true.rows is None and true.ids.shape[1] == 1
        weights = tf.cast(true.counted if one_in_each_row else true.present[:, 0], dtype)
        by_rows = true.gains is not None or self.family in ("precision", "map")
        by_rows |= true.rows is not None and self.family in ("ndcg", "mrr")
        if by_rows:
            gains = weights if true.gains is None else weights * tf.cast(true.gains, dtype)
            values = self._of_rows(found, values, gains)
            weights = tf.cast(true.collect(gains) > 0, dtype)
        if self.weighted and true.weights is not None:
            weights *= true.weights if by_rows else true.spread(true.weights)
        return tf.stop_gradient(tf.reduce_sum([values * weights, weights], 1))

    def _warn_of_small_sample(self, draws: int | None) -> None:
        """Warns if the sample is so small that almost any label would be among its best K."""
        if self.family and draws and 10 * self.places > draws and not self._warned:
            self._warned = True
            warnings.warn(
                f"{self.name} will rank each label among only {draws} sampled classes, and so look "
                "far too good. Judge by exact validation: pass `validation_data`, with "
                '`evaluation="exact"`.',
                stacklevel=2,
            )

    def add(self, sums: tf.Tensor) -> None:
        self.total.assign_add(tf.cast(sums[0], self.dtype))
        self.count.assign_add(tf.cast(sums[1], self.dtype))

    def result(self) -> tf.Tensor:
        return super().result() if self.places else tf.exp(super().result())


def depth_of(metrics: Iterable[HeadMetric]) -> int:
    """Returns the largest K of the metrics: how many top places they look at."""
    return max((metric.places for metric in metrics), default=0)
