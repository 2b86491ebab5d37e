"""Matrix products with a table's rows. Our CPU kernel reads the rows in place."""

from typing import Any

import tensorflow as tf

from tf_ops import _internals
from tf_ops._arguments import wide
from tf_ops._devices import has_gpu
from tf_ops._gather_rows import RowSource
from tf_ops._gradients import derivatives
from tf_ops._library import raw
from tf_ops._sparse_gradients import sparse_gradient

MOST_WIDTH = 2**14  # Bounds the kernel's memory: each thread holds a few hundred vectors.
_LEAST_SQUARED_NORM = 1e-24

_internals.declare_read_only("Manyclass>RowScores")
_internals.declare_read_only("Manyclass>RowScoresGrad")


def unit_vectors(vectors: tf.Tensor) -> tf.Tensor:
    """Normalises the last axis, in at least float32. A zero vector stays zero, with gradient 1."""
    vectors = tf.cast(vectors, wide(vectors.dtype))
    squares = tf.reduce_sum(tf.square(vectors), -1, keepdims=True)
    one = tf.ones([], squares.dtype)
    return vectors * tf.math.rsqrt(tf.where(squares < _LEAST_SQUARED_NORM, one, squares))


def multiplies_natively(inputs: tf.Tensor, table: Any) -> bool:
    """Whether our CPU kernel computes this product. On a GPU, TensorFlow's `matmul` does."""
    short = tf.float64 not in (inputs.dtype, table.dtype)
    short = short and not getattr(table, "is_remote", False)
    return short and 0 < (table.shape[-1] or 0) <= MOST_WIDTH and not has_gpu()


def stock_scores(inputs: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Returns scores `[B, n]` for rows `[n, D]`, or `[B, n, K]` for rows `[n, K, D]`."""
    if rows.shape.rank == 2:
        return tf.matmul(inputs, rows, transpose_b=True)
    flat = tf.matmul(inputs, tf.reshape(rows, [-1, rows.shape[2]]), transpose_b=True)
    return tf.reshape(flat, [tf.shape(inputs)[0], tf.shape(rows)[0], rows.shape[1]])


def row_scores(
    inputs: tf.Tensor, table: RowSource, ids: tf.Tensor | None = None, normalize: bool = False
) -> tf.Tensor:
    """Like `stock_scores`, but by our kernel.

    With `ids`, it scores those rows, and the table's gradient is sparse. Without, it scores all
    rows.
    """
    given = tf.zeros([0], tf.int64) if ids is None else ids
    options = {"Table": table.dtype, "normalize": normalize, "whole": ids is None}
    return raw.manyclass_row_scores(inputs, table.source, given, **options)


def _for_table(op: Any, rows: tf.Tensor) -> Any:
    rows = tf.cast(rows, op.get_attr("Table"))
    return rows if op.get_attr("whole") else sparse_gradient(op.inputs[1], op.inputs[2], rows)


@tf.RegisterGradient("Manyclass>RowScores")
def _gradient(op: Any, upstream: Any) -> list[Any]:
    attrs = {name: op.get_attr(name) for name in ("Table", "normalize", "whole")}
    frozen = not _internals.needs_gradient(op, 1)
    for_inputs, for_rows = raw.manyclass_row_scores_grad(
        *op.inputs, upstream, frozen=frozen, **attrs
    )
    return [
        tf.cast(for_inputs, op.inputs[0].dtype),
        None if frozen else _for_table(op, for_rows),
        None,
    ]


@tf.RegisterGradient("Manyclass>RowScoresGrad")
def _second_gradient(op: Any, *upstream: Any) -> list[Any]:
    inputs, rows, ids, for_scores = op.inputs
    if not op.get_attr("whole"):
        rows = RowSource(rows, op.get_attr("Table"), tf.TensorShape(None)).gather(ids)
        rows = tf.ensure_shape(rows, for_scores.shape[1:].concatenate(inputs.shape[1:]))

    def scores(inputs: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        rows = unit_vectors(rows) if op.get_attr("normalize") else tf.cast(rows, tf.float32)
        return stock_scores(tf.cast(inputs, tf.float32), rows)

    def weighted(inputs: tf.Tensor, rows: tf.Tensor, for_scores: tf.Tensor) -> tf.Tensor:
        first = derivatives(scores, [inputs, rows], for_scores)[: 2 - op.get_attr("frozen")]
        pairs = zip(first, map(tf.convert_to_tensor, upstream), strict=False)
        return tf.add_n([tf.reduce_sum(tf.cast(x, tf.float32) * weights) for x, weights in pairs])

    for_inputs, for_rows, again = derivatives(weighted, [inputs, rows, for_scores], 1.0)
    return [for_inputs, _for_table(op, for_rows), None, again]
