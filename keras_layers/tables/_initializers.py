"""Keras' initializers as formulas for one element, so that a table fills in place."""

import math
from typing import Any, NamedTuple

import keras
import numpy as np

_STOCK = keras.initializers
_WITHIN_TWO_DEVIATIONS = math.erf(math.sqrt(2))
_TRUNCATED_DEVIATION = 0.87962566  # Of a standard normal within two deviations.


class Distribution(NamedTuple):
    """As `fill_rows` takes it."""

    settings: tuple[float, float, float]
    normal: bool


def constant_of(initializer: Any) -> float | None:
    if type(initializer) is _STOCK.Constant and np.ndim(initializer.value) == 0:
        return float(initializer.value)
    return {_STOCK.Zeros: 0.0, _STOCK.Ones: 1.0}.get(type(initializer))


def distribution_of(initializer: Any, shape: Any) -> Distribution | None:
    """None unless it draws each element on its own, from an integer seed."""
    if not isinstance(getattr(initializer, "seed", None), int):
        return None
    call = type(initializer).__call__
    if call is _STOCK.RandomUniform.__call__:
        low, high = initializer.minval, initializer.maxval
        return Distribution(((low + high) / 2, (high - low) / 2, 1), False)
    if call in (_STOCK.RandomNormal.__call__, _STOCK.TruncatedNormal.__call__):
        reach = 1 if call is _STOCK.RandomNormal.__call__ else _WITHIN_TWO_DEVIATIONS
        return Distribution((initializer.mean, initializer.stddev, reach), True)
    if call is not _STOCK.VarianceScaling.__call__ or getattr(initializer, "input_axes", None):
        return None
    fans = [size * math.prod(shape[:-2]) for size in shape[-2:]]
    fan = {"fan_in": fans[0], "fan_out": fans[-1], "fan_avg": sum(fans) / len(fans)}
    deviation = math.sqrt(initializer.scale / fan[initializer.mode])
    if initializer.distribution == "uniform":
        return Distribution((0, deviation * math.sqrt(3), 1), False)
    if initializer.distribution == "untruncated_normal":
        return Distribution((0, deviation, 1), True)
    return Distribution((0, deviation / _TRUNCATED_DEVIATION, _WITHIN_TWO_DEVIATIONS), True)
