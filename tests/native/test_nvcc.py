"""The driver that benchmarks/gpu.py builds for a real GPU."""

import shutil

import pytest

from native import build
from native.arrays import FLOAT32, INT64
from native.library import Call, Library


@pytest.mark.skipif(shutil.which(build.NVCC) is None, reason="nvcc is not on PATH or in CUDACXX")
def test_the_driver_links_and_loads_without_a_gpu():
    library = Library(build.for_gpu("compute_75"))  # PTX alone is the quickest to build.
    inputs = [(FLOAT32, (3, 5)), (INT64, ())]
    call = Call(library, "KthValue", inputs, {"axis": 0, "keepdims": False})
    assert call.outputs == [(FLOAT32, (5,)), (INT64, (5,))]
