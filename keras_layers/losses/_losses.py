"""Losses for `model.compile`."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_layers import _compat, replicas
from keras_layers.inputs import (
    Setting,
    as_labels,
    as_targets,
    deserialized,
    one_per_row,
    optional,
    passes_arguments_to,
    per_row,
    rows_of,
    serialized,
    settings_of,
)
from keras_layers.losses._cosine_dense import norms_behind
from keras_layers.losses._margin_values import Schedule
from keras_layers.losses._margins import (
    Margin,
    as_margin,
    check_classes,
    has_schedule,
    triple_of,
    with_margin,
)
from keras_layers.losses._reduction import reduce_rows
from tf_ops import cross_entropy, softmax_cross_entropy
from tf_ops.parts import (
    Softmax,
    TrueClasses,
    as_bool,
    as_float,
    as_int,
    as_positive,
    as_tensor,
    in_range,
    soft_cross_entropy,
    span_of,
    wide,
    with_dense_axis,
    with_shape,
)


def _flat_values(values: tf.RaggedTensor, like: tf.RaggedTensor) -> tf.Tensor:
    """Checked to be split into the same rows as `like`."""
    values = values.with_row_splits_dtype(like.row_splits.dtype)
    return tf.ragged.map_flat_values(lambda flat, _: tf.identity(flat), values, like).flat_values


def _without_schedule(name: str, value: Any, check: Any) -> Any:
    if isinstance(value, Schedule) or has_schedule(value):
        raise ValueError(
            f"A loss counts no steps, so `{name}` cannot follow a schedule. Use a head: "
            "`PartialFC(num_classes, sample_rate=1.0, ...)`."
        )
    return check(name, value)


class _RowLoss(keras.losses.Loss):
    """Keeps labels out of floats, and averages over the rows of all replicas that count."""

    ignore_index = Setting(as_int)
    hardest: Any = None
    _has_classes = True  # Whether `y_pred` has an axis of them, after those of the rows.

    def __init__(self, ignore_index: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.ignore_index = ignore_index

    def _rows(self, y_true: Any, y_pred: Any, mask: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """Each row's loss, and whether it counts."""
        raise NotImplementedError

    def _added_losses(self) -> list[tf.Tensor]:
        return []

    def _ids(self, y_true: Any, scores: tf.Tensor, mask: Any) -> tuple[tf.Tensor, tf.Tensor]:
        rows = rows_of(scores)
        ids, ignored = one_per_row(y_true, rows), tf.constant(self.ignore_index, tf.int64)
        if mask is not None:
            ids = tf.where(per_row("mask", mask, rows, tf.bool), ids, ignored)
        return ids, tf.not_equal(ids, ignored)

    def call(self, y_true: Any, y_pred: Any) -> tf.Tensor:
        return self._rows(y_true, y_pred, _compat.mask_of(y_pred))[0]

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        if self._has_classes and isinstance(y_pred, tf.RaggedTensor):
            # `tf.ragged.constant` makes the axis of classes ragged too.
            y_true, y_pred = (
                with_dense_axis(x, y_pred.shape.rank - 1) if isinstance(x, tf.RaggedTensor) else x
                for x in (y_true, y_pred)
            )
        if isinstance(y_pred, tf.RaggedTensor):
            return self._on_ragged(y_true, y_pred, sample_weight)
        losses, counted = self._rows(y_true, y_pred, _compat.mask_of(y_pred))
        if sample_weight is not None:
            sample_weight = per_row("sample_weight", sample_weight, counted, losses.dtype)
        added = [tf.cast(tf.reduce_sum(x), losses.dtype) for x in self._added_losses()]
        loss = reduce_rows(losses, counted, sample_weight, self.reduction, self.hardest)
        return loss + tf.add_n(added) / replicas.count() if added else loss

    def _on_ragged(self, y_true: Any, y_pred: tf.RaggedTensor, weights: Any) -> Any:
        if not isinstance(y_true, tf.RaggedTensor):
            raise ValueError(f"`y_true` must be ragged like `y_pred`, got {type(y_true).__name__}.")
        if isinstance(weights, tf.RaggedTensor):
            weights = _flat_values(weights, like=y_pred)
        elif weights is not None:
            weights = per_row("sample_weight", weights, y_pred.row_lengths(), tf.float64)
            for rows in y_pred.nested_value_rowids():
                weights = tf.gather(weights, rows)
        losses = self(_flat_values(y_true, like=y_pred), y_pred.flat_values, weights)
        return y_pred.with_flat_values(losses) if losses.shape.rank else losses

    def get_config(self) -> dict[str, Any]:
        own = {name: serialized(value) for name, value in settings_of(self).items()}
        return {**super().get_config(), **own}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return cls(**{name: deserialized(value) for name, value in config.items()})


