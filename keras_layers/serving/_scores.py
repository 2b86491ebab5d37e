"""A head's scores over all classes, from stock ops alone."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_layers import _compat, replicas, tables
from tf_ops.parts import (
    Scores,
    TrueClasses,
    as_int64,
    fold_chunks,
    in_range,
    local_variable,
    unit_vectors,
    wide,
)

_LOGIT_CHUNKS = 32  # `all_scores` reads a large table in this many parts.
_LARGE_TABLE = 2**22


@dataclasses.dataclass(frozen=True)
class StockRows:
    """Stands in for a `RowSource`, with `tf.gather` for our kernel."""

    source: Any

    @classmethod
    def of(cls, weight: Any) -> "StockRows":
        is_table = isinstance(weight, tables.Table)
        return cls(local_variable(_compat.stored(weight)) if is_table else tf.identity(weight))

    @property
    def shape(self) -> tf.TensorShape:
        return self.source.shape

    def gather(self, ids: tf.Tensor, dtype: tf.DType, normalize: bool, padded: bool) -> tf.Tensor:
        rows = tf.gather(self.source, ids)
        return tf.cast(unit_vectors(rows) if normalize else rows, dtype)


@dataclasses.dataclass(frozen=True)
class Bans:
    """The classes that are not to be served."""

    exclude: TrueClasses | None = None  # Each row's own, one to a line.
    allowed: Any = None  # `[C]` booleans, for all rows.

    def __bool__(self) -> bool:
        return self.exclude is not None or self.allowed is not None

    def permitted(self, ids: tf.Tensor, first: Any) -> tf.Tensor:
        """`[B, n]`, or `[n]` for all rows. The `ids` that matter count up from `first`."""
        found = tf.ones_like(ids, tf.bool) if self.allowed is None else tf.gather(self.allowed, ids)
        if (lines := self.exclude) is None:
            return found
        columns = lines.ids[:, 0] - first
        inside = lines.present[:, 0] & in_range(columns, tf.cast(tf.size(ids), tf.int64))
        places = tf.stack([lines.line_rows, tf.where(inside, columns, tf.zeros_like(columns))], 1)
        shape = [lines.num_rows, tf.size(ids)]
        marks = tf.scatter_nd(tf.cast(places, tf.int32), tf.cast(inside, tf.float32), shape)
        return found & tf.equal(marks, 0)


def _as_logits(scores: Scores, ids: tf.Tensor) -> tf.Tensor:
    return tf.cast(scores.against(scores.rows(ids)), wide(scores.dtype))


def _side_by_side(shards: tables.Shards, local: Sequence[tf.Tensor]) -> tf.Tensor:
    """The columns of all shards, given those of the shards in this process."""
    if not shards.span_workers:
        return tf.concat(local, 1)
    widths = replicas.from_all_hosts(shards.strategy, [tf.shape(x)[1] for x in local])
    padded = [tf.pad(x, [[0, 0], [0, tf.reduce_max(widths) - tf.shape(x)[1]]]) for x in local]
    parts = tf.unstack(replicas.from_all_hosts(shards.strategy, padded), shards.count)
    return tf.concat([part[:, : widths[i]] for i, part in enumerate(parts)], 1)


def _over_shards(
    scores: Scores, weights: list[Any], of_part: Callable[[Scores, int, int], list[tf.Tensor]]
) -> list[tf.Tensor]:
    """The `[B, n]` results of `of_part(scores, first, count)` for all shards, side by side."""
    shards = tables.shards_of(weights[0])
    if not shards.split:
        return of_part(scores, 0, shards.rows)
    if replicas.count() == 1:
        found = []
        for of_weights in zip(*map(tables.local_parts, weights), strict=True):
            rows: list[Any] = [StockRows(variable) for _, _, variable in of_weights]
            bias = rows.pop() if scores.bias else None
            found.append(
                of_part(dataclasses.replace(scores, tables=rows, bias=bias), *of_weights[0][:2])
            )
        return [_side_by_side(shards, results) for results in zip(*found, strict=True)]
    shards.check_replicas()
    batch = replicas.Layout.of(tf.shape(scores.inputs[0])[0])
    results = of_part(scores.with_inputs(batch.gather(*scores.inputs)), *shards.span(shards.own))
    columns = replicas.Layout.of(tf.shape(results[0])[1]).gather(*map(tf.transpose, results))
    return [batch.own(tf.transpose(whole)) for whole in columns]


def all_scores(scores: Scores, weights: list[Any]) -> tf.Tensor:
    def of_part(scores: Scores, first: int, count: int) -> list[tf.Tensor]:
        size = max(-(-count // _LOGIT_CHUNKS), _LARGE_TABLE // weights[0].shape[-1], 1)
        bounds = [(start, min(start + size, count)) for start in range(0, max(count, 1), size)]
        return [tf.concat([_as_logits(scores, tf.range(*b, dtype=tf.int64)) for b in bounds], 1)]

    return _over_shards(scores, weights, of_part)[0]


def _top(values: tf.Tensor, real: tf.Tensor, k: Any) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The best `k`, their places, and which are real. NaN leads, so that it shows."""
    limit = tf.constant(values.dtype.max, values.dtype)  # Infinity would alarm checks of numerics.
    keys = tf.where(
        tf.equal(values, values), tf.clip_by_value(values, -limit / 2, limit / 2), limit
    )
    keys, places = tf.math.top_k(tf.where(real, keys, -limit), k)
    places = tf.cast(places, tf.int64)  # Arithmetic in int32 would be the host's.
    return tf.gather(values, places, batch_dims=1), places, keys > -limit


def best_scores(
    scores: Scores, weights: list[Any], k: Any, bans: Bans
) -> tuple[tf.Tensor, tf.Tensor]:
    """The `k` best scores of each row and their ids, with the id -1 where none is left.

    Of equal scores the lower id comes first.
    """
    split, none = tables.is_sharded(weights[0]), tf.constant(-1, tf.int64)
    wide_k = as_int64(k)
    if split and replicas.count() > 1 and bans.exclude is not None:
        bans = dataclasses.replace(bans, exclude=replicas.global_lines(bans.exclude))

    def of_part(scores: Scores, first: int, count: int) -> list[tf.Tensor]:
        def merge(best: list[tf.Tensor], start: tf.Tensor, ids: tf.Tensor) -> list[tf.Tensor]:
            real = start + tf.cast(tf.range(tf.size(ids)), tf.int64) < count
            logits = _as_logits(scores, ids)
            if bans:
                real = tf.broadcast_to(
                    real & bans.permitted(first + ids, first + start), tf.shape(logits)
                )
            filled = best[1] >= 0 if bans else tf.cast(tf.range(k), tf.int64) < start
            values, places, real = _top(
                tf.concat([best[0], logits], 1), tf.concat([filled, real], -1), k
            )
            kept = tf.gather(best[1], tf.minimum(places, wide_k - 1), batch_dims=1)
            found = tf.where(places < wide_k, kept, first + start + (places - wide_k))
            return [values, tf.where(real, found, none)]

        shape = [tf.shape(scores.inputs[0])[0], k]
        unfilled = [tf.zeros(shape, wide(scores.dtype)), tf.fill(shape, none)]
        return fold_chunks(scores, count, merge, unfilled)

    values, ids = _over_shards(scores, weights, of_part)
    if split:
        values, places, _ = _top(values, ids >= 0, k)
        ids = tf.gather(ids, places, batch_dims=1)
    return values, ids
