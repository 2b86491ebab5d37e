"""examples/word2vec.py"""

import itertools
from pathlib import Path

import numpy as np
import pytest
import word2vec
from gensim.models import KeyedVectors

TOPICS = [
    ["cat", "dog", "horse", "sheep", "goat"],
    ["red", "green", "blue", "black", "white"],
    ["café", "thé", "crème", "pâté", "rôti"],
]


def run(command_line):
    word2vec.main(command_line.split())


def test_gensim_loads_vectors_that_group_the_words_by_topic(capsys):
    rng = np.random.default_rng(0)
    lines = [" ".join(rng.choice(TOPICS[t], 40)) for t in rng.integers(3, size=150)]
    Path("text").write_text("\n".join([*lines, "rare"]), "utf-8")
    run(
        "text --out new/vectors --dim 8 --window 2 --negatives 8 --subsample 0 --epochs 2 "
        "--batch-size 64 --min-count 2 --neighbours Cat rare"
    )
    vectors = KeyedVectors.load_word2vec_format("new/vectors")
    assert vectors.vectors.shape == (15, 8)
    for topic in TOPICS:
        for word in topic:
            assert {near for near, _ in vectors.most_similar(word, topn=4)} == set(topic) - {word}
    printed = capsys.readouterr().out.splitlines()
    nearest = next(line for line in printed if line.startswith("cat: ")).split()[1:5]
    assert set(nearest) == set(TOPICS[0][1:])
    assert "rare: not in the vocabulary" in printed


def test_a_pass_gives_each_word_once_with_its_own_neighbours():
    np.random.seed(0)
    batches = itertools.islice(word2vec.skip_grams(np.arange(50), np.ones(50), 3, 16), 4)
    words, contexts = map(np.concatenate, zip(*batches, strict=True))
    assert sorted(words) == list(range(50))
    for word, context in zip(words, contexts, strict=True):
        distances = context[context != word2vec.PADDING] - word
        reach = abs(distances).max()
        wanted = [d for d in range(-reach, reach + 1) if d and 0 <= word + d < 50]
        assert reach <= 3
        assert sorted(distances) == wanted


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("absent", "No such file.*absent"), (".", "Is a directory"), ("text --out .", "directory")],
)
def test_a_bad_path_ends_in_a_plain_error(arguments, message):
    Path("text").write_text("one two " * 9)
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        run(f"{arguments} --min-count 1")
