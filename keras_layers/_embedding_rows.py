"""Lets stock `Embedding` layers read their tables by rows, for the length of a step."""

import collections
import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_layers import _internals
from tf_ops._gather_rows import Table

_users: collections.Counter[int] = collections.Counter()  # The replicas' steps overlap.


def embedding_layers(backbone: keras.Layer) -> list[keras.layers.Embedding]:
    layers = _internals.layers_of(backbone)
    return [layer for layer in layers if isinstance(layer, keras.layers.Embedding)]


def has_plain_table(layer: keras.layers.Embedding) -> bool:
    """Whether `layer.embeddings` is one variable of floats, and not computed from several."""
    return not (layer.lora_enabled or layer.quantization_mode)


def _is_stock(layer: keras.layers.Embedding) -> bool:
    return type(layer).call is keras.layers.Embedding.call and has_plain_table(layer)


def _call(layer: keras.layers.Embedding, inputs: Any) -> Any:
    if not isinstance(inputs, tf.Tensor):
        return type(layer).call(layer, inputs)
    ids = tf.cast(inputs, tf.int64)
    ids = tf.where(ids < 0, ids + layer.input_dim, ids)  # As in Keras, these count from the end.
    table = Table.of(_internals.stored(layer.embeddings))
    return table.gather(ids, tf.as_dtype(layer.compute_dtype))


@contextlib.contextmanager
def read_by_rows(backbone: keras.Layer) -> Iterator[None]:
    """Outside it the layers are as they were, so that an export holds stock ops alone."""
    layers = list(filter(_is_stock, embedding_layers(backbone)))
    for layer in layers:
        _users[id(layer)] += 1
        vars(layer)["call"] = functools.partial(_call, layer)
    try:
        yield
    finally:
        for layer in layers:
            _users[id(layer)] -= 1
            if not _users[id(layer)]:
                del _users[id(layer)], vars(layer)["call"]
