"""Times single kernels beside PyTorch's, against the targets in docs/contributing.md."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from native import arrays
from native.library import Call, Library

from benchmarks.inputs import zipf
from benchmarks.on_gpu import timing
from benchmarks.on_gpu.timing import Action

BANDWIDTH_TARGET = 0.8


@dataclass
class Workload:
    name: str
    ours: Action
    theirs: Action
    agree: Callable[[], bool]  # Runs both, and compares their results.
    speedup_target: float | None = None
    bytes_moved: int | None = None  # Set where the target is a share of the copy bandwidth.


class Bench:
    """Our kernels and PyTorch's, on the same float32 tensors and the same stream."""

    def __init__(self, library: Library, emulated: bool) -> None:
        self.library = library
        self.emulated = emulated
        torch.set_default_device("cpu" if emulated else "cuda")
        torch.manual_seed(0)
        self.arena = torch.empty(self.size(1 << 28), dtype=torch.uint8)

    def size(self, full: int) -> int:
        """Shrinks a dimension on the emulation, so that the run can finish."""
        return full // 64 if self.emulated and full > 64 else full

    def wait(self) -> None:
        if not self.emulated:
            torch.cuda.synchronize()

    def seconds(self, action: Action) -> float:
        return timing.seconds(action, self.wait)

    def op(self, name: str, *inputs: Any, **attrs: Any) -> Callable[[], list[Any]]:
        """Returns a function that queues the op and returns its outputs, which it reuses."""
        ours = {
            torch.float32: arrays.FLOAT32,
            torch.float16: arrays.FLOAT16,
            torch.int64: arrays.INT64,
        }
        theirs = {value: key for key, value in ours.items()}
        call = Call(self.library, name, [(ours[x.dtype], x.shape) for x in inputs], attrs)
        outputs = [torch.empty(shape, dtype=theirs[dtype]) for dtype, shape in call.outputs]
        call.bind([x.data_ptr() for x in inputs], [x.data_ptr() for x in outputs])
        call.request.arena, call.request.arena_bytes = self.arena.data_ptr(), len(self.arena)

        def queue(_kept_alive: object = inputs) -> list[Any]:
            call()
            return outputs

        return queue

    def copy_bandwidth(self) -> float:
        """Returns the bytes read plus written per second, by a copy too large for any cache."""
        source = torch.zeros(self.size(1 << 28))
        target = torch.empty_like(source)
        return 2 * source.nbytes / self.seconds(lambda: target.copy_(source))

    def kth_value(self, shape: Sequence[int], k: int | None, axis: int, target: float) -> Workload:
        x = torch.randn([self.size(n) for n in shape])
        rank = k or x.shape[axis] // 2
        ours = self.op("KthValue", x, torch.tensor(rank), axis=axis, keepdims=False)

        def theirs() -> Any:
            return torch.kthvalue(x, rank, axis).values

        name = f"k-th value, {list(x.shape)}, k {rank}, axis {axis}"
        return Workload(name, ours, theirs, lambda: ours()[0].equal(theirs()), target)

    def sampler(self, classes: int) -> Workload:
        classes = self.size(classes)
        samples, labels = classes // 10, torch.randint(classes, (self.size(1024),))
        attrs = {"num_classes": classes, "num_samples": samples, "rank": 0, "ignore_index": -100}
        ours = self.op("ClassCenterSample", labels, torch.tensor([1, 2]), **attrs)

        def theirs() -> tuple[Any, Any]:
            keys = torch.rand(classes).index_fill_(0, labels, 2.0)
            sampled = keys.topk(samples, sorted=False).indices.sort().values
            return torch.searchsorted(sampled, labels), sampled

        def valid(remapped: Any, sampled: Any, *_: Any) -> bool:
            return sampled[remapped].equal(labels) and len(sampled.unique()) == samples

        name = f"sampler, {samples} of {classes}, batch {len(labels)}"
        return Workload(name, ours, theirs, lambda: valid(*ours()) and valid(*theirs()), 5)

    def softmax(self) -> Workload:
        rows, classes = self.size(512), self.size(100_000)
        logits = torch.randn(rows, classes, requires_grad=True)
        labels, upstream = torch.randint(classes, (rows,)), torch.ones(rows)
        span, settings = torch.tensor([0, classes, classes]), torch.tensor([1, 0, torch.inf])
        shared, margins = (logits, labels, span, settings), torch.zeros(3)
        attrs = {"margin": "none", "ignore_index": -100}
        forward = self.op("SoftmaxCrossEntropy", *shared, torch.empty(0), margins, **attrs)
        backward = self.op("SoftmaxCrossEntropyGrad", *shared, forward()[3], upstream, **attrs)

        def ours() -> tuple[Any, Any]:
            return forward()[0], backward()[0]

        def theirs() -> tuple[Any, Any]:
            loss = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
            return loss, torch.autograd.grad(loss, logits, upstream)[0]

        def agree() -> bool:
            return all(a.allclose(b, 1e-4) for a, b in zip(ours(), theirs(), strict=True))

        name = f"softmax loss and gradient, {list(logits.shape)}"
        return Workload(name, ours, theirs, agree, bytes_moved=3 * logits.nbytes)

    def row_update(self, distinct: bool) -> Workload:
        classes, rate, momentum = self.size(1_000_000), 0.1, 0.9
        ids = torch.randperm(classes)[: classes // 10]
        table, velocity = torch.randn(2, classes, self.size(512))
        gradient = torch.randn(len(ids), table.shape[1])
        settings = torch.tensor([rate, 0, 0, momentum, 0, 0])
        tensors = ids, gradient, settings, table, velocity
        ours = self.op("UpdateRows", *tensors, rule="momentum", distinct=distinct)

        def stepped() -> tuple[Any, Any]:
            change = velocity[ids].mul_(momentum).sub_(gradient, alpha=rate)
            return table[ids].add_(change), change

        def theirs() -> None:
            table[ids], velocity[ids] = stepped()

        def agree() -> bool:
            weights, change = stepped()
            ours()
            return table[ids].allclose(weights, 0, 1e-5) and velocity[ids].allclose(change, 0, 1e-5)

        name = f"momentum update, {len(ids)} {'sampled ' * distinct}rows of {list(table.shape)}"
        return Workload(name, ours, theirs, agree, bytes_moved=5 * gradient.nbytes)

    def top_k(self, queries: int, classes: int, k: int, with_bias: bool) -> Workload:
        scores = torch.randn(self.size(queries), self.size(classes))
        span = torch.tensor([0, scores.shape[1], scores.shape[1]])
        no_bans = torch.empty(0, dtype=torch.float16), torch.empty(0, dtype=torch.int64)
        biases = [torch.randn(scores.shape[1])] if with_bias else []
        ours = self.op("TopScores", torch.empty(k, 0), span, *no_bans, scores, *biases)

        def totals() -> Any:
            return scores + biases[0] if biases else scores

        def theirs() -> Any:
            return totals().topk(k).values

        def agree() -> bool:
            values, ids = ours()
            return values.equal(theirs()) and values.equal(totals().gather(1, ids))

        name = f"top {k} of {list(scores.shape)}{', with a bias' * with_bias}"
        return Workload(name, ours, theirs, agree, 2)

    def _bags(self, bags: int, size: int) -> tuple[Any, Any, Any]:
        """A table of width 128, and the Zipf ids and weights of its bags."""
        table = torch.randn(self.size(2_000_000), 128)
        ids = zipf((self.size(bags), size), len(table), 0)
        return table, torch.tensor(ids), torch.rand(ids.shape)

    def pooling(self, bags: int, size: int) -> Workload:
        table, ids, weights = self._bags(bags, size)
        ours = self.op("PoolRows", table, ids, weights, torch.arange(len(ids) + 1) * size)

        def theirs() -> Any:
            return torch.nn.functional.embedding_bag(
                ids, table, mode="sum", per_sample_weights=weights
            )

        name = f"pooling, {len(ids)} bags of {size}"
        return Workload(name, ours, theirs, lambda: ours()[0].allclose(theirs(), 1e-4, 1e-3), 1)

    def pooled_update(self, bags: int, size: int) -> Workload:
        table, ids, weights = self._bags(bags, size)
        upstream, settings = torch.randn(len(ids), 128), torch.tensor([1.0, 0, 0, 0, 0, 0])
        ours = self.op("UpdateOuterRows", weights, ids, upstream, settings, table, rule="sgd")

        def step(rows: Any) -> Any:
            products = weights[..., None] * upstream[:, None]
            return rows.index_add_(0, ids.ravel(), products.flatten(0, 1), alpha=-1)

        def agree() -> bool:
            expected = step(table.clone())
            ours()
            return table.allclose(expected, 1e-4, 1e-2)

        name = f"pooled SGD update, {len(ids)} bags of {size}"
        return Workload(name, ours, lambda: step(table), agree, 1)

    def workloads(self) -> Iterator[Workload]:
        yield self.kth_value((4096, 4096), None, 1, 3)
        yield self.kth_value((256, 100_000), 10, 1, 3)
        yield self.kth_value((1 << 24,), None, 0, 20)
        yield self.kth_value((1_000_000, 16), 8, 1, 3)
        yield self.kth_value((4096, 4096), None, 0, 3)
        yield self.sampler(1_000_000)
        yield self.sampler(10_000_000)
        yield self.softmax()
        yield self.row_update(distinct=False)
        yield self.row_update(distinct=True)
        yield self.top_k(256, 250_000, 100, with_bias=False)
        yield self.top_k(256, 250_000, 100, with_bias=True)
        yield self.top_k(1, 4_000_000, 10, with_bias=False)
        yield self.pooling(4096, 50)
        yield self.pooling(128, 1600)
        yield self.pooled_update(4096, 50)

    def report(self) -> bool:
        """Prints the table. Returns whether every result agrees with PyTorch's."""
        device = "the emulation" if self.emulated else torch.cuda.get_device_name()
        bandwidth = self.copy_bandwidth()
        print(f"{device}, torch {torch.__version__}, copy {bandwidth / 1e9:.0f} GB/s")
        print(f"{'workload':<52}{'ours ms':>9}{'torch ms':>10}{'speed-up':>10}  target")
        all_agree = True
        for work in self.workloads():
            agrees = work.agree()
            all_agree &= agrees
            ours, theirs = self.seconds(work.ours), self.seconds(work.theirs)
            if work.bytes_moved:
                share = work.bytes_moved / ours / bandwidth
                met = share >= BANDWIDTH_TARGET
                target = f"{BANDWIDTH_TARGET:.0%} of copy, at {share:.0%}"
            else:
                met, target = theirs / ours >= work.speedup_target, f"{work.speedup_target}x"
            verdict = "not judged" if self.emulated else "met" if met else "missed"
            if not agrees:
                verdict = "WRONG RESULT"
            figures = timing.columns(ours, theirs)
            print(f"{work.name:<52}{figures}  {target}: {verdict}", flush=True)
        return all_agree
