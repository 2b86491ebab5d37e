"""insightface's recipe in manyclass, as docs/mapping.md gives it."""

import sys
from typing import Any

import keras

import keras_layers
from benchmarks import face_loop
from benchmarks.clock import Clock
from benchmarks.contenders import ours
from benchmarks.launcher import ROOT

sys.path.insert(0, str(ROOT / "examples"))
from backbones import small_backbone  # noqa: E402

VERSION = ours.VERSION


def train(
    _: Clock, dim: int, sample_rate: float, rate: float, decay: float, clip: float, **job: Any
) -> dict[str, Any]:
    keras.utils.set_random_seed(job["seed"])
    classes, steps = face_loop.sizes_of(job["data"], job["batch"], job["epochs"])
    schedule = keras.optimizers.schedules.PolynomialDecay(rate, steps, 0.0, power=2)
    model = keras_layers.EmbeddingModel(
        small_backbone((32, 32, 1), dim), keras_layers.PartialFC(classes, sample_rate)
    )
    model.compile(
        keras_layers.LazySGD(schedule, 0.9, coupled_weight_decay=decay, global_clipnorm=clip),
        head_optimizer=keras_layers.LazySGD(schedule, 0.9, coupled_weight_decay=decay),
        metrics=[],
    )
    return face_loop.run(model.train_on_batch, model.predict_on_batch, **job)
