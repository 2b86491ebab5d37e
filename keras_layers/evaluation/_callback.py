"""What the callbacks share: the model that embeds, and when to judge it."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_layers.evaluation._embedder import Embedder
from tf_ops import parts


def one_or_more(name: str, value: Any, check: Callable[..., Any], *limits: Any) -> Any:
    if not np.ndim(value):
        return check(name, value, *limits)
    if not len(value):
        raise ValueError(f"`{name}` must not be an empty list.")
    return [check(name, one, *limits) for one in value]


class Evaluation(keras.callbacks.Callback):
    def __init__(self, flip: bool, backbone: Any, freq: int | str) -> None:
        super().__init__()
        if not isinstance(backbone, keras.Layer | None):
            raise ValueError(f"`backbone` must be a Keras model or layer, got {backbone!r}.")
        if isinstance(freq, str):
            parts.as_choice("freq", freq, ["epoch"])
        else:  # Keras waits for each step's logs only if a callback has this method.
            freq = parts.as_int("freq", freq, 1)
            self.on_train_batch_end = self._after_steps
        self.flip, self.backbone, self.freq = parts.as_bool("flip", flip), backbone, freq
        self._embedder: Embedder | None = None
        self._latest: dict[str, float] = {}
        self._period = 0

    def _first_inputs(self) -> list[Any]:
        """A batch of each set of examples, after checking what can be without a whole pass."""
        raise NotImplementedError

    def _figures(self, embed: Embedder) -> dict[str, float]:
        raise NotImplementedError

    def _prepared(self, model: Any) -> Embedder:
        source = model if self.backbone is None else self.backbone
        if not isinstance(source, keras.Layer):
            raise ValueError(f"`model` must be a Keras model, got {model!r}.")
        if self._embedder is None or self._embedder.model is not source:
            strategy = getattr(
                source if isinstance(source, keras.Model) else model, "distribute_strategy", None
            )
            embedder = Embedder(source, strategy or tf.distribute.get_strategy(), self.flip)
            for inputs in self._first_inputs():
                embedder(inputs)
            self._embedder = embedder
        return self._embedder

    def evaluate(self, model: keras.Model) -> dict[str, float]:
        """The figures that it would log now. On several workers, every one must make the call."""
        return self._figures(self._prepared(model))

    def on_train_begin(self, logs: Any = None) -> None:
        self._embedder, self._latest = None, {}
        self._prepared(self.model)

    def on_train_end(self, logs: Any = None) -> None:
        self._embedder = None

    def _periods_done(self) -> int:
        """By the optimizer's count, with which a resumed run carries on."""
        return int(tf.convert_to_tensor(self.model.optimizer.iterations)) // int(self.freq)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self.freq != "epoch":
            self._period = self._periods_done()

    def _after_steps(self, batch: int, logs: Any = None) -> None:
        if (period := self._periods_done()) > self._period:
            self._period, self._latest = period, self.evaluate(self.model)
            if logs is not None:
                logs.update(self._latest)

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        if self.freq == "epoch" or not self._latest:
            self._latest = self.evaluate(self.model)
        if logs is not None:
            logs.update(self._latest)

    def get_config(self) -> dict[str, Any]:
        return {"flip": self.flip, "backbone": self.backbone, "freq": self.freq}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        load = keras.saving.deserialize_keras_object
        return cls(
            **{
                name: value
                if isinstance(value, keras.Layer) or hasattr(value, "shape")
                else load(value)
                for name, value in config.items()
            }
        )
