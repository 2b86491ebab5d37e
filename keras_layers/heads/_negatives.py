"""Scores each row's true classes and its negatives, on a mirrored or a sharded table.

`_batch.py` defines the terms "row" and "line".
"""

from typing import NamedTuple

import tensorflow as tf

from keras_layers import inputs, replicas
from keras_layers.heads import _ranks
from keras_layers.heads._batch import Batch, Losses
from keras_layers.tables import Shards
from tf_ops import parts


class Known(NamedTuple):
    """The labels and given negatives of the global batch. Padding and invalid ids become -1."""

    by_row: replicas.Layout
    by_line: replicas.Layout
    by_negative: replicas.Layout
    labels: tf.Tensor  # The label of each line of `true.one_by_one()`.
    rows: tf.Tensor = None  # For weighted labels: the row of each line.
    heaviest: tf.Tensor = None  # For weighted labels: each row's label with the largest weight.
    negatives: tf.Tensor = None  # The class of each line of `batch.negatives`.

    @classmethod
    def of(cls, batch: Batch, num_classes: int) -> "Known":
        def classes(lines: parts.TrueClasses) -> tf.Tensor:
            usable = lines.present & parts.in_range(lines.ids, num_classes)
            return tf.where(usable, lines.ids, tf.constant(-1, tf.int64))[:, 0]

        true, given = batch.true.one_by_one(), batch.negatives
        layouts = replicas.layouts(true.num_rows, tf.size(true.ids), tf.size((given or true).ids))
        by_row, by_line, by_negative = layouts
        own = {"labels": (by_line, labels := classes(true))}
        if true.gains is not None:
            best = true.best_lines(true.gains, labels >= 0)
            own["rows"] = by_line, true.line_rows + tf.cast(by_row.first, tf.int64)
            own["heaviest"] = by_row, tf.gather(tf.concat([labels, [-1]], 0), best)
        if given:
            own["negatives"] = by_negative, classes(given)
        found = dict(zip(own, replicas.gather(list(own.values())), strict=True))
        return cls(by_row, by_line, by_negative, **found)

    @property
    def label_of_rows(self) -> tf.Tensor:
        return self.labels if self.heaviest is None else self.heaviest


class Scored(NamedTuple):
    """The scores of this replica's rows, in the loss's dtype."""

    true_scores: tf.Tensor  # For each line of `true.one_by_one()`.
    negative_scores: tf.Tensor  # `[B, K]`
    labels: tf.Tensor  # Each line's label. Padding and invalid ids are replaced by a negative's id.
    negatives: tf.Tensor  # `[K]` or `[B, K]`
    level: tf.Tensor  # For each line: the lowest and the highest score that tie with the label's.
    given_scores: tf.Tensor = None  # For each line of `batch.negatives`; `IMPOSSIBLE` for padding.
    # The values of `score`'s `notes` for the labels, and for the negatives.
    notes: tf.Tensor = None

    def by_lines(self, lines: parts.TrueClasses) -> tuple[tf.Tensor, ...]:
        """Returns the arguments of `Head.sampled_loss`, with one row for each line."""
        ids = self.negatives if self.negatives.shape.rank == 1 else lines.spread(self.negatives)
        return self.true_scores, lines.spread(self.negative_scores), self.labels, ids


