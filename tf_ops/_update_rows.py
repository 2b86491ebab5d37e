"""In-place steps on the rows of a variable. cc/common/update_rows.h has the formulas."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_ops._arguments import as_wide
from tf_ops._internals import local_variable
from tf_ops._library import raw


def update_rows(
    table: tf.Variable,
    ids: tf.Tensor,
    values: tf.Tensor,
    rule: str,
    slots: Sequence[tf.Variable] = (),
    *,
    rate: Any = 0.0,
    shrink: Any = 0.0,
    coupled_decay: Any = 0.0,
    first: Any = 0.0,
    second: Any = 0.0,
    epsilon: Any = 0.0,
) -> None:
    """Sums the `values` of equal ids, and applies `rule` to the current replica's rows."""
    settings = (rate, shrink, coupled_decay, first, second, epsilon)
    rest = (
        tf.stack([as_wide(setting, table.dtype) for setting in settings]),
        local_variable(table).handle,
        [local_variable(slot).handle for slot in slots],
    )
    ids, outer = tf.cast(ids, tf.int64), _outer_product_behind(values)
    if outer is None:
        raw.manyclass_update_rows(ids, tf.cast(values, table.dtype), *rest, rule=rule)
        return
    inputs, factors = tf.cast(outer[0], table.dtype), as_wide(outer[1], table.dtype)
    ids = tf.reshape(ids, tf.shape(factors))
    raw.manyclass_update_outer_rows(factors, ids, inputs, *rest, rule=rule)


def _outer_product_behind(values: Any) -> Sequence[tf.Tensor] | None:
    """The inputs and slopes, if `values` is NCE's gradient in a graph. That then goes unwritten."""
    if not tf.is_symbolic_tensor(values) or values.op.type != "Reshape":
        return None
    source = values.op.inputs[0]
    if source.op.type != "Manyclass>NceLossGrad" or not source.shape[-1]:
        return None
    same_rows = values.shape.rank == 2 and values.shape[1] == source.shape[-1]
    return source.op.inputs if same_rows else None


def sum_rows(gradient: tf.IndexedSlices, table_rows: int) -> tf.IndexedSlices:
    """The same gradient with each id once. To keep its length, it ends in zeros at id -1."""
    ids, sums = raw.manyclass_sum_rows(
        tf.cast(gradient.indices, tf.int64), gradient.values, table_rows
    )
    return tf.IndexedSlices(sums, ids, gradient.dense_shape)
