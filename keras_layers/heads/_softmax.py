"""A softmax over all classes or over a sample of classes, on a mirrored or a sharded table.

Each replica reduces its scores to a few statistics for each row. The placement (`_placements.py`)
merges the statistics of all shards. A `Margin` that the kernels cannot compute then changes the
statistics of the global batch. A row with several labels is reduced once, for its best label, and
the other labels' statistics are derived from that result.

`_batch.py` defines the terms "row" and "line".
"""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from keras_layers import losses, replicas
from keras_layers.heads import _neighbours, _ranks
from keras_layers.heads._batch import Batch, Losses
from keras_layers.heads._placements import Mirrored, placement_of
from keras_layers.heads._sample import Drawn, Group, Sample, draw, weighted_groups
from keras_layers.tables import Shards
from tf_ops import parts


def softmax_losses(
    batch: Batch,
    scores_of: Callable[[list[tf.Tensor]], parts.Scores],
    shards: Shards,
    softmax: parts.Softmax,
    sample: Sample | None = None,
    margin: losses.Margin | None = None,
) -> Losses:
    true = batch.true.one_by_one()
    place, several = placement_of(shards, true), true.rows is not None
    # Whether the statistics will cover the global batch.
    is_global = bool(place.scores_all_rows or margin)
    if not (several or is_global):
        simple = _in_one_part(batch, scores_of, place, softmax, sample)
        if simple is not None:
            return simple

    # If every replica goes on to compute the same global mean, the gradient needs no collective.
    stays_global = is_global and batch.for_mean and not several and batch.ranks_plainly
    inputs, lines, weights = place.rows_to_score(
        batch.inputs, true.weights if stays_global else None
    )
    scores, labels = scores_of(inputs), lines.ids[:, 0]
    if sample:
        drawn = draw(
            sample, place.to_global(labels)[0], batch.negatives, place, softmax.ignore_index
        )
        own = _LabelScores.of(lines, scores, place, softmax, batch.ranked, drawn.whole.ids[:1])
        stats, rank = _sampled_stats(batch, scores, own, place, softmax, sample, drawn)
    else:
        own = _LabelScores.of(lines, scores, place, softmax, batch.ranked, tf.zeros(1, tf.int64))
        classes, rank = (*shards.span(shards.own), shards.rows), None
        best = own.of_rows(labels, true.ignore_index)
        by_place = softmax
        if shards.interleaved:
            best = shards.places(best, true.ignore_index)
            by_place = dataclasses.replace(softmax, ignore_index=-1)
        stats = parts.chunked_stats(scores, best, by_place, classes, own.level_of_rows())
    stats = place.merged(stats, stays_global)
    if several:
        changes = lines.present[:, 0] & tf.not_equal(labels, lines.spread(own.of_rows(labels, -1)))
        stats = softmax.relabelled(lines.spread(stats), own.scores, changes)
    if margin:
        norms = lines.spread(parts.norms_of(inputs[0]))
        stats, norms, labels, weights = place.to_global(
            stats, norms, labels, weights, alike=stays_global
        )

    found = softmax.finish(stats[None], labels, shards.rows)
    counted = tf.not_equal(labels, softmax.ignore_index)
    usable = counted & parts.in_range(labels, shards.rows)
    if margin:
        with replicas.after_all(found.loss):  # A bad label must not move the margin's state.
            stats = losses.with_margin(margin, stats, labels, norms, usable, batch.training)
    if sample and softmax.smoothing and not sample.unbiased:
        found = found._replace(loss=_smoothed(softmax, stats, usable, drawn.total, found.loss))
    elif margin:
        found = found._replace(loss=softmax.finish(stats[None], labels, shards.rows).loss)

    if stays_global:
        rows = place.layout.size
        true = parts.TrueClasses(labels[:, None], None, rows, true.ignore_index, counted, weights)
    elif is_global:
        found = parts.RowLosses(*map(place.layout.own, found))
    draws = sum(sample.sizes(shards)) if sample else None
    rank = found.rank if rank is None else rank
    return Losses(true.total(found.loss), found.plain_loss, rank, true, stays_global, draws)


