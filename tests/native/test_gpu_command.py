"""benchmarks/gpu.py, as far as it runs without a GPU."""

import importlib.util
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from benchmarks import gpu
from native import build, checks

ROOT = build.CC.parent
PEERS_PYTHON = ROOT / ".venv-peers" / "bin" / "python"


def run_command(*arguments, python=sys.executable, **environment):
    return subprocess.run(
        [python, gpu.__file__, *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


def test_the_comparison_passes_on_the_emulation():
    done = run_command("--emulate")
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"{len(checks.CHECKS)} of {len(checks.CHECKS)} checks pass" in done.stdout
    assert "compute-sanitizer memcheck: NOT RUN" in done.stdout


def test_a_wrong_result_fails_the_comparison(emulated, monkeypatch, capsys):
    def shifted(*arguments, **keywords):
        values, indices = emulated(*arguments, **keywords)
        return values, indices + 1

    name = "kth_value.inner_axes"
    monkeypatch.setattr(checks, "CHECKS", {name: checks.CHECKS[name]})
    assert not gpu.compare(SimpleNamespace(run=shifted))
    printed = capsys.readouterr().out
    assert f"FAILED {name}" in printed and "AssertionError" in printed


def test_a_stage_that_runs_out_of_time_fails_the_command():
    done = run_command("--emulate", "--seconds=0")
    assert done.returncode == 1
    assert "comparison with the references: UNFINISHED" in done.stdout


def test_without_nvcc_it_points_to_the_emulation(tmp_path):
    done = run_command(CUDACXX=str(tmp_path / "nvcc"))
    assert done.returncode == 1
    assert "--emulate works without it" in done.stderr


@pytest.mark.slow
def test_the_timed_workloads_agree_with_pytorch_on_the_emulation():
    python = sys.executable if importlib.util.find_spec("torch") else PEERS_PYTHON
    if not os.path.exists(python):
        pytest.skip("needs PyTorch, which `make bench` installs")
    done = run_command("--emulate", python=python)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "whose times mean nothing: passed" in done.stdout
