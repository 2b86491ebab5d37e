"""The scores of each row's true classes and of its negatives, wherever their rows lie."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from keras_layers import inputs, replicas
from keras_layers.heads._batch import Batch, Losses
from keras_layers.tables import Shards
from tf_ops import parts


class Scored(NamedTuple):
    """For this replica. The scores have the loss's type."""

    true_scores: tf.Tensor  # For each line of `true.one_by_one()`.
    negative_scores: tf.Tensor  # `[B, K]`
    labels: tf.Tensor  # For each line, with a negative in place of one that is no class.
    negatives: tf.Tensor  # `[K]` or `[B, K]`
    level: tf.Tensor  # For each line, the ends of the range of scores that tie with its own.


def score(
    batch: Batch,
    scores: parts.Scores,
    shards: Shards,
    negatives_of: Callable[[tf.Tensor, tf.Tensor], tf.Tensor],
) -> Scored:
    """`negatives_of` takes the global batch's labels, -1 where there is none, and its size."""
    true, dtype = batch.true.one_by_one(), parts.wide(scores.dtype)
    by_row, by_line = replicas.layouts(true.num_rows, tf.size(true.ids))
    (labels,) = by_line.gather(true.ids[:, 0])
    usable = tf.not_equal(labels, true.ignore_index) & parts.in_range(labels, shards.rows)
    given = tf.where(usable, labels, tf.constant(-1, tf.int64))
    negatives = inputs.as_labels(negatives_of(given, by_row.size), "negatives")
    if negatives.shape.rank not in (1, 2) or negatives.shape[-1] == 0:
        raise ValueError(f"`negatives` must give ids [K] or [B, K], got shape {negatives.shape}.")
    shared = negatives.shape.rank == 1
    if not shared:
        rows = tf.zeros([by_row.size], tf.bool)
        with tf.control_dependencies(
            [parts.with_shape("negatives", inputs.rows_of(negatives), rows, "a row for each label")]
        ):
            negatives = tf.identity(negatives)
    # A negative stands in, so that the gradient names no row that it would not name anyway.
    labels = tf.where(usable, labels, tf.reduce_sum(tf.reshape(negatives, [-1])[:1]))
    wanted = [(labels, by_line), (negatives, None if shared else by_row)]
    of_labels, of_negatives = shards.fetch(scores.rows, wanted)
    by_lines = scores.with_inputs([true.spread(x) for x in scores.inputs])
    return Scored(
        tf.cast(by_lines.paired(of_labels), dtype),
        tf.cast((scores.against if shared else scores.paired)(of_negatives), dtype),
        by_line.own(labels),
        negatives if shared else by_row.own(negatives),
        by_lines.level(of_labels),
    )


def of_usable_rows(true: parts.TrueClasses, num_classes: int, loss: tf.Tensor) -> tf.Tensor:
    """An ignored row costs 0. A bad label raises, or else costs NaN, with no gradient."""
    lines = true.one_by_one()
    faults = lines.collect(parts.check_labels(lines.ids[:, 0], num_classes, true.ignore_index))
    return tf.where(true.counted & tf.equal(faults, 0), loss, tf.cast(faults, loss.dtype))


def ranked(loss: tf.Tensor, true: parts.TrueClasses, scored: Scored) -> Losses:
    """Ranks each true class among its row's negatives, but for those that are true as well."""
    lines, negatives = true.one_by_one(), scored.negatives
    rivals = tf.where(
        true.hits(negatives), tf.constant(parts.IMPOSSIBLE, loss.dtype), scored.negative_scores
    )
    rivals, own = tf.stop_gradient(lines.spread(rivals)), tf.reshape(scored.true_scores, [-1, 1])
    lower = (negatives if negatives.shape.rank == 1 else lines.spread(negatives)) < lines.ids
    ahead = (rivals > scored.level[:, 1:]) | (lower & (rivals >= scored.level[:, :1]))
    unknown = tf.where(tf.math.is_nan(own[:, 0]), own[:, 0], tf.zeros([], own.dtype))
    rank = tf.reduce_sum(tf.cast(ahead, loss.dtype), 1) + tf.stop_gradient(unknown)
    columns = tf.cast(lines.present[:, 0], tf.int64) - 1
    found = parts.Softmax(-1).losses(tf.concat([tf.stop_gradient(own), rivals], 1), columns)
    return Losses(loss, found.plain_loss, rank, lines, draws=negatives.shape[-1])