@keras.saving.register_keras_serializable("manyclass")
@passes_arguments_to(keras.losses.Loss)
class CrossEntropy(_RowLoss):
    """Cross entropy, in place of Keras' sparse and categorical ones.

    Args:
        from_logits: Whether the model gives logits. Behind a Keras softmax they are found anyway.
        soft_label: Whether the labels are rows `[..., C]` and not ids `[...]` or `[..., 1]`.
        ignore_index: A label that costs nothing and counts in no mean.
        label_smoothing: The share of each label that is spread evenly over all classes.
        hardest: If set, only this share of the rows counts: those of the largest weighted loss.
        axis: That of the classes. Ids lack it, or have it with size 1.
        **kwargs: Keras' `name`, `reduction` and `dtype`.

    >>> round(float(CrossEntropy(from_logits=True)([0, -100], tf.zeros([2, 4]))), 4)
    1.3863
    """

    from_logits, soft_label = Setting(as_bool), Setting(as_bool)
    label_smoothing = Setting(as_float, 0, 1)
    hardest = Setting(optional(as_float), 1e-9, 1)
    axis = Setting(as_int)

    def __init__(
        self,
        *,
        from_logits: bool = False,
        soft_label: bool = False,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        hardest: float | None = None,
        axis: int = -1,
        **kwargs: Any,
    ) -> None:
        super().__init__(ignore_index, **kwargs)
        self.from_logits, self.soft_label = from_logits, soft_label
        self.label_smoothing, self.hardest, self.axis = label_smoothing, hardest, axis

    def _with_classes_last(self, y_true: Any, y_pred: Any) -> tuple[Any, Any]:
        rank = len(y_pred.shape) if hasattr(y_pred, "shape") else np.ndim(y_pred)
        axis = as_int("axis", self.axis, -rank, rank - 1) % rank
        if axis == rank - 1:
            return y_true, y_pred
        order = [*range(axis), *range(axis + 1, rank), axis]
        y_true = tf.convert_to_tensor(y_true) if self.soft_label else as_labels(y_true)
        y_true = tf.transpose(y_true, order) if y_true.shape.rank == rank else y_true
        return y_true, tf.transpose(as_tensor("y_pred", y_pred), order)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        if isinstance(y_pred, tf.RaggedTensor) and self.axis != -1:
            raise ValueError(f"A ragged `y_pred` needs `axis=-1`, got {self.axis}.")
        return super().__call__(y_true, y_pred, sample_weight)

    def _rows(self, y_true: Any, y_pred: Any, mask: Any) -> tuple[tf.Tensor, tf.Tensor]:
        if self.axis != -1:
            y_true, y_pred = self._with_classes_last(y_true, y_pred)
        logits = y_pred if self.from_logits else _compat.logits_behind(y_pred)
        scores = as_tensor("y_pred", y_pred if logits is None else logits)
        smoothing = self.label_smoothing
        if self.soft_label:
            counted = per_row("mask", True if mask is None else mask, rows_of(scores), tf.bool)
            if mask is not None:
                scores = tf.where(counted[..., None], scores, tf.ones([], scores.dtype))
            losses = soft_cross_entropy(scores, y_true, smoothing, logits is not None)
            return losses[..., 0], counted
        ids, counted = self._ids(y_true, scores, mask)
        if logits is not None:
            return softmax_cross_entropy(
                scores, ids, ignore_index=self.ignore_index, label_smoothing=smoothing
            ), counted
        losses = cross_entropy(scores, ids, ignore_index=self.ignore_index)
        if smoothing:
            kept = counted & ~tf.math.is_nan(losses)
            scores = tf.where(kept[..., None], scores, tf.ones([], scores.dtype))
            spread = soft_cross_entropy(scores, tf.zeros_like(scores), smoothing, False)
            losses = (1 - smoothing) * losses + spread[..., 0]
        return losses, counted


