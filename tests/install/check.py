"""Installs manyclass as users do, each way into a clean environment, and trains a model there.

The wheel and the sdist hold the working tree, and the git URL its last commit. All but
tensorflow-cpu, which takes the wheel, compile the library anew; MANYCLASS_CUDA=OFF shortens that.
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
WAYS = ["wheel", "tensorflow-cpu", "sdist", "git"]


def run(folder, *command):
    """Runs in `folder`, with nothing in the environment that leads back to the checkout."""
    environment = os.environ | {"PIP_COMPILE": "0", "TF_CPP_MIN_LOG_LEVEL": "3"}
    for name in ("PYTHONPATH", "MANYCLASS_LIBRARY_DIR"):
        environment.pop(name, None)
    print("+", *command, flush=True)
    subprocess.run(command, cwd=folder, env=environment, check=True)


@functools.cache
def built(kind, folder):
    run(folder, sys.executable, "-m", "build", f"--{kind}", "--outdir", folder / kind, ROOT)
    (archive,) = (folder / kind).iterdir()
    return archive


def pip_arguments(way, folder):
    """The arguments of each `pip install` that a user types."""
    if way == "git":
        return [[f"git+{ROOT.as_uri()}"]]
    if way == "tensorflow-cpu":
        needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
        needs = [need.replace("tensorflow==", "tensorflow-cpu==") for need in needs]
        return [needs, ["--no-deps", built("wheel", folder)]]
    return [[built(way, folder)]]


def passes(way, folder):
    print(f"\n== {way}", flush=True)
    with tempfile.TemporaryDirectory(dir=folder) as environment:
        venv.create(environment, symlinks=True, with_pip=True)
        python = Path(environment) / "bin" / "python"
        try:
            for arguments in pip_arguments(way, folder):
                run(folder, python, "-m", "pip", "install", "--quiet", *arguments)
            run(folder, python, "-I", HERE / "train.py")
        except subprocess.CalledProcessError:
            return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", help=f"any of {', '.join(WAYS)} (the default: all)")
    ways = parser.parse_args().ways or WAYS
    if unknown := set(ways) - set(WAYS):
        parser.error(f"unknown way {min(unknown)}; choose from {', '.join(WAYS)}")
    with tempfile.TemporaryDirectory(prefix="manyclass-") as folder:
        outcomes = {way: passes(way, Path(folder)) for way in ways}
    print("\n== summary")
    for way, passed in outcomes.items():
        print(f"{way}: {'passed' if passed else 'FAILED'}")
    return all(outcomes.values())


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
