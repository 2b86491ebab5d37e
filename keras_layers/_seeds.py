"""The saved weight from which a layer draws afresh at each step."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_ops._arguments import as_int
from tf_ops._internals import local_variable


def checked_seed(seed: Any) -> int | None:
    return None if seed is None else as_int("seed", seed)


def add_seed_weight(layer: keras.Layer, seed: int | None) -> keras.Variable:
    """`[seed, step]`. Without a seed it takes one that follows `keras.utils.set_random_seed`."""
    first = keras.initializers.RandomNormal().seed if seed is None else seed
    start = keras.initializers.Constant(np.array([first, 0], np.int64))
    return layer.add_weight((2,), start, "int64", trainable=False, name="seed_and_step")


def next_seed(weight: keras.Variable, advance: bool = True) -> tf.Tensor:
    """The same on every replica, for each keeps its own copy in step."""
    own = local_variable(weight.value)
    seed = own.read_value()
    if advance:
        own.assign(seed + tf.constant([0, 1], tf.int64))
    return seed