def score(
    batch: Batch,
    known: Known,
    negatives: tf.Tensor,
    scores: parts.Scores,
    shards: Shards,
    notes: parts.RowSource | None = None,
) -> Scored:
    """Scores this replica's rows against their labels and their negatives.

    `negatives` holds ids `[K]` that all rows share, or ids `[B, K]` for the global batch. `notes`
    holds one number for each class, which is fetched together with the class's row of the table.
    """
    true, dtype = batch.true.one_by_one(), parts.wide(scores.dtype)
    negatives = inputs.as_labels(negatives, "negatives")
    if negatives.shape.rank not in (1, 2) or negatives.shape[-1] == 0:
        raise ValueError(f"`negatives` must give ids [K] or [B, K], got shape {negatives.shape}.")
    shared = negatives.shape.rank == 1
    if not shared:
        rows = tf.zeros([known.by_row.size], tf.bool)
        with tf.control_dependencies(
            [parts.with_shape("negatives", inputs.rows_of(negatives), rows, "a row for each label")]
        ):
            negatives = tf.identity(negatives)

    def usable(ids: tf.Tensor) -> tf.Tensor:
        """Replaces -1 by a negative's id, so that padding adds no new row to the gradient."""
        return tf.where(ids >= 0, ids, tf.reduce_sum(tf.reshape(negatives, [-1])[:1]))

    def notes_of(ids: tf.Tensor, padded: bool) -> list[tf.Tensor]:
        return [tf.stop_gradient(notes.gather(ids, dtype, padded=padded))] if notes else []

    def read(ids: tf.Tensor, padded: bool) -> list[tf.Tensor]:
        return [*scores.rows(ids, padded), *notes_of(ids, padded)]

    def of_lines(lines: parts.TrueClasses) -> parts.Scores:
        return scores.with_inputs([lines.spread(x) for x in scores.inputs])

    labels, given = usable(known.labels), batch.negatives
    in_place = shared and not shards.split  # Then the product reads the negatives' rows itself.
    wanted: dict[str, tuple[tf.Tensor, replicas.Layout | None]] = {}
    wanted["labels"] = labels, known.by_line
    if not in_place:
        wanted["negatives"] = negatives, None if shared else known.by_row
    if given:
        wanted["given"] = usable(known.negatives), known.by_negative
    found = dict(zip(wanted, shards.fetch(read, list(wanted.values())), strict=True))
    if in_place:
        found["negatives"] = notes_of(negatives, False)
    noted = {name: tf.stop_gradient(rows.pop()) for name, rows in found.items() if notes}

    given_scores = None
    if given:
        given_scores = tf.cast(of_lines(given).paired(found["given"]), dtype)
        given_scores = _ranks.hidden(given_scores, ~given.present[:, 0])
    by_lines = of_lines(true)
    true_scores = by_lines.paired(found["labels"])
    if in_place:
        negative_scores = scores.of_classes(negatives)
    else:
        negative_scores = (scores.against if shared else scores.paired)(found["negatives"])
    return Scored(
        tf.cast(true_scores, dtype),
        tf.cast(negative_scores, dtype),
        known.by_line.own(labels),
        negatives if shared else known.by_row.own(negatives),
        by_lines.level(found["labels"]),
        given_scores,
        [noted["labels"], noted["negatives"]] if notes else None,
    )


def of_usable_rows(true: parts.TrueClasses, num_classes: int, loss: tf.Tensor) -> tf.Tensor:
    """Sets the loss of ignored rows to 0, and checks the labels.

    An invalid label raises on the CPU. On a GPU or under XLA, its row gets a NaN loss and no
    gradient.
    """
    lines = true.one_by_one()
    faults = lines.collect(parts.check_labels(lines.ids[:, 0], num_classes, true.ignore_index))
    return tf.where(true.counted & tf.equal(faults, 0), loss, tf.cast(faults, loss.dtype))


def ranked(loss: tf.Tensor, batch: Batch, scored: Scored, num_classes: int) -> Losses:
    """Ranks each label among its row's negatives, leaving out negatives that are labels too."""
    lines, negatives = batch.true.one_by_one(), scored.negatives
    hits = batch.true.hits(negatives, num_classes)
    rivals = others = _ranks.hidden(tf.stop_gradient(scored.negative_scores), hits)
    own = tf.stop_gradient(tf.reshape(scored.true_scores, [-1, 1]))
    if lines.rows is not None:  # Sum each row's negatives once, not once for each label.
        others = lines.spread(tf.reduce_logsumexp(rivals, 1, keepdims=True))
    columns = tf.cast(lines.present[:, 0], tf.int64) - 1
    found = parts.Softmax(-1).losses(tf.concat([own, others], 1), columns)
    rivals = _ranks.without_excluded(rivals, negatives, batch.exclude, num_classes)
    ids = negatives
    if lines.rows is not None:
        rivals, ids = _ranks.leaders(rivals, negatives, batch.depth or 0)
    rank = _ranks.among_some(lines, rivals, ids, tf.stop_gradient(scored.level))
    if lines.gains is not None:  # Weighted labels also compete with each other for places.
        rank += lines.places(own[:, 0])
    return Losses(loss, found.plain_loss, rank, lines, draws=negatives.shape[-1])
