"""Learns the labels of texts, and exports a model from a text to labels with probabilities.

    python examples/tagging.py questions.txt --tag "Why does my dough not rise?"

The file has fastText's format: a text on each line, with its labels among its words.

    __label__baking __label__bread How long should a sourdough loaf cool?

With no file it learns from Debian's package index what a package depends on.
"""

import argparse
import math
import time
import unicodedata
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from options import plain_errors, positive
from tagged_texts import (
    JUDGED,
    PLACES,
    Tagged,
    debian_texts,
    hold_out,
    judge,
    label_counts,
    read_fasttext,
)
from tagger import EPOCHS, LEAST_STEPS, Settings, train


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("file", type=Path, nargs="?", help="a file in fastText's format")
    add("--encoding", default="utf-8", help="the file's encoding; default: utf-8")
    add("--label-prefix", default="__label__", help="default: __label__")
    add("--tag", action="append", metavar="TEXT", help="a text to tag after training; repeatable")
    add("-k", type=positive, default=5, help="how many labels to give for a text")
    parser.set_defaults(**asdict(Settings()))
    add("--common", type=positive, help="how many of the commonest labels get their own network")
    add("--samples", type=positive, help="rare labels that a step draws as negatives")
    add("--dim", type=positive, help="the width of each network")
    add("--epochs", type=positive, help=f"default: {EPOCHS}, or enough for {LEAST_STEPS} steps")
    add("--batch-size", type=positive)
    add("--learning-rate", type=float, help="for the terms' vectors")
    add("--head-learning-rate", type=float, help="for the labels' vectors")
    add("--dropout", type=float, help="in the network of the common labels")
    add("--seed", type=int)
    add(
        "--storage",
        choices=["int8", "bfloat16"],
        help=("the type of the exported tables; default: float32"),
    )
    add("--out", type=Path, default=Path("out/tagging"), help="takes the SavedModel")
    args = parser.parse_args(argv)
    if not 0 <= args.dropout < 1:
        parser.error(f"argument --dropout: must be from 0 to below 1, got {args.dropout}")
    if not all(0 < rate < math.inf for rate in (args.learning_rate, args.head_learning_rate)):
        parser.error("the learning rates must be positive")
    return args


def settings_of(args: argparse.Namespace) -> Settings:
    return Settings(**{field.name: getattr(args, field.name) for field in fields(Settings)})


def tag(scorer: keras.Model, texts: Sequence[str]) -> tuple[list[list[str]], np.ndarray]:
    """Returns each text's best labels and their probabilities."""
    batches = tf.data.Dataset.from_tensor_slices(list(texts)).batch(1024)
    probabilities, labels = zip(*map(scorer, batches), strict=True)
    names = [[label.decode() for label in row] for row in np.concatenate(labels)]
    return names, np.concatenate(probabilities)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    with plain_errors():
        reading = args.file, args.encoding, args.label_prefix
        texts, tests = hold_out(read_fasttext(*reading) if args.file else debian_texts(), args.seed)
        args.out.mkdir(parents=True, exist_ok=True)
        print(
            f"Training and calibrating on {len(texts):,} texts, "
            f"{sum(not one.labels for one in texts):,} of them without a label. "
            f"Labels: {len(label_counts(texts)):,}. Held out: {len(tests):,}."
        )
        began = time.perf_counter()
        tagger = train(settings_of(args), texts)
    print(f"Trained in {time.perf_counter() - began:.1f} s")

    scorer = tagger.scorer(max(JUDGED, args.k), args.storage)
    labels, probabilities = tag(scorer, [one.text for one in tests])
    commonest = [tagger.labels[:JUDGED]] * len(tests)
    found = judge(tests, [row[:JUDGED] for row in labels], probabilities[:, :JUDGED])
    baseline = judge(tests, commonest, np.zeros(np.shape(commonest)))
    print("Commonest labels", *(f" precision@{k} {baseline[f'precision@{k}']:.3f}" for k in PLACES))
    print("This model      ", *(f" {name} {value:.3f}" for name, value in found.items()))

    chosen = np.random.default_rng(args.seed).permutation(len(tests))[:3]
    given = [Tagged(unicodedata.normalize("NFC", text), []) for text in args.tag or []]
    shown = given or [tests[place] for place in chosen]
    for one, *best in zip(shown, *tag(scorer, [one.text for one in shown]), strict=True):
        guesses = [f"{label} {p:.2f}" for label, p in zip(*best, strict=True)]
        print(f"\n{one.text}\n  gets: {', '.join(guesses[: args.k])}")
        if one.labels:
            print(f"  has: {', '.join(one.labels)}")
    tagger.scorer(args.k, args.storage).export(str(args.out), verbose=False)
    print(f"\nWrote a SavedModel in {args.out}")


if __name__ == "__main__":
    main()
