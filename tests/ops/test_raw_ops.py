"""Feeds every raw op seeded bad input. Each call must end in an error or a sound result."""

import collections
import re

import numpy as np
import pytest
import tensorflow as tf
from support.ops import BAD_INPUT, FLOATS, MODES, in_mode, loss_type

from tf_ops._library import raw

ABSURD = 2**45
INTEGERS = [-(2**63), -(2**31), -100, -2, -1, 0, 1, 2, 3, 7, 2**40 + 1, 2**60, 2**63 - 1]
REALS = [np.nan, np.inf, -np.inf, 0.0, -1.0, 1e-45, 6e4, -6e4]
RULES = {"assign": 0, "sgd": 0, "nesterov": 1, "adam": 2, "amsgrad": 3, "row_adagrad": 1}
CALLS = {"eager": 250, "graph": 50, "xla": 25}


class Spec:
    """A tensor yet to be made. Integers lie in `[least, bound)`, and floats in `[0.1, 1)`."""

    def __init__(self, dtype, *shape, least=0, bound=2, variable=False):
        self.dtype, self.shape, self.variable = dtype, list(shape), variable
        self.least, self.bound, self.extremes = least, min(max(bound, least + 1), 2**62), False

    def values(self, rng):
        if 0 in self.shape:
            return tf.zeros(tf.constant(self.shape, tf.int64), self.dtype)
        if self.dtype.is_integer:
            values, extremes = rng.integers(self.least, self.bound, self.shape), INTEGERS
        else:
            values, extremes = rng.uniform(0.1, 1, self.shape), REALS
        if self.extremes:
            chosen = rng.random(self.shape) < 0.6
            values = np.where(chosen, rng.choice(extremes, self.shape), values)
        return tf.constant(np.asarray(values).astype(self.dtype.as_numpy_dtype))


def ids(*shape, **options):
    return Spec(tf.int64, *shape, **options)


