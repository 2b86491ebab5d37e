"""A description of a model's inputs that can be saved as JSON."""

import json
from typing import Any

import keras
import numpy as np
import tensorflow as tf


def describe(inputs: Any) -> Any:
    """The same structure with a string for each tensor or array. The batch size is left open."""

    def of_one(x: Any) -> str:
        x = x if hasattr(x, "shape") else np.asarray(x)
        text = isinstance(x, np.ndarray) and x.dtype.kind in "OSU"
        return json.dumps(
            {
                "shape": list(x.shape[1:]),
                "dtype": "string" if text else keras.backend.standardize_dtype(x.dtype),
                "ragged": isinstance(x, tf.RaggedTensor) or getattr(x, "ragged", False),
                "sparse": isinstance(x, tf.SparseTensor) or getattr(x, "sparse", False),
            }
        )

    return keras.tree.map_structure(lambda x: None if x is None else of_one(x), inputs)


def symbolic(described: Any) -> Any:
    """New `keras.Input`s, as `describe` found them."""
    return keras.tree.map_structure(lambda x: x and keras.Input(**json.loads(x)), described)
