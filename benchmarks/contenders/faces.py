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
    _: Clock,
    dim: int,
    sample_rate: float,
    rate: float,
    decay: float,
    clip: float,
    at_once: bool = False,
    **job: Any,
) -> dict[str, Any]:
    """With `at_once`, a sampled center gets in one step what a dense optimizer spreads over ten."""
    keras.utils.set_random_seed(job["seed"])
    classes, steps = face_loop.sizes_of(job["data"], job["batch"], job["epochs"])

    def sgd(rate: float, momentum: float, decay: float, **clipping: float) -> keras.Optimizer:
        schedule = keras.optimizers.schedules.PolynomialDecay(rate, steps, 0.0, power=2)
        return keras_layers.LazySGD(schedule, momentum, coupled_weight_decay=decay, **clipping)

    model = keras_layers.EmbeddingModel(
        small_backbone((32, 32, 1), dim), keras_layers.PartialFC(classes, sample_rate)
    )
    model.compile(
        sgd(rate, 0.9, decay, global_clipnorm=clip),
        head_optimizer=sgd(10 * rate, 0.0, decay / sample_rate)
        if at_once
        else sgd(rate, 0.9, decay),
        metrics=[],
    )
    return face_loop.run(model.train_on_batch, model.predict_on_batch, **job)
