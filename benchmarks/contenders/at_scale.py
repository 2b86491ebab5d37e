"""The life of a very large Partial FC model, with the time and peak memory of each phase."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import keras

import keras_layers
from benchmarks import inputs, memory
from benchmarks.clock import Clock
from benchmarks.contenders import ours

VERSION = ours.VERSION
BATCH = 128


@contextlib.contextmanager
def _phase(phases: dict[str, Any], name: str) -> Iterator[dict[str, float]]:
    memory.reset_peak()
    began = time.perf_counter()
    yield phases.setdefault(name, {})
    phases[name] |= {"seconds": time.perf_counter() - began, "peak_mb": memory.peak_mb()}


def _loss(model: keras.Model, dim: int, classes: int) -> float:
    return model.evaluate(ours.dataset(BATCH, dim, classes, 1), verbose=0, return_dict=True)["loss"]


def train(
    _: Clock, dim: int, classes: int, rate: float, steps: int, row_wise: bool, path: str | None
) -> dict[str, Any]:
    phases: dict[str, Any] = {}
    with _phase(phases, "build"):
        model = ours.embedding_model(dim, classes, rate)
        model.compile(
            keras.optimizers.SGD(inputs.LEARNING_RATE, inputs.MOMENTUM),
            head_optimizer=keras_layers.LazyAdagrad(0.1, row_wise=True) if row_wise else None,
        )
    with _phase(phases, f"train {steps} steps"):
        model.fit(ours.dataset(BATCH, dim, classes, steps), verbose=0)
    with _phase(phases, "evaluate") as phase:
        phase["loss"] = _loss(model, dim, classes)
    if path:
        with _phase(phases, "save"):
            model.save(path)
    return {"phases": phases}


def reload(_: Clock, dim: int, classes: int, path: str) -> dict[str, Any]:
    phases: dict[str, Any] = {}
    with _phase(phases, "reload"):
        model = keras.saving.load_model(path)
    with _phase(phases, "evaluate again") as phase:
        phase["loss"] = _loss(model, dim, classes)
    return {"phases": phases}
