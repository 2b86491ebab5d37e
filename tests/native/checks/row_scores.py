import numpy as np

from native.arrays import BFLOAT16, FLOAT16, FLOAT32, assert_equal, cast, exact, normal

TYPES = [(FLOAT32, FLOAT32), (BFLOAT16, FLOAT32), (FLOAT16, BFLOAT16), (BFLOAT16, BFLOAT16)]
TOLERANCE = {FLOAT32: 2e-6, FLOAT16: 2e-3, BFLOAT16: 1.6e-2}


def both(run, x, table, ids, upstream, normalize, frozen=False):
    attrs = {"normalize": normalize, "whole": ids is None}
    given = x, table, np.int64([] if ids is None else ids)
    return [
        *run("RowScores", *given, **attrs),
        *run("RowScoresGrad", *given, upstream, frozen=frozen, **attrs),
    ]


def compare(run, rng, types, rows, count, vectors, normalize, whole=False):
    x, table = normal(rng, (rows, vectors[-1]), types[0]), normal(rng, (count, *vectors), types[1])
    ids = np.arange(count) if whole else rng.integers(max(count, 1), size=count)
    upstream = normal(rng, (rows, count, *vectors[:-1]), types[0])
    columns = int(np.prod(upstream.shape[1:]))
    read, slopes = (
        exact(table)[ids].reshape(columns, vectors[-1]),
        exact(upstream).reshape(rows, columns),
    )
    norms = np.linalg.norm(read, axis=1, keepdims=True) if normalize else 1
    read, for_read = read / norms, slopes.T @ exact(x)
    for_read = (for_read - normalize * read * np.sum(read * for_read, 1, keepdims=True)) / norms
    expected = [exact(x) @ read.T, slopes @ read, for_read]
    found = both(run, x, table, None if whole else ids, upstream, normalize)
    assert [one.shape for one in found] == [upstream.shape, x.shape, table.shape]
    for one, other in zip(found, expected, strict=True):
        bound = TOLERANCE[types[0]] * (1 + np.abs(other).max(initial=0))
        np.testing.assert_allclose(exact(one).reshape(other.shape), other, 0, bound)


def check_sizes_around_the_tiles(run, rng):
    for i, (rows, count, width) in enumerate([(1, 1, 2), (5, 65, 33), (9, 97, 7), (135, 3, 66)]):
        for types in TYPES:
            compare(run, rng, types, rows, count, [width], normalize=i % 2, whole=i == 2)


def check_several_vectors_for_a_class(run, rng):
    for types in TYPES[:2]:
        compare(run, rng, types, 3, 35, [3, 16], normalize=True)


def check_work_split_by_columns_and_by_rows(run, rng):
    for types in TYPES[:2]:
        compare(run, rng, types, 2, 3200, [9], normalize=True)
        compare(run, rng, types, 1100, 7, [9], normalize=False)


def check_nothing_to_multiply(run, rng):
    for rows, count, width in [(0, 3, 4), (2, 0, 4), (2, 3, 0)]:
        compare(run, rng, TYPES[0], rows, count, [width], normalize=False)


def check_equal_vectors_tie_and_absent_ones_are_zeros(run, rng):
    x, table = normal(rng, (7, 37), FLOAT32), np.repeat(normal(rng, (1, 37), FLOAT32), 70, 0)
    upstream = cast(np.ones((7, 72)), FLOAT32)
    scores, _, for_rows = both(run, x, table, [*range(70), -1, 70], upstream, True)
    assert_equal(scores, np.hstack([np.repeat(scores[:, :1], 70, 1), np.zeros((7, 2))]))
    assert_equal(for_rows[70:], np.zeros((2, 37)))


def check_a_frozen_table(run, rng):
    x, table, upstream = (normal(rng, shape, FLOAT32) for shape in [(3, 5), (4, 5), (3, 4)])
    frozen, trained = (both(run, x, table, None, upstream, True, flag) for flag in (True, False))
    assert_equal(frozen[1], trained[1])
    assert frozen[2].shape == (0,)
