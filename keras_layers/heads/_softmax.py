"""A softmax over all classes or over a sample of them, wherever their rows lie.

Each replica reduces its scores to a few statistics of each row. Where the table is sharded, it
first gathers the global batch, and the shards' statistics merge. A margin with a formula of its own
works on the statistics, of the global batch. A row with several labels is reduced once, for the
best of them, and the statistics of the others follow from that.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_layers import losses, replicas
from keras_layers.heads import _ranks
from keras_layers.heads._batch import Batch, Losses
from keras_layers.tables import Shards
from tf_ops import parts


@dataclasses.dataclass(frozen=True)
class Sample:
    """The batch's classes and random others, this share of each shard's in all."""

    rate: float
    seed: tf.Tensor

    def sizes(self, shards: Shards) -> list[int]:
        return [max(losses.ceil_share(self.rate, size), min(size, 1)) for size in shards.sizes]


def softmax_losses(
    batch: Batch,
    scores_of: Callable[[list[tf.Tensor]], parts.Scores],
    shards: Shards,
    softmax: parts.Softmax,
    sample: Sample | None = None,
    margin: losses.Margin | None = None,
) -> Losses:
    true = batch.true.one_by_one()
    inputs, labels, several = batch.inputs, true.ids[:, 0], true.rows is not None
    if not (several or shards.split or sample or margin or softmax.margins):
        found = parts.linear_losses(scores_of(inputs), labels, softmax, true.weights, batch.ranked)
        return Losses(*found, true)

    shards.check_replicas()
    is_global = bool(shards.split or margin)  # From the statistics on.
    stays_global = is_global and batch.for_mean and not several and batch.ranks_plainly
    weights, lines = true.weights if stays_global else None, true
    layout: Any = replicas.Layout.of(tf.size(labels)) if is_global or sample else None
    if shards.split and several:
        inputs, lines = (
            replicas.Layout.of(true.num_rows).gather(*inputs),
            replicas.global_lines(true),
        )
        labels = lines.ids[:, 0]
    elif shards.split:
        *inputs, labels, weights = layout.gather(*inputs, labels, weights)
        lines = parts.TrueClasses.of(labels, shards.rows, true.ignore_index)
    scores = scores_of(inputs)
    own = _Labels.of(lines, scores, shards, softmax, batch.ranked)
    if sample:
        stats, rank, drawn = _sampled_stats(batch, scores, own, shards, softmax, sample, layout)
    else:
        classes, rank = (*shards.span(shards.own), shards.rows), None
        best, level = own.of_rows(labels, true.ignore_index), own.level_of_rows()
        stats = parts.chunked_stats(scores, best, softmax, classes, level)
    if shards.split:
        stats = parts.merged(replicas.stack(stats, stays_global))
    if several:
        changes = lines.present[:, 0] & tf.not_equal(labels, lines.spread(own.of_rows(labels, -1)))
        stats = softmax.relabelled(lines.spread(stats), own.scores, changes)
    norms = margin and lines.spread(parts.norms_of(inputs[0]))
    if margin and not shards.split:
        stats, norms, labels, weights = layout.gather(
            stats, norms, labels, weights, alike=stays_global
        )

    found = softmax.finish(stats[None], labels, shards.rows)
    counted = tf.not_equal(labels, softmax.ignore_index)
    usable = counted & parts.in_range(labels, shards.rows)
    if margin:
        with replicas.after_all(found.loss):  # A bad label must not move the margin's state.
            stats = losses.with_margin(margin, stats, labels, norms, usable, batch.training)
    if sample and softmax.smoothing:
        found = found._replace(loss=_smoothed(softmax, stats, usable, drawn, found.loss))
    elif margin:
        found = found._replace(loss=softmax.finish(stats[None], labels, shards.rows).loss)
    if stays_global:
        true = parts.TrueClasses(
            labels[:, None], None, layout.size, true.ignore_index, counted, weights
        )
    elif is_global:
        found = parts.RowLosses(*map(layout.own, found))
    draws = sum(sample.sizes(shards)) if sample else None
    rank = found.rank if rank is None else rank
    return Losses(true.total(found.loss), found.plain_loss, rank, true, stays_global, draws)


def _smoothed(
    softmax: parts.Softmax, stats: tf.Tensor, usable: tf.Tensor, drawn: tf.Tensor, others: tf.Tensor
) -> tf.Tensor:
    """The losses with the label spread over as many classes as were `drawn`."""
    softmax = dataclasses.replace(softmax, ignore_index=-1)
    loss = softmax.finish(stats[None], tf.cast(usable, tf.int64) - 1, tf.maximum(drawn, 1)).loss
    return tf.where(usable, loss, others)


@dataclasses.dataclass(frozen=True)
class _Labels:
    """What the shard that holds each line's label finds for it."""

    lines: parts.TrueClasses
    level: Any = None  # The scores that tie with its own, if it is to be ranked.
    scores: Any = None  # Its score, if a row may have several labels...
    best: Any = None  # ...and then each row's best line.

    @classmethod
    def of(
        cls,
        lines: parts.TrueClasses,
        scores: parts.Scores,
        shards: Shards,
        softmax: parts.Softmax,
        ranked: bool,
    ) -> "_Labels":
        if lines.rows is None and not ranked:
            return cls(lines)
        usable = lines.present[:, 0] & parts.in_range(lines.ids[:, 0], shards.rows)
        own = shards.within(
            shards.own, tf.where(usable, lines.ids[:, 0], tf.constant(-1, tf.int64))
        )
        # Another label stands in, since a stock optimizer takes no id -1 in a gradient.
        stand_in = -1 if shards.split else tf.maximum(tf.reduce_max(own), 0)
        rows = scores.rows(tf.where(own >= 0, own, parts.as_int64(stand_in)), padded=True)
        scores = scores.with_inputs(list(map(lines.spread, scores.inputs)))
        found = [scores.level(rows)]
        if lines.rows is not None:
            found.append(tf.cast(scores.paired(rows), found[0].dtype))
        found = [parts.rows_or_zeros(own >= 0, x) for x in found]
        level, *paired = replicas.total(found) if shards.split else found
        if not paired:
            return cls(lines, level)
        best = lines.best_lines(softmax.logits(paired[0]), usable)
        return cls(lines, tf.stop_gradient(level), paired[0], best)

    def of_rows(self, values: tf.Tensor, otherwise: int) -> tf.Tensor:
        """Of a value for each line, that of each row's best line."""
        if self.best is None:
            return values
        spare = tf.fill([1, *values.shape[1:]], tf.constant(otherwise, values.dtype))
        return tf.gather(tf.concat([values, spare], 0), self.best)

    def level_of_rows(self) -> tf.Tensor | None:
        return None if self.level is None else self.of_rows(self.level, 0)