def valid_calls(rng, b, c, d, k):
    """Arguments that each op accepts, given positive sizes."""
    t = FLOATS[rng.integers(4)]
    wide, flag = loss_type(t), bool(rng.integers(2))
    stored, rule = [t, wide][rng.integers(2)], str(rng.choice(list(RULES)))
    table = {"variable": bool(rng.integers(2))}
    labels = ids(b, bound=c)
    softmax = {
        "scores": Spec(t, b, c),
        "labels": labels,
        "span": [0, c, c] if flag else ids(3, least=c, bound=c + 1),
        "settings": Spec(wide, 3 if rng.integers(2) else 5),
    }
    hard = {"probs": Spec(t, b, c), "labels": labels}
    soft = {
        "scores": Spec(t, b, c),
        "labels": Spec(wide, b, c),
        "smoothing": Spec(wide),
        "from_logits": flag,
    }
    along = {"x": Spec(t, b, c, d), "axis": 1}
    sparse = {"ids": labels, "values": Spec(t, b, d)}
    slot_shape, pairs = (c,) if rule == "row_adagrad" else (c, d), int(rng.integers(3))
    step = {
        **sparse,
        "settings": Spec(wide, 6),
        "table": Spec(t, c, d, variable=True),
        "slots": [Spec(t, *slot_shape, variable=True) for _ in range(RULES[rule])],
        "rule": rule,
    }
    slot_type = tf.float32 if rule == "row_adagrad" else tf.bfloat16
    rounded = {
        **step,
        "key": ids(3),
        "values": Spec(tf.float32, b, d),
        "settings": Spec(tf.float32, 6),
        "table": Spec(tf.bfloat16, c, d, variable=True),
        "slots": [Spec(slot_type, *slot_shape, variable=True) for _ in range(RULES[rule])],
    }
    linear = {
        "inputs": Spec(tf.float32, b, d),
        "table": Spec(tf.float32, c, d, **table),
        "bias": Spec(tf.float32, c),
        "labels": labels,
        "weights": Spec(tf.float32, b),
        "smoothing": Spec(tf.float32),
        "ignore_index": -100,
    }
    earlier = {
        "factor": Spec(tf.float32),
        "earlier_for_inputs": Spec(tf.float32, b, d),
        "earlier_for_table": Spec(tf.float32, c, d),
        "earlier_for_bias": Spec(tf.float32, c),
    }
    keys = {"keys": ids(k, bound=b * c), "targets": Spec(tf.float32, k)}
    layer = {name: linear[name] for name in ("inputs", "table", "bias", "weights")}
    sigmoid = {name: softmax[name] for name in ("scores", "span")} | keys
    sigmoid |= {"targets": Spec(wide, k), "weights": Spec(wide, c if flag else 0)}
    short = tf.float32 if t == tf.float64 else t
    product = {
        "inputs": Spec(short, b, d),
        "table": Spec(tf.float32, c, d, **table),
        "normalize": flag,
    }
    some_rows = {**product, "ids": ids(k, bound=c), "Table": tf.float32}
    scored = {
        "inputs": Spec(short, b, d),
        "scored": ids(k, bound=c),
        "upstream": Spec(short, b, k),
        "normalize": flag,
    }
    in_float32 = {
        **rounded,
        "table": Spec(tf.float32, c, d, variable=True),
        "slots": [Spec(tf.float32, *slot_shape, variable=True) for _ in range(RULES[rule])],
    }
    del in_float32["key"]
    selection = {
        "places": Spec(tf.float32, k, 0),
        "span": [0, c, c] if flag else ids(3, least=c, bound=c + 1),
        "allowed": Spec(tf.float16, c),
        "excluded": ids(k, bound=b * c),
    }
    return {
        "AddRows": {"total": Spec(t, c, d), "rows": Spec(t, b, d), "first": ids(bound=c)},
        "AliasTable": {"weights": Spec(tf.float64, c)},
        "ClassCenterSample": {
            "labels": labels,
            "seed": ids(2),
            "num_classes": [c, k],
            "num_samples": [1, k],
            "rank": int(flag),
            "ignore_index": -100,
        },
        "CrossEntropy": {**hard, "Wide": wide, "ignore_index": -100},
        "CrossEntropyGrad": {**hard, "upstream": Spec(wide, b)},
        "FillRows": {
            "key": ids(3),
            "settings": Spec(tf.float32, 3),
            "table": Spec(t, c, d, variable=True),
            "normal": flag,
        },
        "GatherRows": {
            "table": Spec(stored, c, k, d, **table),
            "ids": labels,
            "Table": stored,
            "T": t,
            "Wide": wide,
            "normalize": flag,
        },
        "GatherRowsGrad": {
            "upstream": Spec(t, b, d),
            "rows": Spec(t, b, d),
            "inverse_norms": Spec(wide, b),
            "Table": stored,
        },
        "KthValue": {**along, "k": ids(least=1, bound=c + 1), "keepdims": flag},
        "KthValueGrad": {**along, "indices": ids(b, d, bound=c), "upstream": Spec(t, b, d)},
        "LinearCrossEntropy": linear,
        "LinearCrossEntropyGrad": linear | earlier,
        "LinearSigmoid": layer | keys,
        "LinearSigmoidGrad": layer | keys | earlier,
        "NceIds": {
            "labels": ids(b, 2, bound=c),
            "negatives": ids(b, k, bound=c),
            "num_classes": c,
            "ignore_index": -100,
        },
        "NceLoss": {
            "labels": ids(b, 2, bound=c),
            "negatives": ids(b, k, bound=c),
            "offsets": Spec(wide, b, k + 2) if flag else Spec(wide, 0),
            "log_expected": Spec(wide, b, k + 2) if rng.integers(2) else Spec(wide),
            "inputs": [Spec(t, b, d) for _ in range(pairs)],
            "weights": [Spec(stored, c, d, **table) for _ in range(pairs)],
            "Table": stored,
            "num_classes": c,
            "ignore_index": -100,
        },
        "NceLossGrad": {"inputs": Spec(t, b, d), "slopes": Spec(wide, b, k), "Table": stored},
        "NoiseSample": {
            "table": ids(c if flag else 0, bound=c, **table),
            "positions": ids(b, k),
            "seed": ids(2),
            "num_classes": c,
        },
        "PoolRows": {
            "table": Spec(stored, c, d, **table),
            "ids": labels,
            "weights": Spec(wide, b),
            "splits": ids(k, bound=b + 1),
            "Table": stored,
            "T": t,
        },
        "RowScores": some_rows,
        "RowScoresGrad": {**some_rows, "upstream": Spec(short, b, k)},
        "SigmoidCrossEntropy": sigmoid,
        "SigmoidCrossEntropyGrad": {**sigmoid, "upstream": Spec(wide, b)},
        "SoftCrossEntropy": soft,
        "SoftCrossEntropyGrad": {**soft, "slopes": Spec(wide, b, 2), "upstream": Spec(wide, b, 1)},
        "SoftmaxCrossEntropy": {
            **softmax,
            "stats": Spec(wide, k, b, 5) if rng.integers(2) else Spec(wide, 0),
            "margins": Spec(wide, b, 3) if rng.integers(2) else Spec(wide, 3),
            "margin": str(rng.choice(["none", "falling", "cosine"])),
        },
        "SoftmaxCrossEntropyGrad": {
            **softmax,
            "slopes": Spec(wide, b, 4),
            "upstream": Spec(wide, b),
        },
        "SoftmaxStats": {**softmax, "reference": Spec(wide, b), "ignore_index": -100},
        "SquareRows": {
            **sparse,
            "factors": Spec(wide, b, k),
            "ids": ids(b, k, bound=c),
            "table_rows": c,
        },
        "SumRows": {**sparse, "table_rows": c},
        "TopRows": {**selection, **product, "bias": Spec(tf.float32, c, **table)},
        "TopScores": {
            **selection,
            "scores": Spec(tf.float32, b, c),
            "bias": [Spec(tf.float32, c)] * flag,
        },
        "UpdateOuterRows": {**step, "factors": Spec(wide, b, k), "ids": ids(b, k, bound=c)},
        "UpdateProductRows": {**in_float32, **scored},
        "UpdateRoundedProductRows": {**rounded, **scored},
        "UpdateRoundedOuterRows": {
            **rounded,
            "factors": Spec(tf.float32, b, k),
            "ids": ids(b, k, bound=c),
        },
        "UpdateRoundedRows": rounded,
        "UpdateRows": step,
    }


