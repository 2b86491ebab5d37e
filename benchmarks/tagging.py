"""Tests examples/tagging.py beside omikuji and fastText, on Debian's package index.

It needs `pip install --group tagging`. All methods get the same words, the same split, the same
metrics and one thread.
"""

import argparse
import collections
import functools
import itertools
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy import sparse

from benchmarks.launcher import ROOT
from benchmarks.report import number, table

sys.path.insert(0, str(ROOT / "examples"))
import tagging  # noqa: E402
import terms  # noqa: E402
from tagged_texts import Tagged, debian_texts, hold_out, judge, label_counts  # noqa: E402
from tagger import Settings, train  # noqa: E402

K, RUNS = tagging.JUDGED, 3
Guesses = tuple[Sequence[Sequence[str]], np.ndarray]


class Trained(NamedTuple):
    tag: Callable[[list[str]], Guesses]
    seconds: float  # CPU time, not including the writing of a peer's input file.
    form: str = ""
    megabytes: float = 0  # The size of an export.


def ours(texts: list[Tagged], folder: Path, exports: bool, **options: Any) -> Iterator[Trained]:
    began = time.process_time()
    tagger = train(Settings(**options), texts, verbose=0)
    seconds = time.process_time() - began
    if not exports:
        yield Trained(functools.partial(tagging.tag, tagger.scorer(K)), seconds)
        return
    for storage in (None, "int8"):
        path = folder / (storage or "float32")
        tagger.scorer(K, storage).export(str(path), verbose=False)
        size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
        loaded = tf.saved_model.load(str(path))
        yield Trained(functools.partial(tagging.tag, loaded.serve), seconds, path.name, size / 1e6)


def tf_idf(ids: tf.RaggedTensor, weights: np.ndarray) -> list[list[tuple[int, float]]]:
    """Each text's ids and weights, scaled to length 1 as omikuji advises."""
    columns = ids.values.numpy()
    parts = weights[columns], columns, ids.row_splits.numpy()
    matrix = sparse.csr_array(parts, (ids.shape[0], len(weights)))
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    rows = (np.split(x, matrix.indptr[1:-1]) for x in (matrix.indices, matrix.data))
    return [
        list(zip(found.tolist(), (values / np.linalg.norm(values)).tolist(), strict=True))
        for found, values in zip(*rows, strict=True)
    ]


def omikuji_trees(
    texts: list[Tagged], folder: Path, trees: int, c: float, loss: str = "HINGE", power: float = 1
) -> Iterator[Trained]:
    """`power` is applied to the terms' weights."""
    import omikuji

    vocabulary, ids = terms.index_terms([one.text for one in texts])
    weights = vocabulary.weights**power
    places = {label: place for place, label in enumerate(label_counts(texts))}
    with (folder / "train").open("w") as file:
        print(len(texts), len(vocabulary.weights), len(places), file=file)
        for one, row in zip(texts, tf_idf(ids, weights), strict=True):
            labels = ",".join(str(places[label]) for label in one.labels)
            print(labels, *(f"{term}:{value:.6f}" for term, value in row), file=file)
    settings = omikuji.Model.default_hyper_param()
    settings.n_trees, settings.linear_c = trees, c
    settings.linear_loss_type = omikuji.LossType[loss].value
    began = time.process_time()
    model = omikuji.Model.train_on_data(str(folder / "train"), settings, n_threads=1)
    seconds = time.process_time() - began

    def tag(new: list[str]) -> Guesses:
        rows = tf_idf(terms.TermIds(vocabulary)(tf.constant(new)), weights)
        best = np.array([model.predict(row, top_k=K) for row in rows])
        return np.array(list(places))[best[..., 0].astype(int)], best[..., 1]

    yield Trained(tag, seconds)


