"""`KthValue` and `CrossEntropy` as drop-ins in an ordinary functional model.

The task is to classify sensor recordings in which a fifth of the readings are wild. Pooling over
time with the median ignores them; pooling with the mean does not.

    python examples/kth_pooling.py
"""

import keras
import numpy as np

import keras_layers

CLASSES, TIME, SENSORS = 10, 31, 8


def recordings(count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    levels, labels = rng.normal(size=(CLASSES, 1, SENSORS)), rng.integers(CLASSES, size=count)
    deviations = np.where(rng.random((count, TIME, 1)) < 0.2, 50, 1)
    return levels[labels] + deviations * rng.normal(size=(count, TIME, SENSORS)), labels


def accuracy_with(pooling: keras.Layer) -> float:
    readings = keras.Input([TIME, SENSORS])
    pooled = pooling(keras.layers.Dense(16)(readings))
    model = keras.Model(readings, keras.layers.Dense(CLASSES)(pooled))
    loss = keras_layers.CrossEntropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.01), loss=loss, metrics=["accuracy"])
    history = model.fit(*recordings(4000), 64, epochs=3, validation_split=0.25, verbose=0)
    return history.history["val_accuracy"][-1]


def main() -> None:
    keras.utils.set_random_seed(0)
    median = keras_layers.KthValue(k=(TIME + 1) // 2, axis=1)
    print(f"Accuracy with median pooling: {accuracy_with(median):.1%}")
    print(f"Accuracy with mean pooling: {accuracy_with(keras.layers.GlobalAveragePooling1D()):.1%}")


if __name__ == "__main__":
    main()
