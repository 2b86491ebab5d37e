"""A linear layer's softmax loss on the CPU, with the gradients found in the forward pass.

That takes three matrix products where `chunked_stats` takes four, but must guess the upstream
gradient up to a factor. If it turns out otherwise, the backward pass runs the kernel again.
"""

import tensorflow as tf

from tf_ops import _internals
from tf_ops._arguments import as_int64, in_range
from tf_ops._chunked_softmax import chunked_stats
from tf_ops._devices import has_gpu
from tf_ops._gradients import first_order_only, with_gradient
from tf_ops._library import raw
from tf_ops._scores import Scores
from tf_ops._softmax import RowLosses, Softmax

MOST_CLASSES = 200_000  # The kernel holds 512 bytes for each.
_ROUNDING = 4e-7

_internals.declare_read_only("Manyclass>LinearCrossEntropy")
_internals.declare_read_only("Manyclass>LinearCrossEntropyGrad")
tf.no_gradient("Manyclass>LinearCrossEntropy")
tf.no_gradient("Manyclass>LinearCrossEntropyGrad")


def _fuses(scores: Scores) -> bool:
    table, *others = scores.tables
    plain = (
        not (others or scores.normalize or scores.link or table.storage) and table.shape.rank == 2
    )
    fits = table.dtype == scores.dtype == tf.float32 and 0 < (table.shape[0] or 0) <= MOST_CLASSES
    return plain and fits and not has_gpu() and _internals.may_need_gradients()


def linear_losses(
    scores: Scores,
    labels: tf.Tensor,
    softmax: Softmax,
    weights: tf.Tensor | None = None,
    ranked: bool = False,
) -> RowLosses:
    """The losses over all classes, for a `softmax` with no scale, filter or margin.

    `weights` are those by which the caller will multiply the losses. They affect only the time.
    The ranks mean nothing unless `ranked`.
    """
    table = scores.tables[0]
    classes = table.shape[0] or table.dense_shape(tf.int32)[0]
    if not _fuses(scores):
        usable = tf.where(in_range(labels, as_int64(classes)), labels, tf.zeros_like(labels))
        level = scores.level(scores.rows(usable)) if ranked else None
        stats = chunked_stats(scores, labels, softmax, (0, classes, classes), level)
        return softmax.finish(stats[None], labels, classes)
    inputs, bias = scores.inputs[0], tf.zeros([classes])
    if scores.bias:
        bias = tf.reshape(scores.bias.gather(tf.range(classes, dtype=tf.int64), tf.float32), [-1])
    counted = tf.not_equal(labels, softmax.ignore_index)
    guess = tf.where(counted, 1.0 if weights is None else tf.stop_gradient(weights), 0.0)

    more = softmax.cap_and_z_loss
    settings = [softmax.smoothing, *more] if more else softmax.smoothing

    given, options = (inputs, table.source, bias, labels), (softmax.ignore_index, table.frozen)
    outputs = raw.manyclass_linear_cross_entropy(*given, guess, settings, *options)
    loss, plain_loss, rank, *found = map(tf.stop_gradient, outputs)
    sources = [inputs, *(w.gradient_target() for w in scores.weights[table.frozen :])]

    def gradients(upstream: tf.Tensor) -> list[tf.Tensor]:
        upstream = tf.where(counted, tf.convert_to_tensor(upstream), 0.0)
        wanted, had = (tf.cast(x, tf.float64) for x in (upstream, guess))
        factor = tf.math.divide_no_nan(tf.reduce_sum(wanted * had), tf.reduce_sum(had * had))
        right = tf.reduce_all(tf.abs(wanted - factor * had) <= _ROUNDING * tf.abs(wanted))
        factor = tf.where(right, tf.cast(factor, tf.float32), 0.0)
        outputs = raw.manyclass_linear_cross_entropy_grad(
            *given, upstream, settings, factor, *found, *options
        )
        for_table, for_inputs, for_bias = map(tf.stop_gradient, outputs)
        for_biases = [tf.reshape(for_bias, scores.bias.dense_shape())] if scores.bias else []
        for_weights = [for_table, *for_biases][table.frozen :]
        return first_order_only([for_inputs, *for_weights], [*sources, upstream])

    return RowLosses(with_gradient(loss, sources, gradients), plain_loss, rank)
