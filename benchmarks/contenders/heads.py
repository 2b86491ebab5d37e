"""Steps of `fit` that compare heads, each with its default metric."""

from typing import Any

import keras
import tensorflow as tf

import keras_layers
from benchmarks import inputs
from benchmarks.clock import Clock
from benchmarks.contenders.ours import VERSION, TickEachStep

__all__ = ["VERSION", "fit_step", "update_step"]


class _WithItsOwnApply(keras_layers.LazySGD):
    """An `apply` of the user's own may read the table's gradient, so the step writes it out."""

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        super().apply(grads, trainable_variables)


def fit_step(
    clock: Clock, xla: bool, head: str, batch: int, dim: int, classes: int, labels: int, policy: str
) -> None:
    """Each row has `labels` labels. The backbone is trivial, but makes the head pass a gradient."""
    layer = getattr(keras_layers, head)(classes, embedding_dim=dim, dtype=policy)
    ids = tf.reshape(inputs.labels(batch * labels, classes), [batch, labels])
    y = ids if labels == 1 else {"labels": ids, "label_weights": tf.ones([batch, labels]) / labels}
    _fit(clock, xla, layer, keras.optimizers.SGD(inputs.LEARNING_RATE), y, batch)


def update_step(
    clock: Clock, xla: bool, fused: bool, head: str, arguments: list[float], batch: int, dim: int
) -> None:
    layer = getattr(keras_layers, head)(*arguments, embedding_dim=dim)
    optimizer = (keras_layers.LazySGD if fused else _WithItsOwnApply)(inputs.LEARNING_RATE, 0.9)
    _fit(clock, xla, layer, optimizer, inputs.labels(batch, layer.num_classes), batch)


def _fit(
    clock: Clock,
    xla: bool,
    head: keras_layers.Head,
    optimizer: keras.Optimizer,
    y: object,
    batch: int,
) -> None:
    dim = head.table.shape[-1]
    backbone = keras.Sequential([keras.Input([dim]), keras.layers.LayerNormalization()])
    model = keras_layers.EmbeddingModel(backbone, head)
    model.compile(optimizer, jit_compile=xla)
    data = tf.data.Dataset.from_tensors((inputs.normal(batch, dim), y)).repeat()
    model.fit(data, steps_per_epoch=10**9, callbacks=[TickEachStep(clock)], verbose=0)
