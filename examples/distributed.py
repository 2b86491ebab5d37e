"""Trains Partial FC with its class table sharded over replicas, on synthetic identities.

On the GPUs present, or else on logical CPU devices:

    python examples/distributed.py

On several machines, each with the same list and its own place in it:

    python examples/distributed.py --workers localhost:23456 localhost:23457 --index 0 &
    python examples/distributed.py --workers localhost:23456 localhost:23457 --index 1

A run that is killed resumes from its last epoch when it is started again. Each worker writes the
whole model, to a folder of its own under --out. It loads on any number of devices.
"""

import argparse
import json
import os
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from options import plain_errors, positive

import keras_layers

FEATURES = 32


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--replicas", type=positive, default=2, help="logical CPU devices, if there is no GPU")
    add("--workers", nargs="+", metavar="HOST:PORT", help="every worker, in the same order on all")
    add("--index", type=int, default=0, help="this worker's place among --workers, from 0")
    add("--classes", type=positive, default=10_000)
    add("--epochs", type=positive, default=4)
    add("--batch-size", type=positive, default=256, help="over all replicas")
    add("--out", type=Path, default=Path("out/distributed"))
    args = parser.parse_args(argv)
    if not 0 <= args.index < len(args.workers or [None]):
        parser.error(f"argument --index: must be a place among --workers, got {args.index}")
    return args


def make_strategy(args: argparse.Namespace) -> tf.distribute.Strategy:
    """Must run before any op does."""
    if args.workers:
        task = {"type": "worker", "index": args.index}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": args.workers}, "task": task})
        return tf.distribute.MultiWorkerMirroredStrategy()
    if tf.config.list_physical_devices("GPU"):
        return tf.distribute.MirroredStrategy()
    cpu = tf.config.list_physical_devices("CPU")[0]
    logical = [tf.config.LogicalDeviceConfiguration()] * args.replicas
    tf.config.set_logical_device_configuration(cpu, logical)
    return tf.distribute.MirroredStrategy(tf.config.list_logical_devices("CPU"))


def noisy_views(classes: int, count: int, batch_size: int, seed: int) -> tf.data.Dataset:
    """Each identity is a fixed random point, and an example is that point with noise."""
    points = np.random.default_rng(0).standard_normal((classes, FEATURES), np.float32)
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=count)
    views = points[labels] + 0.3 * rng.standard_normal((count, FEATURES), np.float32)
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    dataset = tf.data.Dataset.from_tensor_slices((views, labels))
    return dataset.batch(batch_size).with_options(options)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    # Each worker holds a part of the table, so all take part in saving. No two may share a file.
    out = args.out / f"worker-{args.index}" if args.workers else args.out
    with plain_errors():
        out.mkdir(parents=True, exist_ok=True)
    strategy = make_strategy(args)
    print(f"{args.classes:,} classes over {strategy.num_replicas_in_sync} replicas")

    with strategy.scope():
        backbone = keras.Sequential([keras.Input([FEATURES]), keras.layers.Dense(64)])
        head = keras_layers.PartialFC(args.classes, sample_rate=0.1, scale=32.0, sharded=True)
        model = keras_layers.EmbeddingModel(backbone, head)
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9))

    model.fit(
        noisy_views(args.classes, 8 * args.classes, args.batch_size, seed=1),
        epochs=args.epochs,
        shuffle=False,
        callbacks=[keras.callbacks.BackupAndRestore(str(out / "backup"))],
        verbose=0 if args.index else "auto",
    )
    fresh = noisy_views(args.classes, 1024, args.batch_size, seed=2)
    logs = model.evaluate(fresh, verbose=0, return_dict=True)
    print(f"Accuracy over all classes: {logs['accuracy']:.1%}")
    path = out / "model.keras"
    model.save(path)
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