OPS = sorted(valid_calls(np.random.default_rng(0), 1, 1, 1, 1))


def function_of(op):
    return getattr(raw, "manyclass" + re.sub("[A-Z]", lambda m: "_" + m[0].lower(), op))


def small_sizes(rng):
    return [int(size) for size in rng.choice([1, 2, 3, 5, 17], 4)]


def specs_in(call):
    return [leaf for leaf in tf.nest.flatten(call) if isinstance(leaf, Spec)]


def spoil(rng, call):
    """Makes one thing wrong: values, a rank, a size, a type, a list's length or an attribute."""
    specs, kind = specs_in(call), rng.integers(8)
    spec = specs[rng.integers(len(specs))]
    name = list(call)[rng.integers(len(call))]
    if kind == 0:
        spec.shape = [int(size) for size in rng.integers(0, 4, rng.integers(4))]
    elif kind == 1 and spec.shape:
        spec.shape[rng.integers(len(spec.shape))] = int(rng.choice([0, 1, 4]))
    elif kind == 2 and spec.dtype.is_floating:
        spec.dtype = FLOATS[rng.integers(4)]
    elif kind == 3 and isinstance(call[name], list):
        call[name] = call[name][1:] if rng.integers(2) else call[name] * 2
    elif kind in (3, 4, 5):
        for name, value in call.items():
            if rng.integers(2):
                call[name] = tf.nest.map_structure(lambda x: spoilt_attribute(rng, x), value)
    else:
        for spec in specs:
            spec.extremes |= rng.random() < 0.5


def spoilt_attribute(rng, value):
    if isinstance(value, tf.DType):
        return FLOATS[rng.integers(4)]
    return int(rng.choice(INTEGERS)) if type(value) is int else value


