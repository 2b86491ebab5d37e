"""Softmax over each row's true class and a shared sample of others."""

from typing import Any

import keras
import tensorflow as tf

from keras_layers import _compat, replicas, tables
from keras_layers._types import Initializer
from keras_layers.heads import _negatives, _ranks, _seeds
from keras_layers.heads._batch import Batch, Losses
from keras_layers.heads._head import Head
from keras_layers.heads._noise_head import MAX_NEGATIVES, Noise, NoiseHead
from keras_layers.inputs import Setting, optional, passes_arguments_to
from tf_ops import parts, softmax_cross_entropy


class _Draws(Setting):
    def __set__(self, holder: "SampledSoftmax", value: int) -> None:
        least = 0 if holder.in_batch else 1
        super().__set__(holder, parts.as_int(self.name, value, least, MAX_NEGATIVES))


@keras.saving.register_keras_serializable("manyclass")
@passes_arguments_to(Head)
class SampledSoftmax(NoiseHead):
    """A head that estimates the full softmax from a few negatives that all rows share.

    A class's score is `z = dot(embedding, table[c]) + bias[c]`. `head([embeddings, labels])` gives
    a loss for each row. Outside training, that is the exact cross entropy of the scores.

    In training, the softmax covers only the row's true class and the drawn classes. Each of their
    scores is corrected to `z - log(num_samples * noise.prob(c))`. A draw that equals the true class
    stays in the softmax. That makes training converge to the probabilities of the exact softmax,
    with any number of draws.

    Args:
        num_classes: The number of classes.
        num_samples: The number of draws in each step, at most 2^24. They are drawn with
            replacement. It may be 0 with `in_batch`.
        noise: A `NoiseDistribution`, or anything that it takes as `weights`. The default suits
            classes that are sorted by falling frequency.
        use_bias: Whether each class has a bias.
        bias_initializer: A Keras initializer. By default the bias starts at `log(noise.prob(c))`.
        in_batch: Whether the labels of the other rows, on all replicas, are negatives too. A
            class's correction is then the log of its expected count among the draws and the batch
            together. To estimate that count, the head saves how often it has trained on each label,
            in 8 bytes for each class.
        scale: With a number, `z` is `scale * cos(embedding, table[c]) + bias[c]`.
        **kwargs: The other arguments of `Head`: `sharded`, `storage`, `on_host`, `ignore_index`,
            `seed`, `table_initializer`, `embedding_dim`, `tie_to` and those of any layer.

    Raises:
        ValueError: If an argument is out of range, or `noise` has another number of classes.
        TypeError: If a subclass overrides `sampled_loss`, and `in_batch` is True.

    Examples:
        >>> import keras_layers, tensorflow as tf
        >>> head = keras_layers.SampledSoftmax(1000, num_samples=64)
        >>> embeddings, next_words = tf.ones([2, 5, 16]), tf.fill([2, 5], 3)
        >>> head([embeddings, next_words], training=True).shape
        TensorShape([2, 5])
    """

    in_batch = Setting(parts.as_bool, shapes_weights=True)
    num_samples = _Draws(parts.as_int)
    scale = Setting(optional(parts.as_positive))

    def __init__(
        self,
        num_classes: int,
        num_samples: int,
        *,
        noise: Noise = "log_uniform",
        use_bias: bool = True,
        bias_initializer: Initializer | None = None,
        in_batch: bool = False,
        scale: float | None = None,
        **kwargs: Any,
    ) -> None:
        self.in_batch = in_batch
        if self.in_batch:
            self._refuse_overrides(SampledSoftmax, ["sampled_loss"], "`in_batch=True`")
        self.num_samples, self.scale = num_samples, scale
        super().__init__(num_classes, noise, bias_initializer, use_bias=use_bias, **kwargs)

    def _cosine_scale(self) -> float | None:
        return self.scale

    def _add_state(self) -> None:
        super()._add_state()
        if self.in_batch:
            counts = self._new_table(
                "zeros", [self.num_classes], "float64", trainable=False, name="label_counts"
            )
            self._counts = _compat.track_weight(self, counts)
            self._seen = self.add_weight(
                (), "zeros", "float64", trainable=False, autocast=False, name="labels_seen"
            )

    def negatives(self, labels: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        return self.noise.sample([self.num_samples], seed)

    def sampled_loss(
        self,
        true_scores: tf.Tensor,
        negative_scores: tf.Tensor,
        labels: tf.Tensor,
        negatives: tf.Tensor,
    ) -> tf.Tensor:
        own, others = (
            scores - parts.log_expected_count(self.noise, ids, self.num_samples, scores.dtype)
            for scores, ids in ((true_scores, labels), (negative_scores, negatives))
        )
        return softmax_cross_entropy(tf.concat([own[:, None], others], 1), tf.zeros_like(labels))

    def _sampled_losses(self, batch: Batch, seed: tf.Tensor) -> Losses:
        if not (self.in_batch or batch.negatives):
            return super()._sampled_losses(batch, seed)
        self._refuse_overrides(SampledSoftmax, ["sampled_loss"], '`in_batch` or "negatives"')
        known, lines = _negatives.Known.of(batch, self.num_classes), batch.true
        drawn = self.negatives(known.label_of_rows, seed)
        if self.in_batch:
            scored, expected = self._with_the_batch(batch, known, drawn)
        else:
            scored = self._scored(batch, known, drawn)
            expected = [self._expected(ids) for ids in (scored.labels, drawn)]
        own, others = scored.true_scores - expected[0], scored.negative_scores - expected[1]
        if given := batch.negatives:
            others = tf.concat([others, _log_sums(given, scored.given_scores)[:, None]], 1)
        logits = tf.concat([own[:, None], lines.spread(others)], 1)
        loss = softmax_cross_entropy(logits, tf.zeros_like(scored.labels))
        return self._ranked(lines.total(loss), batch, scored)

    def _expected(self, ids: tf.Tensor, more: tf.Tensor | None = None) -> tf.Tensor:
        """Returns the log of each class's expected count, which is its draws plus `more`."""
        if not self.num_samples:
            return tf.math.log(tf.maximum(more, 1e-30))
        logs = parts.log_expected_count(self.noise, ids, self.num_samples, self._loss_dtype)
        return logs if more is None else tf.math.log(tf.exp(logs) + more)

    def _with_the_batch(
        self, batch: Batch, known: _negatives.Known, drawn: tf.Tensor
    ) -> tuple[_negatives.Scored, list[tf.Tensor]]:
        """Scores the draws and the batch's labels.

        Returns the scores, and the corrections for the true classes and for the negatives.
        """
        usable, dtype = known.labels >= 0, self._loss_dtype
        size = tf.reduce_sum(tf.cast(usable, tf.float64))
        seen = parts.local_variable(_compat.stored(self._seen))
        if batch.training:
            _seeds.refuse_recomputation("count the labels again")
            store, true = tables.store_of(self._counts), batch.true
            ids = store.shards.within(store.shards.own, known.labels)
            checked = parts.check_labels(true.ids[:, 0], self.num_classes, true.ignore_index)
            with replicas.after_all(checked):
                store.step(tf.IndexedSlices(tf.ones_like(ids, tf.float64), ids), "sgd", rate=-1.0)
                seen.assign_add(size)
        # Padding reads a class that is in use, because a lazy optimizer moves every row read.
        in_use = tf.reduce_max(tf.concat([known.labels, drawn[:1], [0]], 0))
        labels = tf.where(usable, known.labels, in_use)
        negatives = tf.concat([drawn, labels], 0)
        scored = self._scored(batch, known, negatives, notes=tables.store_of(self._counts).source())

        all_rows = tf.cast(tf.range(known.by_row.size), tf.int64)
        rows = all_rows if known.rows is None else known.rows
        absent = tf.equal(known.by_row.own(all_rows)[:, None], rows) | ~usable
        absent = tf.concat([tf.zeros([batch.true.num_rows, tf.size(drawn)], tf.bool), absent], 1)
        share = tf.cast(tf.maximum(size - 1, 1) / tf.maximum(seen, size + 1e-9), dtype)
        expected = [
            self._expected(ids, share * (counts if batch.training else tf.maximum(counts, 1)))
            for ids, counts in zip((scored.labels, negatives), scored.notes, strict=True)
        ]
        rivals = _ranks.hidden(scored.negative_scores, absent)
        return scored._replace(negative_scores=rivals), expected


def _log_sums(lines: parts.TrueClasses, scores: tf.Tensor) -> tf.Tensor:
    """Returns the logsumexp of each row's scores."""
    top = tf.math.unsorted_segment_max(tf.stop_gradient(scores), lines.line_rows, lines.num_rows)
    top = tf.maximum(top, parts.IMPOSSIBLE)
    sums = lines.collect(tf.exp(scores - lines.spread(top)))
    return top + tf.math.log(tf.where(sums > 0, sums, tf.ones_like(sums)))