def _in_one_part(
    batch: Batch,
    scores_of: Callable[[list[tf.Tensor]], parts.Scores],
    place: Mirrored,
    softmax: parts.Softmax,
    sample: Sample | None,
) -> Losses | None:
    """Returns the losses if no statistics need to be merged or changed, and otherwise None.

    The table must be mirrored, and each row must have one label.
    """
    true, labels = place.true, place.true.ids[:, 0]
    if sample is None:
        if batch.fused_update and (tile := scores_of(batch.inputs).of_all_if_cheaper()) is not None:
            return Losses(*softmax.losses(tile, labels), true)
        if softmax.margins:
            return None
        scores = scores_of(batch.inputs)
        found = parts.linear_losses(scores, labels, softmax, true.weights, batch.ranked)
        return Losses(*found, true)
    if sample.unbiased or sample.learns or not batch.ranks_plainly:
        return None
    (all_labels,) = place.to_global(labels)
    drawn = draw(sample, all_labels, batch.negatives, place, softmax.ignore_index)
    ids, _, size, _ = drawn.whole
    span = parts.span_of(0, size, size, ids if batch.ranked else None)
    softmax = dataclasses.replace(softmax, ignore_index=parts.REMAPPED_IGNORED)
    tile = scores_of(batch.inputs).of_classes(ids)
    found = softmax.losses(tile, place.from_global(drawn.columns), span)
    return Losses(*found, true, draws=sum(sample.sizes(place.shards)))


def _smoothed(
    softmax: parts.Softmax, stats: tf.Tensor, usable: tf.Tensor, drawn: tf.Tensor, others: tf.Tensor
) -> tf.Tensor:
    """Returns the losses with label smoothing over `drawn` classes, the size of the sample."""
    softmax = dataclasses.replace(softmax, ignore_index=-1)
    loss = softmax.finish(stats[None], tf.cast(usable, tf.int64) - 1, tf.maximum(drawn, 1)).loss
    return tf.where(usable, loss, others)


@dataclasses.dataclass(frozen=True)
class _LabelScores:
    """The score of each line's label, from the shard that holds the label."""

    lines: parts.TrueClasses
    level: tf.Tensor | None = None  # For ranks: the range of scores that tie with the label's.
    scores: tf.Tensor | None = None  # For rows with several labels: each label's score.
    best: tf.Tensor | None = None  # For rows with several labels: each row's best line.

    @classmethod
    def of(
        cls,
        lines: parts.TrueClasses,
        scores: parts.Scores,
        place: Mirrored,
        softmax: parts.Softmax,
        ranked: bool,
        in_use: tf.Tensor,
    ) -> "_LabelScores":
        """`in_use` `[1]` is a class that this step scores anyway. Padding may read its row."""
        if lines.rows is None and not ranked:
            return cls(lines)
        shards, labels = place.shards, lines.ids[:, 0]
        usable = lines.present[:, 0] & parts.in_range(labels, shards.rows)
        own = shards.within(shards.own, tf.where(usable, labels, tf.constant(-1, tf.int64)))
        rows = scores.rows(tf.where(own >= 0, own, place.stand_in(in_use)), padded=True)
        scores = scores.with_inputs(list(map(lines.spread, scores.inputs)))
        found = [scores.level(rows)]
        if lines.rows is not None:
            found.append(tf.cast(scores.paired(rows), found[0].dtype))
        level, *paired = place.summed([parts.rows_or_zeros(own >= 0, x) for x in found])
        if not paired:
            return cls(lines, level)
        best = lines.best_lines(softmax.logits(paired[0]), usable)
        return cls(lines, tf.stop_gradient(level), paired[0], best)

    def of_rows(self, values: tf.Tensor, otherwise: int) -> tf.Tensor:
        """Takes a value for each line, and returns the value of each row's best line."""
        if self.best is None:
            return values
        spare = tf.fill([1, *values.shape[1:]], tf.constant(otherwise, values.dtype))
        return tf.gather(tf.concat([values, spare], 0), self.best)

    def level_of_rows(self) -> tf.Tensor | None:
        return None if self.level is None else self.of_rows(self.level, 0)


