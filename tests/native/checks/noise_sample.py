import numpy as np

from native.arrays import HIGHEST, LOWEST, assert_equal

UNIFORM = np.int64([])


def draw(run, table, positions, classes, seed=(1, 2)):
    return run("NoiseSample", table, np.int64(positions), np.int64(seed), num_classes=classes)[0]


def alias_table(thresholds, aliases):
    return (np.uint64(thresholds) << np.uint64(32) | np.uint64(aliases)).view(np.int64)


def assert_frequencies(ids, probs):
    expected = len(ids) * np.asarray(probs)
    assert np.all(np.abs(np.bincount(ids, minlength=len(probs)) - expected) <= 5 * expected**0.5)


def check_frequencies(run, rng):
    positions = np.arange(20_000)
    assert_frequencies(draw(run, UNIFORM, positions, 7), [1 / 7] * 7)
    table = alias_table([2**31, 0, 2**32 - 1, 2**30], [2, 2, 2, 0])
    assert_frequencies(draw(run, table, positions, 4), np.array([1.25, 0, 2.5, 0.25]) / 4)


def check_a_draw_depends_on_its_position_alone(run, rng):
    positions = rng.integers(LOWEST, HIGHEST, size=1000)
    order = rng.permutation(1000)
    ids = draw(run, UNIFORM, positions, HIGHEST)
    assert ids.min() >= 0
    assert_equal(draw(run, UNIFORM, positions[order], HIGHEST), ids[order])


def check_a_seed_gives_one_sample_everywhere(run, rng):
    assert_equal(
        draw(run, UNIFORM, [0, 1, LOWEST, HIGHEST], 10**12),
        [179245234106, 640578812707, 526006230881, 92259296633],
    )
