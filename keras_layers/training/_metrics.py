"""The mean loss and the metrics of an `EmbeddingModel`, over all replicas."""

from typing import Any

import keras
import tensorflow as tf

from keras_layers import _compat, replicas
from keras_layers.heads import HeadMetric, Losses
from keras_layers.losses import reduce_rows


def head_metrics(metrics: Any, weighted_metrics: Any) -> list[_compat.Monitored]:
    plain, weighted = (
        list(dict.fromkeys(keras.tree.flatten(names or [])))
        for names in (metrics, weighted_metrics)
    )
    metrics = [HeadMetric(kind) for kind in plain]
    metrics += [HeadMetric(kind, True, "weighted_" * (kind in plain)) for kind in weighted]
    return [_compat.Monitored(metric) for metric in metrics]


def mean_loss(found: Losses, metrics: list[HeadMetric]) -> tuple[tf.Tensor, tf.Tensor]:
    """This replica's share of the global mean, and how many rows count.

    The same collective gives each replica's metrics the global batch's values.
    """
    true = found.true
    own = tf.reduce_sum(reduce_rows(found.loss, true.counted, true.weights, reduction=None))
    figures = [tf.stop_gradient(own), tf.reduce_sum(tf.cast(true.counted, own.dtype))]
    figures += [metric.sums(found) for metric in metrics]
    total, rows, *sums = figures if found.is_global else replicas.total(figures)
    for metric, pair in zip(metrics, sums, strict=True):
        metric.add(pair)
    share = own / replicas.count() if found.is_global else replicas.share(own, total)
    return share * tf.math.divide_no_nan(tf.ones_like(rows), rows), rows
