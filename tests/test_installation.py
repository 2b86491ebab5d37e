"""The bridge's cache, the import's checks, and `python -m tf_ops`. tests/install/ has the rest."""

import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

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


@pytest.mark.parametrize(
    ("place", "mode"), [("open/cache", 0o777), ("open/cache", 0o1777), ("open", 0o777)]
)
def test_a_cache_that_others_can_write_is_not_used(folder, monkeypatch, capsys, place, mode):
    monkeypatch.setenv("MANYCLASS_CACHE_DIR", str(folder.parent / "open" / "cache"))
    cached, _ = _bridge.loaded(folder, load)
    (folder.parent / place).chmod(mode)
    seen = []
    _bridge.loaded(folder, lambda path: seen.append(Path(path)) or True)
    assert len(seen) == 1 and folder.parent not in seen[0].parents and cached.exists()
    assert f"other users can write to {folder.parent / place})" in capsys.readouterr().err


@pytest.mark.parametrize("own_group", [False, True])
def test_a_group_counts_as_others_unless_it_is_the_users_own(folder, monkeypatch, own_group):
    cached, _ = _bridge.loaded(folder, load)
    cached.parent.chmod(0o775)
    user = SimpleNamespace(pw_name="me", pw_gid=cached.parent.stat().st_gid)
    group = SimpleNamespace(gr_name="me" if own_group else "staff", gr_mem=[])
    monkeypatch.setattr(_bridge.pwd, "getpwuid", lambda _: user)
    monkeypatch.setattr(_bridge.grp, "getgrgid", lambda _: group)
    assert (_bridge.loaded(folder, load)[0] == cached) == own_group


@pytest.mark.parametrize("fault", ["mode", "owner"])
def test_a_bridge_that_others_could_have_changed_is_compiled_again(folder, fault):
    cached, _ = _bridge.loaded(folder, load)
    if fault == "mode":
        cached.chmod(0o666)
    elif os.geteuid() == 0:
        os.chown(cached, 4321, -1)
    else:
        pytest.skip("only root can give a file away")
    assert _bridge.loaded(folder, load) == _bridge.loaded(folder, load) == (cached, True)
    assert links(folder) == 2


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_cache_without_locks_is_filled_and_used(folder, monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(_bridge.fcntl, "flock", flock)
    with ThreadPoolExecutor(3) as pool:
        found = set(pool.map(lambda _: _bridge.loaded(folder, load), range(3)))
    compiled = links(folder)
    assert found == {_bridge.loaded(folder, load)} and links(folder) == compiled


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
    shutil.copytree(_library.FOLDER, tmp_path / "native")
    (tmp_path / "native" / "bridge.so").unlink()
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


@pytest.mark.parametrize(
    "setup",
    [
        "import os; os.environ['KERAS_BACKEND'] = 'jax'",  # It is not installed.
        pytest.param("import keras; keras.config.backend = lambda: 'jax'", marks=pytest.mark.slow),
    ],
)
def test_on_another_backend_the_import_names_the_variable(setup):
    code = f"{setup}; import keras_layers"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert "ImportError" in (last := done.stderr.splitlines()[-1])
    assert "'jax'" in last and "KERAS_BACKEND=tensorflow" in last


@pytest.mark.slow
def test_the_legacy_keras_does_not_disturb_a_program_of_keras_3():
    code = (
        "import keras, keras_layers, numpy as np\n"
        "model = keras_layers.EmbeddingModel(keras.layers.Dense(4), keras_layers.PartialFC(5))\n"
        "model.compile('adam'); model.fit(np.ones([4, 3]), np.arange(4))"
    )
    legacy = os.environ | {"TF_USE_LEGACY_KERAS": "1"}
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=legacy, check=True)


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
