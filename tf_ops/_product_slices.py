"""A table's gradient that the optimizer's kernel computes itself, a few rows at a time."""

from typing import Any

import tensorflow as tf

from tf_ops._internals import in_xla

_USUAL_BATCH = 256  # Stands in for a batch size that the graph does not know.


class ProductSlices(tf.IndexedSlices):
    """A sparse gradient of which `RowScoresGrad` computes the most rows.

    `update_rows` takes that op's inputs instead of its result, and the graph then skips the result.
    To anything else it is an ordinary `tf.IndexedSlices`.

    Attributes:
        inputs: The product's inputs, `[B, D]`.
        scored: The ids of the rows that it scored, `[n]`.
        upstream: The gradient of its scores, `[B, n]`.
        normalize: Whether it normalised the rows.
        rest: The gradient's other rows.
    """

    def __init__(
        self, whole: tf.IndexedSlices, product: tf.Operation, rest: tf.IndexedSlices
    ) -> None:
        super().__init__(whole.values, whole.indices, whole.dense_shape)
        self.inputs, _, self.scored, self.upstream = product.inputs
        self.normalize, self.rest = product.get_attr("normalize"), rest


def _pieces(tensor: tf.Tensor) -> list[tf.Tensor]:
    """Undoes the concatenation by which a tape adds sparse gradients."""
    return list(tensor.op.inputs[:-1]) if tensor.op.type == "ConcatV2" else [tensor]


def _is_product(rows: tf.Tensor) -> bool:
    op = rows.op
    of_some_rows = op.type == "Manyclass>RowScoresGrad" and not op.get_attr("whole")
    return of_some_rows and op.inputs[1].dtype == tf.resource and rows.shape.rank == 2


def would_defer(inputs: tf.Tensor) -> bool:
    """Whether it pays to defer the rows' gradient of a product with these inputs `[B, D]`.

    Deferring saves writing and reading `[n, D]` numbers, but reads `[B, n]` a second time. Only a
    graph that XLA does not compile can skip one result of an op. Elsewhere the rows would be
    computed twice.
    """
    batch, width = inputs.shape
    skips = tf.is_symbolic_tensor(inputs) and not in_xla()
    return skips and (batch or _USUAL_BATCH) <= (width or 0)


def deferred(gradient: Any) -> Any:
    """Returns a tape's gradient as `ProductSlices` if that is faster, and else unchanged.

    The caller must apply the gradient once, before anything else changes the table. The gradient of
    a normalised row depends on the row, and the update reads the row again.
    """
    if not (isinstance(gradient, tf.IndexedSlices) and tf.is_symbolic_tensor(gradient.indices)):
        return gradient
    rows, ids = _pieces(gradient.values), _pieces(gradient.indices)
    # A tape lists the gradient of the last use first. An unbiased sample scores its draws last.
    place = next((i for i, piece in enumerate(rows) if _is_product(piece)), None)
    if place is None or len(rows) != len(ids) or not would_defer(rows[place].op.inputs[0]):
        return gradient
    product = rows.pop(place).op
    del ids[place]
    no_rows, no_ids = tf.zeros_like(product.inputs[0][:0], tf.float32), tf.zeros([0], tf.int64)
    rest = tf.IndexedSlices(tf.concat([no_rows, *rows], 0), tf.concat([no_ids, *ids], 0))
    return ProductSlices(gradient, product, rest)
