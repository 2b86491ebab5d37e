"""Builds the CUDA kernels, checks them, and times them beside PyTorch.

    python benchmarks/gpu.py              # needs a GPU, nvcc, NumPy and PyTorch
    python benchmarks/gpu.py --emulate    # needs only g++ and NumPy

The exit status is 1 if a stage fails or runs out of time. A missed speed target is only
printed. docs/gpu.md says what each ratio compares.
"""

import argparse
import importlib.util
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from native import arrays, build, checks  # noqa: E402
from native.library import Call, Library  # noqa: E402

SANITIZER_TOOLS = ["memcheck", "racecheck", "synccheck"]
TOTAL_SECONDS = 465
BANDWIDTH_TARGET = 0.8

Action = Callable[[], object]


def compare(library: Library) -> bool:
    failures = 0
    for name in checks.CHECKS:
        try:
            checks.perform(name, library.run)
        except Exception:
            failures += 1
            print(f"FAILED {name}\n{traceback.format_exc()}", flush=True)
    print(f"{len(checks.CHECKS) - failures} of {len(checks.CHECKS)} checks pass")
    return failures == 0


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
        self.torch = importlib.import_module("torch")
        self.library = library
        self.emulated = emulated
        self.torch.set_default_device("cpu" if emulated else "cuda")
        self.torch.manual_seed(0)
        self.arena = self.torch.empty(self.size(1 << 28), dtype=self.torch.uint8)

    def size(self, full: int) -> int:
        """The emulation gets dimensions that it can finish."""
        return full // 64 if self.emulated and full > 64 else full

    def wait(self) -> None:
        if not self.emulated:
            self.torch.cuda.synchronize()

    def seconds(self, action: Action) -> float:
        """The median over five batches of queued calls, each about 50 ms long."""

        def batch(calls: int) -> float:
            self.wait()
            start = time.perf_counter()
            for _ in range(calls):
                action()
            self.wait()
            return (time.perf_counter() - start) / calls

        batch(1)
        calls = max(1, int(0.05 / batch(1)))
        return statistics.median(batch(calls) for _ in range(5))

    def op(self, name: str, *inputs: Any, **attrs: Any) -> Callable[[], list[Any]]:
        """Returns a function that queues the op and returns its outputs, which it reuses."""
        ours = {self.torch.float32: arrays.FLOAT32, self.torch.int64: arrays.INT64}
        theirs = {value: key for key, value in ours.items()}
        call = Call(self.library, name, [(ours[x.dtype], x.shape) for x in inputs], attrs)
        outputs = [self.torch.empty(shape, dtype=theirs[dtype]) for dtype, shape in call.outputs]
        call.bind([x.data_ptr() for x in inputs], [x.data_ptr() for x in outputs])
        call.request.arena, call.request.arena_bytes = self.arena.data_ptr(), len(self.arena)

        def queue(_kept_alive: object = inputs) -> list[Any]:
            call()
            return outputs

        return queue

    def copy_bandwidth(self) -> float:
        """Bytes read plus bytes written in a second, by a copy too large for any cache."""
        source = self.torch.zeros(self.size(1 << 28))
        target = self.torch.empty_like(source)
        return 2 * source.nbytes / self.seconds(lambda: target.copy_(source))

    def kth_value(self, shape: Sequence[int], k: int | None, axis: int, target: float) -> Workload:
        x = self.torch.randn([self.size(n) for n in shape])
        rank = k or x.shape[axis] // 2
        ours = self.op("KthValue", x, self.torch.tensor(rank), axis=axis, keepdims=False)

        def theirs() -> Any:
            return self.torch.kthvalue(x, rank, axis).values

        name = f"k-th value, {list(x.shape)}, k {rank}, axis {axis}"
        return Workload(name, ours, theirs, lambda: ours()[0].equal(theirs()), target)

    def sampler(self, classes: int) -> Workload:
        torch, classes = self.torch, self.size(classes)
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
        torch, rows, classes = self.torch, self.size(512), self.size(100_000)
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

    def row_update(self) -> Workload:
        torch, classes, rate, momentum = self.torch, self.size(1_000_000), 0.1, 0.9
        ids = torch.randperm(classes)[: classes // 10]
        table, velocity = torch.randn(2, classes, self.size(512))
        gradient = torch.randn(len(ids), table.shape[1])
        settings = torch.tensor([rate, 0, 0, momentum, 0, 0])
        ours = self.op("UpdateRows", ids, gradient, settings, table, velocity, rule="momentum")

        def stepped() -> tuple[Any, Any]:
            change = velocity[ids].mul_(momentum).sub_(gradient, alpha=rate)
            return table[ids].add_(change), change

        def theirs() -> None:
            table[ids], velocity[ids] = stepped()

        def agree() -> bool:
            weights, change = stepped()
            ours()
            return table[ids].allclose(weights, 0, 1e-5) and velocity[ids].allclose(change, 0, 1e-5)

        name = f"momentum update, {len(ids)} rows of {list(table.shape)}"
        return Workload(name, ours, theirs, agree, bytes_moved=5 * gradient.nbytes)

    def workloads(self) -> Iterator[Workload]:
        yield self.kth_value((4096, 4096), None, 1, 3)
        yield self.kth_value((256, 100_000), 10, 1, 3)
        yield self.kth_value((1 << 24,), None, 0, 20)
        yield self.kth_value((1_000_000, 16), 8, 1, 3)
        yield self.kth_value((4096, 4096), None, 0, 3)
        yield self.sampler(1_000_000)
        yield self.sampler(10_000_000)
        yield self.softmax()
        yield self.row_update()

    def report(self) -> bool:
        """Prints the table. Returns whether every result agrees with PyTorch's."""
        device = "the emulation" if self.emulated else self.torch.cuda.get_device_name()
        bandwidth = self.copy_bandwidth()
        print(f"{device}, torch {self.torch.__version__}, copy {bandwidth / 1e9:.0f} GB/s")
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
            figures = f"{ours * 1e3:9.3f}{theirs * 1e3:10.3f}{theirs / ours:9.1f}x"
            print(f"{work.name:<52}{figures}  {target}: {verdict}", flush=True)
        return all_agree


class Stages:
    """Runs each stage in a process of its own, where a fault cannot spoil the next."""

    def __init__(self, library: Path, emulate: bool, deadline: float) -> None:
        self.command = [sys.executable, __file__, f"--library={library}"] + ["--emulate"] * emulate
        self.environment = build.sanitizer_environment() if emulate else None
        self.deadline = deadline
        self.outcomes: dict[str, str] = {}

    def skip(self, title: str, reason: str) -> None:
        self.outcomes[title] = f"NOT RUN: {reason}"

    def run(self, title: str, stage: str, share: float, wrapper: Sequence[str] = ()) -> None:
        """It may take a `share` of the time that is left."""
        print(f"\n== {title}", flush=True)
        command = [*wrapper, *self.command, f"--stage={stage}"]
        process = subprocess.Popen(command, env=self.environment, start_new_session=True)
        try:
            status = process.wait(share * (self.deadline - time.monotonic()))
            self.outcomes[title] = "passed" if status == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            self.outcomes[title] = "UNFINISHED: out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def find_sanitizer() -> str | None:
    toolkit = Path(shutil.which(build.NVCC) or ".").resolve().parent
    folders = [os.environ.get("PATH", ""), str(toolkit), "/usr/local/cuda/bin"]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


def run_stages(emulate: bool, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    has_torch = importlib.util.find_spec("torch") is not None
    if not emulate:
        if shutil.which(build.NVCC) is None:
            sys.exit("nvcc is not on PATH or in CUDACXX. --emulate works without it.")
        if not has_torch or not importlib.import_module("torch").cuda.is_available():
            sys.exit("PyTorch is missing or sees no GPU. --emulate works without one.")
    print("== build", flush=True)
    library = (build.emulated if emulate else build.for_gpu)(jobs=os.cpu_count() or 1)

    stages = Stages(library, emulate, deadline)
    stages.run("comparison with the references", "compare", 0.5)
    timing = "timing code on small shapes, whose times mean nothing" if emulate else "timing"
    if has_torch:
        stages.run(timing, "time", 0.5)
    else:
        stages.skip(timing, "PyTorch is not installed")
    sanitizer = None if emulate else find_sanitizer()
    for done, tool in enumerate(SANITIZER_TOOLS):
        title = f"compute-sanitizer {tool}"
        if sanitizer:
            wrapper = [sanitizer, "--tool", tool, "--error-exitcode", "1"]
            stages.run(title, "compare", 1 / (len(SANITIZER_TOOLS) - done), wrapper)
        else:
            stages.skip(title, "it needs a GPU" if emulate else "it is not installed")

    print("\n== summary")
    for title, outcome in stages.outcomes.items():
        print(f"{title}: {outcome}")
    return all(outcome.startswith(("passed", "NOT RUN")) for outcome in stages.outcomes.values())


def main() -> bool:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--emulate", action="store_true", help="run the kernels on the host")
    parser.add_argument("--seconds", type=float, default=TOTAL_SECONDS, help="the time limit")
    parser.add_argument("--stage", choices=["compare", "time"], help=argparse.SUPPRESS)
    parser.add_argument("--library", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.stage is None:
        return run_stages(options.emulate, options.seconds)
    library = Library(options.library)
    if options.stage == "compare":
        return compare(library)
    return Bench(library, options.emulate).report()


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
