import numpy as np

from native.arrays import FLOAT32, IGNORED, assert_close, assert_equal, cast, exact, normal
from native.checks.softmax_cross_entropy import capped_reference


def fused(run, x, table, bias, labels, weights, smoothing=0.0, **attrs):
    tensors = x, table, bias, labels, weights, cast(smoothing, FLOAT32)
    return run("LinearCrossEntropy", *tensors, ignore_index=IGNORED, **attrs)


def compare(run, rng, rows, width, classes, smoothing):
    x, table = normal(rng, (rows, width), FLOAT32), normal(rng, (classes, width), FLOAT32)
    table /= np.float32(np.sqrt(width + 1))
    bias, weights = normal(rng, classes, FLOAT32), normal(rng, rows, FLOAT32)
    labels, counts = rng.integers(classes, size=rows), np.arange(rows) % 7 != 2
    logits = exact(x) @ exact(table).T + exact(bias)
    log_probs = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
    marks = np.arange(classes) == labels[:, None]
    targets = (1 - smoothing) * marks + smoothing / classes
    slopes = (np.exp(log_probs) - targets) * (weights * counts)[:, None]
    expected = [
        -(targets * log_probs).sum(1) * counts,
        -log_probs[marks] * counts,
        (logits > logits[marks][:, None]).sum(1) * counts,
        slopes @ exact(table),
        slopes.T @ exact(x),
        slopes.sum(0),
    ]
    x[~counts] = np.nan
    found = fused(run, x, table, bias, np.where(counts, labels, IGNORED), weights, smoothing)
    for one, other in zip(found, expected, strict=True):
        assert_close(one, other, 10)


def check_sizes_around_the_tiles(run, rng):
    for sizes in [(1, 1, 1), (0, 3, 4), (5, 0, 7), (65, 7, 13), (9, 70, 97), (131, 5, 200)]:
        compare(run, rng, *sizes, smoothing=0.25 * rng.integers(2))


def check_soft_cap_z_loss_and_a_frozen_table(run, rng):
    x, table = normal(rng, (19, 7), FLOAT32), normal(rng, (110, 7), FLOAT32)
    bias, weights = normal(rng, 110, FLOAT32), normal(rng, 19, FLOAT32)
    labels, settings = rng.integers(110, size=19), (0.125, 3, 0.25)
    logits = exact(x) @ exact(table).T + exact(bias)
    loss, plain_loss, slopes = capped_reference(logits, labels, *settings)
    slopes *= weights[:, None]
    for frozen in (False, True):
        found = fused(run, x, table, bias, labels, weights, settings, frozen=frozen)
        for_table = (slopes.T @ exact(x))[: 0 if frozen else None]
        expected = loss, plain_loss, slopes @ exact(table), for_table, slopes.sum(0)
        for one, other in zip(found[:2] + found[3:], expected, strict=True):
            assert_close(one, other, 10)


def check_classes_split_among_threads(run, rng):
    compare(run, rng, 3, 24, 1000, 0.0)


def check_ties_masked_classes_and_bad_labels(run, rng):
    bias, ones = cast([0, 0, -np.inf, 0] + [-np.inf] * 100, FLOAT32), np.ones(3, FLOAT32)
    table = np.zeros((104, 1), FLOAT32)
    loss, _, ahead, *_, for_bias = fused(
        run, ones[:, None], table, bias, np.int64([3, 0, 104]), ones
    )
    assert_close(loss, np.array([np.log(3), np.log(3), np.nan]))
    assert_equal(ahead, [2, 0, np.nan])
    assert_close(for_bias, np.pad([-1 / 3, 2 / 3, 0, -1 / 3], (0, 100)), 1)


def check_gradients_for_other_weights(run, rng):
    x, table = normal(rng, (9, 5), FLOAT32), normal(rng, (30, 5), FLOAT32)
    given = x, table, normal(rng, 30, FLOAT32), rng.integers(30, size=9)
    guess, other = normal(rng, (2, 9), FLOAT32)
    earlier = fused(run, *given, guess)[3:]
    for factor, weights in [(0.5, guess / 2), (0, other)]:
        more = weights, cast(0, FLOAT32), cast(factor, FLOAT32), *earlier
        found = run("LinearCrossEntropyGrad", *given, *more, ignore_index=IGNORED)
        for_inputs, for_table, for_bias = fused(run, *given, weights)[3:]
        for one, expected in zip(found, (for_table, for_inputs, for_bias), strict=True):
            assert_close(one, exact(expected), 10)
