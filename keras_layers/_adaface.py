"""AdaFace (Kim, Jain and Liu, 2022): a margin that follows the norm of each embedding."""

import keras
import tensorflow as tf

from keras_layers import _replicas
from tf_ops._internals import local_variable

MARGIN = 0.4
CONCENTRATION = 0.333
FIRST_MEAN_AND_DEVIATION = (20.0, 100.0)
UPDATE_RATE = 0.01
_LEAST_DEVIATION = 1e-3


def add_statistics(layer: keras.Layer) -> keras.Variable:
    start = keras.initializers.Constant(FIRST_MEAN_AND_DEVIATION)
    return layer.add_weight((2,), start, trainable=False, autocast=False, name="norm_statistics")


def margins(
    embeddings: tf.Tensor, counted: tf.Tensor, statistics: keras.Variable, learns: bool
) -> tf.Tensor:
    """The three margins of each row. If it `learns`, the global batch moves the statistics."""
    stored = local_variable(statistics.value)
    norms = tf.norm(tf.cast(tf.stop_gradient(embeddings), tf.float64), axis=1)
    running = tf.cast(stored, tf.float64)
    if learns:  # The embeddings of rows that do not count are zero.
        own = [tf.cast(counted, tf.float64), norms, norms**2]
        rows, total, squares = tf.unstack(_replicas.total(tf.reduce_sum(own, 1)))
        variance = tf.maximum(squares - total**2 / rows, 0) / (rows - 1)
        batch = tf.stack([total / rows, tf.sqrt(variance)])
        usable = (rows > 1) & tf.reduce_all(tf.math.is_finite(batch))
        running = tf.where(usable, running + UPDATE_RATE * (batch - running), running)
        stored.assign(tf.cast(running, stored.dtype))
    deviations = (norms - running[0]) / tf.maximum(running[1], _LEAST_DEVIATION)
    quality = tf.clip_by_value(CONCENTRATION * deviations, -1, 1)
    return tf.stack([tf.ones_like(quality), -MARGIN * quality, MARGIN * (1 + quality)], 1)
