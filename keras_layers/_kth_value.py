"""The k-th value as a layer."""

from typing import Any

import keras

from tf_ops import kth_value
from tf_ops._arguments import as_int


@keras.saving.register_keras_serializable("manyclass")
class KthValue(keras.Layer):
    """The k-th smallest value along an axis: a median, a minimum or any rank between.

    Args:
        k: The rank, counting from 1.
        axis: The axis that is reduced.
        keepdims: Whether that axis stays, with length 1.
        return_indices: Whether to return `(values, indices)`, the indices as int64.

    >>> KthValue(2)(keras.ops.array([[5.0, 1.0, 3.0]])).numpy()
    array([3.], dtype=float32)
    """

    def __init__(
        self,
        k: int,
        axis: int = -1,
        *,
        keepdims: bool = False,
        return_indices: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.k, self.axis = as_int("k", k, 1), as_int("axis", axis)
        self.keepdims, self.return_indices = bool(keepdims), bool(return_indices)

    def call(self, inputs: Any) -> Any:
        values, indices = kth_value(inputs, self.k, self.axis, keepdims=self.keepdims)
        return (values, indices) if self.return_indices else values

    def compute_output_shape(self, input_shape: Any) -> Any:
        shape = list(input_shape)
        axis = as_int("axis", self.axis, -len(shape), len(shape) - 1) % len(shape)
        if shape[axis] is not None:
            as_int("k", self.k, 1, shape[axis])
        shape[axis : axis + 1] = [1] if self.keepdims else []
        return (tuple(shape), tuple(shape)) if self.return_indices else tuple(shape)

    def compute_output_spec(self, inputs: Any) -> Any:
        shapes = self.compute_output_shape(inputs.shape)
        cast = self.autocast and keras.backend.is_float_dtype(inputs.dtype)
        dtype = self.compute_dtype if cast else inputs.dtype
        if not self.return_indices:
            return keras.KerasTensor(shapes, dtype)
        return keras.KerasTensor(shapes[0], dtype), keras.KerasTensor(shapes[1], "int64")

    def get_config(self) -> dict[str, Any]:
        names = ("k", "axis", "keepdims", "return_indices")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}