def bad_call(rng, op):
    """Returns a call whose sizes agree but are 0 or absurd, or a valid call with one fault."""
    while True:
        sizes, degenerate = small_sizes(rng), rng.random() < 0.3
        if degenerate:
            sizes = [int(rng.choice([size, 0, 0, ABSURD])) for size in sizes]
        call = valid_calls(rng, *sizes)[op]
        for _ in range(rng.integers(not degenerate, 3)):
            spoil(rng, call)
        if all(can_exist(spec.shape) for spec in specs_in(call)):
            return call


def can_exist(shape):
    absurd = sum(size >= ABSURD for size in shape)
    return absurd == 0 or (absurd == 1 and 0 in shape)


def bits(tensors):
    return [(x.shape, x.numpy().tobytes()) for x in tensors]


def run(op, call, mode, rng):
    """Checks that the result repeats, has the inferred shapes, and leaves the inputs alone."""
    specs = specs_in(call)
    values = [spec.values(rng) for spec in specs]
    if "span" in call and isinstance(call["span"], list):
        call = {**call, "span": tf.constant(call["span"], tf.int64)}
    before, inferred = bits(values), []
    holders = [
        tf.Variable(x) if spec.variable else x for spec, x in zip(specs, values, strict=True)
    ]

    def apply(*holders):
        made = iter(x.handle if isinstance(x, tf.Variable) else x for x in holders)
        arguments = tf.nest.map_structure(lambda x: next(made) if isinstance(x, Spec) else x, call)
        outputs = [x for x in tf.nest.flatten(function_of(op)(**arguments)) if tf.is_tensor(x)]
        inferred[:] = [x.shape for x in outputs]
        return outputs

    function, results = in_mode(mode, apply), []
    variables = [(x, y) for x, y in zip(holders, values, strict=True) if x is not y]
    for _ in range(2):
        outputs = function(*holders)
        results.append(bits([*outputs, *(variable for variable, _ in variables)]))
        for variable, value in variables:
            variable.assign(value)
    assert results[0] == results[1]
    assert [x.shape for x in outputs] == inferred
    assert bits(values) == before


def test_every_registered_op_is_fed():
    registered = {
        name for name in dir(raw) if name.startswith("manyclass_") and "eager" not in name
    }
    assert registered == {function_of(op).__name__ for op in OPS}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("op", OPS)
def test_bad_input_gives_an_error_or_a_sound_result(device, op, mode):
    if (op, mode, device) == ("AliasTable", "xla", "GPU"):
        pytest.skip("the table is built on the host")
    rng = np.random.default_rng([OPS.index(op), MODES.index(mode)])
    run(op, valid_calls(rng, *small_sizes(rng))[op], mode, rng)
    outcomes = collections.Counter()
    for _ in range(CALLS[mode]):
        try:
            run(op, bad_call(rng, op), mode, rng)
            outcomes["result"] += 1
        except (*BAD_INPUT, TypeError):  # The generated wrappers refuse types with a TypeError.
            outcomes["error"] += 1
    assert outcomes["result"] and outcomes["error"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("samples", [2**31 + 1, 2**57, 2**60])
def test_an_absurd_sample_is_refused(mode, samples):
    def sample():
        return raw.manyclass_class_center_sample([0], [0, 0], [samples], [samples])

    with pytest.raises(BAD_INPUT, match=f"`num_(samples|classes)` must.*got {samples}"):
        in_mode(mode, sample)()


def test_a_variable_without_a_value_is_refused():
    handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[2, 2])
    with pytest.raises(tf.errors.OpError, match="does not exist|not been initialised"):
        raw.manyclass_gather_rows(handle, [0], Table=tf.float32, T=tf.float32, Wide=tf.float32)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("value", [[["a"]], [[True]], [[1]]], ids=["string", "bool", "int32"])
def test_a_variable_of_another_type_is_refused(mode, value):
    table = tf.Variable(value)

    def gather():
        types = dict.fromkeys(["Table", "T", "Wide"], tf.float32)
        return raw.manyclass_gather_rows(table.handle, [0], **types)

    with pytest.raises((*BAD_INPUT, tf.errors.UnimplementedError)):
        in_mode(mode, gather)()
