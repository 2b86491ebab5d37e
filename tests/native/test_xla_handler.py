"""The GPU's XLA handler, called by XLA's own code on the emulated kernels, under sanitizers."""

import numpy as np
import pytest

from native import build, checks
from native.worker import Crash, Worker

# The text of handlers.cc, what replaces it, and how the sampler's check must then fail. To compile
# only once, the copy holds all the faults, and each is ON only if the environment names it.
FAULTS = {
    "more_alignment_than_xla_gives": (
        ", kAsked);",
        ", ON ? 64 : kAsked);",
        pytest.raises(RuntimeError, match="out of memory for a kernel's scratch space"),
    ),
    "less_alignment_than_kernels_expect": (
        "if (!start) return nullptr;",
        "if (!start || ON) return start.value_or(nullptr);",
        pytest.raises(RuntimeError, match="scratch space is not aligned"),
    ),
    "no_room_to_align": (
        "bytes + Scratch::kAlignment - kAsked",
        "ON ? bytes : bytes + Scratch::kAlignment - kAsked",
        pytest.raises(Crash, match="heap-buffer-overflow"),
    ),
    "scratch_that_ends_with_the_call": (
        "const auto allocate = [&](int64_t bytes) { return Borrow(memory, bytes); };",
        """std::vector<std::shared_ptr<void>> own;
        const auto allocate = [&](int64_t bytes) {
          if (!ON) return Borrow(memory, bytes);
          return own.emplace_back(std::aligned_alloc(64, RoundedUp(bytes)), std::free).get();
        };""",
        pytest.raises(Crash, match="heap-use-after-free"),
    ),
    "another_stream": (
        "Device{stream,",
        "Device{ON ? nullptr : stream,",
        pytest.raises(AssertionError),
    ),
    "fit_for_command_buffers": (
        ".Ctx<ffi::ScratchAllocator>()",
        ".Ctx<ffi::ScratchAllocator>(), {ON ? ffi::Traits::kCmdBufferCompatible : ffi::Traits{}}",
        pytest.raises(RuntimeError, match="command buffer"),
    ),
}


@pytest.fixture(scope="module")
def through_xla():
    with Worker(build.emulated_through_xla()) as worker:
        yield worker.run


@pytest.mark.parametrize("name", checks.CHECKS)
def test_check(name, through_xla):
    checks.perform(name, through_xla)


def test_a_kernels_refusal_comes_back_as_bad_input(through_xla):
    with pytest.raises(ValueError, match="expected a float type"):
        through_xla("GatherRows", np.ones((2, 2), np.int32), np.int64([0]), normalize=0)


@pytest.fixture(scope="module")
def faulty_library(tmp_path_factory):
    source = build.HANDLERS.read_text()
    for name, (sound, faulty, _) in FAULTS.items():
        assert source.count(sound) == 1
        source = source.replace(sound, faulty.replace("ON", f'std::getenv("{name}")'))
    copy = tmp_path_factory.mktemp("faults") / build.HANDLERS.name
    copy.write_text(source)
    return build.emulated_through_xla(copy)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, faulty_library, monkeypatch):
    monkeypatch.setenv(fault, "1")
    with Worker(faulty_library) as worker, FAULTS[fault][-1]:
        checks.perform("class_center_sample.one_rank", worker.run)


def test_the_faulty_copy_passes_while_no_fault_is_on(faulty_library):
    with Worker(faulty_library) as worker:
        checks.perform("class_center_sample.one_rank", worker.run)
