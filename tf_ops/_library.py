"""Loads the kernels, and their bridge to the running TensorFlow."""

import ctypes
import json
import os
import warnings
from pathlib import Path
from typing import Any

import tensorflow as tf

from tf_ops import _bridge

# Tests point this at a build whose kernels are the CUDA ones, emulated.
FOLDER = Path(os.environ.get("MANYCLASS_LIBRARY_DIR", Path(__file__).parent / "_native"))
KERNELS = FOLDER / "libmanyclass.so"

if not KERNELS.exists():
    raise ImportError(
        f"manyclass has no native library in {FOLDER}. If that is in its source folder, run "
        "`pip install .` and import it from elsewhere, or `make library` to work in place."
    )
BUILT = json.loads((FOLDER / "build.json").read_text())
_native = ctypes.CDLL(str(KERNELS))  # A bridge finds it by its name, since it is loaded.
_native.manyclass_simd_targets.restype = ctypes.c_char_p
_native.manyclass_without_cuda.restype = ctypes.c_char_p

BRIDGE = FOLDER / "bridge.so"
raw: Any = BUILT["tensorflow"] == tf.__version__ and _bridge.attempt(tf.load_op_library, BRIDGE)
if not raw:
    BRIDGE, raw = _bridge.loaded(FOLDER, tf.load_op_library)
if not BUILT["cuda_architectures"] and tf.config.list_physical_devices("GPU"):
    warnings.warn(_native.manyclass_without_cuda().decode(), stacklevel=2)


def driver_version() -> int:
    """The newest CUDA that NVIDIA's driver supports, as 1000 * major + 10 * minor; or else 0."""
    return _native.manyclass_driver_version()


def build_info() -> dict[str, Any]:
    """Describes the native library.

    Returns:
        A dict of `tensorflow`, the version of the bridge; `simd`, the vector instructions in
        use; `simd_targets`, all that this processor could use; and `cuda_architectures`, which is
        empty in a build without CUDA.

    >>> build_info()["tensorflow"] == tf.__version__
    True
    """
    in_use, *usable = _native.manyclass_simd_targets().decode().split()
    architectures = []
    for entry in BUILT["cuda_architectures"].split():  # CMake's "80-real", "90-virtual" or "90".
        number, _, kind = entry.partition("-")
        architectures += [f"sm_{number}"] * (kind != "virtual")
        architectures += [f"compute_{number}"] * (kind != "real")
    return {
        "tensorflow": tf.__version__,
        "simd": in_use,
        "simd_targets": usable,
        "cuda_architectures": architectures,
    }


def use_simd_target(name: str) -> None:
    """Makes every kernel use one of `build_info()["simd_targets"]`. For tests."""
    _native.manyclass_use_simd_target(name.encode())
