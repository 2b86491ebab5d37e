"""Texts with their labels, from a file in fastText's format or from Debian's package index."""

import collections
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from corpus import read_text
from debian import read_packages
from options import InputError

HELD_OUT = 0.1  # The share of the labelled texts that is held out for testing.
JUDGED = 10  # How many of a text's best labels are judged.
PLACES = (1, 3, 5)  # The k of precision@k.
# These characters in a label suggest a CSV file, in which every text would get its own label.
SEPARATORS = set(',;"')


class Tagged(NamedTuple):
    text: str
    labels: list[str]  # Distinct and sorted.


def read_fasttext(path: Path, encoding: str, prefix: str) -> list[Tagged]:
    """Reads one text from each line. Words that start with `prefix` are labels, in any position."""
    found = []
    for number, line in enumerate(read_text(path, encoding).split("\n"), 1):
        words = unicodedata.normalize("NFC", line).replace("\ufeff", "").split()
        marked = [word for word in words if prefix.lower() in word.lower()]
        for word in marked:
            if word.rfind(prefix) != 0 or word == prefix or not SEPARATORS.isdisjoint(word):
                raise InputError(
                    f"{path}, line {number}: expected a label such as {prefix}name, with spaces "
                    f"around it and no quotes, commas or semicolons, got {word!r}."
                )
        if words:
            text = " ".join(word for word in words if prefix not in word)
            found.append(Tagged(text, sorted({word.removeprefix(prefix) for word in marked})))
    if sum(bool(one.labels) for one in found) < 2:
        raise InputError(
            f"Fewer than two lines of {path} have a label. A line must look like "
            f"'{prefix}baking {prefix}bread Why does my dough not rise?'. See also --label-prefix "
            "and --encoding."
        )
    return found


def debian_texts() -> list[Tagged]:
    """Each package's name and description, labelled with its dependencies if it has any."""
    packages = read_packages("Give a file, or on Debian run `apt-get update`.")
    return [Tagged(f"{p.name} {p.description}", p.dependencies) for p in packages if p.dependencies]


def hold_out(texts: list[Tagged], seed: int) -> tuple[list[Tagged], list[Tagged]]:
    """Returns the texts to train on, and a random tenth of the labelled texts to test on."""
    labelled = [place for place, one in enumerate(texts) if one.labels]
    return set_aside(texts, labelled, max(int(HELD_OUT * len(labelled)), 1), seed)


def set_aside(
    texts: list[Tagged], places: Sequence[int], count: int, seed: int
) -> tuple[list[Tagged], list[Tagged]]:
    """Draws `count` of the texts at `places`. Returns the other texts, and then the drawn ones."""
    held = set(np.random.default_rng(seed).permutation(places)[:count].tolist())
    return [x for i, x in enumerate(texts) if i not in held], [texts[i] for i in sorted(held)]


def label_counts(texts: list[Tagged]) -> dict[str, int]:
    """Returns how many texts have each label, the commonest label first."""
    return dict(collections.Counter(label for one in texts for label in one.labels).most_common())


def judge(
    texts: list[Tagged], labels: Sequence[Sequence[str]], probabilities: np.ndarray
) -> dict[str, float]:
    """Judges each text's guesses `[N, K]` and their probabilities, the best first.

    For the calibration error, the probabilities over 0.1 go into bins of width 0.1. The error is
    the gap between a bin's mean probability and its share of right labels, averaged over those
    guesses.
    """
    right = np.array(
        [[label in one.labels for label in row] for one, row in zip(texts, labels, strict=True)]
    )
    found = {f"precision@{k}": right[:, :k].sum() / (k * len(texts)) for k in PLACES}
    likely = probabilities > 0.1
    bins = np.minimum(10 * probabilities[likely], 9).astype(int)
    gaps = np.bincount(bins, probabilities[likely] - right[likely])
    return found | {"calibration error": np.abs(gaps).sum() / max(likely.sum(), 1)}
