import numpy as np

from native.arrays import (
    FLOAT16,
    FLOAT32,
    FLOATS,
    HIGHEST,
    IGNORED,
    LOWEST,
    assert_close,
    assert_equal,
    cast,
    exact,
    normal,
    wide,
)
from native.checks.softmax_cross_entropy import log_softmax


def hard(run, probs, labels, upstream, ignore_index=IGNORED):
    inputs = probs, np.int64(labels)
    (loss,) = run("CrossEntropy", *inputs, ignore_index=ignore_index)
    upstream = cast(upstream, loss.dtype)
    return loss, run("CrossEntropyGrad", *inputs, upstream, ignore_index=ignore_index)[0]


def soft(run, scores, labels, upstream, from_logits, smoothing=0):
    labels, smoothing, upstream = (
        cast(x, wide(scores.dtype)) for x in (labels, smoothing, upstream)
    )
    inputs = scores, labels, smoothing
    loss, slopes = run("SoftCrossEntropy", *inputs, from_logits=from_logits)
    return loss, run("SoftCrossEntropyGrad", *inputs, slopes, upstream, from_logits=from_logits)[0]


def check_hard_labels(run, rng):
    for dtype in FLOATS:
        probs, labels = cast(rng.uniform(0.01, 1, (300, 7)), dtype), rng.integers(7, size=300)
        labels[:5] = IGNORED, -1, 7, LOWEST, HIGHEST
        upstream = normal(rng, 300, wide(dtype))
        loss, gradient = hard(run, probs, labels, upstream)
        is_label = np.arange(7) == labels[:, None]
        assert_equal(loss[:5], [0] + [np.nan] * 4)
        assert_close(loss[5:], -np.log(exact(probs)[is_label]))
        assert_close(gradient, is_label * -upstream[:, None] / exact(probs))


def check_a_zero_probability(run, rng):
    for dtype, steepest in [(FLOAT32, -1e30), (FLOAT16, -65504)]:
        probs = cast([[0, 0, 1]], dtype)
        for loss, gradient in (
            hard(run, probs, [[0]], [[1]]),
            soft(run, probs, [[1, 0, 0]], [[1]], 0),
        ):
            assert_close(loss, [[-np.log(1e-30)]])
            assert_close(gradient, [[steepest, 0, 0]])


def check_soft_labels(run, rng):
    for dtype in FLOATS:
        for shape in [(3, 1), (70, 5), (5, 1001), (2, 33_001)]:
            labels = exact(cast(rng.uniform(size=shape) / shape[1], FLOAT32))
            upstream = exact(normal(rng, (shape[0], 1), FLOAT32))
            upstream[0] = 0
            wanted = 0.75 * labels + 0.25 / shape[1]

            probs = cast(rng.uniform(0.01, 1, shape), dtype)
            loss, gradient = soft(run, probs, labels, upstream, False, 0.25)
            assert_close(loss, -np.sum(wanted * np.log(exact(probs)), 1, keepdims=True))
            assert_close(gradient, -wanted / exact(probs) * upstream)

            logits = normal(rng, shape, dtype)
            log_probs = log_softmax(exact(logits))
            loss, gradient = soft(run, logits, labels, upstream, True, 0.25)
            assert_close(loss, -np.sum(wanted * log_probs, 1, keepdims=True))
            slopes = np.exp(log_probs) * wanted.sum(1, keepdims=True) - wanted
            assert_close(gradient, slopes * upstream, 1 / shape[1])


def check_extreme_logits(run, rng):
    logits, labels = rng.standard_normal((4, 700)), np.zeros((4, 700))
    logits[0, :650] = -np.inf
    logits[1] += 1e4
    logits[2, ::2] = -1e30
    logits[3, 699] = -np.inf
    labels[:, [651, 699]] = 0.5
    logits = cast(logits, FLOAT32)
    log_probs = log_softmax(exact(logits))
    loss, gradient = soft(run, logits, labels, np.ones((4, 1)), True)
    assert_close(loss, -log_probs[:, [651, 699]].mean(1, keepdims=True))
    assert_close(gradient, np.exp(log_probs) - labels)
