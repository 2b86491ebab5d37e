"""The model of tagging.py: one small network for the common labels, and one for all the others.

In a single network, the many rare labels shape the terms' vectors, and the common labels lose
precision. So the two networks train apart, and are then joined into one model.
"""

import dataclasses
import math
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from scipy import optimize
from tagged_texts import JUDGED, Tagged, label_counts, set_aside
from terms import TermIds, TermWeights, Vocabulary, index_terms

import keras_layers

EPOCHS, LEAST_STEPS = 6, 200
COMMON_GAIN = 12.0  # The factor on a text's embedding for the common labels.
RARE_LENGTH = 5.0  # The norm of a text's embedding for the rare labels.
SPARE_SHARE, MOST_SPARE = 0.05, 400  # The texts that are kept out of training, to calibrate on.


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of tagging.py, whose `--help` explains them."""

    common: int = 128
    samples: int = 1280
    dim: int = 192
    epochs: int | None = None
    batch_size: int = 512
    learning_rate: float = 0.2
    head_learning_rate: float = 0.04
    dropout: float = 0.3
    seed: int = 0


class Tagger(NamedTuple):
    model: keras_layers.EmbeddingModel  # Its input is the ids of terms.
    lookup: TermIds
    labels: list[str]  # The label of each class.

    def scorer(self, k: int, storage: str | None = None) -> keras.Model:
        """Returns a model from strings `[B]` to `(probabilities, labels)`, the best first."""
        texts = keras.Input([], dtype="string", name="texts")
        backbone = keras.Model(texts, self.model.backbone(self.lookup(texts)))
        return keras_layers.EmbeddingModel(backbone, self.model.head).scorer(
            min(k, len(self.labels)), probabilities=True, names=self.labels, storage=storage
        )


class Examples(NamedTuple):
    terms: tf.RaggedTensor  # The ids of each text's terms.
    labels: tf.RaggedTensor  # The ids of each text's labels.
    counts: np.ndarray  # How many texts have each label.

    def with_labels(self, start: int, stop: int) -> "Examples":
        """Keeps all texts, but only the labels in this range, and numbers those from 0."""
        kept = tf.ragged.boolean_mask(self.labels, (start <= self.labels) & (self.labels < stop))
        return Examples(self.terms, kept - start, self.counts[start:stop])

    def log_odds(self) -> keras.Initializer:
        """Returns a bias that gives each label its share of the texts as its probability."""
        without = self.terms.shape[0] + 1 - self.counts
        return keras.initializers.Constant(np.log(self.counts / without))


def term_ids() -> keras.KerasTensor:
    return keras.Input([None], dtype="int64", ragged=True)


def random_vectors(dim: int, norm: float) -> keras.Initializer:
    return keras.initializers.RandomNormal(0, norm / math.sqrt(dim))


def summed_terms(
    ids: keras.KerasTensor, vocabulary: Vocabulary, dim: int, first_norm: float
) -> keras.KerasTensor:
    """Gives each term a new vector of about `first_norm`, and sums each text's weighted vectors."""
    start = random_vectors(dim, first_norm)
    vectors = keras_layers.Embedding(
        len(vocabulary.weights), dim, combiner="sqrtn", embeddings_initializer=start
    )
    return vectors(ids, TermWeights(vocabulary)(ids))


def common_model(
    settings: Settings, vocabulary: Vocabulary, examples: Examples
) -> keras_layers.EmbeddingModel:
    """Common labels have enough texts to train a ReLU, and are few enough for the exact loss."""
    ids = term_ids()
    hidden = keras.layers.ReLU()(summed_terms(ids, vocabulary, settings.dim, 0.01))
    backbone = keras.Model(ids, keras.layers.Dropout(settings.dropout)(COMMON_GAIN * hidden))
    head = keras_layers.LinearSigmoid(
        len(examples.counts),
        bias_initializer=examples.log_odds(),
        table_initializer=random_vectors(settings.dim, 1.0),
        embedding_dim=settings.dim,
    )
    return keras_layers.EmbeddingModel(backbone, head)


def rare_model(
    settings: Settings, vocabulary: Vocabulary, examples: Examples
) -> keras_layers.EmbeddingModel:
    """A rare label gets few updates, so its vector starts out pointing at its texts."""
    ids, count = term_ids(), len(examples.counts)
    unit = keras.layers.UnitNormalization()(summed_terms(ids, vocabulary, settings.dim, 0.4))
    backbone = keras.Model(ids, RARE_LENGTH * unit)
    head = keras_layers.LinearSigmoid(
        count,
        settings.samples if settings.samples < count else None,
        noise=examples.counts,
        bias_initializer=examples.log_odds(),
        embedding_dim=settings.dim,
    )
    head.table.assign(label_centers(backbone(examples.terms), examples.labels, count))
    return keras_layers.EmbeddingModel(backbone, head)


