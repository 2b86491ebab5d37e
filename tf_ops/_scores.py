"""Scores a batch of inputs against the rows of class tables."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_ops._arguments import as_int64, check_dtype, sum_along, wide
from tf_ops._gather_rows import RowSource
from tf_ops._kth_value import kth_value
from tf_ops._product_slices import would_defer
from tf_ops._rounding import product_bound
from tf_ops._row_scores import multiplies_natively, row_scores, stock_scores, unit_vectors

_MOST_KEPT_SCORES = 2**24  # 64 MB, and as much again for their gradient.


def norms_of(vectors: tf.Tensor) -> tf.Tensor:
    """Returns the L2 norms along the last axis, with a finite gradient at zero."""
    units = unit_vectors(vectors)
    return sum_along(tf.cast(vectors, units.dtype) * units, -1)


def rows_or_zeros(kept: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Zeroes the rows that are not `kept`. `Select` is several times as fast as `tf.where`."""
    return tf.raw_ops.Select(condition=kept, x=rows, y=tf.zeros_like(rows))


@dataclasses.dataclass(frozen=True)
class StockRows:
    """Acts as a `RowSource`, but reads with stock TensorFlow ops instead of our kernel."""

    source: tf.Variable | tf.Tensor
    # A factor for each vector. For cosines it also brings the vector to unit length.
    scales: "StockRows | None" = None
    # Whether `span` uses `tf.slice`, whose gradient is dense, instead of `tf.gather`.
    sliced: bool = False

    @property
    def shape(self) -> tf.TensorShape:
        return self.source.shape

    def gather(self, ids: tf.Tensor, dtype: tf.DType, normalize: bool, padded: bool) -> tf.Tensor:
        rows = tf.gather(self.source, ids)
        if self.scales:
            scales = self.scales.gather(ids, wide(dtype), False, padded)
            return tf.cast(tf.cast(rows, scales.dtype) * tf.expand_dims(scales, -1), dtype)
        return tf.cast(unit_vectors(rows) if normalize else rows, dtype)

    def span(self, start: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
        """Returns `size` rows from `start` on, in their stored dtype."""
        if not self.sliced:
            return tf.gather(self.source, as_int64(start) + as_int64(tf.range(size)))
        rest = self.shape[1:].as_list()
        return tf.slice(self.source, [start, *[0] * len(rest)], [size, *rest])

    def products(
        self, inputs: tf.Tensor, start: tf.Tensor, size: tf.Tensor, normalize: bool
    ) -> tf.Tensor:
        """Returns `stock_scores` of a span. It scales the products, not the rows, to save time."""
        rows = self.span(start, size)
        if not self.scales:
            rows = unit_vectors(rows) if normalize else rows
            return stock_scores(inputs, tf.cast(rows, inputs.dtype))
        dtype = wide(inputs.dtype)  # Before the scaling, a product could overflow float16.
        products = stock_scores(tf.cast(inputs, dtype), tf.cast(rows, dtype))
        return tf.cast(products * tf.cast(self.scales.span(start, size), dtype), inputs.dtype)


@dataclasses.dataclass(frozen=True)
class Scores:
    """`link(bias + sum of inputs @ table.T)`, evaluated for whichever classes are asked for.

    A table is `[C, D]`, or `[C, K, D]` if each class has K vectors and takes the best of their
    scores.
    """

    # Each is `[B, D]`, in the dtype in which the products are computed.
    inputs: Sequence[tf.Tensor]
    tables: Sequence[RowSource]
    bias: RowSource | None = None
    normalize: bool = False  # Whether the tables' vectors are scaled to unit length.
    link: Callable[[tf.Tensor], tf.Tensor] | None = None
    stock: bool = False  # Whether to use only TensorFlow's own ops.

    @property
    def dtype(self) -> tf.DType:
        return self.inputs[0].dtype

    @property
    def weights(self) -> list[RowSource]:
        """The tables, and then the bias if there is one."""
        return [*self.tables, self.bias] if self.bias else list(self.tables)

    def form_of(self, weight: RowSource) -> tuple[tf.DType, bool]:
        """Returns the dtype in which a weight's rows are used, and whether they are normalized."""
        return (wide(self.dtype), False) if weight is self.bias else (self.dtype, self.normalize)

    def rows(self, ids: tf.Tensor, padded: bool = False) -> list[tf.Tensor]:
        """Returns these classes' rows from each of `weights`."""
        return [w.gather(ids, *self.form_of(w), padded) for w in self.weights]

    def with_inputs(self, inputs: Sequence[tf.Tensor]) -> "Scores":
        return dataclasses.replace(self, inputs=inputs)

    def on_stock_ops(self, weights: Sequence[tf.Tensor | tf.Variable]) -> "Scores":
        """Returns equal `Scores` that use only stock ops, given the values of `self.weights`."""
        rows: list[Any] = list(map(StockRows, weights))
        bias = rows.pop() if self.bias else None
        return dataclasses.replace(self, tables=rows, bias=bias, stock=True)

    def only_rows(self, kept: tf.Tensor) -> "Scores":
        """Zeroes the inputs that are not `kept`, so that a NaN in padding reaches no gradient."""
        return self.with_inputs([rows_or_zeros(kept, x) for x in self.inputs])

    def best(self, scores: tf.Tensor) -> tf.Tensor:
        """Returns the best score among each class's K vectors, which are on the last axis."""
        return tf.reduce_max(scores, -1) if self.stock else kth_value(scores, scores.shape[-1])[0]

    def of_classes(self, ids: tf.Tensor) -> tf.Tensor:
        """Returns `against(rows(ids))`. If our kernel computes it, the rows are not copied."""
        if self.stock or not all(map(multiplies_natively, self.inputs, self.tables)):
            return self.against(self.rows(ids))

        def product(inputs: tf.Tensor, table: RowSource) -> tf.Tensor:
            found = row_scores(inputs, table, ids, self.normalize)
            return found if table.shape.rank == 2 else self.best(found)

        bias = [self.bias.gather(ids, wide(self.dtype))] if self.bias else []
        return self._combine(product, [*self.tables, *bias])

    def of_all_if_cheaper(self) -> tf.Tensor | None:
        """Returns the scores of all classes, if keeping them is cheaper than a dense gradient.

        The table's gradient is then one that `deferred` hands to the update as a product.
        """
        (inputs, *others), table = self.inputs, self.tables[0]
        batch, classes = inputs.shape[0], table.shape[0]
        trains = table.source.dtype == tf.resource and not table.frozen
        if others or not trains or table.shape.rank != 2:
            return None
        few = batch and batch * classes <= _MOST_KEPT_SCORES
        if not (few and multiplies_natively(inputs, table) and would_defer(inputs)):
            return None
        return self.of_classes(tf.range(classes, dtype=tf.int64))

    def multiplies_in_place(self) -> bool:
        """Whether `of_span` needs no copy of the rows."""
        tables: Sequence[Any] = self.tables
        return self.stock and all(
            x.sliced and x.source.dtype == self.dtype and (x.scales or not self.normalize)
            for x in tables
        )

    def of_span(self, start: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
        """Returns the scores `[B, size]` of the classes from `start` on."""
        if not self.stock:
            return self.of_classes(as_int64(start) + as_int64(tf.range(size)))

        def product(inputs: tf.Tensor, table: StockRows) -> tf.Tensor:
            found = table.products(inputs, start, size, self.normalize)
            return found if table.shape.rank == 2 else self.best(found)

        weights: list[Any] = self.weights
        if self.bias:
            weights[-1] = tf.cast(weights[-1].span(start, size), wide(self.dtype))
        return self._combine(product, weights)

    def against(self, rows: Sequence[tf.Tensor]) -> tf.Tensor:
        """Scores every input against every class in `rows`, and returns `[B, n]`."""

        def product(inputs: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
            native = not self.stock and multiplies_natively(inputs, rows)
            found = row_scores(inputs, RowSource.of(rows)) if native else stock_scores(inputs, rows)
            return found if rows.shape.rank == 2 else self.best(found)

        return self._combine(product, rows)

    def paired(self, rows: Sequence[tf.Tensor]) -> tf.Tensor:
        """Scores each input against its own classes in `rows`, read for ids `[B]` or `[B, K]`."""
        return self._paired(rows, lambda inputs, rows: sum_along(inputs * rows, -1))

    def level(self, rows: Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns `[B, 2]`: the lowest and highest score that ties with each `paired` score.

        A matrix product could round the same dot product to any value in that range.
        """
        bounds = [functools.partial(product_bound, side, self.dtype) for side in (-1, 1)]
        ends = tf.stack([self._paired(rows, bound) for bound in bounds], -1)
        return tf.stop_gradient(tf.cast(ends, wide(self.dtype)))

    def _paired(
        self, rows: Sequence[tf.Tensor], dot: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    ) -> tf.Tensor:
        vectors = self.tables[0].shape.rank - 2

        def product(inputs: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
            inputs = inputs[(slice(None), *[None] * (rows.shape.rank - 2))]
            sums = dot(tf.cast(inputs, wide(self.dtype)), tf.cast(rows, wide(self.dtype)))
            return tf.cast(self.best(sums) if vectors else sums, self.dtype)

        return self._combine(product, rows)

    def _combine(self, product: Callable[..., tf.Tensor], rows: Sequence[Any]) -> tf.Tensor:
        total = functools.reduce(tf.add, map(product, self.inputs, rows))
        # 16 bits are too coarse for values as large as a log-probability.
        if self.bias or self.link:
            total = tf.cast(total, wide(self.dtype))
        if self.bias:
            total += rows[-1][..., 0] if self.bias.shape.rank == 2 else rows[-1]
        return self.link(total) if self.link else total


def checked_scores(
    inputs: Sequence[tf.Tensor],
    weights: Sequence[Any],
    bias: Any,
    names: tuple[str, str] = ("inputs", "weights"),
) -> Scores:
    """Checks a user's inputs `[B, D]`, weights `[C, D]` and optional bias `[C]`, as `Scores`."""
    tables = [RowSource.of(table, names[1]) for table in weights]
    dtype, classes = inputs[0].dtype, tables[0].shape[:1]
    for x, table in zip(inputs, tables, strict=True):
        if x.dtype != dtype or table.dtype not in (dtype, wide(dtype)):
            raise ValueError(
                f"`{names[0]}` must all be {dtype.name}, with `{names[1]}` of that type (or "
                f"float32, if that type has 16 bits); got {x.dtype.name} and {table.dtype.name}."
            )
        wanted = classes.concatenate([x.shape[-1]])
        if table.shape.rank != 2 or not table.shape.is_compatible_with(wanted):
            raise ValueError(
                f"`{names[1]}` must have shape {wanted} for `{names[0]}` of shape {x.shape}, "
                f"got {table.shape}."
            )
    if classes == [0]:
        raise ValueError(f"`{names[1]}` must hold at least one class, got shape {tables[0].shape}.")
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
