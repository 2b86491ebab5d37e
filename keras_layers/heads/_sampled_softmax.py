"""Softmax over each row's true class and a shared sample of others."""

from typing import Any

import keras
import tensorflow as tf

from keras_layers.heads._head import Head
from keras_layers.heads._noise_head import MAX_NEGATIVES, NoiseHead
from keras_layers.inputs import Setting, passes_arguments_to
from tf_ops import softmax_cross_entropy
from tf_ops.parts import as_int, log_expected_count


@keras.saving.register_keras_serializable("manyclass")
@passes_arguments_to(Head)
class SampledSoftmax(NoiseHead):
    """An estimate of the full softmax loss, from negatives that all rows share.

    `head([embeddings, labels])` gives a loss for each row: in training a softmax over the true
    class and the draws, and otherwise the exact cross entropy. Draws of the true class stay in that
    softmax, which makes training converge to the exact probabilities at any number of draws.

    Args:
        num_classes: The number of classes.
        num_samples: The negatives of each step, drawn with replacement.
        noise: A `NoiseDistribution`, or what one takes as `weights`. The default suits classes
            sorted by falling frequency.
        use_bias: Whether each class has a bias.
        bias_initializer: A Keras initializer. By default the bias starts at `log(noise.prob(c))`.
        **kwargs: `sharded`, `storage`, `ignore_index`, `seed`, `table_initializer`,
            `embedding_dim` and `tie_to`, as for `Head`, and those of any layer.

    >>> SampledSoftmax(1000, 64)([tf.ones([2, 5, 16]), [[3] * 5] * 2], training=True).shape
    TensorShape([2, 5])
    """

    num_samples = Setting(as_int, 1, MAX_NEGATIVES)

    def __init__(
        self,
        num_classes: int,
        num_samples: int,
        *,
        noise: Any = "log_uniform",
        use_bias: bool = True,
        bias_initializer: Any = None,
        **kwargs: Any,
    ) -> None:
        self.num_samples = num_samples
        super().__init__(num_classes, noise, bias_initializer, use_bias=use_bias, **kwargs)

    def negatives(self, labels: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        return self.noise.sample([self.num_samples], seed)

    def sampled_loss(
        self,
        true_scores: tf.Tensor,
        negative_scores: tf.Tensor,
        labels: tf.Tensor,
        negatives: tf.Tensor,
    ) -> tf.Tensor:
        own, others = (
            scores - log_expected_count(self.noise, ids, self.num_samples, scores.dtype)
            for scores, ids in ((true_scores, labels), (negative_scores, negatives))
        )
        return softmax_cross_entropy(tf.concat([own[:, None], others], 1), tf.zeros_like(labels))
