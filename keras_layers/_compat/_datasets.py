"""The undocumented interfaces of `tf.data`."""

import tensorflow as tf


def has_shuffle(dataset: tf.data.Dataset) -> bool:
    """Whether a `shuffle` is among the steps that led to it."""
    return "Shuffle" in type(dataset).__name__ or any(map(has_shuffle, dataset._inputs()))
