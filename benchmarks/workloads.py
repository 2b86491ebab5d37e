"""The workloads: their sizes, contenders and targets."""

from benchmarks.inputs import PATTERNS
from benchmarks.model import BOTH, WITHOUT_XLA, Case, Contender, Cost, Limit, Speedup, Workload

_PARTIAL_FC_PEERS = [
    Contender("PyTorch, sampled rows", "peer", "with_torch", "partial_fc_by_rows"),
    Contender("PyTorch, dense update", "peer", "with_torch", "partial_fc_dense"),
    Contender("Keras, full softmax", "peer", "with_tensorflow", "full_softmax", WITHOUT_XLA),
]


def _ours(function: str, modes: tuple[bool, ...] = BOTH) -> Contender:
    return Contender("manyclass", "ours", "ours", function, modes)


def _torch_and_paddle(function: str) -> list[Contender]:
    return [
        Contender("PyTorch", "peer", "with_torch", function),
        Contender("Paddle", "peer", "with_paddle", function),
    ]


def _over_floor(floor: Contender, at_most: float | None = None) -> Cost:
    return Cost(f"the floor ({floor.name})", {"contender": floor.name, "xla": False}, at_most)


def partial_fc(shrink: int) -> Workload:
    classes = 1_000_000 // shrink
    floor = Contender("three products", "floor", "with_tensorflow", "three_products", WITHOUT_XLA)
    fit = Contender("manyclass in `fit`", "ours", "ours", "fit_with_sgd", BOTH)
    targets = [Speedup(4), _over_floor(floor, 1.5), Cost("ours without XLA", {"xla": False}, 1.5)]
    arguments = {"batch": 128, "dim": 512, "classes": classes, "rate": 0.1}
    return Workload(
        "Partial FC step: batch 128, D 512, rate 0.1, ArcFace, momentum SGD",
        [_ours("partial_fc"), fit, *_PARTIAL_FC_PEERS, floor],
        [Case(f"{classes:,} classes", arguments, targets)],
    )


