"""The head for tagging: a yes or a no for each class."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from keras_layers import replicas
from keras_layers._types import Initializer, Labels
from keras_layers.heads import _negatives, _ranks
from keras_layers.heads._batch import Batch, Losses
from keras_layers.heads._head import Head
from keras_layers.heads._noise_head import MAX_NEGATIVES, Noise, NoiseHead
from keras_layers.heads._tables import class_weights
from keras_layers.inputs import NO_CLASS, Setting, optional, passes_arguments_to
from tf_ops import parts

_MOST_WEIGHT = 1 + 1e-6  # Two weights of one label may add up to 1 with a rounding error.


@keras.saving.register_keras_serializable("manyclass")
@passes_arguments_to(Head)
class LinearSigmoid(NoiseHead):
    """A head for tagging, where a row has any number of labels and each class is a yes or a no.

    A class's score is `z = dot(embedding, table[c]) + bias[c]`, and `sigmoid(z)` learns the
    probability of that class. `head([embeddings, labels])` gives a loss for each row. The loss is
    the binary cross entropy, summed over all classes, with the row's labels as the positives.
    Outside training it is always exact. See docs/tagging.md.

    - `labels` holds ids `[...]`, ids `[..., T]` padded with `ignore_index`, ragged ids, or a
      `tf.SparseTensor` `[B, C]` that is nonzero at the labels. A label that is listed twice counts
      once. Dense multi-hot rows are refused.
    - `"label_weights"` are soft labels, from 0 to 1. The weights of a repeated label add up. A
      weight above 1 is treated like a label out of range.
    - A row has no labels if it is an empty ragged or sparse row, or if its weights are all 0. All
      classes are its negatives. It counts in the loss, but in no metric. A row with only padding is
      ignored.
    - The head has every metric but `"perplexity"`. With several labels, `"accuracy"` is
      `"recall@1"`, so prefer `"precision@K"`.

    Args:
        num_classes: The number of classes.
        num_samples: With None, training scores every class, in the bounded memory of
            `tf_ops.linear_cross_entropy`. `"negatives"` then change nothing. On the CPU in float32,
            with up to 2^24 classes that are not sharded, a step takes three matrix products.

            With a number, at most 2^24, the batch shares that many draws with replacement. Training
            scores only a row's labels, its `"negatives"` and the distinct drawn classes. A drawn
            class's loss is divided by its chance of being drawn,
            `1 - (1 - noise.prob(c))^num_samples`. So the loss and its gradients estimate the exact
            ones without bias, if `noise` can draw every class.
        noise: A `NoiseDistribution`, or anything that it takes as `weights`. A class that is never
            drawn is never a negative in a sampled step.
        use_bias: Whether each class has a bias.
        bias_initializer: A Keras initializer. By default the bias starts at `log(noise.prob(c))`,
            so a new head expects about one label in a row.
        **kwargs: The other arguments of `Head`: `sharded`, `storage`, `on_host`, `ignore_index`,
            `seed`, `table_initializer`, `embedding_dim`, `tie_to` and those of any layer.

    Raises:
        ValueError: If `num_samples` is not positive, or `noise` has another number of classes.
        TypeError: If a subclass overrides `negatives` or `sampled_loss`, which this head never
            calls.

    Examples:
        >>> import keras_layers, tensorflow as tf
        >>> head = keras_layers.LinearSigmoid(4, use_bias=False, table_initializer="zeros")
        >>> head([tf.ones([2, 16]), [[1, 3], []]]).numpy().round(3)
        array([2.773, 2.773], dtype=float32)
    """

    num_samples = Setting(optional(parts.as_int), 1, MAX_NEGATIVES)

    _probabilities = "sigmoid"

    def __init__(
        self,
        num_classes: int,
        num_samples: int | None = None,
        *,
        noise: Noise = "uniform",
        use_bias: bool = True,
        bias_initializer: Initializer | None = None,
        **kwargs: Any,
    ) -> None:
        self._refuse_overrides(Head, ["negatives", "sampled_loss"], "LinearSigmoid")
        self.num_samples = num_samples
        super().__init__(num_classes, noise, bias_initializer, use_bias=use_bias, **kwargs)

    def _true_classes(self, labels: Labels, rows: tf.Tensor) -> parts.TrueClasses:
        return self._several_classes(labels, rows)

    def _losses_of(self, batch: Batch) -> Losses:
        read = _once_each if batch.true.gains is None else _with_soft_labels
        batch = dataclasses.replace(
            batch, true=read(batch.true, self.num_classes, self._loss_dtype)
        )
        if batch.sampled and self.num_samples:
            return super()._losses_of(batch)
        self._check_exact_training(batch)
        batch = batch.without_padding()
        true, scores = batch.true, self._scores(batch.inputs)
        if self._shards.split:
            loss, best = self._over_shards(scores, true)
        else:
            loss, best = self._over_table(scores, true, batch.fused_update)
        if batch.exclude or (batch.depth or 0) > 1:
            rank = _ranks.among_all(batch, scores, class_weights(self))
        else:  # The metrics ask only whether a label comes first.
            first = tf.equal(true.ids[:, 0], true.spread(best)) & ~true.spread(tf.math.is_nan(loss))
            rank = tf.cast(~first, loss.dtype)
        return Losses(_negatives.of_usable_rows(true, self.num_classes, loss), None, rank, true)

    def _over_table(
        self, scores: parts.Scores, true: parts.TrueClasses, fused_update: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each row's loss and its best class."""
        labels = parts.SigmoidLabels(*true.keyed(self.num_classes))
        if fused_update and (tile := scores.of_all_if_cheaper()) is not None:
            return parts.sigmoid_losses(tile, labels)[:2]
        weights = tf.cast(true.counted, self._loss_dtype) if true.weights is None else true.weights
        classes = 0, self.num_classes, self.num_classes
        return parts.linear_sigmoid_losses(scores, labels, classes, weights)[:2]

    def _over_shards(
        self, scores: parts.Scores, true: parts.TrueClasses
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Each shard scores the global batch, and sends back three numbers for each row."""
        shards = self._shards
        shards.check_replicas()
        by_row, by_line = replicas.layouts(true.num_rows, tf.size(true.ids))
        lines = true.ids, true.line_rows + tf.cast(by_row.first, tf.int64), true.gains
        inputs, ids, rows, gains = replicas.gather(
            [(by_row, scores.inputs[0]), *((by_line, x) for x in lines)]
        )
        every = dataclasses.replace(true, ids=ids, rows=rows, gains=tf.stop_gradient(gains))
        if shards.interleaved:
            places = shards.places(ids, true.ignore_index)
            every = dataclasses.replace(every, ids=places, ignore_index=-1)
        labels = parts.SigmoidLabels(*every.keyed(self.num_classes))
        classes = *shards.span(shards.own), self.num_classes
        found = parts.linear_sigmoid_losses(scores.with_inputs([inputs]), labels, classes)
        if shards.interleaved:
            found = found._replace(best=shards.ids_of_places(found.best))
        stacked = replicas.stack(tf.stack([tf.cast(x, tf.float64) for x in found], 1))
        losses, best, best_scores = tf.unstack(stacked, 3, 2)
        loss = tf.cast(parts.sum_along(losses, 0), self._loss_dtype)
        beaten = best_scores < tf.reduce_max(best_scores, 0)
        best = tf.reduce_min(tf.where(beaten, tf.constant(self.num_classes, tf.float64), best), 0)
        return by_row.own(loss), by_row.own(tf.cast(best, tf.int64))

    def _sampled_losses(self, batch: Batch, seed: tf.Tensor) -> Losses:
        """Computes the sampled estimate of the loss.

        A row's labels and given negatives add what they add to the exact loss. Every other drawn
        class adds its exact loss, divided by its chance of being drawn.
        """
        true, classes, dtype = batch.true, self.num_classes, self._loss_dtype
        given = batch.negatives and _once_each(batch.negatives, classes, dtype)
        batch = dataclasses.replace(batch, negatives=given)
        drawn, weights = self._distinct_draws(seed)
        known = _negatives.Known.of(batch, classes)
        scored = self._scored(batch, known, tf.where(drawn < 0, drawn[:1], drawn))

        hits = (true.joined(given) if given else true).keys_among(drawn)
        left_out = parts.SigmoidLabels(hits, -tf.ones_like(hits, dtype))
        loss = parts.sigmoid_losses(scored.negative_scores, left_out, weights).loss
        loss += _losses_of_lines(true, scored.true_scores, true.gains)
        if given:
            loss += _losses_of_lines(given, scored.given_scores, tf.zeros_like(given.gains))
        scored = scored._replace(negative_scores=_ranks.hidden(scored.negative_scores, drawn < 0))
        return self._ranked(loss, batch, scored)._replace(plain_loss=None, draws=self.num_samples)

    def _distinct_draws(self, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the drawn classes in ascending order, and 1 over each one's chance to be drawn.

        Where shapes must be fixed, the classes are padded with -1, which has weight 0.
        """
        draws = self.noise.sample([self.num_samples], seed)
        nothing = tf.zeros([self.num_samples, 0])
        drawn = parts.sum_rows(tf.IndexedSlices(nothing, draws), self.num_classes).indices
        if parts.host_sees_values():
            drawn = tf.boolean_mask(drawn, drawn >= 0)
        share = tf.exp(parts.log_expected_count(self.noise, tf.maximum(drawn, 0), 1, tf.float64))
        chance = -tf.math.expm1(self.num_samples * tf.math.log1p(-tf.minimum(share, 1 - 1e-15)))
        return drawn, tf.cast(tf.cast(drawn >= 0, tf.float64) / chance, self._loss_dtype)


def _losses_of_lines(lines: parts.TrueClasses, scores: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Sums each row's losses, given a score and a target for each (row, class) pair."""
    keys = tf.cast(tf.range(tf.size(scores)), tf.int64)
    targets = tf.where(lines.present[:, 0], targets, -tf.ones_like(targets))
    labels = parts.SigmoidLabels(keys, targets)
    return lines.collect(parts.sigmoid_losses(scores[:, None], labels).loss)


def _once_each(listed: parts.TrueClasses, num_classes: int, dtype: tf.DType) -> parts.TrueClasses:
    """Returns the distinct classes of each row, each of weight 1."""
    lines = listed.one_by_one()
    # `faults` is 0 for a valid label, and NaN otherwise. The check must come before the labels are
    # merged, so that its error names the id that the caller passed.
    faults = parts.check_labels(lines.ids[:, 0], num_classes, lines.ignore_index)
    lines = lines.with_gains(tf.cast(tf.not_equal(faults, 1), dtype), num_classes)
    return dataclasses.replace(lines, gains=tf.minimum(lines.gains, 1))


def _with_soft_labels(
    true: parts.TrueClasses, num_classes: int, dtype: tf.DType
) -> parts.TrueClasses:
    """Refuses a weight outside [0, 1]. On a GPU or under XLA, marks its label as out of range."""
    gains = tf.cast(true.gains, dtype)
    is_class = true.present[:, 0] & parts.in_range(true.ids[:, 0], num_classes)
    fine = ((gains >= 0) & (gains <= _MOST_WEIGHT)) | ~is_class
    message = "`label_weights` must be at most 1 for each label, with its repeats added up. Got"
    fine = parts.checked(fine, fine, message, tf.reduce_max(gains))
    ids = tf.where(fine[:, None], true.ids, parts.as_int64(NO_CLASS))
    gains = tf.where(fine, tf.minimum(gains, 1), tf.ones_like(gains))
    return dataclasses.replace(true, ids=ids, gains=gains)
