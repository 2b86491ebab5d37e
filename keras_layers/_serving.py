"""A head's scores over all classes, from stock ops alone."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_layers import _internals, _replicas
from keras_layers._margins import unit_vectors
from keras_layers._table import is_sharded
from tf_ops._arguments import wide
from tf_ops._chunked_softmax import fold_chunks
from tf_ops._internals import local_variable
from tf_ops._scores import Scores

_LOGIT_CHUNKS = 32  # `all_scores` reads a large table in this many parts.
_LARGE_TABLE = 2**22


@dataclasses.dataclass(frozen=True)
class StockTable:
    """Stands in for a `Table`, with `tf.gather` for our kernel."""

    source: Any

    @classmethod
    def of(cls, weight: Any) -> "StockTable":
        return cls(local_variable(_internals.stored(weight)))

    @property
    def shape(self) -> tf.TensorShape:
        return self.source.shape

    def gather(self, ids: tf.Tensor, dtype: tf.DType, normalize: bool) -> tf.Tensor:
        rows = tf.gather(self.source, ids)
        return tf.cast(unit_vectors(rows) if normalize else rows, dtype)


def _as_logits(scores: Scores, ids: tf.Tensor, scale: float) -> tf.Tensor:
    return scale * tf.cast(scores.against(scores.rows(ids)), wide(scores.dtype))


def _over_shards(
    scores: Scores, table: Any, of_part: Callable[[Scores, int, int], list[tf.Tensor]]
) -> list[tf.Tensor]:
    """The `[B, n]` results of `of_part(scores, first, count)` for all shards, side by side."""
    if not is_sharded(table):
        return of_part(scores, 0, table.shape[0])
    if _replicas.count() == 1:
        parts = []
        for first, count, rows in table.parts():
            shard: Any = StockTable(rows)
            parts.append(of_part(dataclasses.replace(scores, tables=[shard]), first, count))
        return [tf.concat(results, 1) for results in zip(*parts, strict=True)]
    table.check_replicas()
    rows = tf.shape(scores.inputs[0], tf.int64)[0]
    start = _replicas.first_row(rows)
    everyone = scores.with_inputs([_replicas.gather(x) for x in scores.inputs])
    return [
        tf.transpose(_replicas.gather(tf.transpose(result)))[start : start + rows]
        for result in of_part(everyone, *table.own_span())
    ]


def all_scores(scores: Scores, table: Any, scale: float) -> tf.Tensor:
    def of_part(scores: Scores, first: int, count: int) -> list[tf.Tensor]:
        size = max(-(-count // _LOGIT_CHUNKS), _LARGE_TABLE // table.shape[-1], 1)
        bounds = [(start, min(start + size, count)) for start in range(0, max(count, 1), size)]
        return [tf.concat([_as_logits(scores, tf.range(*b), scale) for b in bounds], 1)]

    return _over_shards(scores, table, of_part)[0]


def _top(values: tf.Tensor, real: tf.Tensor, k: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The best `k` and their places. NaN leads, so that it shows; -inf still beats padding."""
    infinity = tf.constant(math.inf, values.dtype)
    keys = tf.where(tf.equal(values, values), tf.maximum(values, values.dtype.min), infinity)
    places = tf.math.top_k(tf.where(real, keys, -infinity), k).indices
    return tf.gather(values, places, batch_dims=1), places


def best_scores(scores: Scores, table: Any, scale: float, k: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The `k` best scores of each row and their ids. Of equal scores the lower id comes first."""

    def of_part(scores: Scores, first: int, count: int) -> list[tf.Tensor]:
        def merge(best: list[tf.Tensor], start: tf.Tensor, ids: tf.Tensor) -> list[tf.Tensor]:
            inside = start + tf.range(tf.size(ids, tf.int64)) < count
            filled = tf.range(k, dtype=tf.int64) < start
            candidates = tf.concat([best[0], _as_logits(scores, ids, scale)], 1)
            values, places = _top(candidates, tf.concat([filled, inside], 0), k)
            kept = tf.gather(best[1], tf.minimum(places, k - 1), batch_dims=1)
            return [
                values,
                tf.where(places < k, kept, first + start + tf.cast(places - k, "int64")),
            ]

        shape = [tf.shape(scores.inputs[0])[0], k]
        unfilled = [tf.zeros(shape, wide(scores.dtype)), tf.fill(shape, tf.constant(-1, tf.int64))]
        return fold_chunks(scores, count, merge, unfilled)

    values, ids = _over_shards(scores, table, of_part)
    if is_sharded(table):
        values, places = _top(values, ids >= 0, k)
        ids = tf.gather(ids, places, batch_dims=1)
    return values, ids
