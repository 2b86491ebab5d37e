"""Binary cross entropy summed over classes: of given scores, or of all classes of a table.

cc/common/sigmoid_cross_entropy.h describes the keys, the targets and a row's best class.
"""

from typing import NamedTuple

import tensorflow as tf

from tf_ops import _internals
from tf_ops._arguments import wide
from tf_ops._chunked_softmax import TileGradient, fold_chunks, with_chunked_gradient
from tf_ops._fused_linear import fuses, layer_of, with_guessed_gradient
from tf_ops._library import raw
from tf_ops._scores import Scores
from tf_ops._softmax import span_of

MOST_FUSED_CLASSES = 2**24

_internals.declare_read_only("Manyclass>LinearSigmoid")
_internals.declare_read_only("Manyclass>LinearSigmoidGrad")
tf.no_gradient("Manyclass>LinearSigmoid")
tf.no_gradient("Manyclass>LinearSigmoidGrad")


class SigmoidLabels(NamedTuple):
    keys: tf.Tensor  # Each `row * num_classes + id` in ascending order, padded with -1.
    targets: tf.Tensor  # Up to 1. A class with a negative target costs nothing.


class SigmoidLosses(NamedTuple):
    """What one pass finds for each row. Only `loss` has a gradient."""

    loss: tf.Tensor
    best: tf.Tensor  # The class of the highest score, or -1.
    best_score: tf.Tensor | None  # None if the fused kernel ran.


def sigmoid_losses(
    scores: tf.Tensor, labels: SigmoidLabels, weights: tf.Tensor | None = None
) -> SigmoidLosses:
    """Returns the losses for scores `[B, n]`. `weights` `[n]` multiplies each class's cost."""
    columns = tf.shape(scores, tf.int64)[1]
    weights = tf.zeros([0], wide(scores.dtype)) if weights is None else weights
    span = span_of(0, columns, columns)
    loss, score, best = raw.manyclass_sigmoid_cross_entropy(scores, *labels, span, weights)
    return SigmoidLosses(loss, best, tf.stop_gradient(score))


def linear_sigmoid_losses(
    scores: Scores,
    labels: SigmoidLabels,
    classes: tuple[int, int, int],
    weights: tf.Tensor | None = None,
) -> SigmoidLosses:
    """Returns the losses over all the table's classes, with dense gradients, in bounded memory.

    `classes` is `(first, count, total)`: the table's first class, its number of classes, and the
    number of classes on all shards. `weights` are the factors by which the caller will multiply the
    losses. They affect only the speed.
    """
    first, count, num_classes = classes
    if weights is not None and count == num_classes and fuses(scores, MOST_FUSED_CLASSES):
        return _fused(scores, labels, tf.stop_gradient(weights))
    dtype, rows = wide(scores.dtype), tf.shape(scores.inputs[0])[:1]
    fixed = scores.with_inputs([tf.stop_gradient(x) for x in scores.inputs])
    whole, unweighted = span_of(first, first + count, num_classes), tf.zeros([0], dtype)

    def arguments(start: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return *labels, whole + start * tf.constant([1, 0, 0], tf.int64), unweighted

    def add_chunk(found: SigmoidLosses, start: tf.Tensor, ids: tf.Tensor) -> SigmoidLosses:
        tile = tf.stop_gradient(fixed.of_classes(ids))
        loss, score, best = raw.manyclass_sigmoid_cross_entropy(tile, *arguments(start))
        best = tf.where(score > found.best_score, best, found.best)
        return SigmoidLosses(found.loss + loss, best, tf.maximum(score, found.best_score))

    def tile_gradients(upstream: tf.Tensor) -> TileGradient:
        gradient = raw.manyclass_sigmoid_cross_entropy_grad
        return lambda tile, start: gradient(tile, *arguments(start), upstream)

    zeros = tf.zeros(rows, dtype)
    nothing = SigmoidLosses(zeros, tf.zeros(rows, tf.int64) - 1, zeros + dtype.min)
    loss, best, score = map(tf.stop_gradient, fold_chunks(fixed, count, add_chunk, nothing))
    loss = with_chunked_gradient(loss, scores, fixed, count, tile_gradients)
    return SigmoidLosses(loss, best, score)


def _fused(scores: Scores, labels: SigmoidLabels, guess: tf.Tensor) -> SigmoidLosses:
    given, frozen = (*layer_of(scores), *labels), scores.tables[0].frozen
    loss, best, *found = map(tf.stop_gradient, raw.manyclass_linear_sigmoid(*given, guess, frozen))

    def again(upstream: tf.Tensor, factor: tf.Tensor) -> list[tf.Tensor]:
        return raw.manyclass_linear_sigmoid_grad(*given, upstream, factor, *found, frozen)

    loss = with_guessed_gradient(loss, scores, tf.constant(True), guess, again)
    return SigmoidLosses(loss, best, None)


@tf.RegisterGradient("Manyclass>SigmoidCrossEntropy")
def _gradient(op: tf.Operation, upstream: tf.Tensor, *_: tf.Tensor) -> list[tf.Tensor | None]:
    upstream = tf.convert_to_tensor(upstream)
    return [raw.manyclass_sigmoid_cross_entropy_grad(*op.inputs, upstream), *[None] * 4]


@tf.RegisterGradient("Manyclass>SigmoidCrossEntropyGrad")
def _second_gradient(*_: object) -> None:
    raise LookupError("manyclass has no second derivative for the loss of `LinearSigmoid`.")
