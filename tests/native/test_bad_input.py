"""Seeded hostile calls. Each is refused or answered, and the sanitizers see no fault."""

import numpy as np
import pytest

from native.arrays import FLOAT32, FLOATS, HIGHEST, IGNORED, INT64, LOWEST, cast, wide

SOFTMAX_ROWS = "T:ab i:a i:3 W:3"
SOFT_ROWS = "T:ab W:ab W:"
IGNORING = {"ignore_index": IGNORED}
AXIS = {"axis": 1, "keepdims": 0}

# Each input is type:shape. A letter in a shape, or in `attrs`, is a size that varies.
CALLS = [
    ("AddRows", "T:ab T:cb i:", {}),
    (
        "ClassCenterSample",
        "i:ab i:2",
        {"num_classes": [20, 3], "num_samples": [6, 3], "rank": 0, **IGNORING},
    ),
    ("CrossEntropy", "T:ab i:a", IGNORING),
    ("CrossEntropyGrad", "T:ab i:a W:a", IGNORING),
    ("FillRows", "i:3 f:3 T:ab", {"normal": 1}),
    ("GatherRows", "T:abc i:d", {"normalize": 1}),
    ("GatherRows", "T:ab i:cd", {"normalize": 0}),
    ("GatherRowsGrad", "T:ab T:ab W:a", {}),
    ("KthValue", "T:abc i:", AXIS),
    ("KthValueGrad", "T:abc i:ac T:ac", AXIS),
    ("LinearCrossEntropy", "f:ab f:cb f:c i:a f:a f:", IGNORING),
    ("LinearCrossEntropyGrad", "f:ab f:cb f:c i:a f:a f: f: f:ab f:cb f:c", IGNORING),
    ("LinearSigmoid", "f:ab f:cb f:c i:d f:d f:a", {"frozen": 0}),
    ("LinearSigmoidGrad", "f:ab f:cb f:c i:d f:d f:a f: f:ab f:cb f:c", {"frozen": 0}),
    ("NceIds", "i:ac i:ab", {"num_classes": "d", **IGNORING}),
    (
        "NceLoss",
        "i:a1 i:ab W:0 W: T:ac T:dc",
        {"N": 1, "num_classes": "d", "activation": "exp", **IGNORING},
    ),
    ("NceLossGrad", "T:ab W:ac", {}),
    ("NoiseSample", "i:a i:b i:2", {"num_classes": "a"}),
    ("PoolRows", "T:ab i:c W:c i:d", {}),
    ("RowScores", "T:ab f:cb i:d", {"normalize": 1, "whole": 0}),
    ("RowScoresGrad", "b:ab T:cdb i:0 b:acd", {"normalize": 1, "whole": 1, "frozen": 0}),
    ("SigmoidCrossEntropy", "T:ab i:c W:c i:3 W:b", {}),
    ("SigmoidCrossEntropyGrad", "T:ab i:c W:c i:3 W:0 W:a", {}),
    ("SoftCrossEntropy", SOFT_ROWS, {"from_logits": 1}),
    ("SoftCrossEntropyGrad", f"{SOFT_ROWS} W:a2 W:a1", {"from_logits": 0}),
    ("SoftmaxCrossEntropy", f"{SOFTMAX_ROWS} W:0 W:a3", {"margin": "falling", **IGNORING}),
    ("SoftmaxCrossEntropy", f"{SOFTMAX_ROWS} W:ca5 W:3", {"margin": "none", **IGNORING}),
    ("SoftmaxCrossEntropyGrad", f"{SOFTMAX_ROWS} W:a4 W:a", IGNORING),
    ("SoftmaxStats", f"{SOFTMAX_ROWS} W:a", IGNORING),
    ("SoftmaxStats", "T:a2 i:a i:5 W:5 W:a2", IGNORING),
    ("SquareRows", "W:ad i:ad T:ab", {"table_rows": "c"}),
    ("SumRows", "i:a T:ab", {"table_rows": "c"}),
    ("TopRows", "f:d0 i:3 h:c i:b T:ab f:cb f:c", {"normalize": 1, "ceiling": 0}),
    ("TopScores", "f:d0 i:3 h:0 i:b f:ac", {}),
    ("TopScores", "f:d0 i:3 h:0 i:b f:ac f:c", {}),
    ("UpdateOuterRows", "W:ad i:ad T:ab W:6 T:cb T:cb", {"rule": "momentum"}),
    (
        "UpdateProductRows",
        "T:ab i:d T:ad i:2 f:2b f:6 f:cb f:cb",
        {"rule": "adagrad", "normalize": 1},
    ),
    (
        "UpdateRoundedProductRows",
        "i:3 f:ab i:d f:ad i:0 f:0b f:6 b:cb",
        {"rule": "sgd", "normalize": 0},
    ),
    ("UpdateRoundedOuterRows", "i:3 f:ad i:ad f:ab f:6 b:cb f:c", {"rule": "row_adagrad"}),
    ("UpdateRoundedRows", "i:3 i:a f:ab f:6 b:cb b:cb b:cb", {"rule": "adam"}),
    ("UpdateRows", "i:a T:ab W:6 T:cb T:cb T:cb", {"rule": "adam"}),
    ("UpdateRows", "i:a T:ab W:6 T:cb T:c", {"rule": "row_adagrad"}),
]
INTEGERS = [LOWEST, IGNORED, -1, 0, 0, 1, 1, 2, 2, 3, 16, 17, 37, 2**32, 2**60, HIGHEST]
NUMBERS = [np.nan, np.inf, -np.inf, 0, 1e-40, 1e38, -1, 0.5, 2]


