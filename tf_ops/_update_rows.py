"""In-place steps on the rows of a variable. cc/common/update_rows.h has the formulas."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_ops._arguments import as_wide
from tf_ops._internals import local_variable
from tf_ops._library import raw
from tf_ops._sparse_gradients import OuterSlices


def update_rows(
    table: tf.Variable,
    gradient: tf.IndexedSlices,
    rule: str,
    slots: Sequence[tf.Variable] = (),
    *,
    enabled: tf.Tensor | None = None,
    rate: Any = 0.0,
    shrink: Any = 0.0,
    coupled_decay: Any = 0.0,
    first: Any = 0.0,
    second: Any = 0.0,
    epsilon: Any = 0.0,
) -> None:
    """Sums the gradient's rows of equal ids, and applies `rule` to the current replica's rows.

    Nothing changes if the scalar `enabled` is false. A branch would do the same, but it makes the
    host wait for a GPU, and XLA could copy the table for it.
    """
    settings = (rate, shrink, coupled_decay, first, second, epsilon)
    rest = (
        tf.stack([as_wide(setting, table.dtype) for setting in settings]),
        local_variable(table).handle,
        [local_variable(slot).handle for slot in slots],
    )
    outer = isinstance(gradient, OuterSlices)
    ids = gradient.ids if outer else tf.cast(gradient.indices, tf.int64)
    if enabled is not None:
        ids = tf.where(enabled, ids, tf.constant(-1, tf.int64))
    if outer:
        factors, vectors = as_wide(gradient.factors, table.dtype), gradient.vectors
        raw.manyclass_update_outer_rows(
            factors, ids, tf.cast(vectors, table.dtype), *rest, rule=rule
        )
    else:
        raw.manyclass_update_rows(ids, tf.cast(gradient.values, table.dtype), *rest, rule=rule)
