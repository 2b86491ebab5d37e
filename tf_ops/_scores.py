"""How a batch of inputs scores against the rows of class tables."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_ops._arguments import check_dtype, sum_along, wide
from tf_ops._gather_rows import RowSource
from tf_ops._kth_value import kth_value

_ROUNDINGS = 8
_LEAST_SQUARED_NORM = 1e-24


def _native_best(scores: tf.Tensor) -> tf.Tensor:
    return kth_value(scores, scores.shape[-1])[0]


def unit_vectors(vectors: tf.Tensor) -> tf.Tensor:
    """Normalises the last axis, in float32 at least. A zero vector stays, with gradient 1."""
    vectors = tf.cast(vectors, wide(vectors.dtype))
    squares = tf.reduce_sum(tf.square(vectors), -1, keepdims=True)
    return vectors * tf.math.rsqrt(
        tf.where(squares < _LEAST_SQUARED_NORM, tf.ones_like(squares), squares)
    )


def norms_of(vectors: tf.Tensor) -> tf.Tensor:
    """Along the last axis, with a finite gradient at zero."""
    units = unit_vectors(vectors)
    return sum_along(tf.cast(vectors, units.dtype) * units, -1)


def rows_or_zeros(kept: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """`Select` copies whole rows, several times as fast as `tf.where` broadcasts."""
    return tf.raw_ops.Select(condition=kept, x=rows, y=tf.zeros_like(rows))


@dataclasses.dataclass(frozen=True)
class Scores:
    """`link(bias + sum of inputs @ table.T)`, evaluated for whichever classes are asked for.

    A table is `[C, D]`, or `[C, K, D]` if the best of K vectors speaks for a class.
    """

    inputs: Sequence[tf.Tensor]  # Each `[B, D]`, all of the type in which products are taken.
    tables: Sequence[RowSource]
    bias: RowSource | None = None
    normalize: bool = False  # Whether the tables' vectors are scaled to unit length.
    link: Callable[[tf.Tensor], tf.Tensor] | None = None
    best: Callable[[tf.Tensor], tf.Tensor] = _native_best

    @property
    def dtype(self) -> tf.DType:
        return self.inputs[0].dtype

    @property
    def weights(self) -> list[RowSource]:
        """The tables, and then the bias if there is one."""
        return [*self.tables, self.bias] if self.bias else list(self.tables)

    def form_of(self, weight: RowSource) -> tuple[tf.DType, bool]:
        """The type in which a weight's rows are used, and whether at unit length."""
        return (wide(self.dtype), False) if weight is self.bias else (self.dtype, self.normalize)

    def rows(self, ids: tf.Tensor, padded: bool = False) -> list[tf.Tensor]:
        """The given classes' part of each of `weights`."""
        return [w.gather(ids, *self.form_of(w), padded) for w in self.weights]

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

    def paired(self, rows: Sequence[tf.Tensor], slack: float = 0.0) -> tf.Tensor:
        """Each input against its own classes of `rows`, whose ids were `[B]` or `[B, K]`.

        Each product moves by `slack` times the sum of the sizes of its terms.
        """
        vectors = self.tables[0].shape.rank - 2

        def product(inputs: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
            inputs = inputs[(slice(None), *[None] * (rows.shape.rank - 2))]
            terms = tf.cast(inputs, wide(self.dtype)) * tf.cast(rows, wide(self.dtype))
            sums = sum_along(terms + slack * tf.abs(terms) if slack else terms, -1)
            return tf.cast(self.best(sums) if vectors else sums, self.dtype)

        return self._combine(product, rows)

    def level(self, rows: Sequence[tf.Tensor]) -> tf.Tensor:
        """`[B, 2]`: between what ends a matrix product could round the `paired` scores."""
        slack = _ROUNDINGS * np.finfo(wide(self.dtype).as_numpy_dtype).eps.item()
        ends = tf.stack([self.paired(rows, -slack), self.paired(rows, slack)], -1)
        return tf.stop_gradient(tf.cast(ends, wide(self.dtype)))

    def _combine(self, product: Callable[..., tf.Tensor], rows: Sequence[tf.Tensor]) -> tf.Tensor:
        total = functools.reduce(tf.add, map(product, self.inputs, rows))
        if self.bias or self.link:  # A half type is too coarse at the size of a log-probability.
            total = tf.cast(total, wide(self.dtype))
        if self.bias:
            total += rows[-1][..., 0] if self.bias.shape.rank == 2 else rows[-1]
        return self.link(total) if self.link else total


def checked_scores(inputs: Sequence[tf.Tensor], weights: Sequence[Any], bias: Any) -> Scores:
    """Scores of a caller's `[B, D]` inputs, `[C, D]` weights and optional `[C]` bias."""
    tables = [RowSource.of(table, "weights") for table in weights]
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
    bias = RowSource.of(bias, "bias")
    check_dtype("bias", bias.dtype, list(dict.fromkeys([dtype, wide(dtype)])))
    if not any(map(bias.shape.is_compatible_with, [classes, classes.concatenate([1])])):
        raise ValueError(f"`bias` must have shape {classes}, one for each class, got {bias.shape}.")
    if not (classes.is_fully_defined() and bias.shape.is_fully_defined()):
        sizes = tf.reduce_prod(bias.dense_shape()), tables[0].dense_shape()[0]
        same = tf.debugging.assert_equal(*sizes, "`bias` must have one entry for each class")
        with tf.control_dependencies([same]):
            inputs = [tf.identity(x) for x in inputs]
    return Scores(inputs, tables, bias)
