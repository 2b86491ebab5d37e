import numpy as np

from native.arrays import (
    FLOATS,
    HIGHEST,
    LOWEST,
    WITH_TABLES,
    assert_close,
    assert_equal,
    cast,
    exact,
    normal,
    wide,
)

ROW_SHAPES = [(1,), (3, 5), (64,), (515,), (4200,)]


def check_gather(run, rng):
    for dtype, table_type in WITH_TABLES:
        for shape in ROW_SHAPES:
            table = rng.standard_normal((6, *shape))
            table[0] = 0
            table = cast(table, table_type)
            ids = np.array([5, 0, 3, 3, 1, -1, 6, LOWEST, HIGHEST])
            expected = np.concatenate([exact(table)[ids[:5]], np.zeros((4, *shape))])
            assert_close(run("GatherRows", table, ids, normalize=0, out_type=dtype)[0], expected)

            rows, inverse_norms = run("GatherRows", table, ids, normalize=1, out_type=dtype)
            factors = 1 / np.linalg.norm(expected, axis=-1)
            factors[1], factors[5:] = 1, 0
            assert_close(inverse_norms, factors)
            assert_close(rows, expected * factors[..., None])


def check_gradient(run, rng):
    for dtype, table_type in WITH_TABLES:
        for shape in ROW_SHAPES:
            rows = rng.standard_normal((9, *shape))
            rows = cast(rows / np.linalg.norm(rows, axis=-1, keepdims=True), dtype)
            upstream = normal(rng, rows.shape, dtype)
            factors = cast(rng.uniform(size=rows.shape[:-1]), wide(dtype))
            along = np.sum(exact(upstream) * exact(rows), -1, keepdims=True)
            expected = (exact(upstream) - along * exact(rows)) * factors[..., None]
            options = {"out_type": table_type, "in_place": dtype == table_type}
            assert_close(run("GatherRowsGrad", upstream, rows, factors, **options)[0], expected, 1)


def check_add_rows(run, rng):
    for dtype in FLOATS:
        total, rows = (cast(rng.integers(-50, 50, (n, 37)), dtype) for n in (10, 4))
        for first in (0, 3, 8, 10, -1, LOWEST, HIGHEST):
            expected = exact(total)
            if 0 <= first < 10:
                expected[first : first + 4] += exact(rows)[: 10 - first]
            (actual,) = run("AddRows", total, rows, np.int64(first), in_place=first % 2 == 1)
            assert_equal(actual, expected)
