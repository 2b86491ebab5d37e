from statistics import NormalDist

import numpy as np

from native.arrays import FLOAT32, FLOATS, HIGHEST, assert_close, assert_equal, cast, exact


def fill(run, shape, key=(3, 4, 0), settings=(0, 1, 1), normal=False, dtype=FLOAT32):
    table = cast(np.full(shape, np.nan), dtype)
    return run("FillRows", np.int64(key), np.float32(settings), table, normal=normal)[0]


def check_uniform_and_independent(run, rng):
    values = exact(fill(run, (700, 67)))
    assert np.abs(np.sort(values, None) - np.linspace(-1, 1, values.size)).max() < 0.02
    other = exact(fill(run, (700, 67), (3, 5, 0)))
    for a, b in [(values[1:], values[:-1]), (values[:, 1:], values[:, :-1]), (values, other)]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.02


def check_normals_are_the_quantiles_of_the_uniforms(run, rng):
    quantile = np.vectorize(NormalDist().inv_cdf)
    for reach in (1, 0.95):
        expected = quantile((1 + reach * exact(fill(run, (300, 67)))) / 2)
        found = fill(run, (300, 67), settings=(2, 0.5, reach), normal=True)
        assert_close(found, 2 + 0.5 * expected, 1, 5e-5)


def check_shards_and_types_agree(run, rng):
    whole = exact(fill(run, (9, 3, 7), normal=True))
    for dtype in FLOATS:
        shard = fill(run, (4, 21), (3, 4, 5), normal=True, dtype=dtype)
        assert_close(shard, whole[5:].reshape(4, 21), 1, 8e-3 if dtype.itemsize == 2 else 1e-6)
    assert np.isfinite(fill(run, (3,), (HIGHEST, -1, HIGHEST))).all()
    assert_equal(fill(run, (2**50, 0)), np.zeros((2**50, 0)))
