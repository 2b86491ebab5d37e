"""How a batch of inputs scores against the rows of class tables."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_ops._arguments import check_dtype, wide
from tf_ops._gather_rows import Table
from tf_ops._kth_value import kth_value


def _native_best(scores: tf.Tensor) -> tf.Tensor:
    return kth_value(scores, scores.shape[-1])[0]


def rows_or_zeros(kept: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """`Select` copies whole rows, several times as fast as `tf.where` broadcasts."""
    return tf.raw_ops.Select(condition=kept, x=rows, y=tf.zeros_like(rows))


@dataclasses.dataclass(frozen=True)
class Scores:
    """`link(bias + sum of inputs @ table.T)`, evaluated for whichever classes are asked for.

    A table is `[C, D]`, or `[C, K, D]` if the best of K vectors speaks for a class.
    """

    inputs: Sequence[tf.Tensor]  # Each `[B, D]`, all of the type in which products are taken.
    tables: Sequence[Table]
    bias: Table | None = None
    normalize: bool = False  # Whether the tables' vectors are scaled to unit length.
    link: Callable[[tf.Tensor], tf.Tensor] | None = None
    best: Callable[[tf.Tensor], tf.Tensor] = _native_best

    @property
    def dtype(self) -> tf.DType:
        return self.inputs[0].dtype

    @property
    def weights(self) -> list[Table]:
        """The tables, and then the bias if there is one."""
        return [*self.tables, self.bias] if self.bias else list(self.tables)

    def normalizes(self, weight: Table) -> bool:
        return self.normalize and weight is not self.bias

    def rows(self, ids: tf.Tensor) -> list[tf.Tensor]:
        """The given classes' part of each of `weights`."""
        return [w.gather(ids, self.dtype, self.normalizes(w)) for w in self.weights]

    def with_inputs(self, inputs: Sequence[tf.Tensor]) -> "Scores":
        return dataclasses.replace(self, inputs=inputs)

    def only_rows(self, kept: tf.Tensor) -> "Scores":
        """With zeros for the other inputs, so that a NaN in padding reaches no gradient."""
        return self.with_inputs([rows_or_zeros(kept, x) for x in self.inputs])

    def against(self, rows: Sequence[tf.Tensor]) -> tf.Tensor:
        """Every input against every class of `rows`: `[B, n]`."""

        def product(inputs: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
            if rows.shape.rank == 2:
                return tf.matmul(inputs, rows, transpose_b=True)
            flat = tf.matmul(inputs, tf.reshape(rows, [-1, rows.shape[2]]), transpose_b=True)
            shape = [tf.shape(inputs)[0], tf.shape(rows)[0], rows.shape[1]]
            return self.best(tf.reshape(flat, shape))

        return self._combine(product, rows)

    def paired(self, rows: Sequence[tf.Tensor]) -> tf.Tensor:
        """Each input against its own class of `rows`: `[B]`."""

        def product(inputs: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
            inputs, rows = (tf.cast(x, wide(self.dtype)) for x in (inputs, rows))
            if rows.shape.rank == 2:
                return tf.cast(tf.reduce_sum(inputs * rows, -1), self.dtype)
            return tf.cast(self.best(tf.reduce_sum(inputs[:, None] * rows, -1)), self.dtype)

        return self._combine(product, rows)

    def _combine(self, product: Callable[..., tf.Tensor], rows: Sequence[tf.Tensor]) -> tf.Tensor:
        total = functools.reduce(tf.add, map(product, self.inputs, rows))
        if self.bias:
            total += tf.reshape(rows[-1], [-1])
        return self.link(total) if self.link else total


def checked_scores(inputs: Sequence[tf.Tensor], weights: Sequence[Any], bias: Any) -> Scores:
    """Scores of a caller's `[B, D]` inputs, `[C, D]` weights and optional `[C]` bias."""
    tables = [Table.of(table, "weights") for table in weights]
    dtype, classes = inputs[0].dtype, tables[0].shape[:1]
    for x, table in zip(inputs, tables, strict=True):
        if x.dtype != dtype or table.dtype not in (dtype, wide(dtype)):
            raise ValueError(
                f"`inputs` must all be {dtype.name}, with `weights` of that type or, beside a half "
                f"type, float32; got {x.dtype.name} and {table.dtype.name}."
            )
        wanted = classes.concatenate([x.shape[-1]])
        if table.shape.rank != 2 or not table.shape.is_compatible_with(wanted):
            raise ValueError(
                f"`weights` must have shape {wanted} for `inputs` of shape {x.shape}, "
                f"got {table.shape}."
            )
    if classes == [0]:
        raise ValueError(f"`weights` must hold at least one class, got shape {tables[0].shape}.")
    if bias is None:
        return Scores(inputs, tables)
    bias = Table.of(bias, "bias")
    check_dtype("bias", bias.dtype, list(dict.fromkeys([dtype, wide(dtype)])))
    if not any(map(bias.shape.is_compatible_with, [classes, classes.concatenate([1])])):
        raise ValueError(f"`bias` must have shape {classes}, one for each class, got {bias.shape}.")
    if not (classes.is_fully_defined() and bias.shape.is_fully_defined()):
        sizes = tf.reduce_prod(bias.dense_shape()), tables[0].dense_shape()[0]
        same = tf.debugging.assert_equal(*sizes, "`bias` must have one entry for each class")
        with tf.control_dependencies([same]):
            inputs = [tf.identity(x) for x in inputs]
    return Scores(inputs, tables, bias)