def _sampled_stats(
    batch: Batch,
    scores: parts.Scores,
    own: _LabelScores,
    place: Mirrored,
    softmax: parts.Softmax,
    sample: Sample,
    drawn: Drawn,
) -> tuple[tf.Tensor, tf.Tensor | None]:
    """Returns the statistics, and the ranks. The ranks are None if the statistics contain them."""
    shards = place.shards
    columns = own.of_rows(place.from_global(drawn.columns), parts.REMAPPED_IGNORED)
    groups = [drawn.whole]
    if sample.unbiased:
        groups = weighted_groups(drawn, columns, shards.sizes[shards.own], own.best is not None)
    softmax = dataclasses.replace(softmax, ignore_index=parts.REMAPPED_IGNORED)
    tiles, level = [scores.of_classes(group.ids) for group in groups], own.level_of_rows()

    def stats_of(group: Group, tile: tf.Tensor) -> tf.Tensor:
        ids = group.ids if batch.ranked else None
        span = parts.span_of(group.first, group.first + group.size, drawn.total, ids)
        stats = softmax.stats(tile, columns, span, level)
        return stats if group.weight is None else softmax.weighted(stats, group.weight)

    each = list(map(stats_of, groups, tiles))
    stats = parts.merged(tf.stack(each)) if len(each) > 1 else each[0]
    if sample.learns:
        _learn_neighbours(sample, drawn, groups, tiles, own, place, softmax.filter)
    if batch.ranks_plainly:
        return stats, None

    exclude = batch.exclude and place.lines_to_score(batch.exclude)
    ranks = []
    for (ids, _, size, _), tile in zip(groups, tiles, strict=True):
        classes = ids + shards.span(shards.own)[0]
        padding = tf.cast(tf.range(tf.size(ids)), tf.int64) >= size
        rivals = _ranks.hidden(tf.cast(tile, stats.dtype), padding)
        rivals = _ranks.without_excluded(rivals, classes, exclude, shards.rows)
        ranks.append(_ranks.among_some(own.lines, rivals, classes, own.level))
    (rank,) = place.summed([tf.add_n(ranks)])
    return stats, place.to_own(rank)


def _learn_neighbours(
    sample: Sample,
    drawn: Drawn,
    groups: list[Group],
    tiles: list[tf.Tensor],
    own: _LabelScores,
    place: Mirrored,
    limit: float | None,
) -> None:
    """Stores each row's highest-scoring wrong classes as the neighbours of its best label."""
    store, brought, lines = sample.neighbours, drawn.brought, own.lines
    assert store and brought
    shards, count, found = place.shards, store.weight.shape[1], []
    for group, tile in zip(groups, map(tf.stop_gradient, tiles), strict=True):
        # A class above the filter's limit gets no gradient, so it is a useless neighbour.
        if limit is not None:
            tile = _ranks.hidden(tf.cast(tile, tf.float32), tile > limit)
        # With one label in a row, it is cheaper to select one extra class and drop the label
        # afterwards.
        labels = None
        if own.best is not None:
            columns = place.from_global(drawn.columns)[:, None] - group.first
            labels = dataclasses.replace(lines, ids=columns, ignore_index=-1).keys(shards.rows)
        classes = group.ids + shards.span(shards.own)[0]
        span = parts.span_of(0, group.size, shards.rows)
        found.append(_neighbours.best_of(tile, classes, span, count + 1, labels))
    confused = lines.spread(_neighbours.most_confused(found, lines, place, count))
    if own.best is not None:
        is_best = tf.equal(lines.ids, lines.spread(own.of_rows(lines.ids, -1)))
        confused = tf.where(is_best, confused, tf.constant(-1, tf.int64))
    _neighbours.remember(store, brought, *place.to_global(confused))
