"""What can be known of the library's CUDA side without running it."""

import os
import re
import struct
import subprocess
from pathlib import Path

import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

import tf_ops
from tf_ops import _library

LIBRARY = _library.KERNELS
DEFINITIONS = Path(__file__).parents[1] / "cc" / "tensorflow" / "op_definitions.cc"
ARCHITECTURES = tf_ops.build_info()["cuda_architectures"]
OPS = re.findall(r'REGISTER_OP\("(Manyclass>\w+)"\)', DEFINITIONS.read_text())

pytestmark = pytest.mark.skipif(
    not ARCHITECTURES and os.environ.get("MANYCLASS_CUDA") != "ON",
    reason="the library has no CUDA kernels, which need nvcc 12 or 13",
)


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_no_cuda_call_is_left_for_tensorflows_stubs_to_take():
    undefined = output_of("nm", "-D", "-u", "--format=posix", LIBRARY)
    assert "dlopen" in undefined
    assert re.findall(r"^_*cu(?:da)?[A-Z]\w*", undefined, re.MULTILINE) == []


def test_the_cuda_runtime_is_neither_needed_nor_exported():
    needed = re.findall(r"NEEDED\s+(\S+)", output_of("objdump", "-p", LIBRARY))
    assert "libstdc++.so.6" in needed
    assert [name for name in needed if name.startswith(("libcu", "libnv"))] == []
    exported = output_of("nm", "-D", "--defined-only", "--format=posix", LIBRARY)
    assert re.findall(r"^_*cuda[A-Z]\w*", exported, re.MULTILINE) == []


def test_every_op_has_its_gpu_kernels():
    devices = {}
    for kernel in kernels.get_all_registered_kernels().kernel:
        if kernel.op.startswith("Manyclass>"):
            devices.setdefault(kernel.op, set()).add(kernel.device_type)
    expected = {op: {"CPU", "GPU", "XLA_CPU_JIT", "XLA_GPU_JIT"} for op in OPS}
    expected["Manyclass>AliasTable"].remove("XLA_GPU_JIT")  # It is built once, on the host.
    assert devices == expected


@pytest.mark.skipif(bool(tf.config.list_physical_devices("GPU")), reason="there is a GPU")
def test_the_same_library_runs_without_a_gpu():
    assert ARCHITECTURES
    values, _ = tf_ops.kth_value([3.0, 1.0, 2.0], 2)
    assert values == 2.0


def images_in(section):
    """The architecture of each image in nvcc's fat binaries. Not every toolkit has cuobjdump."""
    for start in re.finditer(re.escape(struct.pack("<IH", 0xBA55ED50, 1)), section):
        header, size = struct.unpack_from("<HQ", section, start.end())
        at = start.start() + header
        end = at + size
        while at < end:
            kind, header, size, number = struct.unpack_from("<H2xIQ12xI", section, at)
            yield {1: "compute", 2: "sm"}[kind] + f"_{number}"
            at += header + size


def test_build_info_names_the_code_in_the_library(tmp_path):
    output_of("objcopy", "-O", "binary", "-j", ".nv_fatbin", LIBRARY, tmp_path / "section")
    images = set(images_in((tmp_path / "section").read_bytes()))
    assert images and images == {name.rstrip("af") for name in ARCHITECTURES}  # As in sm_90a.
