import numpy as np

from native.arrays import BFLOAT16, FLOAT32, assert_equal, cast


def selection(k, span, allowed=(), excluded=()):
    return np.zeros((k, 0), FLOAT32), np.int64(span), np.float16(allowed), np.int64(excluded)


def best(scores, k, permitted=True, first=0):
    """Finds the best classes by a stable sort."""
    permitted = np.broadcast_to(permitted, scores.shape)
    order = np.lexsort(
        [
            np.nan_to_num(-scores, nan=0, posinf=np.inf, neginf=-np.inf),
            ~np.isnan(scores),
            ~permitted,
        ]
    )
    real = np.take_along_axis(permitted, order, 1)
    found = (
        np.where(real, np.take_along_axis(scores, order, 1), 0),
        np.where(real, order + first, -1),
    )
    return [
        np.pad(x, [(0, 0), (0, k)], constant_values=end)[:, :k]
        for x, end in zip(found, (0, -1), strict=True)
    ]


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert_equal(one, other)


def check_ties_infinities_and_nan(run, rng):
    for rows, columns, k in [
        (1, 1, 1),
        (3, 17, 17),
        (2, 5, 9),
        (4, 700, 3),
        (2, 700, 130),
        (2, 0, 2),
    ]:
        scores = np.float32(rng.integers(-20, 20, (rows, columns)))
        scores[-1] = np.sort(scores[-1])
        scores[0, ::3] = rng.choice([np.nan, np.inf, -np.inf, -0.0], scores[0, ::3].shape)
        assert_same(run("TopScores", *selection(k, [0, columns, columns]), scores), best(scores, k))


def check_long_rows_and_a_large_k(run, rng):
    """A GPU cuts a long row into parts, and has another method for a k above 1,024."""
    for columns, end, k in [
        (50_001, 50_001, 100),
        (50_001, 20_000, 3),
        (9000, 9000, 1024),
        (3000, 2900, 1025),
    ]:
        scores = np.float32(rng.integers(5000, size=(2, columns)))
        scores[1].sort()
        permitted = rng.random(columns) < 0.9
        found = run("TopScores", *selection(k, [0, end, columns], permitted), scores)
        assert_same(found, best(scores, k, permitted & (np.arange(columns) < end)))


def check_a_bias_is_added_to_each_row(run, rng):
    for columns, k in [(37, 5), (3000, 1025)]:
        scores = np.float32(rng.integers(9, size=(3, columns)))
        bias = np.float32(rng.choice([0, 0.5, 3, -np.inf], columns))
        found = run("TopScores", *selection(k, [0, columns, columns]), scores, bias)
        assert_same(found, best(scores + bias, k))


def check_a_span_and_both_kinds_of_ban(run, rng):
    scores, allowed = np.float32(rng.integers(9, size=(3, 50))), rng.random(100) < 0.7
    banned = rng.random((3, 100)) < [[0], [0.3], [0.95]]
    keys = [*np.flatnonzero(banned), -1, -1]
    permitted = (allowed & ~banned)[:, 30:80] & (np.arange(50) < 44)
    found = run("TopScores", *selection(8, [30, 74, 100], allowed, keys), scores)
    assert_same(found, best(scores, 8, permitted, 30))


def check_selecting_while_scoring(run, rng):
    """Small integers, whose products are exact in any type."""
    for dtype, rows, classes, width, k in [
        (FLOAT32, 1, 9000, 3, 5),
        (BFLOAT16, 7, 130, 19, 20),
        (FLOAT32, 1100, 5, 2, 2),
        (FLOAT32, 60, 70, 33, 80),
    ]:
        x, table = rng.integers(-2, 3, (rows, width)), rng.integers(-2, 3, (classes, width))
        bias, banned = (
            np.float32(rng.integers(3, size=classes) / 2),
            rng.random((rows, classes)) < 0.1,
        )
        given = selection(k, [0, classes, classes], excluded=np.flatnonzero(banned))
        found = run(
            "TopRows", *given, cast(x, dtype), np.float32(table), bias, normalize=0, ceiling=11
        )
        assert_same(found, best(np.minimum(x @ table.T + bias, 11), k, ~banned))


def check_enough_rows_and_classes_to_screen(run, rng):
    """The last panel, the last tile and the last word of a vector are all partial."""
    x, table = rng.integers(-9, 10, (17, 35)), rng.integers(-9, 10, (5001, 35))
    given = selection(2, [0, len(table), len(table)])
    found = run(
        "TopRows", *given, np.float32(x), np.float32(table), np.float32([]), normalize=0, ceiling=0
    )
    assert_same(found, best(x @ table.T, 2))


def check_cosines_without_a_bias(run, rng):
    x, table = np.float32([[0, 2]]), np.float32([[9, 0], [0, 0], [0, 0.25], [0, -4]])
    found = run(
        "TopRows", *selection(4, [0, 4, 4]), x, table, np.float32([]), normalize=1, ceiling=0
    )
    assert_same(found, [[[2, 0, 0, -2]], [[2, 0, 1, 3]]])
