"""The last layer of a model that is trained with `MarginCrossEntropy`."""

from typing import Any

import keras
import tensorflow as tf

from keras_layers.inputs import Configurable, Setting, as_initializer
from tf_ops.parts import as_int, norms_of, unit_vectors

_INPUTS = "_manyclass_inputs"


@keras.saving.register_keras_serializable("manyclass")
class CosineDense(Configurable):
    """The cosine between each input `[..., D]` and each class's center: `[..., num_classes]`.

    Args:
        num_classes: The number of centers. They are the rows of the weight `table`.
        table_initializer: A Keras initializer for the centers.
        **kwargs: Those of any layer.

    >>> CosineDense(3)(tf.ones([2, 8])).shape
    TensorShape([2, 3])
    """

    num_classes = Setting(as_int, 1, shapes_weights=True)
    table_initializer = Setting(as_initializer, shapes_weights=True)

    def __init__(
        self, num_classes: int, *, table_initializer: Any = "glorot_uniform", **kwargs: Any
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})  # Normalise first, lest a half overflow.
        self.num_classes = num_classes
        self.table_initializer = table_initializer
        self.supports_masking = True

    def build(self, input_shape: Any) -> None:
        if not len(input_shape) or not input_shape[-1]:
            raise ValueError(f"`inputs` must have a known last axis, got shape {input_shape}.")
        self.input_spec = keras.InputSpec(min_ndim=1, axes={-1: input_shape[-1]})
        shape = (self.num_classes, input_shape[-1])
        self.table = self.add_weight(shape, self.table_initializer, autocast=False, name="table")

    def call(self, inputs: Any) -> tf.Tensor:
        units, centers = (
            tf.cast(unit_vectors(tf.convert_to_tensor(x)), self.compute_dtype)
            for x in (inputs, self.table)
        )
        cosines = tf.einsum("...d,cd->...c", units, centers)
        vars(cosines)[_INPUTS] = inputs
        return cosines

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (*input_shape[:-1], self.num_classes)


def norms_behind(cosines: Any) -> tf.Tensor | None:
    """The lengths of the embeddings, if these cosines come straight from a `CosineDense`."""
    inputs = getattr(cosines, _INPUTS, None)
    return None if inputs is None else norms_of(tf.convert_to_tensor(inputs))
