"""Loads the native library, once it is known to match the running TensorFlow."""

import ctypes
import json
import os
import warnings
from pathlib import Path
from typing import Any

import tensorflow as tf

# Tests point this at a build whose kernels are the CUDA ones, emulated.
_FOLDER = Path(os.environ.get("MANYCLASS_LIBRARY_DIR", Path(__file__).parent))
_PATH = str(_FOLDER / "_manyclass.so")

if not os.path.exists(_PATH):
    raise ImportError(
        f"manyclass has no native library in {_FOLDER}. If that is its source folder, run "
        "`pip install .` and import it from elsewhere, or `pip install -e .` to work in place."
    )
_BUILT = json.loads((_FOLDER / "_manyclass.json").read_text())
if _BUILT["tensorflow"] != tf.__version__:
    raise ImportError(
        f"manyclass was built for TensorFlow {_BUILT['tensorflow']}, but TensorFlow "
        f"{tf.__version__} is installed. Run `pip install tensorflow=={_BUILT['tensorflow']}` "
        "(or tensorflow-cpu at that version), or rebuild manyclass for yours with "
        "`pip install --force-reinstall --no-deps --no-build-isolation .` in its source folder."
    )
if not _BUILT["cuda_architectures"] and tf.config.list_physical_devices("GPU"):
    warnings.warn(
        "TensorFlow sees a GPU, but manyclass was built without CUDA, so its ops run only on the "
        "CPU and XLA cannot compile them for the GPU. Reinstall it with nvcc 12 or 13 on PATH.",
        stacklevel=2,
    )

raw: Any = tf.load_op_library(_PATH)
_native = ctypes.CDLL(_PATH)
_native.manyclass_simd_targets.restype = ctypes.c_char_p


def build_info() -> dict[str, Any]:
    """Describes the native library.

    Returns:
        A dict of `tensorflow`, the version built against; `simd`, the vector instructions in
        use; `simd_targets`, all that this processor could use; and `cuda_architectures`, which is
        empty in a build without CUDA.

    >>> build_info()["tensorflow"] == tf.__version__
    True
    """
    in_use, *usable = _native.manyclass_simd_targets().decode().split()
    architectures = []
    for entry in _BUILT["cuda_architectures"].split():  # CMake's "80-real", "90-virtual" or "90".
        number, _, kind = entry.partition("-")
        architectures += [f"sm_{number}"] * (kind != "virtual")
        architectures += [f"compute_{number}"] * (kind != "real")
    return {
        "tensorflow": _BUILT["tensorflow"],
        "simd": in_use,
        "simd_targets": usable,
        "cuda_architectures": architectures,
    }


def use_simd_target(name: str) -> None:
    """Makes every kernel use one of `build_info()["simd_targets"]`. For tests."""
    _native.manyclass_use_simd_target(name.encode())
