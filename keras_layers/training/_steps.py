"""What an `EmbeddingModel` does around Keras' steps and callbacks."""

import collections
import contextlib
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_layers import _compat, replicas
from keras_layers.inputs import as_labels
from tf_ops import parts

_RATE_CALLBACKS = (keras.callbacks.ReduceLROnPlateau, keras.callbacks.LearningRateScheduler)


def one_by_one(make: Callable[[], Any], steps: int, by_shape: bool) -> Callable[[Any], Any]:
    """Keras' step function, looping in Python. `by_shape` keeps every batch's shape static."""
    functions: dict[Any, Any] = collections.defaultdict(make)

    def run(iterator: Any) -> Any:
        logs = None
        for batch in itertools.islice(iterator, steps):
            shapes = [str(getattr(x, "shape", None)) for x in tf.nest.flatten(batch, True)]
            logs = functions[tuple(shapes) if by_shape else None]([batch])
        if logs is None:
            raise StopIteration
        return logs

    return run


def own_callbacks(model: keras.Model, given: list[Any]) -> tuple[list[Any], list[Any]]:
    """Those that go before the user's in `fit`, and those that go after."""
    before, after = [], []
    swaps = any(isinstance(one, keras.callbacks.SwapEMAWeights) for one in given)
    if swaps and model.head_optimizer and not _compat.swaps_for_two_optimizers():
        raise ValueError(
            f"Keras {keras.__version__}'s SwapEMAWeights cannot serve a `head_optimizer` too. "
            "Update Keras, or use one optimizer."
        )
    if model.head_optimizer and any(isinstance(one, _RATE_CALLBACKS) for one in given):
        warnings.warn(
            "Callbacks change the learning rate of `optimizer` alone. That of `head_optimizer` "
            "stays, unless it is a LearningRateSchedule.",
            stacklevel=3,
        )

        def log_rate(epoch: int, logs: dict[str, Any]) -> None:
            logs["head_learning_rate"] = float(
                tf.convert_to_tensor(model.head_optimizer.learning_rate)
            )

        before.append(keras.callbacks.LambdaCallback(on_epoch_end=log_rate))
    if replicas.spans_workers(model.distribute_strategy):

        def check_step(logs: Any) -> None:
            step = int(model.optimizer.iterations.numpy())
            replicas.check_same_step(model.distribute_strategy, step)

        after.append(keras.callbacks.LambdaCallback(on_train_begin=check_step))
    return before, after


def after_checking_labels(backbone: keras.Layer, head: Any, labels: Any) -> Any:
    """A scope for the backbone, whose own state then stays as it was if a label is bad.

    A mask may excuse any label, so where the backbone could make one, only the head can check.
    """
    labels = labels.get("labels") if isinstance(labels, dict) else labels
    layers = _compat.layers_of(backbone)
    has_state = len(backbone.variables) > len(backbone.trainable_variables)
    checks = has_state and parts.host_sees_values() and not any(map(_may_mask, layers))
    if not (checks and isinstance(labels, tf.Tensor | tf.RaggedTensor)):
        return contextlib.nullcontext()
    labels = as_labels(labels)
    ids = tf.reshape(getattr(labels, "flat_values", labels), [-1])
    return replicas.after_all(parts.check_labels(ids, head.num_classes, head.ignore_index))


def _may_mask(layer: keras.Layer) -> bool:
    foreign = not type(layer).compute_mask.__module__.startswith(("keras.", "keras_layers."))
    return foreign or isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False)
