"""Partial FC: margin softmax over a sample of the class centers."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_layers import _adaface, _replicas
from keras_layers._head import Head, Losses
from keras_layers._margins import margin_config, margin_triple, unit_vectors
from keras_layers._reduction import ceil_share
from keras_layers._seeds import add_seed_weight, next_seed
from keras_layers._table import is_sharded
from tf_ops._arguments import as_float, as_int, as_positive, in_range, wide
from tf_ops._chunked_softmax import Shard, chunked_losses
from tf_ops._class_center_sample import REMAPPED_IGNORED, padded_sample
from tf_ops._gather_rows import Table
from tf_ops._scores import Scores
from tf_ops._softmax import RowLosses, Softmax, span_of
from tf_ops._true_classes import TrueClasses


@keras.saving.register_keras_serializable("manyclass")
class PartialFC(Head):
    """Margin softmax over the batch's own classes and a random sample of the others.

    `head([embeddings, labels])` gives a loss for each row: over the sample in training, and over
    all classes otherwise. The scores are `scale * cos`.

    Args:
        num_classes: The number of classes.
        sample_rate: The share of each shard's classes that a step uses, rounded up.
        margin: `"arcface"`, `"cosface"`, `"adaface"`, the three margins of
            `margin_cross_entropy`, or None.
        scale: Multiplies every cosine.
        sharded: Whether each replica holds only its share of the centers and of their slots.
        sub_centers: The centers of each class, of which the nearest counts. With more than one,
            the table is `[C, sub_centers, D]`.
        interclass_filter: In training, another class's cosine above this counts as 0.
        **kwargs: `ignore_index`, `seed`, `table_initializer`, `embedding_dim`, `tie_to`, and those
            of any layer.

    >>> head = PartialFC(1000, sample_rate=0.1)
    >>> head([tf.ones([2, 16]), [3, 999]], training=True).shape, head.table.shape
    (TensorShape([2]), TensorShape([1000, 16]))
    """

    def __init__(
        self,
        num_classes: int,
        sample_rate: float = 0.1,
        *,
        margin: Any = "arcface",
        scale: float = 64.0,
        sharded: bool = False,
        sub_centers: int = 1,
        interclass_filter: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes, False, **kwargs)
        self.sample_rate = as_positive("sample_rate", sample_rate, 1)
        self._adaptive = isinstance(margin, str) and margin == "adaface"
        self._margins = None if self._adaptive else margin_triple(margin, ("adaface",))
        self.margin, self.sharded = margin_config(margin), bool(sharded)
        self.scale = self._scale = as_positive("scale", scale)
        self.sub_centers = as_int("sub_centers", sub_centers, 1)
        self._vectors = (self.sub_centers,) if self.sub_centers > 1 else ()
        if interclass_filter is not None:
            interclass_filter = as_float("interclass_filter", interclass_filter, 0, 1)
        self.interclass_filter = interclass_filter
        if self._tied() is not None and (self.sharded or self._vectors):
            raise ValueError("`tie_to` rules out `sharded` and `sub_centers`.")
        self._build_at_once()

    def _add_state(self) -> None:
        self.seed_and_step = add_seed_weight(self, self.seed)
        if self._adaptive:
            self.norm_statistics = _adaface.add_statistics(self)

    def _scores(self, inputs: list[tf.Tensor], reader: Callable[..., Any] = Table.of) -> Scores:
        scores = super()._scores([unit_vectors(x) for x in inputs], reader)
        return dataclasses.replace(scores, normalize=True)

    def _softmax(self, inputs: tf.Tensor, counted: tf.Tensor, training: bool) -> Softmax:
        softmax = Softmax(self.ignore_index, self.scale, margin="falling", margins=self._margins)
        if training and self.interclass_filter is not None:
            softmax = dataclasses.replace(softmax, filter=self.interclass_filter)
        if self._adaptive:
            learns = training and self.trainable
            margins = _adaface.margins(inputs, counted, self.norm_statistics, learns)
            margins = _replicas.gather(margins) if is_sharded(self.table) else margins
            softmax = dataclasses.replace(softmax, margin="cosine", margins=margins)
        return softmax

    def _losses_of(
        self, inputs: list[tf.Tensor], true: TrueClasses, sampled: bool, training: bool
    ) -> Losses:
        table, labels, split = self.table, true.ids[:, 0], is_sharded(self.table)
        if split:
            table.check_replicas()
        softmax, scores = self._softmax(inputs[0], true.counted, training), self._scores(inputs)
        sampled = sampled and self.sample_rate < 1
        if split or sampled:
            rows = tf.size(labels, tf.int64)
            first, everyones = _replicas.first_row(rows), _replicas.gather(labels)

        def own(values: tf.Tensor) -> tf.Tensor:
            return values if _replicas.count() == 1 else tf.slice(values, [first], [rows])

        shard = Shard.whole(self.num_classes)
        if split:
            scores = scores.with_inputs([_replicas.gather(scores.inputs[0])])
            lowest, held = table.own_span()
            labels, shard = everyones, Shard(lowest, held, self.num_classes, _replicas.stack)
        if not sampled:
            found = chunked_losses(scores, labels, softmax, shard)
        else:
            sizes = _replicas.shard_sizes(self.num_classes, table.shards if split else 1)
            rank = _replicas.rank() if split else 0
            remapped, ids, counts = padded_sample(
                everyones,
                sizes,
                [max(ceil_share(self.sample_rate, size), min(size, 1)) for size in sizes],
                rank,
                self.ignore_index,
                next_seed(self.seed_and_step, training),
            )
            start = tf.reduce_sum(counts[:rank])
            span = span_of(start, start + counts[rank], tf.reduce_sum(counts))
            cosines = scores.against(scores.rows(ids))
            softmax = dataclasses.replace(softmax, ignore_index=REMAPPED_IGNORED)
            if split:
                found = _across_shards(cosines, remapped, span, softmax)
            else:
                found = softmax.losses(cosines, own(remapped), span)
        if not split:
            return Losses(found.loss, found.plain_loss, found.ahead, true)
        loss = _replicas.with_summed_gradient(found.loss)
        return Losses(own(loss), own(found.plain_loss), own(found.ahead), true)

    def get_config(self) -> dict[str, Any]:
        names = ("sample_rate", "margin", "scale", "sharded", "sub_centers", "interclass_filter")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


def _across_shards(
    cosines: tf.Tensor, labels: tf.Tensor, span: tf.Tensor, softmax: Softmax
) -> RowLosses:
    """Completes the softmax from each shard's statistics of the rows."""
    column, dtype = labels - span[0], wide(cosines.dtype)
    held = in_range(column, span[1] - span[0])
    places = tf.stack([tf.range(tf.size(labels, tf.int64)), column], 1)
    rows = tf.where(held)[:, 0]
    own = tf.cast(tf.gather_nd(tf.stop_gradient(cosines), tf.gather(places, rows)), dtype)
    targets = _replicas.total(tf.math.unsorted_segment_sum(own, rows, tf.size(labels)))
    parts = _replicas.stack(softmax.stats(cosines, labels, span, targets))
    return softmax.losses(cosines, labels, span, parts)
