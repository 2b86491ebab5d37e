"""examples/identities.py, and the figures of examples/verification.py."""

import re
from pathlib import Path

import identities
import keras
import numpy as np
import pytest
from PIL import Image
from verification import Roc

import keras_layers


def run(command_line):
    identities.main(command_line.split())


def write_people(count, each):
    """A person is a pattern of 4 by 4 cells, and a photo is that under a light of any colour."""
    rng = np.random.default_rng(0)
    for person in range(count):
        Path(f"people/{person}").mkdir(parents=True)
        pattern = rng.uniform(0, 80, (4, 4, 1))
        for photo in range(each):
            cells = pattern + rng.uniform(0, 170, 3) + rng.uniform(0, 5, (4, 4, 3))
            image = Image.fromarray(cells.astype(np.uint8)).resize((16, 16))
            image.save(f"people/{person}/{photo}.png")


def accuracies(printed):
    """Of the untrained network, and of the trained one."""
    return [float(figure) for figure in re.findall(r"verification accuracy ([\d.]+)%", printed)]


def test_it_learns_to_verify_unseen_people_from_a_folder(capsys):
    write_people(80, 6)
    run(
        "--images people --size 16 --epochs 6 --batch-size 24 --sample-rate 0.5 --margin cosface "
        "--out results"
    )
    printed = capsys.readouterr().out
    before, after = accuracies(printed)
    assert "432 images of 72 identities" in printed
    assert "48 images of 8 others" in printed
    assert after > max(before + 10, 85)
    for name in ("roc.png", "neighbours.png"):
        with Image.open(Path("results", name)) as picture:
            assert np.ptp(picture) > 0
    assert keras.saving.load_model("results/model.keras").head.table.shape[0] == 72


def test_it_trains_on_the_bundled_fonts(capsys):
    run(
        "--characters 41-7A --size 16 --epochs 5 --batch-size 32 --sample-rate 0.5 --margin none "
        "--flip-labels 0.02 --interclass-filter 0.9 --out results"
    )
    before, after = accuracies(capsys.readouterr().out)
    assert after > before


def test_no_held_out_identity_is_trained_on():
    labels = np.repeat(np.arange(40), 3)
    train, test = identities.split(identities.Photos(labels.copy(), labels))
    assert not set(train.images) & set(test.images)
    assert len(train.images) + len(test.images) == 120
    np.testing.assert_array_equal(train.labels, np.repeat(np.arange(36), 3))


def test_the_figures_of_four_points_on_a_circle():
    """Genuine pairs lie 10 and 40 degrees apart, and impostors 25, 35, 65 and 75."""
    angles = np.radians([0, 10, 35, 75])
    points, labels = np.stack([np.cos(angles), np.sin(angles)], 1), np.array([0, 0, 1, 1])
    roc = Roc.of(points * [[1], [2], [3], [4]], labels)
    assert roc.true_accepts.tolist() == [0, 0.5, 1]
    assert roc.false_accepts.tolist() == [0, 0, 0.5]
    assert (roc.accuracy, roc.true_accept_rate) == (0.75, 0.5)
    assert keras_layers.Verification(points, labels).true_accept_rate(points) == 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--images absent", "absent is not a folder"),
        ("--images people/0", "no images in subfolders"),
        ("--images people", "Need 4 identities with two images or more, found 3"),
        ("--fonts people", "neither a font nor a folder"),
        ("--fonts people/0/0.png", "0.png is not a font"),
        ("--characters 20-20", "No character is drawn"),
        ("--out people/0/0.png", "File exists"),
    ],
)
def test_bad_files_end_in_a_plain_error(arguments, message):
    write_people(3, 2)
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        run(arguments)


@pytest.mark.parametrize(
    "arguments", ["--characters 7A-41", "--characters z", "--sample-rate 0", "--epochs 0"]
)
def test_a_bad_option_is_named(arguments, capsys):
    with pytest.raises(SystemExit):
        run(arguments)
    assert f"argument {arguments.split()[0]}: must be" in capsys.readouterr().err
