"""The peers made of stock TensorFlow and Keras, and the floors that matrix products set."""

import math

import keras
import tensorflow as tf

from benchmarks import inputs
from benchmarks.clock import Clock
from benchmarks.contenders.graph import time_function, time_gradients, time_training

VERSION = f"TensorFlow {tf.__version__}, Keras {keras.__version__}"


def _table(classes: int, dim: int) -> keras.Variable:
    return keras.Variable(tf.random.normal([classes, dim], stddev=inputs.TABLE_DEVIATION))


def _cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


def full_softmax(clock: Clock, xla: bool, batch: int, dim: int, classes: int, rate: float) -> None:
    table = _table(classes, dim)

    def losses(x: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        # Scaling the products spares a normalised copy of the table.
        products = tf.matmul(tf.math.l2_normalize(x, 1), table.value, transpose_b=True)
        cosines = products * tf.math.rsqrt(tf.reduce_sum(tf.square(table.value), 1))
        own = tf.stack([tf.range(batch, dtype=labels.dtype), labels], 1)
        angles = tf.acos(tf.clip_by_value(tf.gather_nd(cosines, own), -0.999999, 0.999999))
        cosines = tf.tensor_scatter_nd_update(cosines, own, tf.cos(angles + inputs.ARCFACE_MARGIN))
        return _cross_entropy(inputs.ARCFACE_SCALE * cosines, labels)

    optimizer = keras.optimizers.SGD(inputs.LEARNING_RATE, inputs.MOMENTUM)
    time_training(clock, xla, losses, [table], optimizer, (batch, dim, classes))


def softmax(clock: Clock, xla: bool, batch: int, classes: int) -> None:
    arrays = inputs.normal(batch, classes), inputs.labels(batch, classes)
    time_gradients(clock, xla, _cross_entropy, *arrays)


def nth_element(clock: Clock, xla: bool, shape: list[int], k: int, axis: int) -> None:
    def select(x: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.NthElement(input=tf.transpose(x) if axis == 0 else x, n=k - 1)

    time_function(clock, xla, select, inputs.rows(shape))


def percentile(clock: Clock, xla: bool, shape: list[int], k: int, axis: int) -> None:
    import tensorflow_probability as tfp

    q = 100 * (k - 1) / (shape[axis] - 1)
    time_function(clock, xla, lambda x: tfp.stats.percentile(x, q, axis), inputs.rows(shape))


def nce(clock: Clock, xla: bool, batch: int, dim: int, classes: int, negatives: int) -> None:
    table, bias = _table(classes, dim), keras.Variable(tf.zeros([classes]))
    signs = tf.constant([-1.0] + [1.0] * negatives)

    def losses(x: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        drawn = tf.random.uniform([batch, negatives], 0, classes, labels.dtype)
        ids = tf.concat([labels[:, None], drawn], 1)
        # Gathering from `.value` reads only these rows.
        scores = tf.linalg.matvec(tf.gather(table.value, ids), x) + tf.gather(bias.value, ids)
        odds = tf.math.log_sigmoid(scores) - math.log(negatives / classes)
        return tf.reduce_sum(tf.nn.softplus(signs * odds), 1)

    optimizer = keras.optimizers.SGD(inputs.LEARNING_RATE)
    time_training(clock, xla, losses, [table, bias], optimizer, (batch, dim, classes))


def linear(clock: Clock, xla: bool, **sizes: int) -> None:
    def losses(x: tf.Tensor, table: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return _cross_entropy(tf.matmul(x, table, transpose_b=True), labels)

    time_gradients(clock, xla, losses, *inputs.linear_problem(**sizes))


def three_products(
    clock: Clock, xla: bool, batch: int, dim: int, classes: int, rate: float
) -> None:
    def products(x: tf.Tensor, centers: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        logits = tf.matmul(x, centers, transpose_b=True)
        return tf.matmul(logits, centers), tf.matmul(logits, x, transpose_a=True)

    centers = inputs.normal(math.ceil(rate * classes), dim)
    time_function(clock, xla, products, inputs.normal(batch, dim), centers)
