"""A text file as a sequence of word ids."""

import argparse
import collections
import unicodedata
from pathlib import Path
from typing import NamedTuple

import numpy as np
from options import InputError, positive

# These neither end a word nor belong to it: the soft hyphen, joiners and variation selectors.
INVISIBLE = dict.fromkeys([0xAD, 0x200C, 0x200D, 0x2060, *range(0xFE00, 0xFE10)])


class Corpus(NamedTuple):
    """`words` by falling frequency, and the text as their indices, with -1 for a rarer word."""

    words: list[str]
    ids: np.ndarray


def add_corpus_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", type=Path, help="a text file, with spaces between its words")
    parser.add_argument("--encoding", default="utf-8", help="the file's; default: utf-8")
    parser.add_argument("--min-count", type=positive, default=5, help="rarer words get no id")


def split_words(text: str) -> list[str]:
    """The runs of letters and their accents, in lower case."""
    text = unicodedata.normalize("NFKC", text).lower()
    gaps = {ord(c): " " for c in set(text) if unicodedata.category(c)[0] not in "LM"}
    return text.translate(gaps | INVISIBLE).split()


def read_corpus(path: Path, encoding: str, min_count: int, most: int | None = None) -> Corpus:
    """Gives ids to the `most` commonest words that occur at least `min_count` times."""
    try:
        tokens = split_words(path.read_text(encoding))
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"Cannot read {path} as {encoding} text ({error}). Name its encoding with --encoding."
        ) from None
    words = [word for word, n in collections.Counter(tokens).most_common(most) if n >= min_count]
    if len(words) < 2:
        raise InputError(
            f"{path} has {len(tokens)} words, and fewer than two of them occur {min_count} times. "
            "Give a longer text, or a lower --min-count."
        )
    index = {word: i for i, word in enumerate(words)}
    return Corpus(words, np.fromiter((index.get(token, -1) for token in tokens), np.int32))
