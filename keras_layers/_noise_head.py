"""What the heads that draw negatives from a noise distribution share."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from keras_layers._head import Head, Losses
from keras_layers._seeds import add_seed_weight, next_seed
from tf_ops import NoiseDistribution
from tf_ops._softmax import Softmax
from tf_ops._true_classes import TrueClasses

MAX_NEGATIVES = 2**24
_IN_THE_WEIGHTS = "in_the_weights"  # Stands in the config for a distribution without a name.


class NoiseHead(Head):
    """Keeps the noise distribution among its weights."""

    def __init__(self, num_classes: int, noise: Any, use_bias: bool, **kwargs: Any) -> None:
        super().__init__(num_classes, use_bias, **kwargs)
        self._noise_name = noise if isinstance(noise, str) else _IN_THE_WEIGHTS
        if isinstance(noise, str) and noise == _IN_THE_WEIGHTS:
            noise = np.ones(self.num_classes)
        if not isinstance(noise, NoiseDistribution):
            noise = NoiseDistribution(self.num_classes, "uniform" if noise is None else noise)
        if noise.num_classes != self.num_classes:
            raise ValueError(
                f"`noise` must be over {self.num_classes} classes, got {noise.num_classes}."
            )
        if noise._probs is None:
            self._noise_name = "uniform"
        self.noise = noise

    def _add_state(self) -> None:
        self.seed_and_step = add_seed_weight(self, self.seed)
        if self.noise._probs is None:
            return
        probs, alias = (
            self.add_weight(
                values.shape,
                lambda *_, values=values, **__: values,
                values.dtype.name,
                trainable=False,
                autocast=False,
                name=name,
            )
            for name, values in (("noise", self.noise._probs), ("alias", self.noise._alias))
        )
        self.noise = NoiseDistribution._of_tables(probs, alias)

    def _draw(self, positions: tf.Tensor, training: bool) -> tf.Tensor:
        return self.noise._draw(positions, next_seed(self.seed_and_step, training))

    def _among_sampled(
        self,
        loss: tf.Tensor,
        true: TrueClasses,
        own: tf.Tensor,
        others: tf.Tensor,
        hits: tf.Tensor,
    ) -> Losses:
        """Ranks each true class's score among the scores `[B, K]` of its row's negatives."""
        true = true.one_by_one()
        others = true.spread(tf.where(hits, tf.constant(-math.inf, others.dtype), others))
        scores = tf.stop_gradient(tf.concat([tf.reshape(own, [-1, 1]), others], 1))
        found = Softmax(-1).losses(scores, tf.cast(true.present[:, 0], tf.int64) - 1)
        return Losses(loss, found.plain_loss, found.ahead, true)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "noise": self._noise_name, "use_bias": self.use_bias}
