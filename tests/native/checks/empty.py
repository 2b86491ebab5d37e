"""Tensors without elements. Their addresses are null, and their other dimensions may be huge."""

import numpy as np

from native.arrays import FLOAT32, INT64, assert_equal
from native.checks import class_center_sample, cross_entropy, nce_loss, noise_sample, update_rows
from native.checks.softmax_cross_entropy import Rows

NO_IDS = np.zeros(0, INT64)
HUGE = 2**50


def zeros(*shape):
    return np.zeros(shape, FLOAT32)


def assert_shapes(outputs, *shapes):
    assert [output.shape for output in outputs] == list(shapes)


def check_no_rows(run, rng):
    for n in (5, HUGE):
        x = zeros(0, n)
        rows = Rows(run, x, NO_IDS)
        assert_shapes(rows.forward(), (0,), (0,), (0,), (0, 4))
        assert_shapes([rows.stats([]), rows.backward(zeros(0, 4), [])], (0, 5), (0, n))
        assert_shapes(cross_entropy.hard(run, x, NO_IDS, []), (0,), (0, n))
        assert_shapes(cross_entropy.soft(run, x, x, zeros(0, 1), True), (0, 1), (0, n))
        assert_shapes(run("KthValue", x, np.int64(1), axis=1, keepdims=0), (0,), (0,))
        assert_shapes(run("KthValue", x.T, np.int64(1), axis=0, keepdims=0), (0,), (0,))
        assert_shapes(run("KthValueGrad", x, NO_IDS, zeros(0), axis=1, keepdims=0), (0, n))
        assert_shapes(run("GatherRows", x, NO_IDS, normalize=1), (0, n), (0,))
        assert_shapes(run("GatherRowsGrad", x, x, zeros(0)), (0, n))
        assert_shapes(run("AddRows", x, x, np.int64(0)), (0, n))
        assert_shapes(run("SumRows", NO_IDS, x, table_rows=3), (0,), (0, n))
        assert_shapes(run("UpdateRows", NO_IDS, x, zeros(6), x, x, rule="adagrad"), (0, n), (0, n))
        assert_shapes(run("NceLossGrad", x, zeros(0, 2)), (0, 2, n))
        ids = np.zeros((0, n), INT64)
        outputs = nce_loss.estimate(run, ids, ids, zeros(0), zeros(), [], [], 3, "exp")
        assert_shapes(outputs, (0,), (0, 2 * n), (0, 2 * n))
    assert_shapes([noise_sample.draw(run, noise_sample.UNIFORM, NO_IDS, 5)], (0,))
    class_center_sample.compare(run, NO_IDS, [10], [4])


def check_no_classes(run, rng):
    x, ids = zeros(2, 0), np.int64([0, 1])
    rows = Rows(run, x, ids)
    loss, _, _, slopes = rows.forward()
    assert_equal(loss, [np.nan] * 2)
    assert_shapes([rows.backward(slopes, [1, 1])], (2, 0))
    assert_equal(cross_entropy.hard(run, x, ids, [1, 1])[0], [np.nan] * 2)
    assert_equal(run("GatherRows", zeros(0, 3), ids, normalize=1)[0], zeros(2, 3))
    assert_shapes(run("UpdateRows", ids, zeros(2, 3), zeros(6), zeros(0, 3), rule="sgd"), (0, 3))
    update_rows.compare_sums(run, rng, FLOAT32, ids, 0, 3)
    class_center_sample.compare(run, ids, [0], [0])


def check_no_columns(run, rng):
    x, ids = zeros(2, 0), np.int64([1, 1])
    assert_shapes(run("GatherRows", x, ids, normalize=0), (2, 0), (0,))
    assert_shapes(run("GatherRows", zeros(2, 0, HUGE), ids, normalize=1), (2, 0, HUGE), (2, 0))
    assert_shapes(run("GatherRowsGrad", x, x, zeros(2)), (2, 0))
    assert_shapes(run("AddRows", zeros(HUGE, 0), x, np.int64(7)), (HUGE, 0))
    assert_shapes(run("NceLossGrad", x, zeros(2, 3)), (2, 3, 0))
    assert_equal(run("UpdateRows", ids, x, zeros(6), x, zeros(2), rule="row_adagrad")[1], [0, 0])
    update_rows.compare_sums(run, rng, FLOAT32, np.arange(40) // 20, 2, 0)
    nce_loss.compare(run, rng, (FLOAT32, FLOAT32), 2, 1, 1, [0], "exp")
    nce_loss.compare(run, rng, (FLOAT32, FLOAT32), 2, 0, 0, [4], "exp")
