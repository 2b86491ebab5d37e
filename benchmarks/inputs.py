"""The seeded inputs and the settings that all contenders share."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

LEARNING_RATE = 0.1
MOMENTUM = 0.9
ARCFACE_MARGIN = 0.5
ARCFACE_SCALE = 64.0
TABLE_DEVIATION = 0.01
PATTERNS = ("random", "sorted", "reversed", "constant", "periodic", "NaN-heavy")


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    """Standard normal float32 values."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def labels(batch: int, classes: int, seed: int = 0) -> np.ndarray:
    """Uniform int64 labels."""
    return np.random.default_rng(seed).integers(classes, size=batch)


def batches(
    convert: Callable[[np.ndarray], Any], batch: int, dim: int, classes: int
) -> Iterator[tuple[Any, Any]]:
    """Embeddings and labels without end. They vary, so that no step finds its rows in the cache."""
    return itertools.cycle(
        [
            (convert(normal(batch, dim, seed=seed)), convert(labels(batch, classes, seed)))
            for seed in range(16)
        ]
    )


def rows(shape: Sequence[int], pattern: str = "random") -> np.ndarray:
    """A matrix to select from, whose rows follow one of `PATTERNS`."""
    x = normal(*shape)
    match pattern:
        case "sorted":
            x.sort()
        case "reversed":
            x = -np.sort(x)
        case "constant":
            x[:] = 1
        case "periodic":
            x[:] = np.arange(shape[-1]) % 64
        case "NaN-heavy":
            x[normal(*shape, seed=1) > -1.28] = np.nan  # Nine in ten.
    return x


def linear_problem(batch: int, dim: int, classes: int) -> tuple[np.ndarray, ...]:
    """The inputs, weights and labels of a linear layer's cross entropy."""
    return normal(batch, dim), normal(classes, dim), labels(batch, classes)