def _sampled_stats(
    batch: Batch,
    scores: parts.Scores,
    own: _Labels,
    shards: Shards,
    softmax: parts.Softmax,
    sample: Sample,
    layout: replicas.Layout,
) -> tuple[tf.Tensor, tf.Tensor | None, tf.Tensor]:
    """With this replica's ranks, unless those in the statistics will do, and the sample's size."""
    labels = own.lines.ids[:, 0]
    all_labels = labels if shards.split else layout.gather(labels)[0]
    sizes = shards.sizes, sample.sizes(shards)
    places, ids, counts = parts.padded_sample(
        all_labels, *sizes, shards.own, softmax.ignore_index, sample.seed
    )
    places = own.of_rows(places if shards.split else layout.own(places), parts.REMAPPED_IGNORED)
    first, size = tf.reduce_sum(counts[: shards.own]), counts[shards.own]
    drawn = tf.reduce_sum(counts)
    span = parts.span_of(first, first + size, drawn, ids if batch.ranked else None)
    softmax = dataclasses.replace(softmax, ignore_index=parts.REMAPPED_IGNORED)
    tile = scores.of_classes(ids)
    stats = softmax.stats(tile, places, span, own.level_of_rows())
    if batch.ranks_plainly:
        return stats, None, drawn

    exclude, classes = batch.exclude, ids + shards.span(shards.own)[0]
    exclude = replicas.global_lines(exclude) if exclude and shards.split else exclude
    rivals = _ranks.hidden(
        tf.cast(tile, stats.dtype), tf.cast(tf.range(tf.size(ids)), tf.int64) >= size
    )
    rivals = _ranks.without_excluded(rivals, classes, exclude, shards.rows)
    rank = _ranks.among_some(own.lines, rivals, classes, own.level)
    return stats, layout.own(replicas.total([rank])[0]) if shards.split else rank, drawn
