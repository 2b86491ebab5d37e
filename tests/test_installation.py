"""The bridge's cache, the search for nvcc, and `python -m tf_ops`. tests/install/ has the rest."""

import importlib.util
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tensorflow as tf

from tf_ops import __main__ as command
from tf_ops import _bridge, _library, _self_test, build_info

ROOT = Path(__file__).parents[1]


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An installation without a bridge, and a compiler that notes each call in `calls`."""
    shutil.copytree(_library.FOLDER / "source", tmp_path / "installed" / "source")
    writes = f'for last; do :; done; echo "$*" >> {tmp_path}/calls; echo whole > "$last"'
    monkeypatch.setenv("CXX", script(tmp_path / "compiler", writes))
    monkeypatch.setenv("MANYCLASS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "installed"


def load(path):
    if Path(path).read_text() != "whole\n":
        raise tf.errors.NotFoundError(None, None, "file too short")
    return True


def links(folder):
    return (folder.parent / "calls").read_text().count("-shared")


def test_workers_that_start_together_compile_once_and_say_so(folder, capsys):
    with ThreadPoolExecutor(4) as pool:
        found = set(pool.map(lambda _: _bridge.loaded(folder, load), range(4)))
    assert found == {(folder.parent / "cache" / _bridge.name_for(folder), True)}
    assert links(folder) == capsys.readouterr().err.count(f"to TensorFlow {tf.__version__}") == 1


def test_a_build_that_fails_or_is_killed_leaves_nothing_that_loads(folder, monkeypatch):
    cached = _bridge.cache_folder() / _bridge.name_for(folder)
    with monkeypatch.context() as patch:
        half = 'for last; do :; done; echo half > "$last"; echo out of space >&2; kill -9 $$'
        patch.setenv("CXX", script(folder.parent / "killed", half))
        with pytest.raises(ImportError, match="(?s)could not compile.*out of space"):
            _bridge.loaded(folder, load)
    assert not cached.exists()
    cached.with_name(f"{cached.stem}-unfinished-1").mkdir()
    cached.write_text("damaged")
    assert _bridge.loaded(folder, load) == (cached, True)
    assert {path.suffix for path in cached.parent.iterdir()} == {".so", ".lock"}


def test_other_sources_get_another_bridge(folder):
    first, _ = _bridge.loaded(folder, load)
    (folder / "source/ops/op.h").write_text("// A later release.")
    assert _bridge.loaded(folder, load)[0] != first and links(folder) == 2


def test_with_nowhere_to_keep_it_the_process_has_its_own(folder, monkeypatch, capsys):
    monkeypatch.setenv("MANYCLASS_CACHE_DIR", str(folder.parent / "compiler" / "cache"))
    before = sorted(folder.rglob("*"))
    assert _bridge.loaded(folder, load)[1] and sorted(folder.rglob("*")) == before
    assert "set MANYCLASS_CACHE_DIR" in capsys.readouterr().err


def test_one_built_ahead_needs_neither_cache_nor_compiler(folder, monkeypatch):
    installed = _bridge.install(_bridge.loaded(folder, load)[0], folder)
    shutil.rmtree(_bridge.cache_folder())
    monkeypatch.setenv("CXX", "absent")
    assert _bridge.loaded(folder, load) == (installed, True)
    installed.unlink()
    with pytest.raises(ImportError, match="no C.. compiler. Install g"):
        _bridge.loaded(folder, load)


@pytest.mark.slow
def test_a_bridge_that_is_really_compiled_passes_the_checks(tmp_path):
    shutil.copytree(_library.FOLDER, tmp_path / "native", ignore=shutil.ignore_patterns("bridge*"))
    places = {
        "MANYCLASS_LIBRARY_DIR": tmp_path / "native",
        "MANYCLASS_CACHE_DIR": tmp_path / "cache",
    }
    for arguments in (["build"], []):
        subprocess.run(
            [sys.executable, "-m", "tf_ops", *arguments], env=os.environ | places, check=True
        )
        places["CXX"] = "absent"
    assert len(list(tmp_path.glob("native/bridge-*.so"))) == 1


def test_without_tensorflow_the_import_says_what_to_install():
    done = subprocess.run(
        [sys.executable, "-S", "-c", "import keras_layers"], cwd=ROOT, capture_output=True
    )
    assert b"Install one of `tensorflow`" in done.stderr


def test_cuda_12_is_preferred_and_wheels_come_last(tmp_path, monkeypatch):
    spec = importlib.util.spec_from_file_location("nvcc", ROOT / "cc" / "nvcc.py")
    spec.loader.exec_module(nvcc := importlib.util.module_from_spec(spec))
    for name in ("CUDACXX", "CUDA_HOME", "CUDA_PATH", "MANYCLASS_CUDA"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(nvcc.installed, "__defaults__", (tmp_path,))

    def add(place, version):
        return script(tmp_path / place / "nvcc", f"echo release {version}, sm_70 sm_72 sm_90")

    add("cuda-11.8/bin", "11.8")
    assert "nvidia-cuda-nvcc==13.0.*" in nvcc.wheels_needed()
    with monkeypatch.context() as patch:
        patch.setenv("MANYCLASS_CUDA", "OFF")
        assert nvcc.wheels_needed() == []
    newest = add("bin", "13.0")
    assert (nvcc.installed(), nvcc.wheels_needed()) == (newest, [])
    assert [add("cuda-12.10/bin", "12.10"), add("cuda-12.5/bin", "12.5")][0] == nvcc.installed()
    monkeypatch.setenv("CUDACXX", newest)
    assert (nvcc.installed(), nvcc.architectures(newest)) == (newest, [70, 90])


@pytest.fixture
def report(monkeypatch, capsys):
    def report():
        first = tf.config.list_logical_devices("CPU")[:1]
        monkeypatch.setattr(tf.config, "list_logical_devices", lambda: first)
        monkeypatch.setattr(tf.config.experimental, "enable_tensor_float_32_execution", bool)
        monkeypatch.setattr(sys, "argv", ["tf_ops"])
        with pytest.raises(SystemExit) as ended:
            command.main()
        return ended.value.code, capsys.readouterr().out

    return report


def test_the_report_of_a_sound_installation(report):
    code, printed = report()
    count = len(_self_test.CHECKS)
    assert (code, printed.count(f"{count} of {count} checks passed")) == (0, 2), printed
    assert all(x in printed for x in (tf.__version__, build_info()["simd"], "driver", "CPU:0"))


def test_the_report_of_a_wrong_result(report, monkeypatch):
    monkeypatch.setattr(_self_test, "CHECKS", {"kth_value": _self_test.CHECKS["kth_value"]})
    monkeypatch.setattr("tf_ops.kth_value", lambda x, k: (x[:, k], None))
    code, printed = report()
    assert code == 1 and "FAILED kth_value" in printed
