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
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from options import plain_errors, positive
from tagged_texts import PLACES, Tagged, debian_texts, hold_out, judge, label_counts, read_fasttext
from terms import TermIds, TermWeights, Vocabulary, index_terms

import keras_layers

EPOCHS, LEAST_STEPS = 7, 200
LENGTH = 8.0  # The norm of a text's embedding.
JUDGED = 10  # How many of a text's best labels are judged.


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
    add("--samples", type=positive, default=1536, help="labels that a step draws as negatives")
    add("--dim", type=positive, default=256)
    add("--epochs", type=positive, help=f"default: {EPOCHS}, or enough for {LEAST_STEPS} steps")
    add("--batch-size", type=positive, default=512)
    add("--learning-rate", type=float, default=0.15, help="for the terms' vectors")
    add("--head-learning-rate", type=float, default=0.025, help="for the labels' vectors")
    add("--dropout", type=float, default=0.45)
    add("--seed", type=int, default=0)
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


class Tagger(NamedTuple):
    model: keras_layers.EmbeddingModel  # Its input is the ids of terms.
    vocabulary: Vocabulary
    labels: list[str]  # The label of each class.

    def scorer(self, k: int, storage: str | None = None) -> keras.Model:
        """Returns a model from strings `[B]` to `(probabilities, labels)`, the best first."""
        texts = keras.Input([], dtype="string", name="texts")
        backbone = keras.Model(texts, self.model.backbone(TermIds(self.vocabulary)(texts)))
        return keras_layers.EmbeddingModel(backbone, self.model.head).scorer(
            min(k, len(self.labels)), probabilities=True, names=self.labels, storage=storage
        )


def make_backbone(args: argparse.Namespace, vocabulary: Vocabulary) -> keras.Model:
    """Sums the weighted vectors of a text's terms, and scales the sum to a fixed length."""
    ids = keras.Input([None], dtype="int64", ragged=True)
    start = keras.initializers.RandomNormal(0, 0.3 / math.sqrt(args.dim))
    vectors = keras_layers.Embedding(
        len(vocabulary.weights), args.dim, combiner="sqrtn", embeddings_initializer=start
    )
    unit = keras.layers.UnitNormalization()(vectors(ids, TermWeights(vocabulary)(ids)))
    return keras.Model(ids, keras.layers.Dropout(args.dropout)(LENGTH * unit))


def label_centers(embeddings: tf.Tensor, labels: tf.RaggedTensor, count: int) -> tf.Tensor:
    """Returns a unit vector for each label, from the mean of all texts to the label's texts."""
    pairs = tf.stack([labels.values, labels.value_rowids()], 1)
    texts_of_labels = tf.SparseTensor(pairs, tf.ones(len(pairs)), [count, len(embeddings)])
    centered = embeddings - tf.reduce_mean(embeddings, 0)
    return tf.math.l2_normalize(tf.sparse.sparse_dense_matmul(texts_of_labels, centered), 1)


def make_head(args: argparse.Namespace, counts: np.ndarray, texts: int) -> keras.Layer:
    """Returns a head whose bias starts at each label's share of the texts."""
    return keras_layers.LinearSigmoid(
        len(counts),
        args.samples if args.samples < len(counts) else None,
        noise=counts**0.9,
        bias_initializer=keras.initializers.Constant(np.log(counts / (texts + 1 - counts))),
        embedding_dim=args.dim,
    )


def adagrad(rate: float, steps: int, accumulator: float) -> keras.Optimizer:
    falling = keras.optimizers.schedules.PolynomialDecay(rate, steps, 0.0)
    return keras_layers.LazyAdagrad(falling, accumulator, epsilon=1e-20, row_wise=True)


def train(args: argparse.Namespace, texts: list[Tagged], verbose: int = 2) -> Tagger:
    keras.utils.set_random_seed(args.seed)
    vocabulary, terms = index_terms([one.text for one in texts])
    counts = label_counts(texts)
    ids = {label: place for place, label in enumerate(counts)}
    labels = tf.RaggedTensor.from_row_lengths(
        np.int64([ids[label] for one in texts for label in one.labels]),
        np.int64([len(one.labels) for one in texts]),
    )
    rows = tf.data.Dataset.range(len(texts)).shuffle(len(texts), args.seed)
    rows = rows.batch(min(args.batch_size, len(texts)), drop_remainder=True)
    batches = rows.map(lambda some: (tf.gather(terms, some), tf.gather(labels, some)))
    epochs = args.epochs or max(EPOCHS, math.ceil(LEAST_STEPS / len(batches)))
    steps = epochs * len(batches)

    backbone = make_backbone(args, vocabulary)
    head = make_head(args, np.float64([*counts.values()]), len(texts))
    # A rare label gets few updates, so its vector starts out pointing at its texts.
    head.table.assign(label_centers(backbone(terms), labels, len(counts)))
    model = keras_layers.EmbeddingModel(backbone, head)
    # The terms' accumulators start high, so that a rare term moves less than a common one. The
    # labels' accumulators start low, because a rare label has only a few steps in which to learn.
    model.compile(
        adagrad(args.learning_rate, steps, 1e-3),
        head_optimizer=adagrad(args.head_learning_rate, steps, 1e-8),
        metrics=[],
    )
    model.fit(batches, epochs=epochs, shuffle=False, verbose=verbose if epochs <= 20 else 0)
    return Tagger(model, vocabulary, list(counts))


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
            f"Training on {len(texts):,} texts, {sum(not one.labels for one in texts):,} of them "
            f"without a label. Labels: {len(label_counts(texts)):,}. Held out: {len(tests):,}."
        )
        began = time.perf_counter()
        tagger = train(args, texts)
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