def fasttext_model(texts: list[Tagged], folder: Path, **settings: Any) -> Iterator[Trained]:
    import fasttext

    def lines(raw: list[str]) -> list[str]:
        return [line.decode() for line in terms.spaced_words(raw).numpy()]

    with (folder / "train").open("w", encoding="utf-8") as file:
        for one, line in zip(texts, lines([one.text for one in texts]), strict=True):
            print(*(f"__label__{label}" for label in one.labels), line, file=file)
    began = time.process_time()
    model = fasttext.train_supervised(
        str(folder / "train"), wordNgrams=2, bucket=2**20, thread=1, verbose=0, **settings
    )
    seconds = time.process_time() - began

    def tag(new: list[str]) -> Guesses:
        """A tree of labels may give fewer than `K` labels."""
        labels, probabilities = model.predict(lines(new), K)
        names = [[x.removeprefix("__label__") for x in [*row, *[""] * K][:K]] for row in labels]
        return names, np.array([np.pad(row, (0, K - len(row))) for row in probabilities])

    yield Trained(tag, seconds)


FASTTEXT = [
    *(
        {"loss": "hs", "lr": rate, "epoch": epochs}
        for rate, epochs in [(0.2, 50), (0.5, 50), (0.1, 40), (0.1, 100)]
    ),
    {"loss": "ns", "lr": 0.5, "epoch": 25, "neg": 20},
]
OMIKUJI = [
    {"trees": 3, "c": 3, "power": 0.7},
    {"trees": 3, "c": 1, "power": 0.7},
    {"trees": 3, "c": 2},
    {"trees": 3, "c": 10, "loss": "LOG"},
]
# The first settings of each method had its best mean precision on the validation texts.
METHODS: dict[str, tuple[Callable[..., Iterator[Trained]], list[dict[str, Any]]]] = {
    "manyclass": (ours, [{}, {"samples": 1536}, {"dim": 144}, {"common": 256}]),
    "omikuji": (omikuji_trees, [{"trees": 3, "c": 1}]),
    "omikuji-tuned": (omikuji_trees, OMIKUJI),
    "omikuji-1": (omikuji_trees, [{"trees": 1, "c": 1}]),
    "fastText": (fasttext_model, FASTTEXT),
}
Figures = dict[str, float]


def trial(
    name: str, settings: dict[str, Any], texts: list[Tagged], tests: list[Tagged], run: int | None
) -> Iterator[tuple[str, Figures]]:
    """Trains once, and yields the name and the figures of each form of the model.

    `run` is None for validation, which exports nothing. Only manyclass takes it as a seed.
    """
    method = METHODS[name][0]
    if method is ours:
        method = functools.partial(ours, exports=run is not None, seed=run or 0)
    described = ", ".join(f"{key} {value}" for key, value in settings.items())
    with tempfile.TemporaryDirectory() as folder:
        for trained in method(texts, Path(folder), **settings):
            began = time.process_time()
            guesses = trained.tag([one.text for one in tests])
            costs = {
                "Training, CPU s": trained.seconds,
                "Tagging, CPU s": time.process_time() - began,
                "MB": trained.megabytes,
            }
            title = " ".join(filter(None, [name, trained.form, described]))
            yield title, judge(tests, *guesses) | costs


def cells(runs: list[Figures]) -> list[str]:
    """Returns each figure's mean. A precision also gets its range over several runs."""
    found = []
    for key in runs[0]:
        values = np.array([figures[key] for figures in runs])
        if key.startswith("precision") and len(runs) > 1:
            found.append(f"{values.mean():.3f} ({values.min():.3f} to {values.max():.3f})")
        elif key.startswith(("precision", "calibration")):
            found.append(f"{values.mean():.3f}")
        else:
            found.append(number(values.mean()) if values.any() else "")
    return found


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tagging", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=METHODS, default=list(METHODS))
    add("--validate", action="store_true", help="try all settings, on a tenth of the training set")
    args = parser.parse_args()
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    texts, tests = hold_out(debian_texts(), 0)
    if args.validate:
        texts, tests = hold_out(texts, 1)
    print(f"{len(texts):,} texts with {len(label_counts(texts)):,} labels; {len(tests):,} to test.")
    found = collections.defaultdict(list)
    # The methods take turns, so that a change in the machine's speed affects all alike.
    for run, name in itertools.product([None] if args.validate else range(RUNS), args.only):
        for settings in METHODS[name][1][: None if args.validate else 1]:
            for title, figures in trial(name, settings, texts, tests, run):
                print(title, *cells([figures]), sep=" | ", flush=True)
                found[title].append(figures)
    print(table(["Method", *figures], [[title, *cells(runs)] for title, runs in found.items()]))


if __name__ == "__main__":
    main()
