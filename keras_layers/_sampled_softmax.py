"""Softmax over each row's true class and a shared sample of others."""

import math
from typing import Any

import keras
import tensorflow as tf

from keras_layers._head import Losses
from keras_layers._noise_head import MAX_NEGATIVES, NoiseHead
from tf_ops._arguments import as_int, in_range
from tf_ops._noise_sample import log_expected_count
from tf_ops._softmax import Softmax, span_of
from tf_ops._true_classes import TrueClasses

_IGNORED = -(2**63)  # The user's `ignore_index` may be 0, the true column.


@keras.saving.register_keras_serializable("manyclass")
class SampledSoftmax(NoiseHead):
    """An estimate of the full softmax loss, from negatives that all rows share.

    `head([embeddings, labels])` gives a loss for each row: that of `tf.nn.sampled_softmax_loss`
    in training, and the exact cross entropy otherwise.

    Args:
        num_classes: The number of classes.
        num_samples: The negatives of each step, drawn with replacement.
        noise: A `NoiseDistribution`, or what one takes as `weights`. The default suits classes
            sorted by falling frequency.
        use_bias: Whether each class has a bias.
        **kwargs: `ignore_index`, `seed`, `table_initializer`, `embedding_dim`, `tie_to`, and those
            of any layer.

    >>> SampledSoftmax(1000, 64)([tf.ones([2, 5, 16]), [[3] * 5] * 2], training=True).shape
    TensorShape([2, 5])
    """

    def __init__(
        self,
        num_classes: int,
        num_samples: int,
        *,
        noise: Any = "log_uniform",
        use_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes, noise, use_bias, **kwargs)
        self.num_samples = as_int("num_samples", num_samples, 1, MAX_NEGATIVES)
        self._build_at_once()

    def _losses_of(
        self, inputs: list[tf.Tensor], true: TrueClasses, sampled: bool, training: bool
    ) -> Losses:
        scores, dtype, labels = self._scores(inputs), self._loss_dtype, true.ids[:, 0]
        if not sampled:
            return self._exact_losses(scores, true)
        negatives = self._draw(tf.range(self.num_samples, dtype=tf.int64), training)
        usable = true.counted & in_range(labels, self.num_classes)
        ids, hits = tf.where(usable, labels, negatives[0]), true.hits(negatives)
        own = tf.cast(scores.paired(scores.rows(ids)), dtype)
        others = tf.cast(scores.against(scores.rows(negatives)), dtype)

        def corrected(logits: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
            return logits - log_expected_count(self.noise, ids, self.num_samples, dtype)

        kept = tf.where(hits, tf.constant(-math.inf, dtype), corrected(others, negatives))
        logits = tf.concat([corrected(own, ids)[:, None], kept], 1)
        # The true class is column 0. A bad label stays, for the kernel to report.
        columns = tf.where(usable, tf.zeros_like(labels), labels)
        columns = tf.where(true.counted, columns, tf.constant(_IGNORED, tf.int64))
        span = span_of(0, self.num_samples + 1, self.num_classes)
        loss = Softmax(_IGNORED).losses(logits, columns, span).loss
        return self._among_sampled(loss, true, own, others, hits)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_samples": self.num_samples}
