"""The exact softmax as a head."""

from typing import Any

import keras

from keras_layers.heads._batch import Batch, Losses
from keras_layers.heads._head import Head
from keras_layers.inputs import Setting, as_initializer, passes_arguments_to
from tf_ops.parts import Softmax, as_float


@keras.saving.register_keras_serializable("manyclass")
@passes_arguments_to(Head)
class LinearSoftmax(Head):
    """A dense layer and its softmax cross entropy, without ever holding all the logits.

    `head([embeddings, labels])` gives a loss for each row. Every class is used at every step.

    Args:
        num_classes: The number of classes.
        use_bias: Whether each class has a bias.
        label_smoothing: The share of each label that training spreads evenly over all classes.
        bias_initializer: A Keras initializer; zeros by default.
        **kwargs: `sharded`, `storage`, `ignore_index`, `seed`, `table_initializer`,
            `embedding_dim` and `tie_to`, as for `Head`, and those of any layer.

    >>> import tensorflow as tf
    >>> LinearSoftmax(4, table_initializer="zeros")([tf.ones([1, 16]), [3]]).numpy().round(3)
    array([1.386], dtype=float32)
    """

    label_smoothing = Setting(as_float, 0, 1)
    bias_initializer = Setting(as_initializer, shapes_weights=True)

    def __init__(
        self,
        num_classes: int,
        *,
        use_bias: bool = True,
        label_smoothing: float = 0.0,
        bias_initializer: Any = None,
        **kwargs: Any,
    ) -> None:
        self.label_smoothing, self.bias_initializer = label_smoothing, bias_initializer
        super().__init__(num_classes, use_bias=use_bias, **kwargs)

    def _first_bias(self) -> Any:
        return self.bias_initializer or "zeros"

    def _add_state(self) -> None:
        """It draws nothing."""

    def _losses_of(self, batch: Batch) -> Losses:
        smoothing = self.label_smoothing if batch.training else 0.0
        return self._softmax(batch, Softmax(self.ignore_index, smoothing=smoothing))
