"""Keras' optimizers, touching only the rows that a sparse gradient names."""

from typing import Any

import keras
import tensorflow as tf

from keras_layers._row_step import RowStep
from keras_layers._table import is_table
from tf_ops._arguments import as_float


@keras.saving.register_keras_serializable("manyclass")
class LazySGD(RowStep, keras.optimizers.SGD):
    """`keras.optimizers.SGD` whose momentum and decay reach only the rows of a sparse gradient.

    Args:
        *args: As for Keras' SGD.
        coupled_weight_decay: PyTorch's weight decay: this times the weight is added to the clipped
            gradient, and so passes through the momentum. Keras' `weight_decay` does not.
        **kwargs: As for Keras' SGD.

    >>> table = keras.Variable(tf.ones([3, 1]))
    >>> LazySGD(0.5, weight_decay=1.0).apply([tf.IndexedSlices(tf.ones([1, 1]), [2])], [table])
    >>> table.numpy().tolist()
    [[1.0], [1.0], [0.0]]
    """

    def __init__(self, *args: Any, coupled_weight_decay: float = 0.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.coupled_weight_decay = as_float("coupled_weight_decay", coupled_weight_decay, 0)

    def _coupled_decay(self, variable: Any) -> float:
        return self.coupled_weight_decay if self.decays(variable) else 0.0

    def _row_rule(self, variable: Any, rate: tf.Tensor) -> tuple[str, dict[str, Any]]:
        rule, settings = super()._row_rule(variable, rate)
        return rule, {**settings, "coupled_decay": self._coupled_decay(variable)}

    def _dense_gradient(self, gradient: Any, variable: Any) -> tf.Tensor:
        gradient, decay = super()._dense_gradient(gradient, variable), self._coupled_decay(variable)
        return gradient + decay * tf.convert_to_tensor(variable) if decay else gradient

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "coupled_weight_decay": self.coupled_weight_decay}


@keras.saving.register_keras_serializable("manyclass")
class LazyAdam(RowStep, keras.optimizers.Adam):
    """`keras.optimizers.Adam` whose moments and decay reach only the rows of a sparse gradient.

    It takes Keras' arguments; with `weight_decay` it is AdamW. The bias correction follows the
    optimizer's count of steps, not each row's.

    >>> table = keras.Variable(tf.ones([2, 1]))
    >>> LazyAdam(0.5).apply([tf.IndexedSlices(tf.ones([1, 1]), [1])], [table])
    >>> table.numpy().round(3).tolist()
    [[1.0], [0.5]]
    """


@keras.saving.register_keras_serializable("manyclass")
class LazyAdagrad(RowStep, keras.optimizers.Adagrad):
    """`keras.optimizers.Adagrad` whose sums and decay reach only the rows of a sparse gradient.

    Args:
        *args: As for Keras' Adagrad.
        row_wise: Whether the tables of heads and of `Embedding` layers get one accumulator for
            each row, which sums the row's mean squared gradient. That halves their memory.
        **kwargs: As for Keras' Adagrad.

    >>> optimizer = LazyAdagrad(row_wise=True)
    >>> optimizer.build([keras.Variable(tf.ones([1000, 64]), name="embeddings")])
    >>> optimizer.variables[-1].shape
    TensorShape([1000])
    """

    def __init__(self, *args: Any, row_wise: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.row_wise = bool(row_wise)
        if self.row_wise and (self.use_ema or self.gradient_accumulation_steps):
            raise ValueError("`row_wise` rules out `use_ema` and `gradient_accumulation_steps`.")

    def _slot_shape(self, variable: Any) -> tuple[int, ...]:
        return tuple(variable.shape[:1] if self.row_wise else variable.shape)

    def _row_rule(self, variable: Any, rate: tf.Tensor) -> tuple[str, dict[str, Any]]:
        rule, settings = super()._row_rule(variable, rate)
        return "row_adagrad" if self.row_wise and is_table(variable) else rule, settings

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "row_wise": self.row_wise}
