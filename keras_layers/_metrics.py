"""The metrics of an `EmbeddingModel`, from what its head finds anyway."""

import re
from typing import Any

import keras
import tensorflow as tf

from keras_layers import _internals, _replicas
from keras_layers._head import Outcome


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
        _internals.set_direction(self, rising=self.places is not None)

    def sums(self, outcome: Outcome) -> tf.Tensor:
        """This replica's weighted sum of the values, and the sum of the weights."""
        _, plain_loss, ahead, true = outcome.flat
        values = plain_loss if self.places is None else tf.cast(ahead < self.places, ahead.dtype)
        weights = tf.cast(true.present[:, 0], values.dtype)
        if self.weighted and outcome.weights is not None:
            weights *= true.spread(tf.reshape(outcome.weights, [-1]))
        return tf.cast(tf.reduce_sum([values * weights, weights], 1), self.dtype)

    def result(self) -> tf.Tensor:
        return tf.exp(super().result()) if self.places is None else super().result()


def head_metrics(metrics: Any, weighted_metrics: Any) -> list[_internals.Monitored]:
    plain, weighted = (
        list(dict.fromkeys(keras.tree.flatten(names or [])))
        for names in (metrics, weighted_metrics)
    )
    metrics = [HeadMetric(kind) for kind in plain]
    metrics += [HeadMetric(kind, True, "weighted_" * (kind in plain)) for kind in weighted]
    return [_internals.Monitored(metric) for metric in metrics]


def update(monitored: list[_internals.Monitored], outcome: Outcome) -> tf.Tensor:
    """Gives each replica's metrics the global batch's values. Returns how many rows count."""
    metrics = [one.metrics[0] for one in monitored]
    rows = tf.reduce_sum(tf.cast(outcome.counted, tf.float32))
    own = tf.concat([[rows], *(metric.sums(outcome) for metric in metrics)], 0)
    rows, *sums = tf.unstack(_replicas.total(own))
    for metric, total, weight in zip(metrics, sums[::2], sums[1::2], strict=True):
        metric.total.assign_add(total)
        metric.count.assign_add(weight)
    return rows
