"""The last layer of a model that is trained with `MarginCrossEntropy`."""

from typing import Any

import keras
import tensorflow as tf

from keras_layers._margins import unit_vectors
from tf_ops._arguments import as_int


@keras.saving.register_keras_serializable("manyclass")
class CosineDense(keras.Layer):
    """The cosine between each input `[..., D]` and each class's center: `[..., num_classes]`.

    Args:
        num_classes: The number of centers. They are the rows of the weight `table`.
        table_initializer: A Keras initializer for the centers.

    >>> CosineDense(3)(tf.ones([2, 8])).shape
    TensorShape([2, 3])
    """

    def __init__(
        self, num_classes: int, *, table_initializer: Any = "glorot_uniform", **kwargs: Any
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})  # Normalise first, lest a half overflow.
        self.num_classes = as_int("num_classes", num_classes, 1)
        self.table_initializer = keras.initializers.get(table_initializer)
        self.supports_masking = True

    def build(self, input_shape: Any) -> None:
        if not len(input_shape) or not input_shape[-1]:
            raise ValueError(f"`inputs` must have a known last axis, got shape {input_shape}.")
        self.input_spec = keras.InputSpec(min_ndim=1, axes={-1: input_shape[-1]})
        shape = (self.num_classes, input_shape[-1])
        self.table = self.add_weight(shape, self.table_initializer, autocast=False, name="table")

    def call(self, inputs: Any) -> tf.Tensor:
        inputs, centers = (
            tf.cast(unit_vectors(tf.convert_to_tensor(x)), self.compute_dtype)
            for x in (inputs, self.table)
        )
        return tf.einsum("...d,cd->...c", inputs, centers)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (*input_shape[:-1], self.num_classes)

    def get_config(self) -> dict[str, Any]:
        initializer = keras.initializers.serialize(self.table_initializer)
        own = {"num_classes": self.num_classes, "table_initializer": initializer}
        return {**super().get_config(), **own}
