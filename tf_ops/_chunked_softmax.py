"""Exact softmax cross entropy over all classes, a chunk of classes at a time."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_ops._arguments import in_range, wide
from tf_ops._gather_rows import add_rows, rows_gradient
from tf_ops._scores import Scores
from tf_ops._softmax import STATS_SIZE, RowLosses, Softmax, span_of

TILE_ELEMENTS = 2**22  # The most scores, or elements of gathered rows, that are held at once...
LEAST_CHUNK = 256  # ...unless that would make the matrix products too thin.


@dataclasses.dataclass(frozen=True)
class Shard:
    """The classes that the tables hold, and the way to the shards that hold the others."""

    first: Any
    count: Any
    num_classes: Any
    stack: Callable[[tf.Tensor], tf.Tensor] = lambda x: x[None]  # Every shard's x, stacked.

    @classmethod
    def whole(cls, num_classes: Any) -> "Shard":
        return cls(0, num_classes, num_classes)

    def own_scores(self, scores: Scores, labels: tf.Tensor) -> tf.Tensor:
        """Each row's score for its own label, from whichever shard holds it. No gradient."""
        held = in_range(labels - self.first, self.count)
        ids = tf.where(held, labels - self.first, tf.zeros_like(labels))
        own = tf.stop_gradient(tf.cast(scores.paired(scores.rows(ids)), wide(scores.dtype)))
        return tf.reduce_sum(self.stack(tf.where(held, own, tf.zeros_like(own))), 0)


def fold_chunks(
    scores: Scores, count: Any, step: Callable[[Any, tf.Tensor, tf.Tensor], Any], state: Any
) -> Any:
    """Folds `step(state, start, ids)` over `[0, count)` in chunks of one size.

    The last chunk's ids repeat the last class. The state keeps its shapes.
    """
    narrow = isinstance(count, int) and count < 2**31  # LiteRT cannot divide in int64.
    dtype = tf.int32 if narrow else tf.int64
    count = tf.cast(tf.convert_to_tensor(count, dtype_hint=dtype), dtype)
    rows, width = tf.unstack(tf.shape(scores.inputs[0], dtype), 2)
    vectors = scores.tables[0].shape[1:-1].num_elements()
    most = tf.maximum(TILE_ELEMENTS // tf.maximum(rows, width + 1) // vectors, LEAST_CHUNK)
    chunks = tf.maximum(-(-count // most), 1)
    count, size = (tf.cast(n, tf.int64) for n in (count, tf.maximum(-(-count // chunks), 1)))
    offsets = tf.range(size)

    def body(start: tf.Tensor, state: Any) -> tuple[tf.Tensor, Any]:
        with tf.control_dependencies(tf.nest.flatten(state)):  # One chunk in memory at a time.
            ids = tf.minimum(start + offsets, count - 1)
        stepped = step(state, start, ids)
        return start + size, tf.nest.map_structure(_shaped_like, stepped, state)

    start = tf.constant(0, tf.int64)
    return tf.while_loop(lambda at, _: at < count, body, (start, state), parallel_iterations=1)[1]


def _shaped_like(tensor: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    tensor.set_shape(like.shape)
    return tensor


def _merge(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    shift = tf.maximum(a[:, :1], b[:, :1])
    safe = tf.where(tf.math.is_inf(shift), tf.zeros_like(shift), shift)
    total = a[:, 1:2] * tf.exp(a[:, :1] - safe) + b[:, 1:2] * tf.exp(b[:, :1] - safe)
    return tf.concat([shift, total, a[:, 2:] + b[:, 2:]], 1)


def chunked_losses(scores: Scores, labels: tf.Tensor, softmax: Softmax, shard: Shard) -> RowLosses:
    """`softmax.losses` of all scores, for labels `[B]`. The tables get dense gradients."""
    dtype = wide(scores.dtype)

    def span(start: Any) -> tf.Tensor:
        return span_of(shard.first + start, shard.first + shard.count, shard.num_classes)

    fixed = scores.with_inputs([tf.stop_gradient(x) for x in scores.inputs])
    fixed = fixed.only_rows(tf.not_equal(labels, softmax.ignore_index))
    reference = shard.own_scores(fixed, labels)

    def add_stats(stats: tf.Tensor, start: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        tile = fixed.against(fixed.rows(ids))
        return _merge(stats, softmax.stats(tile, labels, span(start), reference))

    no_columns = tf.zeros([tf.shape(labels)[0], 0], scores.dtype)
    stats = softmax.stats(no_columns, labels, span(0), reference)
    stats = tf.stop_gradient(fold_chunks(fixed, shard.count, add_stats, stats))
    parts = tf.ensure_shape(shard.stack(stats), [None, None, STATS_SIZE])
    losses = softmax.losses(no_columns, labels, span(0), parts)

    def gradients(upstream: tf.Tensor) -> list[tf.Tensor | None]:
        upstream = tf.convert_to_tensor(upstream)

        def add_chunk(totals: Any, start: tf.Tensor, ids: tf.Tensor) -> Any:
            read = [w.read(ids, fixed.dtype, fixed.normalizes(w)) for w in fixed.weights]
            sources = (fixed.inputs, [rows for rows, _ in read])
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(sources)
                tile = fixed.against(sources[1])
            slopes = softmax.gradient(tile, labels, span(start), losses.slopes, upstream)
            for_inputs, for_rows = tape.gradient(tile, sources, slopes)
            return (
                [total + tf.cast(g, dtype) for total, g in zip(totals[0], for_inputs, strict=True)],
                [
                    add_rows(total, rows_gradient(g, *rows, w.dtype, fixed.normalizes(w)), start)
                    for total, g, rows, w in zip(
                        totals[1], for_rows, read, fixed.weights, strict=True
                    )
                ],
            )

        zeros = (
            [tf.zeros_like(x, dtype) for x in fixed.inputs],
            [tf.zeros(w.dense_shape(), w.dtype) for w in fixed.weights],
        )
        for_inputs, for_weights = fold_chunks(fixed, shard.count, add_chunk, zeros)
        return [None, *(tf.cast(g, fixed.dtype) for g in for_inputs), *for_weights]

    @tf.custom_gradient
    def with_gradients(loss: tf.Tensor, *_: tf.Tensor) -> tuple[tf.Tensor, Any]:
        return tf.identity(loss), gradients

    sources = [*scores.inputs, *(w.gradient_target() for w in scores.weights)]
    return losses._replace(loss=with_gradients(tf.stop_gradient(losses.loss), *sources))