@keras.saving.register_keras_serializable("manyclass")
@passes_arguments_to(keras.losses.Loss)
class MarginCrossEntropy(_RowLoss):
    """Margin softmax for a model that gives cosines, such as one that ends in `CosineDense`.

    Args:
        margin: `"arcface"`, `"cosface"`, the three margins of `margin_cross_entropy`, None, or a
            `Margin` without weights or schedules. It gets `norms` from a final `CosineDense`.
        scale: Multiplies every cosine.
        ignore_index: A label that costs nothing and counts in no mean.
        **kwargs: Keras' `name`, `reduction` and `dtype`.

    >>> round(float(MarginCrossEntropy(margin=None)([0], [[0.5, 0.5]])), 4)
    0.6931
    """

    margin, scale = Setting(_without_schedule, as_margin), Setting(_without_schedule, as_positive)

    def __init__(
        self,
        *,
        margin: Any = "arcface",
        scale: float = 64.0,
        ignore_index: int = -100,
        **kwargs: Any,
    ) -> None:
        super().__init__(ignore_index, **kwargs)
        self.margin, self.scale = margin, scale

    def _rows(self, y_true: Any, y_pred: Any, mask: Any) -> tuple[tf.Tensor, tf.Tensor]:
        cosines = as_tensor("y_pred", y_pred)
        ids, counted = self._ids(y_true, cosines, mask)
        softmax = Softmax(self.ignore_index, self.scale, margins=triple_of(self.margin))
        if softmax.margins:
            return softmax.losses(cosines, ids).loss, counted
        check_classes(self.margin, cosines.shape[-1])
        classes, norms = tf.shape(cosines, tf.int64)[-1], norms_behind(y_pred)
        stats = softmax.stats(cosines, ids, span_of(0, classes, classes))
        stats, ids = tf.reshape(stats, [-1, stats.shape[-1]]), tf.reshape(ids, [-1])
        usable = tf.reshape(counted, [-1]) & in_range(ids, classes)
        norms = None if norms is None else tf.reshape(norms, [-1])
        stats = with_margin(self.margin, stats, ids, norms, usable, _compat.is_in_fit())
        if self.margin.weights:
            raise ValueError(
                "No model trains or saves the weights of a loss, so this `margin` needs a head: "
                "`PartialFC(num_classes, sample_rate=1.0, margin=...)`."
            )
        losses = softmax.finish(stats[None], ids, classes).loss
        return tf.reshape(losses, tf.shape(counted)), counted

    def _added_losses(self) -> list[tf.Tensor]:
        return self.margin.losses if isinstance(self.margin, Margin) else []


@keras.saving.register_keras_serializable("manyclass")
@passes_arguments_to(keras.losses.Loss)
class HeadLoss(_RowLoss):
    """Averages a head's output, a loss per row, in a plain functional model.

    `y_true` is the labels, which say what rows count.

    Args:
        ignore_index: The head's `ignore_index`.
        **kwargs: Keras' `name`, `reduction` and `dtype`.

    >>> float(HeadLoss()([7, -100, 2], [1.0, 0.0, 2.0]))
    1.5
    """

    _has_classes = False

    def __init__(self, *, ignore_index: int = -100, **kwargs: Any) -> None:
        super().__init__(ignore_index, **kwargs)

    def _rows(self, y_true: Any, y_pred: Any, mask: Any) -> tuple[tf.Tensor, tf.Tensor]:
        losses, labels = as_tensor("y_pred", y_pred), as_targets(y_true)["labels"]
        losses = tf.cast(losses, wide(losses.dtype))
        rows = losses
        if not isinstance(labels, tf.Tensor):
            rows = tf.reshape(losses, [-1])
            counted = TrueClasses.of(
                labels, labels.shape[-1], self.ignore_index, tf.size(rows)
            ).counted
        elif labels.shape.rank > losses.shape.rank:
            counted = tf.reduce_any(tf.not_equal(labels, self.ignore_index), -1)
        else:
            counted = tf.not_equal(labels, self.ignore_index)
        counted = with_shape("y_true", counted, rows, "the labels for each row of the head's loss")
        counted = tf.reshape(counted, tf.shape(losses))
        if mask is not None:
            counted &= per_row("mask", mask, losses, tf.bool)
        return losses, counted
