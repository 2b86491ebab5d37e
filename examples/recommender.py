"""Learns what a user will want next from what they have used, and exports a recommender.

    python examples/recommender.py purchases.csv

The file has a header, and the columns user, item and, if it is known, time. With no file it learns
from Debian's package index what else a package depends on.
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from interactions import debian_lists, read_csv
from options import plain_errors, positive
from ranking import PADDING, Split, by_co_occurrence, by_popularity, hold_out, judge

import keras_layers

WINDOW, RECENT = 64, 4  # How many of a history's items the model reads, and reads again.


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("file", type=Path, nargs="?", help="a CSV file")
    add("--columns", default="user,item,time", help="their names in the header")
    add("--delimiter", default=",", choices=[",", ";", "|", "tab"])
    add("--encoding", default="utf-8-sig", help="the file's; default: UTF-8")
    add("--head", choices=["sampled", "exact"], default="sampled")
    add("--samples", type=positive, default=512, help="random negatives beside the batch's")
    add("--dim", type=positive, default=128)
    add("--epochs", type=positive, default=4)
    add("--batch-size", type=positive, default=512)
    add("--learning-rate", type=float, default=0.005)
    add(
        "--scale", type=float, default=10, help="scores are this times a cosine; 0 for dot products"
    )
    add("--dropout", type=float, default=0.3)
    add("-k", type=positive, default=10, help="how many items to recommend")
    add("--seed", type=int, default=0)
    add("--out", type=Path, default=Path("out/recommender"), help="takes the SavedModel")
    args = parser.parse_args(argv)
    args.columns = [name.strip() for name in args.columns.split(",")]
    if len(args.columns) not in (2, 3):
        parser.error("argument --columns: must name the user, the item and perhaps the time")
    return args


def examples(split: Split, batch_size: int, seed: int) -> tf.data.Dataset:
    """Each item, after those before it. Without times, all of its user's others stand there."""
    ids, starts = split.histories.values, split.histories.row_splits
    users = split.histories.value_rowids()

    def example(places: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        own = tf.gather(users, places)[:, None]
        start, length = tf.gather(starts, own), tf.gather(starts, own + 1) - tf.gather(starts, own)
        steps = tf.range(1, WINDOW + 1, dtype=tf.int64)
        others = places[:, None] - start + steps
        inside = (others if split.timed else steps) < length
        history = tf.where(inside, tf.gather(ids, start + others % length), PADDING)
        return history, tf.gather(ids, places)

    places = tf.data.Dataset.range(len(ids)).shuffle(len(ids), seed)
    return places.batch(batch_size).map(example).prefetch(2)


def make_model(args: argparse.Namespace, split: Split, steps: int) -> keras.Model:
    """It reads a history, the newest first, with the padding last."""
    classes, history = len(split.names), keras.Input([None], dtype="int64")
    items = keras_layers.Embedding(classes, args.dim, combiner="sqrtn", mask_zero=True)
    pooled = [items(history[:, :size]) for size in [WINDOW, RECENT][: 1 + split.timed]]
    x = keras.layers.Dropout(args.dropout)(keras.ops.concatenate(pooled, 1))
    hidden = keras.layers.Dropout(args.dropout)(keras.layers.Dense(2 * args.dim, "relu")(x))
    user = x[:, : args.dim] + keras.layers.Dense(args.dim, kernel_initializer="zeros")(hidden)

    counts = split.counts + 0.1
    start = keras.initializers.Constant(np.log(counts / counts.sum()))
    common = {"bias_initializer": start, "ignore_index": PADDING, "tie_to": items}
    common["scale"] = args.scale or None
    if args.head == "exact":
        head = keras_layers.LinearSoftmax(classes, **common)
    else:
        options = {"noise": "uniform", "in_batch": True}
        head = keras_layers.SampledSoftmax(classes, args.samples, **options, **common)
    model = keras_layers.EmbeddingModel(keras.Model(history, user), head)
    rate = keras.optimizers.schedules.CosineDecay(args.learning_rate, steps)
    model.compile(keras.optimizers.Adam(rate), metrics=[])
    return model


def train(args: argparse.Namespace, split: Split, verbose: int = 2) -> keras.Model:
    """Gives a model from histories to the best unseen items."""
    keras.utils.set_random_seed(args.seed)
    batches = examples(split, args.batch_size, args.seed)
    model = make_model(args, split, args.epochs * len(batches))
    model.fit(batches, epochs=args.epochs, shuffle=False, verbose=verbose)
    is_item = np.arange(len(split.names)) != PADDING
    return model.scorer(min(args.k, len(is_item)), exclude=True, allowed=is_item)


def recommend(scorer: keras.Model, split: Split, users: np.ndarray) -> np.ndarray:
    lists = tf.data.Dataset.from_tensor_slices(tf.gather(split.histories, users)).batch(256)
    padded = lists.map(lambda ids: ((ids.to_tensor(PADDING),) * 2,))
    return scorer.predict(padded, verbose=0)[1]


def export(scorer: keras.Model, names: list[str], path: Path) -> None:
    """Its `recommend` takes histories of the items' own ids, the newest first, padded with ""."""
    module = tf.Module()
    module.weights, module.names = [v.value for v in scorer.variables], tf.constant(names)
    numbers = tf.lookup.KeyValueTensorInitializer(names, np.arange(len(names)))
    module.ids = tf.lookup.StaticHashTable(numbers, PADDING)

    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.string, "history")])
    def by_name(history: tf.Tensor) -> dict[str, tf.Tensor]:
        ids = module.ids.lookup(history)
        scores, best = scorer((ids, ids))
        return {"items": tf.gather(module.names, tf.maximum(best, PADDING)), "scores": scores}

    module.recommend = by_name
    tf.saved_model.save(module, str(path), by_name)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    with plain_errors():
        reading = args.columns, args.encoding, args.delimiter.replace("tab", "\t")
        split = hold_out(read_csv(args.file, *reading) if args.file else debian_lists(), args.seed)
        args.out.mkdir(parents=True, exist_ok=True)
    users, targets = split.tests()
    print(
        f"{len(split.users):,} users and {len(split.names) - 1:,} items. Held out: the "
        f"{'last' if split.timed else 'randomly chosen'} item of {len(users):,} users."
    )
    began = time.perf_counter()
    scorer = train(args, split)
    print(f"Trained in {time.perf_counter() - began:.0f} s")
    ours = recommend(scorer, split, users)
    for name, found in {
        "Popularity": by_popularity(split, users, ours.shape[1]),
        "Co-occurrence": by_co_occurrence(split, users, ours.shape[1]),
        "This model": ours,
    }.items():
        print(f"{name:14}", *(f"{key} {x:.3f} " for key, x in judge(found, targets).items()))
    for row in np.random.default_rng(args.seed).permutation(len(users))[:3]:
        user = users[row]
        print(f"\n{split.users[user]!r}, who went on to {split.held_out[user]!r}")
        print("  has:", [split.names[i] for i in split.histories[user][:8].numpy()])
        print("  gets:", [split.names[i] for i in ours[row] if i > PADDING])
    export(scorer, split.names, args.out)
    print(f"\nWrote a SavedModel in {args.out}")


if __name__ == "__main__":
    main()
