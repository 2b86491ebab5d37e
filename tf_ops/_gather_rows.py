"""Reading rows of a table without touching the rest of it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_ops import _internals
from tf_ops._arguments import FLOATS, as_tensor, check_dtype, wide
from tf_ops._library import raw

_internals.declare_read_only("Manyclass>GatherRows")


@dataclasses.dataclass(frozen=True)
class Table:
    """A tensor, or the current replica's copy of a variable, as the ops take it."""

    source: tf.Tensor  # The tensor, or the variable's handle.
    dtype: tf.DType
    shape: tf.TensorShape

    @classmethod
    def of(cls, value: Any, name: str = "table") -> "Table":
        if not isinstance(value, tf.Variable) and hasattr(value, "handle"):
            value = value.value  # A wrapper of a variable, such as a Keras weight.
        if not isinstance(value, tf.Variable):
            value = as_tensor(name, value)
            return cls(value, value.dtype, value.shape)
        check_dtype(name, value.dtype, FLOATS)
        return cls(_internals.watched_handle(value), value.dtype, value.shape)

    def dense_shape(self) -> tf.Tensor:
        return shape_of_source(self.source)

    def gradient_target(self) -> tf.Tensor:
        """What to pass to a `tf.custom_gradient` function that gives the table a dense gradient."""
        if self.source.dtype == tf.resource and (_internals.in_xla() or _internals.in_saving()):
            # Neither XLA nor a reloaded SavedModel can give such a gradient to a handle.
            return tf.raw_ops.ReadVariableOp(resource=self.source, dtype=self.dtype)
        return self.source

    def read(
        self, ids: tf.Tensor, dtype: tf.DType, normalize: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The rows at the int64 `ids` and, if normalised, the inverses of their former norms."""
        return raw.manyclass_gather_rows(
            self.source, ids, Table=self.dtype, T=dtype, Wide=wide(dtype), normalize=normalize
        )

    def gather(
        self, ids: tf.Tensor, dtype: tf.DType | None = None, normalize: bool = False
    ) -> tf.Tensor:
        """`tf.gather(table, ids)` in `dtype`, with a sparse gradient."""
        dtype = dtype or self.dtype
        fused = self.dtype == tf.float32 and dtype.size == 2
        return tf.cast(self.read(ids, dtype if fused else self.dtype, normalize)[0], dtype)


def filled_table(shape: Sequence[int], value: tf.Tensor) -> tf.Tensor:
    """`tf.fill`, but by our kernel, whose output lies on huge pages where the system has them."""
    row = tf.fill([1, *shape[1:]], value)
    return Table.of(row).gather(tf.zeros(shape[:1], tf.int64))


def shape_of_source(source: tf.Tensor) -> tf.Tensor:
    if source.dtype == tf.resource:
        return _internals.variable_shape(source)
    return tf.shape(source, tf.int64)


def sparse_gradient(source: tf.Tensor, ids: tf.Tensor, rows: tf.Tensor) -> tf.IndexedSlices:
    """The gradient of a table from that of its rows, whose leading shape is that of `ids`."""
    shape = shape_of_source(source)
    flat = tf.reshape(ids, [-1])  # Always: a backward function cannot return a forward tensor.
    if ids.shape.rank != 1:
        rows = tf.reshape(rows, tf.concat([tf.shape(flat, tf.int64), shape[1:]], 0))
    sizes = tf.get_static_value(shape)
    if sizes is not None and sizes.max() < 2**31:  # `tf.cond` expects int32 from both branches.
        shape = tf.cast(shape, tf.int32)
    return tf.IndexedSlices(rows, flat, shape)


def rows_gradient(
    upstream: Any, rows: tf.Tensor, inverse_norms: tf.Tensor, dtype: tf.DType, normalize: bool
) -> tf.Tensor:
    """Takes the gradient of what `Table.read` returned back to the stored rows."""
    if normalize:
        return raw.manyclass_gather_rows_grad(upstream, rows, inverse_norms, Table=dtype)
    return tf.cast(tf.convert_to_tensor(upstream), dtype)


def add_rows(total: tf.Tensor, rows: tf.Tensor, first: tf.Tensor) -> tf.Tensor:
    """Adds `rows` to `total` from row `first` on, in place if nobody else holds `total`."""
    return raw.manyclass_add_rows(total, rows, first)


@tf.RegisterGradient("Manyclass>GatherRows")
def _gradient(op: Any, upstream: Any, _: Any) -> list[tf.IndexedSlices | None]:
    read, norms = op.outputs
    rows = rows_gradient(upstream, read, norms, op.get_attr("Table"), op.get_attr("normalize"))
    return [sparse_gradient(op.inputs[0], op.inputs[1], rows), None]
