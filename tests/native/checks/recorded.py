"""The outputs that Paddle and PyTorch gave, from tests/reference."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from native.arrays import assert_close, assert_equal
from native.checks import cross_entropy
from native.checks.class_center_sample import sample
from native.checks.nce_loss import estimate
from native.checks.softmax_cross_entropy import Rows

REFERENCE = Path(__file__).resolve().parents[2] / "reference"


def cases(name):
    recorded = json.loads((REFERENCE / f"{name}.json").read_text())["cases"]
    assert recorded
    for case in recorded:
        yield SimpleNamespace(**{k: np.array(v) if v is not None else v for k, v in case.items()})


def assert_matches(actual, recorded):
    assert_close(actual, recorded, 1, tolerance=1e-6)  # Paddle keeps one constant in float32.


def check_class_center_sample(run, rng):
    for case in cases("class_center_sample"):
        remapped, sampled, counts = sample(run, case.labels, case.num_classes, case.num_samples)
        assert_equal(remapped, case.remapped)
        assert_equal(sampled[: len(case.positives)], case.positives)
        assert_equal(counts, [case.num_sampled])


def check_cross_entropy(run, rng):
    for case in cases("cross_entropy"):
        inputs = case.probs, case.labels, case.upstream
        if case.soft_label:
            loss, gradient = cross_entropy.soft(run, *inputs, from_logits=False)
        else:
            loss, gradient = cross_entropy.hard(run, *inputs, case.ignore_index)
        assert_matches(loss, case.loss)
        assert_matches(gradient, case.grad)


def check_softmax_cross_entropy(run, rng):
    for case in cases("softmax_cross_entropy"):
        rows = Rows(run, case.logits, case.labels, smoothing=case.label_smoothing)
        loss, _, _, slopes = rows.forward()
        assert_matches(loss, case.loss)
        assert_matches(rows.backward(slopes, case.upstream), case.grad)


def check_kth_value(run, rng):
    for case in cases("kth_value"):
        attrs = {"axis": case.axis, "keepdims": case.keepdims}
        values, indices = run("KthValue", case.x, case.k, **attrs)
        assert_equal(values, case.values)
        assert_equal(indices, case.indices)
        assert_equal(run("KthValueGrad", case.x, indices, case.upstream, **attrs)[0], case.grad)


def check_nce_loss(run, rng):
    for case in cases("nce"):
        classes, ids = len(case.weights), np.hstack([case.labels, case.negatives])
        probs = np.full(classes, 1 / classes) if case.noise_probs is None else case.noise_probs
        log_expected = np.log(case.negatives.shape[1] * probs[ids])
        loss, _, slopes, directions = estimate(
            run,
            *(case.labels, case.negatives, case.bias[ids], log_expected),
            *([case.inputs], [case.weights], classes, "sigmoid"),
        )
        upstream = (case.upstream * case.sample_weight)[:, None]
        (rows,) = run("NceLossGrad", case.inputs, slopes * upstream)
        is_class = ids[..., None] == np.arange(classes)
        assert_matches(loss * case.sample_weight, case.loss)
        assert_matches(directions * upstream, case.grad_inputs)
        assert_matches(np.einsum("rec,red->cd", is_class, rows), case.grad_weights)
        assert_matches(np.einsum("rec,re->c", is_class, slopes * upstream), case.grad_bias)
