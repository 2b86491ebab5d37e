"""Turns the optimizers given to an `EmbeddingModel` into one that updates tables by rows."""

import warnings
from typing import Any

import keras

from keras_layers import _optimizer_internals
from keras_layers._head import Head
from keras_layers._row_step import RowStep, whole_table_settings
from keras_layers._table import is_table


def _unscaled(optimizer: Any) -> Any:
    scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if scaled else optimizer


def _by_rows(optimizer: Any, **attributes: Any) -> Any:
    stock = optimizer.__class__
    if issubclass(stock, RowStep) and type(optimizer) is stock and not attributes:
        return optimizer
    if issubclass(stock, RowStep) or stock.apply is keras.optimizers.Optimizer.apply:
        return _optimizer_internals.view_of(optimizer, RowStep, **attributes)
    if attributes:
        raise ValueError(
            f"`head_optimizer` cannot go with {stock.__name__}, which has its own step."
        )
    return optimizer


def for_model(optimizer: Any, head_optimizer: Any, head: Head) -> tuple[Any, Any]:
    """The optimizer of the whole model, and the head's own, to which the first passes its part."""
    optimizer, partner = keras.optimizers.get(optimizer), None
    if optimizer is None:
        return None, None
    attributes: dict[str, Any] = {}
    if head_optimizer is not None:
        partner = _by_rows(_unscaled(keras.optimizers.get(head_optimizer)), partner=None)
        if vars(partner) is vars(_unscaled(optimizer)):
            raise ValueError("`head_optimizer` must be another object than `optimizer`.")

        def partner_owns(_: Any, variable: Any) -> bool:
            return any(variable is own for own in [*head.tables, head.bias])

        attributes = {"partner": partner, "partner_owns": partner_owns}
    inner = _by_rows(_unscaled(optimizer), **attributes)
    if _unscaled(optimizer) is optimizer:
        return inner, partner
    _optimizer_internals.replace_inner(optimizer, inner)
    return optimizer, partner


def warn_of_whole_tables(optimizer: Any, variables: list[Any]) -> None:
    """Warns if a step will cost what the tables cost."""
    main, causes = _unscaled(optimizer), []
    for table in filter(is_table, variables):
        own = main.partner if isinstance(main, RowStep) and main.partner_owns(table) else main
        if not (isinstance(own, RowStep) and own.has_row_rule):
            causes.append(f"the optimizer {type(own).__name__}")
        causes += [f"`{name}`" for name in whole_table_settings(own)]
        for name in ("constraint", "regularizer"):
            if getattr(table, name) is not None:
                causes.append(f"the {name} of '{table.path}'")
    if causes:
        warnings.warn(
            f"Each step will cost the whole table, because of {' and '.join(dict.fromkeys(causes))}"
            ". SGD, Adam, AdamW and Adagrad can update only the rows in use.",
            stacklevel=3,
        )
