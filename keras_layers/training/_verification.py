"""The true accept rate at a given false accept rate, as a callback."""

import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_layers.inputs import as_labels
from keras_layers.losses import ceil_share
from tf_ops import kth_value
from tf_ops.parts import as_float, unit_vectors

BLOCK_PAIRS = 2**22


@keras.saving.register_keras_serializable("manyclass")
class Verification(keras.callbacks.Callback):
    """After each epoch, logs how well the model's predictions tell identities apart.

    Every pair of examples is scored by its cosine. The threshold lets through at most `far` of the
    pairs with different labels; the log is the share of the pairs with equal labels above it.
    Memory grows with the false accepts allowed, not with the number of pairs.

    List it before a callback that monitors it, and give that one `mode="max"`.

    Args:
        x: The examples, in any form that `model.predict` takes.
        labels: An integer identity for each.
        far: The false accept rate, from 0 to below 1.
        name: The key in the logs; `"val_tar"` by default.

    >>> check = Verification(np.array([[1, 0], [1, 0.1], [0, 1]]), [4, 4, 9])
    >>> check.true_accept_rate(check.x)
    1.0
    """

    def __init__(self, x: Any, labels: Any, *, far: float = 1e-3, name: str | None = None) -> None:
        super().__init__()
        self.x, self.labels = x, as_labels(labels).numpy()
        self.far, self.name = as_float("far", far, 0, math.nextafter(1, 0)), name or "val_tar"
        if self.labels.shape[1:] not in ((), (1,)) or not self.labels.ndim:
            raise ValueError(f"`labels` must have shape [N], got {self.labels.shape}.")
        self.labels = self.labels.ravel()
        counts = np.unique(self.labels, return_counts=True)[1]
        self._genuine = int(np.sum(counts * (counts - 1)) // 2)
        self._impostors = math.comb(len(self.labels), 2) - self._genuine
        if not (self._genuine and self._impostors):
            raise ValueError(
                "`labels` must hold a pair of equal and a pair of different identities, got "
                f"{len(self.labels)} examples of {len(counts)}."
            )

    def _cosines(self, unit: tf.Tensor, genuine: bool) -> Iterator[np.ndarray]:
        """Those of each genuine, or each impostor, pair once, in blocks."""
        size = len(self.labels)
        rows = max(1, BLOCK_PAIRS // size)
        for start in range(0, size, rows):
            block = tf.matmul(unit[start : start + rows], unit[start:], transpose_b=True)
            same = self.labels[start : start + rows, None] == self.labels[start:]
            yield block.numpy()[np.triu(same == genuine, 1)]

    def true_accept_rate(self, embeddings: Any) -> float:
        """The figure for these embeddings of `x`; NaN if one of them is not finite."""
        if np.ndim(embeddings) != 2 or len(embeddings) != len(self.labels):
            raise ValueError(
                f"The embeddings must have shape [{len(self.labels)}, D], one for each label, "
                f"got {np.shape(embeddings)}."
            )
        unit = unit_vectors(tf.convert_to_tensor(embeddings))
        if not np.isfinite(unit).all():
            return math.nan
        allowed = min(-ceil_share(self.far, -self._impostors), self._impostors - 1)
        threshold, above = -math.inf, np.empty(0, unit.dtype.as_numpy_dtype)
        for cosines in self._cosines(unit, genuine=False):
            above = np.concatenate([above, cosines[cosines > threshold]])
            if len(above) > allowed:
                threshold = kth_value(above, len(above) - allowed)[0].numpy()
                above = above[above > threshold]
        accepted = sum(np.count_nonzero(c > threshold) for c in self._cosines(unit, genuine=True))
        return float(accepted / self._genuine)

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        rate = self.true_accept_rate(self.model.predict(self.x, verbose=0))
        if logs is not None:
            logs[self.name] = rate

    def get_config(self) -> dict[str, Any]:
        return {"x": self.x, "labels": self.labels, "far": self.far, "name": self.name}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Verification":
        return cls(**{k: keras.saving.deserialize_keras_object(v) for k, v in config.items()})
