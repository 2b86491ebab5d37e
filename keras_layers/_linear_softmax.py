"""The exact softmax as a head."""

from typing import Any

import keras
import tensorflow as tf

from keras_layers._head import Head, Losses
from tf_ops._arguments import as_float
from tf_ops._true_classes import TrueClasses


@keras.saving.register_keras_serializable("manyclass")
class LinearSoftmax(Head):
    """A dense layer and its softmax cross entropy, without ever holding all the logits.

    `head([embeddings, labels])` gives a loss for each row. Every class is used at every step.

    Args:
        num_classes: The number of classes.
        use_bias: Whether each class has a bias.
        label_smoothing: The share of each label that training spreads evenly over all classes.
        **kwargs: `ignore_index`, `seed`, `table_initializer`, `embedding_dim`, `tie_to`, and those
            of any layer.

    >>> LinearSoftmax(4, table_initializer="zeros")([tf.ones([1, 16]), [3]]).numpy().round(3)
    array([1.386], dtype=float32)
    """

    def __init__(
        self,
        num_classes: int,
        *,
        use_bias: bool = True,
        label_smoothing: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes, use_bias, **kwargs)
        self.label_smoothing = as_float("label_smoothing", label_smoothing, 0, 1)
        self._build_at_once()

    def _losses_of(
        self, inputs: list[tf.Tensor], true: TrueClasses, sampled: bool, training: bool
    ) -> Losses:
        smoothing = self.label_smoothing if training else 0.0
        return self._exact_losses(self._scores(inputs), true, smoothing)

    def get_config(self) -> dict[str, Any]:
        own = {"use_bias": self.use_bias, "label_smoothing": self.label_smoothing}
        return {**super().get_config(), **own}
