"""Mistakes in the model around a head, which only the head is placed to notice."""

import warnings
from typing import Any

import keras

from keras_layers import _compat, losses, tables


def check_plain_model() -> None:
    """In `fit` and `evaluate` of a model that has a head's losses among its outputs."""
    model = _compat.outermost_layer()
    if not (isinstance(model, keras.Model) and model.compiled and _compat.is_in_fit_or_evaluate()):
        return
    if _compat.is_in_fit():
        tables.warn_of_whole_tables(model)
    given = getattr(model, "loss", None)
    names = getattr(model, "output_names", None) or range(len(keras.tree.flatten(given)))

    def by_output(spec: Any) -> dict[Any, Any]:
        if isinstance(spec, dict):
            return spec
        listed = isinstance(spec, list | tuple) and len(names) > 1
        return dict(zip(names, spec, strict=False)) if listed else dict.fromkeys(names, spec)

    outputs = [name for name, loss in by_output(given).items() if isinstance(loss, losses.HeadLoss)]
    for metrics in map(by_output, _compat.compiled_metrics(model)):
        for metric in filter(None, keras.tree.flatten([metrics.get(name) for name in outputs])):
            if _compat.is_stock_metric(metric):
                raise ValueError(
                    f"The metric {getattr(metric, 'name', metric)!r} would score a head's losses "
                    "as predictions. For the head's accuracy, recall or perplexity, train it in an "
                    "`EmbeddingModel`, or compare `head.top_k` with the labels."
                )


def warn_if_mask_is_lost(sources: list[Any], embeddings: Any, ignore_index: int) -> None:
    """For embeddings that came with no mask and no weights, though `sources` may have made one."""
    masking = [
        layer.name
        for layer in sources
        if getattr(layer, "mask_zero", False) and not getattr(layer, "combiner", None)
    ]
    if masking and ignore_index != 0 and len(keras.tree.flatten(embeddings)[0].shape) > 2:
        warnings.warn(
            f"The layer '{masking[0]}' masks id 0, but a later layer destroys the mask "
            "information, so the head will not see the mask and counts padding. Give the head "
            f"`ignore_index=0`, or pad the labels with {ignore_index}.",
            stacklevel=2,
        )
