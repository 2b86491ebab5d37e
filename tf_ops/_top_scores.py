"""Finds each row's best classes with our kernels. cc/common/top_scores.h defines their order."""

from typing import Any

import tensorflow as tf

from tf_ops import _internals
from tf_ops._arguments import as_int64
from tf_ops._library import raw
from tf_ops._row_scores import multiplies_natively
from tf_ops._scores import Scores

_SATURATION = 88  # From this score on, `log_sigmoid` is 0 in float32, so all larger scores tie.
_MOST_COLUMNS = 2**31

_internals.declare_read_only("Manyclass>TopRows")
tf.no_gradient("Manyclass>TopRows")
tf.no_gradient("Manyclass>TopScores")


def _selection(k: Any, span: tf.Tensor, allowed: Any, excluded: Any) -> list[tf.Tensor]:
    return [
        tf.zeros([k, 0]),
        span,
        tf.zeros([0], tf.float16) if allowed is None else allowed,
        as_int64([]) if excluded is None else excluded,
    ]


def top_scores(
    scores: tf.Tensor,
    k: Any,
    span: tf.Tensor,
    allowed: Any,
    excluded: Any,
    bias: tf.Tensor | None = None,
) -> list[tf.Tensor]:
    """Returns the best values and ids `[B, k]`, from float32 scores of the classes in `span`.

    The results have no gradient. `allowed` holds float16 flags, and `excluded` holds the `keys` of
    a `TrueClasses`. Either may be None. `bias` is added to each row, without a pass of its own.
    """
    selection = _selection(k, span, allowed, excluded)
    return list(raw.manyclass_top_scores(*selection, scores, [] if bias is None else [bias]))


def selects_while_scoring(scores: Scores) -> bool:
    table, *others = scores.tables
    plain = not others and table.shape.rank == 2 and scores.link in (None, tf.math.log_sigmoid)
    plain &= scores.bias is None or scores.bias.dtype == tf.float32
    plain &= scores.bias is None or scores.bias.shape.rank == 1
    plain &= (table.shape[0] or 0) <= _MOST_COLUMNS
    return plain and multiplies_natively(scores.inputs[0], table)


def top_rows(
    scores: Scores, k: Any, span: tf.Tensor, allowed: Any, excluded: Any
) -> list[tf.Tensor]:
    """Like `top_scores`, but scores the whole table itself. Needs `selects_while_scoring`."""
    values, ids = raw.manyclass_top_rows(
        *_selection(k, span, allowed, excluded),
        scores.inputs[0],
        scores.tables[0].source,
        scores.bias.source if scores.bias else tf.zeros([0]),
        normalize=scores.normalize,
        ceiling=_SATURATION if scores.link else 0,
    )
    return [scores.link(values) if scores.link else values, ids]
