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
    raw.manyclass_update_rows(
        tf.cast(ids, tf.int64),
        tf.cast(values, table.dtype),
        tf.stack([as_wide(setting, table.dtype) for setting in settings]),
        local_variable(table).handle,
        [local_variable(slot).handle for slot in slots],
        rule=rule,
    )


def sum_rows(gradient: tf.IndexedSlices, table_rows: int) -> tf.IndexedSlices:
    """The same gradient with each id once. To keep its length, it ends in zeros at id -1."""
    ids, sums = raw.manyclass_sum_rows(
        tf.cast(gradient.indices, tf.int64), gradient.values, table_rows
    )
    return tf.IndexedSlices(sums, ids, gradient.dense_shape)
