"""A softmax over all classes or over a sample of them, wherever their rows lie.

Each replica reduces its scores to a few statistics of each row. Where the table is sharded, it
first gathers the global batch, and the shards' statistics merge. A margin with a formula of its own
works on the statistics, of the global batch.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_layers import losses, replicas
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
    inputs, labels = [true.spread(x) for x in batch.inputs], true.ids[:, 0]
    weights = None if true.weights is None else true.spread(true.weights)
    if not (shards.split or sample or margin or softmax.margins):
        found = parts.linear_losses(scores_of(inputs), labels, softmax, weights, batch.for_mean)
        return Losses(true.collect(found.loss), found.plain_loss, found.rank, true)

    shards.check_replicas()
    is_global = bool(shards.split or margin)  # From the statistics on.
    stays_global = is_global and batch.for_mean and true.rows is None
    weights = weights if stays_global else None
    layout: Any = replicas.Layout.of(tf.size(labels)) if is_global or sample else None
    if shards.split:
        *inputs, labels, weights = layout.gather(*inputs, labels, weights)
    scores = scores_of(inputs)
    level = _level(scores, labels, shards) if batch.for_mean else None
    if sample:
        stats = _sampled_stats(scores, labels, shards, softmax, sample, layout, level)
    else:
        classes = (*shards.span(shards.own), shards.rows)
        stats = parts.chunked_stats(scores, labels, softmax, classes, level)
    norms = margin and parts.norms_of(inputs[0])
    if shards.split:
        stats = parts.merged(replicas.stack(stats, stays_global))
    elif margin:
        stats, norms, labels, weights = layout.gather(
            stats, norms, labels, weights, alike=stays_global
        )

    found = softmax.finish(stats[None], labels, shards.rows)
    counted = tf.not_equal(labels, softmax.ignore_index)
    if margin:
        with replicas.after_all(found.loss):  # A bad label must not move the margin's state.
            usable = counted & parts.in_range(labels, shards.rows)
            stats = losses.with_margin(margin, stats, labels, norms, usable, batch.training)
        found = found._replace(loss=softmax.finish(stats[None], labels, shards.rows).loss)
    if stays_global:
        true = parts.TrueClasses(
            labels[:, None], None, layout.size, true.ignore_index, counted, weights
        )
    elif is_global:
        found = parts.RowLosses(*map(layout.own, found))
    draws = sum(sample.sizes(shards)) if sample else None
    return Losses(true.collect(found.loss), found.plain_loss, found.rank, true, stays_global, draws)


def _level(scores: parts.Scores, labels: tf.Tensor, shards: Shards) -> tf.Tensor:
    """The scores that tie with each label's own, from the shard that holds it."""
    own = shards.within(shards.own, labels)
    level = parts.rows_or_zeros(own >= 0, scores.level(scores.rows(own, padded=True)))
    return replicas.total([level])[0] if shards.split else level


def _sampled_stats(
    scores: parts.Scores,
    labels: tf.Tensor,
    shards: Shards,
    softmax: parts.Softmax,
    sample: Sample,
    layout: replicas.Layout,
    level: tf.Tensor | None,
) -> tf.Tensor:
    all_labels = labels if shards.split else layout.gather(labels)[0]
    sizes = shards.sizes, sample.sizes(shards)
    places, ids, counts = parts.padded_sample(
        all_labels, *sizes, shards.own, softmax.ignore_index, sample.seed
    )
    places = places if shards.split else layout.own(places)
    first, size = tf.reduce_sum(counts[: shards.own]), counts[shards.own]
    span = parts.span_of(first, first + size, tf.reduce_sum(counts), None if level is None else ids)
    softmax = dataclasses.replace(softmax, ignore_index=parts.REMAPPED_IGNORED)
    return softmax.stats(scores.against(scores.rows(ids)), places, span, level)
