"""examples/language_model.py"""

import re
import string
from pathlib import Path

import language_model
import numpy as np
import pytest


def run(command_line):
    language_model.main(command_line.split())


@pytest.mark.parametrize("head", ["linear", "sampled", "nce"])
def test_each_head_learns_a_chain_of_known_perplexity(head, capsys):
    """Each of 16 equally common words has two equally likely successors."""
    places = np.cumsum(np.random.default_rng(0).integers(1, 3, 6000)) % 16
    Path("text").write_text(" ".join(string.ascii_lowercase[place] for place in places))
    run(
        f"text --head {head} --vocabulary 100 --min-count 1 --samples 32 --dim 24 --length 4 "
        "--batch-size 64 --steps 150"
    )
    figures = dict(re.findall(r"(\S+) perplexity: (\S+)", capsys.readouterr().out))
    assert float(figures["Unigram"]) == pytest.approx(16, abs=0.5)
    assert 1.9 <= float(figures["Held-out"]) < 4


def test_each_word_but_the_first_is_a_target_once_in_training_or_held_out():
    train, test = language_model.split(np.arange(1, 104), 4)
    targets = np.concatenate([train, test])[:, 1:]
    assert len(test) > 0
    assert sorted(targets[targets > 0]) == list(range(2, 104))


def test_a_short_text_ends_in_a_plain_error():
    Path("text").write_text("one two " * 4)
    with pytest.raises(SystemExit, match="^error: The text has 8 words.*--length"):
        run("text --min-count 1 --length 4")
