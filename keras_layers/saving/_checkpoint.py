"""The callback that saves a run and resumes it."""

import math
import warnings
from pathlib import Path
from typing import Any

import keras

from keras_layers import _compat
from keras_layers.saving._directory import Directory
from tf_ops.parts import as_choice, as_int


class Checkpoint(keras.callbacks.Callback):
    """Saves weights, optimizer state and the epoch, and resumes from the newest complete save.

    Each worker writes and reads only its own rows, a block at a time, and any number of replicas
    restores a save. One that was cut short or is damaged is passed over with a warning, and
    nothing is saved after a loss that is not finite.

    Args:
        directory: Holds the saves of one model. All workers must share it.
        save_freq: `"epoch"`, or a number of steps. A run that resumes within an epoch passes over
            the batches that it had done.
        keep: How many of the newest saves stay.

    >>> import tempfile, keras_layers, tensorflow as tf
    >>> model = keras_layers.EmbeddingModel(keras.layers.Dense(8), keras_layers.PartialFC(10))
    >>> model.compile("adam")
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     options = {"callbacks": [Checkpoint(folder)], "verbose": 0}
    ...     [model.fit(tf.ones([4, 3]), tf.range(4), epochs=n, **options).epoch for n in (2, 3)]
    [[0, 1], [2]]
    """

    def __init__(self, directory: Any, *, save_freq: int | str = "epoch", keep: int = 2) -> None:
        super().__init__()
        if "://" in str(directory):
            raise ValueError(f"`directory` must be a local or mounted path, got {directory!r}.")
        if isinstance(save_freq, str):
            as_choice("save_freq", save_freq, ["epoch"])
        else:  # Keras waits for each step's logs only if a callback has this method.
            save_freq = as_int("save_freq", save_freq, 1)
            self.on_train_batch_end = self._after_steps
        self.directory, self.save_freq, self.keep = directory, save_freq, as_int("keep", keep, 1)
        self._saves = Directory(Path(directory), self.keep)
        self._epoch = self._step = 0  # The epochs that are done, and the steps of the next.
        self._done_before = self._unsaved = 0
        self._diverged = False

    def save(self, model: keras.Model) -> None:
        """Adds a save. Every worker must make the call."""
        self._saves.save(model, {"epoch": self._epoch, "step": self._step})
        self._unsaved = 0

    def restore(self, model: keras.Model) -> None:
        """Loads the newest complete save, or raises. Every worker must make the call."""
        if not self._resume(model):
            raise FileNotFoundError(f"There is no complete save in '{self.directory}'.")

    def _resume(self, model: keras.Model) -> bool:
        notes = self._saves.restore(model)
        self._epoch, self._step = (notes["epoch"], notes["step"]) if notes else (0, 0)
        return notes is not None

    def on_train_begin(self, logs: Any = None) -> None:
        self._resume(self.model)
        self._unsaved, self._diverged = 0, False
        _compat.set_first_epoch(self.model, self._epoch)

    def on_train_end(self, logs: Any = None) -> None:
        _compat.set_first_epoch(self.model, None)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        _compat.set_first_epoch(self.model, None)
        self._done_before, self._epoch = self._step if epoch == self._epoch else 0, epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        model, step = self.model, self.model.train_function
        self._step = max(batch + model.steps_per_execution, self._done_before)

        def pass_over(iterator: Any) -> dict[str, Any]:
            model.train_function = step
            for _ in range(min(model.steps_per_execution, self._done_before - batch)):
                next(iterator)
            return {}

        if batch < self._done_before:
            model.train_function = pass_over

    def _has_steps_left(self) -> bool:
        return self._step < (self.params.get("steps") or math.inf)

    def _after_steps(self, batch: int, logs: Any = None) -> None:
        if self._step > self._done_before:
            self._unsaved += self.model.steps_per_execution
            self._save_if(self._is_due() and self._has_steps_left(), logs)

    def _is_due(self) -> bool:
        return isinstance(self.save_freq, str) or self._unsaved >= self.save_freq

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        stops = self.model.stop_training
        if not (stops and self._has_steps_left()):
            self._epoch, self._step = epoch + 1, 0
        self._save_if(self._is_due() or stops or epoch + 1 == self.params.get("epochs"), logs)

    def _save_if(self, due: bool, logs: Any) -> None:
        loss = float((logs or {}).get("loss", 0))
        if not (math.isfinite(loss) or self._diverged):
            self._diverged = True
            message = f"The loss is {loss}, so this run adds no more saves to '{self.directory}'."
            warnings.warn(message, stacklevel=2)
        if due and not self._diverged:
            self.save(self.model)
