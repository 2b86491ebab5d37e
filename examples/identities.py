"""Trains a small network with Partial FC, and verifies identities that it has never seen.

Each character is an identity and each font a photo of it. The default fonts come with matplotlib:

    python examples/identities.py

The 20,902 CJK ideographs, from Debian's fonts-noto-cjk, fonts-droid-fallback, fonts-wqy-microhei,
fonts-wqy-zenhei, fonts-hanazono and fonts-babelstone-han:

    python examples/identities.py --fonts /usr/share/fonts --characters 4E00-9FA5 --epochs 3

Your own images, in a folder for each identity:

    python examples/identities.py --images faces --size 64
"""

import argparse
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
from glyphs import bundled_fonts, code_points, find_fonts, load_glyphs
from options import InputError, fraction, plain_errors, positive
from photos import load_photos
from verification import FAR, Roc, draw_neighbours, plot_rocs

import keras_layers
import tf_ops

MOST_HELD_OUT_IDENTITIES = 600
MOST_HELD_OUT_IMAGES = 6000


class Photos(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("--fonts", type=Path, nargs="+", metavar="DIR", help="font files, or folders of them")
    add("--images", type=Path, metavar="DIR", help="holds a folder of images for each identity")
    add = parser.add_argument
    add("--characters", type=code_points, default=range(sys.maxunicode), help="like 4E00-9FA5")
    add("--size", type=positive, default=32, help="the images' side in pixels")
    add("--sample-rate", type=fraction, default=0.1, help="the share of classes in each step")
    add("--margin", choices=["arcface", "cosface", "adaface", "none"], default="arcface")
    add("--interclass-filter", type=fraction, help="negative cosines above this count as 0")
    add("--storage", choices=["bfloat16"], help="keeps the centers in 16 bits")
    add("--flip-labels", type=fraction, default=0.0, help="the share of labels to make wrong")
    add("--epochs", type=positive, default=12)
    add("--batch-size", type=positive, default=128)
    add("--seed", type=int, default=0)
    add("--out", type=Path, default=Path("out/identities"), help="takes the results and the cache")
    args = parser.parse_args(argv)
    if not args.sample_rate:
        parser.error("argument --sample-rate: must be above 0")
    return args


def load(args: argparse.Namespace) -> Photos:
    if args.images:
        return Photos(*load_photos(args.images, args.size))
    fonts = find_fonts(args.fonts) if args.fonts else bundled_fonts()
    return Photos(*load_glyphs(fonts, args.characters, args.size, args.out))


def split(photos: Photos) -> tuple[Photos, Photos]:
    """Holds out a tenth of the identities, the same whatever the seed, and renumbers the rest."""
    images, labels = photos
    paired = np.flatnonzero(np.bincount(labels) > 1)
    if len(paired) < 4:
        raise InputError(f"Need 4 identities with two images or more, found {len(paired)}.")
    count = np.clip(len(paired) // 10, 2, MOST_HELD_OUT_IDENTITIES)
    held_out = np.random.default_rng(0).choice(paired, count, replace=False)
    each = MOST_HELD_OUT_IMAGES // count
    test = np.concatenate([np.flatnonzero(labels == identity)[:each] for identity in held_out])
    train = ~np.isin(labels, held_out)
    _, renumbered = np.unique(labels[train], return_inverse=True)
    return Photos(images[train], renumbered), Photos(images[test], labels[test])


def flip(labels: np.ndarray, share: float, classes: int) -> np.ndarray:
    """Gives about this share of the labels another class."""
    wrong = (labels + np.random.randint(1, classes, len(labels))) % classes
    return np.where(np.random.random(len(labels)) < share, wrong, labels)


def make_backbone(shape: tuple[int, ...]) -> keras.Model:
    layers = [keras.Input(shape), keras.layers.Rescaling(1 / 255)]
    for filters, kernel, stride in [(16, 5, 2), (48, 3, 2), (48, 3, 1), (96, 3, 2)]:
        layers += [
            keras.layers.Conv2D(filters, kernel, stride, "same", use_bias=False),
            keras.layers.BatchNormalization(momentum=0.9),
            keras.layers.ReLU(),
        ]
    layers += [
        keras.layers.Flatten(),
        keras.layers.Dense(64, use_bias=False),
        keras.layers.BatchNormalization(momentum=0.9),
    ]
    return keras.Sequential(layers)


def make_model(args: argparse.Namespace, train: Photos, classes: int) -> keras.Model:
    head = keras_layers.PartialFC(
        classes,
        args.sample_rate,
        margin=None if args.margin == "none" else args.margin,
        scale=32.0,
        interclass_filter=args.interclass_filter,
        storage=args.storage,
    )
    model = keras_layers.EmbeddingModel(make_backbone(train.images.shape[1:]), head)
    steps = args.epochs * math.ceil(len(train.labels) / args.batch_size)
    rate = keras.optimizers.schedules.CosineDecay(0.1, steps)
    model.compile(keras.optimizers.SGD(rate, momentum=0.9, global_clipnorm=5))
    return model


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    keras.utils.set_random_seed(args.seed)
    with plain_errors():
        args.out.mkdir(parents=True, exist_ok=True)
        train, test = split(load(args))
    classes = int(train.labels.max()) + 1
    print(
        f"Training on {len(train.labels):,} images of {classes:,} identities, with "
        f"{tf_ops.build_info()['simd']} kernels. Held out: {len(test.labels):,} images of "
        f"{len(set(test.labels)):,} others."
    )

    model = make_model(args, train, classes)
    before = Roc.of(model.predict(test.images, 256, verbose=0), test.labels)
    began = time.perf_counter()
    model.fit(
        train.images,
        flip(train.labels, args.flip_labels, classes),
        batch_size=args.batch_size,
        epochs=args.epochs,
        callbacks=[keras_layers.Verification(test.images, test.labels, far=FAR)],
    )
    seconds = (time.perf_counter() - began) / args.epochs
    embeddings = model.predict(test.images, 256, verbose=0)
    after = Roc.of(embeddings, test.labels)

    plot_rocs({"trained": after, "untrained": before}, args.out / "roc.png")
    draw_neighbours(test.images, embeddings, test.labels, args.out / "neighbours.png")
    model.save(args.out / "model.keras")
    print(f"Untrained: {before}\nTrained:   {after}\nSeconds per epoch: {seconds:.1f}")
    print(f"Wrote roc.png, neighbours.png and model.keras in {args.out}")


if __name__ == "__main__":
    main()
