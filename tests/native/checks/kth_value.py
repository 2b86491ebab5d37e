import numpy as np

from native.arrays import (
    FLOAT32,
    FLOAT64,
    FLOATS,
    HIGHEST,
    INT64,
    LOWEST,
    TYPES,
    assert_equal,
    cast,
    exact,
    normal,
)


def compare(run, x, k, axis=-1):
    values, indices = run("KthValue", x, np.int64(k), axis=axis, keepdims=True)
    x = exact(x)
    expected = np.sort(x, axis).take([k - 1], axis)
    assert_equal(values, expected)
    equal = (x == expected) | (np.isnan(x) & np.isnan(expected))
    assert_equal(indices, equal.argmax(axis, keepdims=True))


def random(rng, shape, dtype):
    if dtype in FLOATS:
        return normal(rng, shape, dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def awkward(rng, shape, dtype):
    """Few distinct values, from the ends of the type's range."""
    if dtype in FLOATS:
        return cast(rng.choice([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1], shape), dtype)
    ends = np.iinfo(dtype)
    return rng.choice(np.array([ends.min, ends.min + 1, -1, 0, ends.max], dtype), shape)


def check_last_axis(run, rng):
    for dtype in TYPES:
        for shape in [(3, 1), (300, 7), (9, 32), (11, 33), (3, 1024), (2, 1025), (2, 32771)]:
            compare(run, random(rng, shape, dtype), rng.integers(shape[1]) + 1)


def check_inner_axes(run, rng):
    for dtype in TYPES:
        for shape in [(2, 5, 37), (2, 70, 3), (1, 65, 34), (1, 1100, 2)]:
            compare(run, random(rng, shape, dtype), shape[1] // 2, axis=1)
    compare(run, random(rng, (33000, 2), FLOAT32), 12345, axis=0)


def check_ties_infinities_and_nan(run, rng):
    for dtype in TYPES:
        for shape in [(40, 9), (3, 77), (1, 1500)]:
            x = awkward(rng, shape, dtype)
            for k in (1, shape[1] // 2, shape[1]):
                compare(run, x, k)
        compare(run, awkward(rng, (33000,), dtype), 15000)


def check_ordered_and_close_values(run, rng):
    for size in (500, 40_000):
        steps = np.arange(size)
        for x in (steps, -steps, steps * 0, steps % 3):
            compare(run, cast(x, FLOAT32), size // 2)
        compare(run, cast(1 + rng.permutation(size) * 2.0**-52, FLOAT64), size // 3)
        compare(run, cast(HIGHEST - rng.permutation(size), INT64), size // 3)


def check_ranks_near_the_ends(run, rng):
    steps = np.arange(9001)
    rows = [make(rng, (2, 9001), dtype) for dtype in TYPES for make in (random, awkward)]
    rows += [cast([x], FLOAT32) for x in (steps, -steps, steps * 0, steps % 16, steps // 3)]
    rows += [cast([np.where(steps % 16, 5, LOWEST + steps // 100)], INT64)]
    for x in rows:
        for k in (1, 8, 9001 - 7, 9001):
            compare(run, x, k)


def check_more_lines_than_blocks_and_one_huge_line(run, rng):
    compare(run, random(rng, (9000, 3), FLOAT32), 2)
    compare(run, random(rng, (300, 40), FLOAT32), 17)
    compare(run, random(rng, (40, 1030), FLOAT32), 1000)
    compare(run, random(rng, (600_001,), FLOAT32), 300_000)


def check_k_out_of_range(run, rng):
    for size in (5, 100, 2000, 33000):
        for k in (0, -1, size + 1, 2**32 + 1, LOWEST, HIGHEST):
            x = random(rng, (2, size), FLOAT32)
            values, indices = run("KthValue", x, np.int64(k), axis=1, keepdims=False)
            assert_equal(values, [np.nan] * 2)
            assert_equal(indices, [-1] * 2)


def check_gradient(run, rng):
    for dtype in FLOATS:
        indices = rng.integers(6, size=(3, 1, 100))
        indices[0, 0, :4] = [-1, 6, LOWEST, HIGHEST]
        x, upstream = normal(rng, (3, 6, 100), dtype), normal(rng, indices.shape, dtype)
        (gradient,) = run("KthValueGrad", x, indices, upstream, axis=1, keepdims=True)
        assert_equal(gradient, (np.arange(6)[:, None] == indices) * exact(upstream))
