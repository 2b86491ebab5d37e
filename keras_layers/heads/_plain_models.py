"""A head's metrics in a plain model, whose output is the head's losses.

Keras would score those losses as predictions. So before it builds the metrics that `compile` got,
the head puts its own in the place of their names, and each output carries the ranks to them.
"""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from keras_layers import _compat, losses, tables
from keras_layers.heads._batch import Losses
from keras_layers.heads._metrics import KIND, KINDS, HeadMetric, warn_of_small_samples
from keras_layers.inputs import per_row

_FOUND = "_manyclass_found"


class OutputMetric(HeadMetric):
    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        if _compat.only_tracing_shapes():
            return
        if (found := getattr(y_pred, _FOUND, None)) is None:
            raise ValueError(
                f"The metric {self.name!r} needs an output that comes straight from a head."
            )
        weights = per_row(
            "sample_weight", 1 if sample_weight is None else sample_weight, y_pred, found.loss.dtype
        )
        true = dataclasses.replace(found.true, weights=tf.reshape(weights, [-1]))
        self.add(self.sums(found._replace(true=true)))
        warn_of_small_samples([self], found.draws)


def with_ranks(output: tf.Tensor, found: Losses) -> tf.Tensor:
    vars(output)[_FOUND] = found
    return output


def _own(metric: Any) -> Any:
    if isinstance(metric, str) and KIND.fullmatch(metric):
        return OutputMetric(metric, weighted=True)
    if metric is not None and _compat.is_stock_metric(metric):
        raise ValueError(
            f"The metric {getattr(metric, 'name', metric)!r} would score a head's losses as "
            f"predictions. The metrics of that output are {KINDS}."
        )
    return metric


def metrics_of_plain_model() -> list[OutputMetric]:
    """Those that the running step of the model around a head will ask it for."""
    model = _compat.outermost_layer()
    if not (isinstance(model, keras.Model) and model.compiled and _compat.is_in_fit_or_evaluate()):
        return []
    if _compat.is_in_fit():
        tables.warn_of_whole_tables(model)
    given = getattr(model, "loss", None)
    names = getattr(model, "output_names", None) or range(len(keras.tree.flatten(given)))

    def is_listed(spec: Any) -> bool:
        return isinstance(spec, list | tuple) and len(spec) == len(names) > 1

    def by_output(spec: Any) -> dict[Any, Any]:
        if isinstance(spec, dict):
            return spec
        return dict(zip(names, spec, strict=True)) if is_listed(spec) else {names[0]: spec}

    loss_of = by_output(given) if keras.tree.is_nested(given) else dict.fromkeys(names, given)
    outputs = [name for name, loss in loss_of.items() if isinstance(loss, losses.HeadLoss)]
    outputs += [names[0]] * (len(names) == 1 and bool(outputs))

    def replaced(spec: Any) -> Any:
        found = {
            name: keras.tree.map_structure(_own, metrics) if name in outputs else metrics
            for name, metrics in by_output(spec).items()
        }
        if isinstance(spec, dict):
            return found
        return list(found.values()) if is_listed(spec) else found[names[0]]

    metrics = (
        [spec and replaced(spec) for spec in _compat.compiled_metrics(model)] if outputs else []
    )
    if own := [x for x in keras.tree.flatten(metrics) if isinstance(x, OutputMetric)]:
        _compat.set_compiled_metrics(model, *metrics)
    return own
