"""What neither Keras nor TensorFlow tells a callee, and only the call stack shows."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

import tensorflow as tf

from tf_ops.parts import in_saving


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_running(*functions: str) -> bool:
    """AutoGraph gives a function that it converts a prefix."""
    return any(frame.f_code.co_name.removeprefix("tf__") in functions for frame in _frames())


def is_recomputing() -> bool:
    """Whether `tf.recompute_grad`, or `keras.remat` through it, is running a function again."""
    return _is_running("inner_recompute_grad")


def is_exporting() -> bool:
    """Whether a graph is being traced for a SavedModel, or for a converter such as LiteRT's."""
    if tf.executing_eagerly():
        return False
    folders = ("/keras/src/export/", "/tensorflow/lite/")
    return in_saving() or any(f in frame.f_code.co_filename for frame in _frames() for f in folders)


def is_in_fit() -> bool:
    return _is_running("train_step")


def is_in_fit_or_evaluate() -> bool:
    """On replicas, Keras builds the metrics in a call of its own before the first step."""
    return _is_running("train_step", "test_step", "_symbolic_build")


def objects_being_built() -> list[Any]:
    return [frame.f_locals.get("self") for frame in _frames() if frame.f_code.co_name == "build"]
