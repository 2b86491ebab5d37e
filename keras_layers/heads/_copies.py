"""A head like another one, but for some of its arguments."""

from typing import Any

import keras
import numpy as np

from keras_layers import _compat, losses
from keras_layers.heads._head import Head
from keras_layers.heads._noise_head import IN_THE_WEIGHTS, NOISE_WEIGHTS
from keras_layers.heads._tables import build_for


def rebuilt(head: Head, **arguments: Any) -> Head:
    """Built, with weights of its own that start afresh."""
    layers = _compat.layers_of(head)
    schedules = [
        x for layer in layers for x in vars(layer).values() if isinstance(x, losses.Schedule)
    ]
    classes = {type(x).__name__: type(x) for x in [*layers, *schedules]}
    with keras.saving.custom_object_scope(classes):
        copy = type(head).from_config({**head.get_config(), **arguments})
    build_for(copy, [keras.KerasTensor([None, table.shape[-1]]) for table in head.tables])
    return copy


def arguments_by_class(head: Head) -> list[str]:
    """The names of those that hold a value for each class."""
    config = head.get_config()

    def by_class(name: str) -> bool:
        value: Any = getattr(head, name, None)
        if isinstance(value, keras.initializers.Constant):
            value = value.value
        listed = isinstance(value, list | tuple | np.ndarray) and name != "margin"
        in_weights = isinstance(config[name], str) and config[name] == IN_THE_WEIGHTS
        return (
            in_weights or losses.is_by_class(value) or (listed and len(value) == head.num_classes)
        )

    return list(filter(by_class, config))


def learnt_weights(head: Head) -> dict[tuple[str, str], keras.Variable]:
    """All but those that hold an argument, by the kind of their layer and their name."""
    found: dict[int, Any] = {}
    for layer in _compat.layers_of(head):  # An inner layer's names replace the outer one's.
        kind = "" if layer is head else type(layer).__name__
        found |= {id(w): ((kind, w.name), w) for w in layer.weights if w.name not in NOISE_WEIGHTS}
    return dict(found.values())