def misshapen(rng, shape):
    others = [[], [0], [*shape, 1], [2, *shape], shape[1:], shape[::-1], [n + 1 for n in shape]]
    others += [[*shape[:-1], 2], [2, *shape[1:]]]
    return others[rng.integers(len(others))]


def hostile_call(rng, signature, attrs):
    """Returns a call full of extreme values. It may also have one wrong shape or wild attribute."""
    t = FLOATS[rng.integers(len(FLOATS))]
    sizes = {letter: int(rng.choice([0, 1, 2, 3, 17, 37])) for letter in "abcd"}
    kinds, shapes = zip(*(word.split(":") for word in signature.split()), strict=True)
    shapes = [[int(sizes.get(size, size)) for size in shape] for shape in shapes]
    attrs = {name: sizes.get(str(value), value) for name, value in attrs.items()}
    if (roll := rng.random()) < 0.4:
        victim = rng.integers(len(shapes))
        shapes[victim] = misshapen(rng, shapes[victim])
    elif roll < 0.6 and attrs:
        name = str(rng.choice(list(attrs)))
        attrs[name] = rng.choice(INTEGERS, np.shape(attrs[name]))
    types = {"i": INT64, "f": FLOAT32, "h": FLOATS[0], "b": FLOATS[1], "T": t, "W": wide(t)}
    with np.errstate(over="ignore"):
        inputs = [
            cast(rng.choice(INTEGERS if kind == "i" else NUMBERS, shape), types[kind])
            for kind, shape in zip(kinds, shapes, strict=True)
        ]
    return inputs, attrs


@pytest.mark.parametrize(("op", "signature", "attrs"), CALLS, ids=[call[0] for call in CALLS])
def test_hostile_calls_are_refused_or_answered(run, op, signature, attrs):
    rng = np.random.default_rng(0)
    answered = refused = 0
    for _ in range(80):
        inputs, wild_attrs = hostile_call(rng, signature, attrs)
        try:
            run(op, *inputs, **wild_attrs)
            answered += 1
        except ValueError as error:
            assert str(error).startswith("bad input")
            refused += 1
    assert answered >= 15 and refused >= 5


def test_an_absurd_sample_is_refused(run):
    attrs = {"num_classes": 2**58, "num_samples": 2**57, "rank": 0, **IGNORING}
    with pytest.raises(ValueError, match="`num_samples` must be in"):
        run("ClassCenterSample", np.int64([1]), np.int64([0, 0]), **attrs)


@pytest.mark.parametrize("label", [-1, 3, LOWEST, HIGHEST])
def test_the_cpu_can_name_a_bad_label(cpu, label):
    with pytest.raises(ValueError, match=rf"`labels` must be in \[0, 3\).* got {label} at"):
        cpu("CrossEntropy", np.ones((1, 3)), np.int64([label]), check_values=True, **IGNORING)


@pytest.mark.parametrize("weights", [[], [0], [1, -1], [np.nan], [np.inf], [1e308] * 2, [[1]]])
def test_bad_noise_weights_are_refused(cpu, weights):
    with pytest.raises(ValueError, match="`weights` must"):
        cpu("AliasTable", np.array(weights, float))
