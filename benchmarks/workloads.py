"""The workloads: their sizes, contenders and targets."""

from dataclasses import replace
from typing import Any

from benchmarks.inputs import PATTERNS
from benchmarks.model import (
    BOTH,
    WITHOUT_XLA,
    Case,
    Contender,
    Cost,
    Limit,
    OverFloor,
    Speedup,
    Workload,
)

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


def _compiled(function: str, **arguments: Any) -> Contender:
    return Contender("PyTorch, compiled", "peer", "with_torch", function, arguments=arguments)


def _stock(
    name: str, function: str, modes: tuple[bool, ...] = BOTH, role: Any = "peer"
) -> Contender:
    """A stock TensorFlow contender, with oneDNN on.

    That is faster, but not the default everywhere.
    """
    return Contender(name, role, "with_tensorflow", function, modes, onednn=True)


def _with_zipf(case: Case) -> Case:
    return replace(
        case, title=f"{case.title}, Zipf labels", arguments=case.arguments | {"zipf": True}
    )


def _with_onednn_on_and_off(contender: Contender) -> list[Contender]:
    """With oneDNN, TensorFlow also reuses freed memory. It turns oneDNN on only on some CPUs."""
    off = replace(contender, name=f"{contender.name}, oneDNN off", onednn=False, modes=WITHOUT_XLA)
    return [replace(contender, onednn=True), off]


def partial_fc(shrink: int, avx2: bool = False) -> Workload:
    classes, modes = 1_000_000 // shrink, WITHOUT_XLA if avx2 else BOTH
    in_fit, in_a_loop = (
        _with_onednn_on_and_off(Contender(name, "ours", "ours", function, modes))
        for name, function in [
            ("manyclass in `fit`", "fit_with_sgd"),
            ("manyclass in a loop", "partial_fc"),
        ]
    )
    halved = replace(
        in_a_loop[0],
        name="manyclass in a loop, `mixed_bfloat16`",
        arguments={"policy": "mixed_bfloat16"},
        first_case_only=True,
    )
    by_rows, dense, _ = _PARTIAL_FC_PEERS  # The full softmax would need 15 GB here.
    only_unrestricted = [
        halved,
        _compiled(by_rows.function, compiled=True),
        replace(dense, first_case_only=True),
    ]
    contenders = [
        *in_fit,
        *in_a_loop,
        _stock("TensorFlow, sampled rows", "partial_fc", modes),
        by_rows,
        *([] if avx2 else only_unrestricted),
        _stock("Three products in TensorFlow", "three_products", WITHOUT_XLA, "floor"),
        Contender("Three products in PyTorch", "floor", "with_torch", "three_products"),
        Contender("Three products in NumPy", "floor", "with_numpy", "three_products"),
    ]
    fit_names, loop_names = ([one.name for one in group] for group in (in_fit, in_a_loop))
    cases = [
        Case(
            f"Batch {batch}, D {dim}",
            dict(batch=batch, dim=dim, classes=classes, rate=0.1, avx2=avx2),
            [
                Speedup(1, of=fit_names),
                OverFloor(goal, fit_names),
                OverFloor(1.3, loop_names),
                Cost("ours without XLA", {"xla": False}, 1.5, loop_names[:1]),
                Cost("float32", {"contender": loop_names[0]}, 0.667, [halved.name]),
            ],
        )
        for batch, dim, goal in [(128, 512, 1.1), (512, 128, 1.2)]
    ]
    title = f"Partial FC step: {classes:,} classes, rate 0.1, ArcFace, momentum SGD"
    if avx2:
        return Workload(f"{title}, all held to AVX2", contenders, cases)
    return Workload(title, contenders, [*cases, _with_zipf(cases[0])])


def partial_fc_avx2(shrink: int) -> Workload:
    return partial_fc(shrink, avx2=True)