def label_centers(embeddings: tf.Tensor, labels: tf.RaggedTensor, count: int) -> tf.Tensor:
    """Returns a unit vector for each label, from the mean of all texts to the label's texts."""
    pairs = tf.stack([labels.values, labels.value_rowids()], 1)
    texts_of_labels = tf.SparseTensor(pairs, tf.ones(len(pairs)), [count, len(embeddings)])
    centered = embeddings - tf.reduce_mean(embeddings, 0)
    return tf.math.l2_normalize(tf.sparse.sparse_dense_matmul(texts_of_labels, centered), 1)


def adagrad(rate: float, steps: int, accumulator: float) -> keras.Optimizer:
    falling = keras.optimizers.schedules.PolynomialDecay(rate, steps, 0.0)
    return keras_layers.LazyAdagrad(falling, accumulator, epsilon=1e-20, row_wise=True)


def fit(settings: Settings, model: keras.Model, examples: Examples, verbose: int) -> None:
    terms, labels, _ = examples
    rows = tf.data.Dataset.range(terms.shape[0]).shuffle(terms.shape[0], settings.seed)
    rows = rows.batch(min(settings.batch_size, terms.shape[0]), drop_remainder=True)
    batches = rows.map(lambda some: (tf.gather(terms, some), tf.gather(labels, some)))
    epochs = settings.epochs or max(EPOCHS, math.ceil(LEAST_STEPS / len(batches)))
    steps = epochs * len(batches)
    # The terms' accumulators start high, so that a rare term moves less than a common one. The
    # labels' accumulators start low, because a rare label has only a few steps in which to learn.
    model.compile(
        adagrad(settings.learning_rate, steps, 2e-3),
        head_optimizer=adagrad(settings.head_learning_rate, steps, 1e-8),
        metrics=[],
    )
    model.fit(batches, epochs=epochs, shuffle=False, verbose=verbose if epochs <= 20 else 0)


def joined(
    common: keras_layers.EmbeddingModel, rare: keras_layers.EmbeddingModel
) -> keras_layers.EmbeddingModel:
    """Returns a model whose embedding is both models' embeddings, side by side.

    Each label's vector is zero in the other model's half, so every label keeps its score.
    """
    ids = term_ids()
    both = keras.layers.Concatenate()([common.backbone(ids), rare.backbone(ids)])
    first, second = common.head.table.numpy(), rare.head.table.numpy()
    table = np.block([[first, np.zeros_like(first)], [np.zeros_like(second), second]])
    head = keras_layers.LinearSigmoid(len(table), embedding_dim=table.shape[1])
    head.table.assign(table)
    head.bias.assign(np.concatenate([common.head.bias.numpy(), rare.head.bias.numpy()]))
    return keras_layers.EmbeddingModel(keras.Model(ids, both), head)


def train_networks(settings: Settings, texts: list[Tagged], verbose: int) -> Tagger:
    keras.utils.set_random_seed(settings.seed)
    vocabulary, terms = index_terms([one.text for one in texts])
    counts = label_counts(texts)
    ids = {label: place for place, label in enumerate(counts)}
    labels = tf.RaggedTensor.from_row_lengths(
        np.int64([ids[label] for one in texts for label in one.labels]),
        np.int64([len(one.labels) for one in texts]),
    )
    examples = Examples(terms, labels, np.float64([*counts.values()]))

    common = examples.with_labels(0, settings.common)
    model = common_model(settings, vocabulary, common)
    fit(settings, model, common, verbose)
    if len(counts) > settings.common:
        rare = examples.with_labels(settings.common, len(counts))
        second = rare_model(settings, vocabulary, rare)
        fit(settings, second, rare, verbose)
        model = joined(model, second)
    return Tagger(model, TermIds(vocabulary), list(counts))


def calibrate(tagger: Tagger, texts: list[Tagged]) -> None:
    """Scales and shifts all logits alike, to fit texts that the model has not trained on.

    A model is too sure of itself after several epochs. This step keeps the order of the labels.
    """
    head, names = tagger.model.head, np.array(tagger.labels)
    terms = tagger.lookup(tf.constant([one.text for one in texts]))
    scores, ids = head.top_k(tagger.model.backbone(terms), min(JUDGED, len(names)))
    right = [np.isin(row, one.labels) for row, one in zip(names[ids.numpy()], texts, strict=True)]
    logits, signs = np.float64(scores), np.where(right, 1, -1)

    def cost(line: np.ndarray) -> float:
        """The cross entropy of the guesses, and a pull towards the logits as they are."""
        slope, shift = line
        prior = 10 * ((slope - 1) ** 2 + shift**2)
        return np.logaddexp(0, -signs * (slope * logits + shift)).sum() + prior

    slope, shift = optimize.minimize(cost, [1, 0], bounds=[(0.1, None), (None, None)]).x
    head.table.assign(slope * head.table.numpy())
    head.bias.assign(slope * head.bias.numpy() + shift)


def train(settings: Settings, texts: list[Tagged], verbose: int = 2) -> Tagger:
    count = min(int(SPARE_SHARE * len(texts)), MOST_SPARE)
    kept, spare = set_aside(texts, range(len(texts)), count, settings.seed)
    tagger = train_networks(settings, kept, verbose)
    if spare:
        calibrate(tagger, spare)
    return tagger
