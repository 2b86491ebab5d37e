"""Turns the optimizers given to an `EmbeddingModel` into one that updates tables by rows."""

from collections.abc import Callable
from typing import Any

import keras

from keras_layers import _compat
from keras_layers.optimizers._row_step import RowStep


def _by_rows(optimizer: Any, **attributes: Any) -> Any:
    stock = optimizer.__class__
    if issubclass(stock, RowStep) and type(optimizer) is stock and not attributes:
        return optimizer
    if issubclass(stock, RowStep) or stock.apply is keras.optimizers.Optimizer.apply:
        return _compat.view_of(optimizer, RowStep, **attributes)
    if attributes:
        raise ValueError(
            f"`head_optimizer` cannot go with {stock.__name__}, which has its own step."
        )
    return optimizer


def for_model(
    optimizer: Any, head_optimizer: Any, is_the_heads: Callable[[Any], bool], scales_loss: bool
) -> tuple[Any, Any]:
    """The optimizer of the whole model, and the head's own, to which the first passes its part."""
    optimizer, partner = keras.optimizers.get(optimizer), None
    if optimizer is None:
        return None, None
    main, attributes = _compat.unscaled(optimizer), {}
    if scales_loss and main is optimizer:
        optimizer = keras.optimizers.LossScaleOptimizer(main, name="loss_scale_optimizer")
    if head_optimizer is not None:
        partner = _by_rows(_compat.unscaled(keras.optimizers.get(head_optimizer)), partner=None)
        if vars(partner) is vars(main):
            raise ValueError("`head_optimizer` must be another object than `optimizer`.")
        attributes = {"partner": partner, "partner_owns": staticmethod(is_the_heads)}
        attributes |= _compat.swapping_averages_of(partner, scaled=main is not optimizer)
    if main is optimizer:
        return _by_rows(main, **attributes), partner
    _compat.set_inner(optimizer, _by_rows(main, **attributes))
    return optimizer, partner


def slots_of(optimizer: Any, weight: Any) -> list[keras.Variable]:
    """`optimizer` is the model's, without its loss scaling."""
    owner = optimizer._owner_of(weight) if isinstance(optimizer, RowStep) else optimizer
    if not (isinstance(owner, RowStep) and owner.has_row_rule):
        raise ValueError(f"`slots` knows SGD, Adam, AdamW and Adagrad, not {type(owner).__name__}.")
    if not any(weight is variable for variable in owner.built_for):
        name = getattr(weight, "path", type(weight).__name__)
        raise ValueError(f"`weight` must be a trainable weight of this model, got {name}.")
    return owner.slots(weight, owner._rule(weight))
