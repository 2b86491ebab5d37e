"""Trains a small model with the manyclass that is installed in this environment."""

import sys
from pathlib import Path

import keras
import numpy as np

import keras_layers
import tf_ops

CLASSES = 200


def train(jit_compile):
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    labels = rng.integers(CLASSES, size=2048)
    x = rng.normal(size=(CLASSES, 16))[labels] + 0.1 * rng.normal(size=(len(labels), 16))
    backbone = keras.Sequential([keras.Input([16]), keras.layers.Dense(16)])
    head = keras_layers.PartialFC(CLASSES, sample_rate=0.5, margin="cosface", scale=16.0)
    model = keras_layers.EmbeddingModel(backbone, head)
    model.compile(keras.optimizers.Adam(0.02), jit_compile=jit_compile)
    model.fit(x, labels, batch_size=64, epochs=5, verbose=0)
    return model.evaluate(x, labels, verbose=0, return_dict=True)["accuracy"]


def main():
    for package in (tf_ops, keras_layers):
        assert Path(package.__file__).is_relative_to(sys.prefix), package.__file__
    print(tf_ops.build_info())
    for jit_compile in (False, True):
        accuracy = train(jit_compile)
        print(f"jit_compile={jit_compile}: accuracy {accuracy:.3f}")
        assert accuracy > 0.9


if __name__ == "__main__":
    main()
