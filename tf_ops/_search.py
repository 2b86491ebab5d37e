"""The best classes of each row: by our kernels, or for an export from stock ops alone."""

import dataclasses

import tensorflow as tf

from tf_ops import _best
from tf_ops._arguments import as_int64
from tf_ops._bans import Bans
from tf_ops._chunked_softmax import fold_chunks
from tf_ops._scores import Scores
from tf_ops._softmax import span_of
from tf_ops._stock_search import best_by_stock_ops
from tf_ops._top_scores import selects_while_scoring, top_rows, top_scores


def best_of_part(
    scores: Scores,
    span: tuple[int, int, int],
    k: int | tf.Tensor,
    bans: Bans,
    logits_of: _best.Rising | None = None,
) -> list[tf.Tensor]:
    """Returns the `k` best scores of each row and their ids, padded with the id -1.

    `span` is `(first, count, total)`: the tables' first class, their number of classes, and the
    number of classes on all shards. With `logits_of`, two more results `[B, 1]` follow: a shift,
    and the sum of `exp(logits_of(score) - shift)` over all the tables' classes, banned or not.
    """
    first, count, classes = span
    if scores.stock or scores.dtype == tf.float64:
        return best_by_stock_ops(scores, first, count, k, bans, logits_of)
    allowed = None if bans.allowed is None else tf.cast(bans.allowed, tf.float16)
    listed = allowed, None if bans.exclude is None else bans.exclude.keys(as_int64(classes))
    if selects_while_scoring(scores) and not logits_of:
        return top_rows(scores, k, span_of(first, first + count, classes), *listed)

    # The selection adds the bias as it reads, unless something else needs the sum.
    late_bias = None if scores.link or logits_of else scores.bias
    products = dataclasses.replace(scores, bias=None) if late_bias else scores

    def merge(best: list[tf.Tensor], start: tf.Tensor, ids: tf.Tensor) -> list[tf.Tensor]:
        logits = tf.cast(products.of_classes(ids), tf.float32)
        bias = tf.reshape(late_bias.gather(ids, tf.float32), [-1]) if late_bias else None
        found = top_scores(logits, k, span_of(first + start, first + count, classes), *listed, bias)
        found = _best.best_with(best, found[0], found[1], k)
        if not logits_of:
            return found
        real = start + tf.cast(tf.range(tf.size(ids)), tf.int64) < as_int64(count)
        return [*found, *_best.total_with(best[2:], logits_of(logits), real)]

    least = _best.CHUNK_OVER_K * tf.minimum(k, 2**26)
    return fold_chunks(scores, count, merge, _best.unfilled(scores, k, bool(logits_of)), least)
