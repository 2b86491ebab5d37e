"""Every kernel of every device, under AddressSanitizer and UBSan."""

import numpy as np
import pytest

from native import checks
from native.arrays import FLOAT32, assert_close, assert_equal
from native.checks import class_center_sample, kth_value, noise_sample


@pytest.mark.parametrize("name", checks.CHECKS)
def test_check(name, run):
    checks.perform(name, run)


def assert_same(cpu, emulated, compute):
    for ours, theirs in zip(compute(cpu), compute(emulated), strict=True):
        assert ours.tobytes() == theirs.tobytes()


@pytest.mark.parametrize(
    ("classes", "samples"),
    [([50], [50]), ([3000], [2000]), ([10**9], [20_000]), ([400, 0, 70_000], [9, 0, 5000])],
)
def test_devices_sample_the_same_centers(cpu, emulated, classes, samples):
    labels = np.random.default_rng(0).integers(-1, sum(classes), size=500)
    arguments = labels, classes, samples, len(classes) - 1, (-7, 2**62)
    assert_same(cpu, emulated, lambda run: class_center_sample.sample(run, *arguments))


def test_devices_draw_the_same_noise(cpu, emulated):
    _, table = cpu("AliasTable", 1 / np.arange(1.0, 1001))
    assert_same(cpu, emulated, lambda run: [noise_sample.draw(run, table, range(5000), 1000)])


@pytest.mark.parametrize("size", [20, 500, 5000, 40_000])
def test_devices_select_the_same_element(cpu, emulated, size):
    x = kth_value.awkward(np.random.default_rng(0), (2, size), FLOAT32)
    for k in np.int64([size // 2, size]):
        assert_same(cpu, emulated, lambda run, k=k: run("KthValue", x, k, axis=1, keepdims=0))


@pytest.mark.parametrize(
    "weights", [[1], [0, 3, 0, 1], [1e-300, 1e300], np.ones(49), 1 / np.arange(1, 500)]
)
def test_alias_table_holds_its_weights(cpu, weights):
    weights = np.array(weights, float)
    probs, table = cpu("AliasTable", weights)
    assert_close(probs, weights / weights.sum())
    kept, aliases = (table.view(np.uint64) >> 32) / 2**32, table & (2**32 - 1)
    drawn = (kept + np.bincount(aliases, 1 - kept, len(table))) / len(table)
    np.testing.assert_allclose(drawn, probs, atol=1e-9)
    assert_equal(drawn[weights == 0], weights[weights == 0])
