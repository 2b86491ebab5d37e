"""Noise-contrastive estimation as a head."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_layers import _replicas
from keras_layers._head import Losses
from keras_layers._labels import as_labels, row_marks
from keras_layers._noise_head import MAX_NEGATIVES, NoiseHead
from tf_ops._arguments import as_int, check_choice, with_shape
from tf_ops._gather_rows import Table
from tf_ops._nce_loss import ACTIVATIONS, nce_rows
from tf_ops._scores import Scores
from tf_ops._true_classes import TrueClasses


@keras.saving.register_keras_serializable("manyclass")
class NCE(NoiseHead):
    """Learns to tell each row's true classes from classes drawn from a noise distribution.

    `head([embeddings, labels])` gives a loss for each row: `nce_loss` in training, and otherwise
    the exact cross entropy of the scores `log(activation(z))`, summed over the true classes.
    `embeddings` is `[..., D]`, or a list of such, each with its own table. `labels` is `[...]`,
    `[..., T]` padded with `ignore_index`, ragged `[B, None]`, or sparse `[B, C]`.

    Args:
        num_classes: The number of classes.
        num_neg_samples: The negatives of each row, drawn with replacement.
        noise: A `NoiseDistribution`, or what one takes as `weights`. A class that it never draws
            cannot be learnt.
        activation: `"sigmoid"`, as in Paddle, or `"exp"`, as in `tf.nn.nce_loss`.
        use_bias: Whether each class has a bias.
        shared_negatives: Whether all rows get the same negatives, through a matrix product.
        remove_accidental_hits: Whether a negative that is a true class of its row costs nothing.
        **kwargs: `ignore_index`, `seed`, `table_initializer`, `embedding_dim`, `tie_to`, and those
            of any layer.

    >>> NCE(1000, 5)([tf.ones([2, 16]), [[3, 7], [4, -100]]], training=True).shape
    TensorShape([2])
    """

    _most_inputs = 16
    _sampling_skips_padding = True

    def __init__(
        self,
        num_classes: int,
        num_neg_samples: int = 10,
        *,
        noise: Any = "uniform",
        activation: str = "sigmoid",
        use_bias: bool = True,
        shared_negatives: bool = False,
        remove_accidental_hits: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes, noise, use_bias, **kwargs)
        self.num_neg_samples = as_int("num_neg_samples", num_neg_samples, 1, MAX_NEGATIVES)
        check_choice("activation", activation, ACTIVATIONS)
        self.activation, self.shared_negatives = activation, bool(shared_negatives)
        self.remove_accidental_hits = bool(remove_accidental_hits)
        self._build_at_once()

    def _true_classes(self, labels: Any, marks: tf.Tensor) -> TrueClasses:
        labels = as_labels(labels)
        if isinstance(labels, tf.Tensor):
            labels = labels if labels.shape.rank > marks.shape.rank else labels[..., None]
            marks |= with_shape("labels", row_marks(labels), marks, "a row for each embedding")
            labels = tf.reshape(labels, [tf.size(marks), labels.shape[-1] or tf.shape(labels)[-1]])
            labels = self._unless_one_hot(labels)
        true = TrueClasses.of(labels, self.num_classes, self.ignore_index)
        counted = with_shape("labels", true.counted, tf.reshape(marks, [-1]), "a row for each row")
        return dataclasses.replace(true, counted=counted)

    def _unless_one_hot(self, labels: tf.Tensor) -> tf.Tensor:
        """Rows of marks would pass for ids that name classes 0 and 1 over and over."""
        if labels.shape[1] != self.num_classes or self.num_classes < 3 or self.ignore_index == 0:
            return labels
        are_ids = tf.reduce_any((labels < 0) | (labels > 1)) | tf.equal(tf.size(labels), 0)
        message = "`labels` must be class ids or a tf.SparseTensor, got dense one-hot rows."
        with tf.control_dependencies([tf.debugging.Assert(are_ids, [message])]):
            return tf.identity(labels)

    def _scores(self, inputs: list[tf.Tensor], reader: Callable[..., Any] = Table.of) -> Scores:
        link = tf.math.log_sigmoid if self.activation == "sigmoid" else None
        return dataclasses.replace(super()._scores(inputs, reader), link=link)

    def _losses_of(
        self, inputs: list[tf.Tensor], true: TrueClasses, sampled: bool, training: bool
    ) -> Losses:
        scores = self._scores(inputs)
        if not sampled:
            return self._exact_losses(scores, true)
        positions = tf.range(self.num_neg_samples, dtype=tf.int64)
        if not self.shared_negatives:  # A row's draws follow from its place in the global batch.
            rows = _replicas.first_row(true.num_rows) + tf.range(true.num_rows)
            positions += rows[:, None] * self.num_neg_samples
        negatives = self._draw(positions, training)
        loss, own, others = nce_rows(
            dataclasses.replace(scores, link=None),
            true,
            negatives,
            self.noise,
            self.activation,
            self.remove_accidental_hits,
        )
        if scores.link:
            own, others = scores.link(own), scores.link(others)
        return self._among_sampled(loss, true, own, others, true.hits(negatives))

    def get_config(self) -> dict[str, Any]:
        names = ("num_neg_samples", "activation", "shared_negatives", "remove_accidental_hits")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}
