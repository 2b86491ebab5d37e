"""The metrics of an `EmbeddingModel`, from what its head finds anyway."""

import math
import re
import warnings
from typing import Any

import keras
import tensorflow as tf

from keras_layers import _compat, replicas
from keras_layers.heads import Losses
from keras_layers.losses import reduce_rows
from tf_ops.parts import TrueClasses

KINDS = '"accuracy", "perplexity", "recall@K", "ndcg@K" or "mrr@K"'


class HeadMetric(keras.metrics.Mean):
    """One of `KINDS`. It averages over rows, or over true classes that have no weights."""

    def __init__(self, kind: str, weighted: bool = False, prefix: str = "") -> None:
        known = isinstance(kind, str) and re.fullmatch(
            r"acc|accuracy|perplexity|(recall|ndcg|mrr)@([1-9]\d*)", kind
        )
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

    def result(self) -> tf.Tensor:
        return tf.exp(super().result()) if self.places is None else super().result()


def head_metrics(metrics: Any, weighted_metrics: Any) -> list[_compat.Monitored]:
    plain, weighted = (
        list(dict.fromkeys(keras.tree.flatten(names or [])))
        for names in (metrics, weighted_metrics)
    )
    metrics = [HeadMetric(kind) for kind in plain]
    metrics += [HeadMetric(kind, True, "weighted_" * (kind in plain)) for kind in weighted]
    return [_compat.Monitored(metric) for metric in metrics]


def depth_of(monitored: list[_compat.Monitored]) -> int:
    """How many of the first places the metrics look at."""
    return max((one.metrics[0].places or 0 for one in monitored), default=0)


def warn_of_small_samples(monitored: list[_compat.Monitored], draws: int | None) -> None:
    """Among few draws, almost any label is among the best K."""
    metrics = [one.metrics[0] for one in monitored]
    names = [m.name for m in metrics if draws and "@" in m.name and 10 * m.places > draws]
    if names:
        warnings.warn(
            f"{' and '.join(names)} will rank each label among only {draws} sampled classes, and "
            "so look far too good. Judge by exact validation: pass `validation_data`, with "
            '`evaluation="exact"`.',
            stacklevel=2,
        )


def mean_loss(found: Losses, monitored: list[_compat.Monitored]) -> tuple[tf.Tensor, tf.Tensor]:
    """This replica's share of the global mean, and how many rows count.

    The same collective gives each replica's metrics the global batch's values.
    """
    true, metrics = found.true, [one.metrics[0] for one in monitored]
    own = tf.reduce_sum(reduce_rows(found.loss, true.counted, true.weights, reduction=None))
    figures = [tf.stop_gradient(own), tf.reduce_sum(tf.cast(true.counted, own.dtype))]
    figures += [metric.sums(found) for metric in metrics]
    total, rows, *sums = figures if found.is_global else replicas.total(figures)
    for metric, pair in zip(metrics, sums, strict=True):
        metric.total.assign_add(tf.cast(pair[0], metric.dtype))
        metric.count.assign_add(tf.cast(pair[1], metric.dtype))
    share = own / replicas.count() if found.is_global else replicas.share(own, total)
    return share * tf.math.divide_no_nan(tf.ones_like(rows), rows), rows
