"""examples/tagging.py, its reader of users' files, and its judge."""

import re
import subprocess
import sys

import numpy as np
import pytest
import tagged_texts
import tagger
import tagging
import tensorflow as tf
import terms
from debian import Package
from options import InputError
from tagged_texts import Tagged

CLEAN = "__label__b __label__café Où est le pain?\nNo label\n__label__b\n"


def read(tmp_path, content, encoding="utf-8", prefix="__label__"):
    path = tmp_path / "texts.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return tagged_texts.read_fasttext(path, encoding, prefix)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN, {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n\r\n"), {}),
        (CLEAN.replace("\n", "\r").replace(" ", "\t\xa0").rstrip(), {}),
        (CLEAN.replace("é", "e\u0301").replace("\n__", "\n\ufeff__"), {}),
        ("Où __label__café est le pain? __label__b __label__b\nNo label\n__label__b", {}),
        (CLEAN, {"encoding": "utf-16"}),
        (CLEAN.replace("__label__", "#"), {"encoding": "cp1252", "prefix": "#"}),
    ],
)
def test_files_as_users_save_them(tmp_path, content, options):
    expected = [("Où est le pain?", ["b", "café"]), ("No label", []), ("", ["b"])]
    assert read(tmp_path, content, **options) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("cp1252"), "--encoding"),
        ("label,text\na,bread\nb,wine\n", "Fewer than two lines"),
        ("", "Fewer than two lines"),
        (CLEAN + '"__label__a some text"', "line 4: .* no quotes"),
        (CLEAN + "__label__a,__label__b text", "line 4: .*spaces around it"),
        (CLEAN + "__label__ a text", "line 4"),
        (CLEAN + "__label__a, __label__b text", "line 4: .*'__label__a,'"),
        (CLEAN + "__label__a;some text", "line 4: .*'__label__a;some'"),
        (CLEAN + "__LABEL__a text", "line 4: .*'__LABEL__a'"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_a_package_is_labelled_with_its_dependencies(monkeypatch):
    packages = [Package("data", "Files", []), Package("zed", "An editor", ["libc6"])]
    monkeypatch.setattr(tagged_texts, "read_packages", lambda advice: packages)
    assert tagged_texts.debian_texts() == [("zed An editor", ["libc6"])]


def test_only_texts_with_labels_are_held_out():
    texts = [Tagged(str(i), ["a"] * (i % 2)) for i in range(100)]
    kept, held = tagged_texts.hold_out(texts, 0)
    assert sorted(kept + held) == sorted(texts)
    assert [one.labels for one in held] == [["a"]] * 5


def test_precision_and_calibration_of_a_worked_example():
    texts = [Tagged("", ["a", "c"]), Tagged("", ["a"])]
    probabilities = np.array([[1.0, 0.35, 0.31], [0.9, 0.1, 0.05]])
    found = tagged_texts.judge(texts, ["abc", "bac"], probabilities)
    # The bin from 0.9 expects 1.9 right labels and has 1. The bin from 0.3 expects 0.66 and has 1.
    expected = [1 / 2, 3 / 6, 3 / 10, (0.9 + 0.34) / 4]
    assert list(found.values()) == pytest.approx(expected)


def test_terms_are_words_and_pairs_and_rare_ones_weigh_more():
    vocabulary, ids = terms.index_terms(["Écru, lib2-dev", "écru", "?"])
    names = np.array(["", *(term.decode() for term in vocabulary.terms.numpy())])
    expected = [["écru", "lib2", "dev", "écru lib2", "lib2 dev"], ["écru"], []]
    assert [names[row].tolist() for row in ids.to_list()] == expected
    weights = dict(zip(names, vocabulary.weights, strict=True))
    assert weights["dev"] == 1 > weights["écru"] > weights[""] == 0
    assert terms.TermIds(vocabulary)(tf.constant(["DEV new"])).to_list() == [[3, 0, 0]]


def untrained(texts, labels, counts):
    """Returns the vocabulary, and the examples whose `labels` are given as ids."""
    vocabulary, ids = terms.index_terms(texts)
    return vocabulary, tagger.Examples(
        ids, tf.ragged.constant(labels, tf.int64), np.float64(counts)
    )


def test_the_joined_model_gives_each_label_the_score_of_its_own_network():
    texts, labels = ["red wine", "rye bread", "red fish"], [[0, 2], [0, 1], [0, 1, 3, 4]]
    vocabulary, examples = untrained(texts, labels, [3, 2, 1, 1, 1])
    assert examples.with_labels(2, 5).labels.to_list() == [[0], [], [1, 2]]
    settings = tagger.Settings(dim=4)
    common = tagger.common_model(settings, vocabulary, examples.with_labels(0, 2))
    rare = tagger.rare_model(settings, vocabulary, examples.with_labels(2, 5))
    *apart, together = (
        model.head.logits(model.backbone(examples.terms))
        for model in (common, rare, tagger.joined(common, rare))
    )
    np.testing.assert_allclose(together, np.hstack(apart), 1e-5, 1e-5)


def test_calibration_brings_a_model_that_is_too_sure_to_the_true_shares():
    """The label comes with 80% of the one text, and with 30% of the other."""
    vocabulary, examples = untrained(["wine", "bread"], [[0], []], [1])
    model = tagger.rare_model(tagger.Settings(dim=8), vocabulary, examples)
    model.head.bias.assign([0.0])
    sure = tagger.Tagger(model, terms.TermIds(vocabulary), ["a"])
    assert tagging.tag(sure.scorer(1), ["wine"])[1] > 0.9
    pairs = [("wine", 8), ("bread", 3)]
    tagger.calibrate(sure, [Tagged(x, ["a"] * (i % 10 < n)) for x, n in pairs for i in range(2000)])
    _, found = tagging.tag(sure.scorer(1), ["wine", "bread"])
    np.testing.assert_allclose(found[:, 0], [0.8, 0.3], atol=0.015)


def write_topics(path, count, topics):
    """Each text names a topic, which is always its label. A third of the texts are also `odd`."""
    rng = np.random.default_rng(0)
    lines = [
        f"__label__é{topic} {'__label__odd ' * (rng.random() < 1 / 3)}On Topic{topic}"
        for topic in rng.integers(topics, size=count)
    ]
    path.write_text("\n".join([*lines, "__label__odd", "no label"]), "utf-8")
    return str(path)


@pytest.mark.parametrize(
    "options",
    [
        ["--common=1", "--samples=8"],
        pytest.param(["--common=4", "--storage=int8"], marks=pytest.mark.slow),
        pytest.param([], marks=pytest.mark.slow),
    ],
    ids=["sampled", "exact_int8", "one_network"],
)
def test_the_export_takes_texts_and_gives_labels_with_probabilities(tmp_path, capsys, options):
    path = write_topics(tmp_path / "texts.txt", 3000, 10)
    small = ["--dim=16", "--batch-size=128", "--dropout=0", "-k2", "--out=tagger"]
    tagging.main([path, *small, "--tag=on topic3", *options])
    printed = capsys.readouterr().out
    assert "1 of them without a label. Labels: 11. Held out: 300." in printed
    assert re.search(r"This model +precision@1 (1\.000|0\.99)", printed)
    assert re.search(r"on topic3\n  gets: é3 (1\.00|0\.9\d), odd 0\.[234]\d\n", printed)

    loaded = tf.saved_model.load("tagger")
    probabilities, labels = loaded.serve([f"ON, TOPIC{i}!" for i in range(10)] + ["", "unseen"])
    assert labels[:10].numpy().tolist() == [[f"é{i}".encode(), b"odd"] for i in range(10)]
    np.testing.assert_allclose(np.mean(probabilities[:10], 0), [1, 1 / 3], atol=0.05)
    np.testing.assert_array_equal(probabilities[10], probabilities[11])
    assert np.isfinite(probabilities).all()


@pytest.mark.slow
def test_two_lines_of_one_label_give_a_model_that_loads_without_the_package(tmp_path):
    (tmp_path / "texts.txt").write_text("__label__a bread\n__label__a wine\n")
    tagging.main(["texts.txt", "--dim=4", "--epochs=2"])
    script = (
        "import sys, tensorflow as tf; model = tf.saved_model.load('out/tagging');"
        "assert model.serve(['bread'])[1] == b'a' and 'tf_ops' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("content", "message"), [(None, "No such file"), ("__label__a ?\n__label__b\n", "no words")]
)
def test_a_bad_file_ends_the_program_with_one_line(tmp_path, content, message):
    if content:
        (tmp_path / "texts.txt").write_text(content)
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        tagging.main(["texts.txt"])
