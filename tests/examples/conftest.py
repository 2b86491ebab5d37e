"""The examples import each other as scripts do, from their own folder."""

import random
import sys
from pathlib import Path

import numpy as np
import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))


@pytest.fixture(autouse=True)
def own_folder_and_seed(tmp_path, monkeypatch):
    """The examples write below the working folder, and set the global seeds."""
    import tensorflow as tf

    monkeypatch.chdir(tmp_path)
    states = random.getstate(), np.random.get_state()
    yield
    random.setstate(states[0])
    np.random.set_state(states[1])
    tf.random.set_seed(None)
