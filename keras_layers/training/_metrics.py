"""The metrics of an `EmbeddingModel`, from what its head finds anyway."""

import re
import warnings
from typing import Any

import keras
import tensorflow as tf

from keras_layers import _compat, replicas
from keras_layers.heads import Losses
from keras_layers.losses import reduce_rows


class HeadMetric(keras.metrics.Mean):
    """`"accuracy"`, `"recall@K"` or `"perplexity"`, over the true classes that count."""

    def __init__(self, kind: str, weighted: bool = False, prefix: str = "") -> None:
        known = isinstance(kind, str) and re.fullmatch(
            r"acc|accuracy|perplexity|recall@([1-9]\d*)", kind
        )
        if not known:
            raise ValueError(
                f'`metrics` must hold "accuracy", "perplexity" or "recall@K", got {kind!r}.'
            )
        super().__init__(name=prefix + kind.replace("@", "_at_"), dtype="float32")
        self.name, self.weighted = prefix + kind, weighted  # No variable's name may hold an @.
        self.places = None if kind == "perplexity" else int(known[1] or 1)
        _compat.set_direction(self, rising=self.places is not None)

    def sums(self, found: Losses) -> tf.Tensor:
        """The weighted sum of the values of these rows, and the sum of the weights."""
        true, dtype = found.true, found.loss.dtype
        values = (
            found.plain_loss if self.places is None else tf.cast(found.rank < self.places, dtype)
        )
        weights = tf.cast(true.present[:, 0], dtype)
        if self.weighted and true.weights is not None:
            weights *= true.spread(true.weights)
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
