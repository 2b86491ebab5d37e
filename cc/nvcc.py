"""Finds the CUDA compiler for the build. As a script, it prints that or the `wheels` to get."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

# NVIDIA publishes the compiler as a wheel only from CUDA 13. All of 13.0 runs on driver 580.
WHEELS = [
    f"nvidia-{name}==13.0.*"
    for name in ("cuda-nvcc", "cuda-runtime", "cuda-crt", "cuda-cccl", "nvvm")
]
ARCHITECTURES = (70, 75, 80, 86, 89, 90, 100, 120)


def _output(*command: str | Path) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout
    except OSError:
        return ""


def _major(nvcc: str | Path) -> int | None:
    found = re.search(r"release (1[23])\.", _output(nvcc, "--version"))
    return int(found[1]) if found else None


def installed(system: Path = Path("/usr/local")) -> str | None:
    """The one in CUDACXX. Else CUDA 12 before 13, since it runs on all of TensorFlow's drivers."""
    if chosen := os.environ.get("CUDACXX"):
        return shutil.which(chosen) or chosen
    homes = [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ]
    folders = [*map(Path, os.get_exec_path()), *(home / "bin" for home in homes)]
    folders += sorted(
        system.glob("cuda*/bin"),
        key=lambda bin: [-int(n) for n in re.findall(r"\d+", bin.parent.name)],
    )
    found = [(major, nvcc) for folder in folders if (major := _major(nvcc := folder / "nvcc"))]
    return str(min(found, key=lambda one: one[0])[1]) if found else None


def from_wheel() -> str | None:
    try:
        files = importlib.metadata.files("nvidia-cuda-nvcc") or []
    except importlib.metadata.PackageNotFoundError:
        return None
    return next((str(file.locate()) for file in files if file.name == "nvcc"), None)


def wheels_needed() -> list[str]:
    wanted = os.environ.get("MANYCLASS_CUDA", "AUTO").upper() not in ("OFF", "0", "FALSE", "NO")
    return WHEELS if wanted and not installed() else []


def architectures(nvcc: str) -> list[int]:
    known = _output(nvcc, "--list-gpu-code").split()
    return [number for number in ARCHITECTURES if f"sm_{number}" in known]


if __name__ == "__main__":
    if sys.argv[1:] == ["wheels"]:
        print(*wheels_needed())
    elif compiler := installed() or from_wheel():
        print(compiler, *architectures(compiler), sep=";", end="")