def sampler(shrink: int) -> Workload:
    cases = [
        Case(f"{n // 10:,} of {n:,}", dict(batch=1024, classes=n, samples=n // 10), [Speedup(30)])
        for n in (max(1_000_000 // shrink, 20_000), 10_000_000 // shrink)
    ]
    return Workload(
        "Sampler: batch 1,024", [_ours("sampler"), *_torch_and_paddle("sampler")], cases
    )


def softmax(shrink: int) -> Workload:
    classes = 100_000 // shrink
    floor = Contender("one read and write", "floor", "with_torch", "read_and_write")
    stock = Contender("TensorFlow", "peer", "with_tensorflow", "softmax", BOTH)
    targets = [Speedup(2), _over_floor(floor)]
    return Workload(
        "Softmax cross entropy: loss and gradient",
        [_ours("softmax"), stock, *_torch_and_paddle("softmax"), floor],
        [Case(f"512 x {classes:,}", {"batch": 512, "classes": classes}, targets)],
    )


def _selections(shrink: int) -> list[tuple[str, dict, float]]:
    """The title, arguments and wanted speed-up of each regime of k-th value."""
    side, wide, long, many = (size // shrink for size in (4096, 100_000, 2**24, 2**20))
    regimes = [
        ("median", [side, 4096], 2048, 1, 10),
        ("k = 10", [256, wide], 10, 1, 20),
        ("median", [1, long], long // 2, 1, 20),
        ("k = 8", [many, 16], 8, 1, 6),
        ("median along axis 0", [4096, side], 2048, 0, 10),
    ]
    return [
        (f"{shape[0]:,} x {shape[1]:,}, {which}", {"shape": shape, "k": k, "axis": axis}, speedup)
        for which, shape, k, axis, speedup in regimes
    ]


def kth_value(shrink: int) -> Workload:
    floor = Contender("one read", "floor", "with_torch", "read")
    contenders = [
        _ours("kth_value"),
        *_torch_and_paddle("kth_value"),
        Contender("`np.argpartition`", "peer", "with_numpy", "argpartition"),
        Contender("`np.partition`", "no index", "with_numpy", "partition"),
        Contender("`NthElement`", "no index", "with_tensorflow", "nth_element", WITHOUT_XLA),
        Contender(
            "`tfp.stats.percentile`", "no index", "with_tensorflow", "percentile", WITHOUT_XLA
        ),
        floor,
    ]
    cases = [
        Case(title, arguments, [Speedup(speedup), _over_floor(floor)])
        for title, arguments, speedup in _selections(shrink)
    ]
    return Workload("k-th value", contenders, cases)


def kth_worst(shrink: int) -> Workload:
    cases = [
        Case(
            f"{title}, {pattern}",
            arguments | {"pattern": pattern},
            [Cost("random rows", {"case": f"{title}, random"})],
        )
        for title, arguments, _ in _selections(shrink)[:3]
        for pattern in PATTERNS
    ]
    return Workload("k-th value: worst cases", [_ours("kth_value", WITHOUT_XLA)], cases)


def nce(shrink: int) -> Workload:
    classes = 1_000_000 // shrink
    stock = Contender("Keras, stock ops", "peer", "with_tensorflow", "nce", BOTH)
    arguments = {"batch": 4096, "dim": 128, "classes": classes, "negatives": 20}
    return Workload(
        "NCE step: batch 4,096, D 128, 20 negatives each, plain SGD",
        [_ours("nce"), stock, *_torch_and_paddle("nce")],
        [Case(f"{classes:,} classes", arguments, [Speedup(3), Speedup(20, "Paddle")])],
    )


def linear(shrink: int) -> Workload:
    batch, dim, classes = 2048, 512, 100_000 // shrink
    contenders = [
        _ours("linear"),
        Contender("TensorFlow, plain", "peer", "with_tensorflow", "linear", BOTH),
        Contender("PyTorch, plain", "peer", "with_torch", "linear"),
        Contender("PyTorch, chunked", "peer", "with_torch", "linear_chunked"),
    ]
    case = Case(
        f"{batch:,} x {dim} by {classes:,}",
        {"batch": batch, "dim": dim, "classes": classes},
        [Speedup(1), Limit("MB beyond inputs and gradients", "extra_mb", 128)],
        gradients_mb=4 * (batch + classes) * dim / 1e6,
    )
    return Workload("Linear cross entropy: loss and both gradients", contenders, [case])


def alias_table(shrink: int) -> Workload:
    classes = 10_000_000 // shrink
    return Workload(
        "Alias table: from counts, at power 0.75",
        [_ours("alias_table", WITHOUT_XLA)],
        [Case(f"{classes:,} classes", {"classes": classes}, [Limit("ms", "ms", 1000)])],
    )


def fixed_sample(shrink: int) -> Workload:
    few, many, samples = (size // shrink for size in (100_000, 5_000_000, 20_000))
    target = Cost(f"{few:,} classes", {"case": f"{few:,} classes"}, 1.5)
    sizes = {"batch": 128, "dim": 128, "samples": samples}
    return Workload(
        f"`fit` step with {samples:,} sampled classes: batch 128, D 128, stock AdamW",
        [_ours("fit_with_adamw")],
        [Case(f"{n:,} classes", sizes | {"classes": n}, [target]) for n in (few, many)],
    )


def class_count(shrink: int) -> Workload:
    counts = [max(n // shrink, n // 1000 + 2000) for n in (10_000, 100_000, 500_000, 2_000_000)]
    sizes = {"batch": 128, "dim": 128, "rate": 0.1}
    return Workload(
        "Partial FC step by class count: batch 128, D 128, rate 0.1",
        [_ours("partial_fc", WITHOUT_XLA), *_PARTIAL_FC_PEERS],
        [Case(f"{n:,} classes", sizes | {"classes": n}, [Speedup(1)]) for n in counts],
    )


# Each takes the factor by which to shrink its sizes.
WORKLOADS = {
    make.__name__: make
    for make in (
        *(partial_fc, sampler, softmax, kth_value, kth_worst),
        *(nce, linear, alias_table, fixed_sample, class_count),
    )
}
