"""The NumPy peers."""

import numpy as np

from benchmarks import inputs
from benchmarks.clock import Clock

VERSION = f"NumPy {np.__version__}"


def argpartition(clock: Clock, shape: list[int], k: int, axis: int) -> None:
    x = inputs.rows(shape)

    def step() -> object:
        indices = np.argpartition(x, k - 1, axis).take([k - 1], axis)
        return np.take_along_axis(x, indices, axis), indices

    clock.repeat(step)


def partition(clock: Clock, shape: list[int], k: int, axis: int) -> None:
    x = inputs.rows(shape)
    clock.repeat(lambda: np.partition(x, k - 1, axis).take(k - 1, axis))