def top_k(shrink: int) -> Workload:
    classes, ours = 1_000_000 // shrink, _ours("top_k")
    scorer = "manyclass' exported scorer"
    contenders = [
        ours,
        replace(
            ours,
            name=scorer,
            modes=WITHOUT_XLA,
            arguments={"form": "scorer"},
        ),
        Contender("faiss", "peer", "with_faiss", "top_k"),
        Contender("PyTorch", "peer", "with_torch", "top_k"),
        Contender(
            "`logits` and `tf.math.top_k`", "peer", "ours", "top_k", WITHOUT_XLA, {"form": "logits"}
        ),
        replace(
            _stock("Float32 products", "query_products", WITHOUT_XLA, "floor"), first_case_only=True
        ),
        Contender("One read of the table", "no index", "with_torch", "read_table"),
    ]
    sizes = {"dim": 128, "classes": classes}
    cases = [
        Case(f"{queries} x {k:,}", sizes | {"queries": queries, "k": k}, targets)
        for queries, k, targets in [
            (
                256,
                100,
                [Speedup(2.5, of=[ours.name]), Speedup(1, of=[scorer]), OverFloor(of=[ours.name])],
            ),
            (1, 10, [Speedup(1)]),
            (32, classes // 10, [Speedup(1)]),
        ]
    ]
    return Workload(f"Exact top-k, queries x k: D 128, {classes:,} classes", contenders, cases)


def screening(shrink: int, avx2: bool = False) -> Workload:
    """`top_k`'s first case, and tables on which its screening in 8 bits can discard less."""
    classes = 1_000_000 // shrink
    contenders = [
        Contender("manyclass", "ours", "ours", "top_k_of_table", WITHOUT_XLA),
        Contender("faiss", "peer", "with_faiss", "top_k"),
        Contender("Float32 products", "floor", "with_numpy", "query_products"),
    ]
    sizes = {"queries": 256, "k": 100, "dim": 128, "classes": classes, "avx2": avx2}
    cases = [
        Case(table.capitalize(), sizes | {"table": table}, [Speedup(goal, "faiss"), OverFloor()])
        for table, goal in [("normal", 1.5 if avx2 else 2.5), ("unequal", 1), ("alike", 1)]
    ]
    held = ", all held to AVX2" * avx2
    return Workload(f"Exact top-100 of {classes:,}, 256 queries{held}", contenders, cases)


def screening_avx2(shrink: int) -> Workload:
    return screening(shrink, avx2=True)


def pooled(shrink: int) -> Workload:
    arguments = {"batch": 4096, "size": 20, "dim": 128, "rows": 2_000_000 // shrink}
    return Workload(
        "Pooled embedding step: 4,096 bags of 20 Zipf ids, D 128, row-wise Adagrad",
        [
            *_with_onednn_on_and_off(_ours("pooled")),
            Contender("FBGEMM", "peer", "with_fbgemm", "pooled"),
            _stock("TensorFlow", "pooled"),
        ],
        [Case(f"{arguments['rows']:,} rows", arguments, [Speedup(1.5)])],
    )


def many_tables(shrink: int) -> Workload:
    largest = 2_000_000 // shrink
    sizes = [round(10 * (largest / 10) ** (i / 25)) for i in range(26)]
    arguments = {"batch": 2048, "dim": 64, "sizes": sizes}
    return Workload(
        "Step of 26 embedding tables: batch 2,048, one Zipf id for each, D 64, row-wise Adagrad",
        [
            *_with_onednn_on_and_off(_ours("many_tables")),
            Contender("FBGEMM", "peer", "with_fbgemm", "many_tables"),
        ],
        [Case(f"10 to {largest:,} rows", arguments, [Speedup(1.5)])],
    )


def identification(shrink: int) -> Workload:
    sizes = {"gallery": 1_000_000 // shrink, "probes": 10_000 // shrink, "dim": 128}
    case = Case(
        f"{sizes['probes']:,} probes in {sizes['gallery']:,}",
        sizes,
        [Limit("MB added", "beyond_inputs_mb", 500)],
    )
    return Workload(
        "Identification: D 128, ranks 1 and 10", [_ours("identification", WITHOUT_XLA)], [case]
    )


def many_labels(shrink: int) -> Workload:
    many, plain = 500 // shrink, "training, no metric"
    settings = {
        plain: {"metrics": []},
        "training, accuracy": {},
        "training, no metric, without accidental hits": {
            "metrics": [],
            "remove_accidental_hits": True,
        },
    }
    cases = [
        Case(title, {"labels": many, **more}, [Cost(plain, {"case": plain})])
        for title, more in settings.items()
    ]
    cases += [
        Case(
            f"exact, {n} to a row",
            {"labels": n, "exact": True},
            [Cost("one label", {"case": "exact, 1 to a row"})],
        )
        for n in (1, 20, 200)
    ]
    title = f"NCE with {many} labels to a row: batch 256, D 64, 50,000 classes, 500 draws"
    return Workload(title, [_ours("many_labels", WITHOUT_XLA)], cases)


def sampler(shrink: int) -> Workload:
    cases = [
        Case(f"{n // 10:,} of {n:,}", dict(batch=1024, classes=n, samples=n // 10), [Speedup(goal)])
        for n, goal in [(max(1_000_000 // shrink, 20_000), 20), (10_000_000 // shrink, 30)]
    ]
    return Workload(
        "Sampler: batch 1,024", [_ours("sampler"), *_torch_and_paddle("sampler")], cases
    )


def softmax(shrink: int) -> Workload:
    classes = 100_000 // shrink
    floor = Contender("One read and one write", "floor", "with_torch", "read_and_write")
    stock, targets = _stock("TensorFlow", "softmax"), [Speedup(2), OverFloor()]
    return Workload(
        "Softmax cross entropy: loss and gradient",
        [
            _ours("softmax"),
            stock,
            *_torch_and_paddle("softmax"),
            _compiled("softmax", compiled=True),
            floor,
        ],
        [Case(f"512 x {classes:,}", {"batch": 512, "classes": classes}, targets)],
    )


def _selections(shrink: int) -> list[tuple[str, dict, float]]:
    """Returns the title, the arguments and the target speed-up of each case of k-th value."""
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
    floor = Contender("One read", "floor", "with_torch", "read")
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
        Case(title, arguments, [Speedup(speedup), OverFloor()])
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
    stock = _stock("Keras, stock ops", "nce")
    arguments = {"batch": 4096, "dim": 128, "classes": classes, "negatives": 20}
    case = Case(f"{classes:,} classes", arguments, [Speedup(3), Speedup(20, "Paddle")])
    return Workload(
        "NCE step: batch 4,096, D 128, 20 negatives each, plain SGD",
        [_ours("nce"), stock, *_torch_and_paddle("nce"), _compiled("nce", compiled=True)],
        [case, _with_zipf(case)],
    )


def linear(shrink: int) -> Workload:
    batch, dim, classes = 2048, 512, 100_000 // shrink
    contenders = [
        _ours("linear"),
        _stock("TensorFlow, plain", "linear"),
        _compiled("linear_compiled"),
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


def sigmoid(shrink: int) -> Workload:
    sizes = {"batch": 512, "dim": 128, "classes": 100_000 // shrink}
    target = Cost("LinearSoftmax", {"contender": "LinearSoftmax"}, 1)
    return Workload(
        f"`fit` step over all of {sizes['classes']:,} classes: batch 512, D 128",
        [
            Contender(head, "ours", "heads", "fit_step", BOTH, {"head": head})
            for head in ("LinearSigmoid", "LinearSoftmax")
        ],
        [
            Case(f"{policy}, {n} to a row", sizes | {"labels": n, "policy": policy}, [target])
            for policy, n in [("float32", 1), ("float32", 5), ("mixed_bfloat16", 1)]
        ],
    )


def fused_update(shrink: int) -> Workload:
    many, few = 1_000_000 // shrink, 100_000 // shrink
    heads = {
        "`PartialFC`, rate 0.1": ("PartialFC", [many, 0.1]),
        "`SampledSoftmax`": ("SampledSoftmax", [many, few // 10]),
        "`LinearSoftmax`": ("LinearSoftmax", [few]),
        "`LinearSigmoid`": ("LinearSigmoid", [few]),
        "`PartialFC`, rate 1": ("PartialFC", [few, 1.0]),
    }
    step = "heads", "update_step", WITHOUT_XLA
    return Workload(
        "`fit` step with and without the table's gradient: batch 128, D 512",
        [
            Contender("Gradient computed in the update", "ours", *step, {"fused": True}),
            Contender("Gradient written out", "peer", *step, {"fused": False}),
        ],
        [
            Case(
                title,
                {"head": head, "arguments": arguments, "batch": 128, "dim": 512},
                [Speedup(1)],
            )
            for title, (head, arguments) in heads.items()
        ],
    )


def alias_table(shrink: int) -> Workload:
    classes = 10_000_000 // shrink
    return Workload(
        "Alias table: from counts, at power 0.75",
        [_ours("alias_table", WITHOUT_XLA)],
        [Case(f"{classes:,} classes", {"classes": classes}, [Limit("Milliseconds", "ms", 1000)])],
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
        [
            _ours("partial_fc", WITHOUT_XLA),
            _stock("TensorFlow, sampled rows", "partial_fc", WITHOUT_XLA),
            *_PARTIAL_FC_PEERS,
        ],
        [Case(f"{n:,} classes", sizes | {"classes": n}, [Speedup(1)]) for n in counts],
    )


# Each function takes the factor by which to shrink its sizes.
WORKLOADS = {
    make.__name__: make
    for make in (
        partial_fc,
        partial_fc_avx2,
        top_k,
        screening,
        screening_avx2,
        pooled,
        many_tables,
        many_labels,
        identification,
        sampler,
        softmax,
        kth_value,
        kth_worst,
        nce,
        linear,
        sigmoid,
        fused_update,
        alias_table,
        fixed_sample,
        class_count,
    )
}
