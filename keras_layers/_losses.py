"""Losses for `model.compile`."""

from typing import Any

import keras
import tensorflow as tf

from keras_layers import _internals
from keras_layers._labels import as_labels, one_per_row, per_row, row_marks
from keras_layers._margins import margin_config, margin_triple
from keras_layers._reduction import reduce_rows
from tf_ops import cross_entropy, margin_cross_entropy, softmax_cross_entropy
from tf_ops._arguments import as_float, as_int, as_positive, as_tensor, wide, with_shape
from tf_ops._cross_entropy import soft_cross_entropy, with_dense_axis
from tf_ops._true_classes import TrueClasses


def _flat_values(values: tf.RaggedTensor, like: tf.RaggedTensor) -> tf.Tensor:
    """Checked to be split into the same rows as `like`."""
    values = values.with_row_splits_dtype(like.row_splits.dtype)
    return tf.ragged.map_flat_values(lambda flat, _: tf.identity(flat), values, like).flat_values


class _RowLoss(keras.losses.Loss):
    """Keeps labels out of floats, and averages over the rows of all replicas that count."""

    hardest: float | None = None
    _has_classes = True  # Whether `y_pred` has an axis of them, after those of the rows.

    def __init__(self, ignore_index: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.ignore_index = as_int("ignore_index", ignore_index)

    def _rows(self, y_true: Any, y_pred: Any, mask: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """Each row's loss, and whether it counts."""
        raise NotImplementedError

    def _ids(self, y_true: Any, scores: tf.Tensor, mask: Any) -> tuple[tf.Tensor, tf.Tensor]:
        marks = row_marks(scores)
        ids, ignored = one_per_row(y_true, marks), tf.constant(self.ignore_index, tf.int64)
        if mask is not None:
            ids = tf.where(per_row("mask", mask, marks, tf.bool), ids, ignored)
        return ids, tf.not_equal(ids, ignored)

    def call(self, y_true: Any, y_pred: Any) -> tf.Tensor:
        return self._rows(y_true, y_pred, _internals.mask_of(y_pred))[0]

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        if self._has_classes and isinstance(y_pred, tf.RaggedTensor):
            # `tf.ragged.constant` makes the axis of classes ragged too.
            y_true, y_pred = (
                with_dense_axis(x, y_pred.shape.rank - 1) if isinstance(x, tf.RaggedTensor) else x
                for x in (y_true, y_pred)
            )
        if isinstance(y_pred, tf.RaggedTensor):
            return self._on_ragged(y_true, y_pred, sample_weight)
        losses, counted = self._rows(y_true, y_pred, _internals.mask_of(y_pred))
        if sample_weight is not None:
            sample_weight = per_row("sample_weight", sample_weight, counted, losses.dtype)
        return reduce_rows(losses, counted, sample_weight, self.reduction, self.hardest)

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
        return {**super().get_config(), "ignore_index": self.ignore_index}


@keras.saving.register_keras_serializable("manyclass")
class CrossEntropy(_RowLoss):
    """Cross entropy, in place of Keras' sparse and categorical ones.

    Args:
        from_logits: Whether the model gives logits. Behind a Keras softmax they are found anyway.
        soft_label: Whether the labels are rows `[..., C]` and not ids `[...]` or `[..., 1]`.
        ignore_index: A label that costs nothing and counts in no mean.
        label_smoothing: The share of each label that is spread evenly over all classes.
        hardest: If set, only this share of the rows counts: those of the largest weighted loss.
        **kwargs: Keras' `name`, `reduction` and `dtype`.

    >>> round(float(CrossEntropy(from_logits=True)([0, -100], tf.zeros([2, 4]))), 4)
    1.3863
    """

    def __init__(
        self,
        *,
        from_logits: bool = False,
        soft_label: bool = False,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        hardest: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(ignore_index, **kwargs)
        self.from_logits, self.soft_label = bool(from_logits), bool(soft_label)
        self.label_smoothing = as_float("label_smoothing", label_smoothing, 0, 1)
        self.hardest = None if hardest is None else as_float("hardest", hardest, 1e-9, 1)

    def _rows(self, y_true: Any, y_pred: Any, mask: Any) -> tuple[tf.Tensor, tf.Tensor]:
        logits = y_pred if self.from_logits else _internals.logits_behind(y_pred)
        scores = as_tensor("y_pred", y_pred if logits is None else logits)
        smoothing = self.label_smoothing
        if self.soft_label:
            counted = per_row("mask", True if mask is None else mask, row_marks(scores), tf.bool)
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

    def get_config(self) -> dict[str, Any]:
        names = ("from_logits", "soft_label", "label_smoothing", "hardest")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


@keras.saving.register_keras_serializable("manyclass")
class MarginCrossEntropy(_RowLoss):
    """Margin softmax for a model that gives cosines, such as one that ends in `CosineDense`.

    Args:
        margin: `"arcface"`, `"cosface"`, the three margins of `margin_cross_entropy`, or None.
        scale: Multiplies every cosine.
        ignore_index: A label that costs nothing and counts in no mean.
        **kwargs: Keras' `name`, `reduction` and `dtype`.

    >>> round(float(MarginCrossEntropy(margin=None)([0], [[0.5, 0.5]])), 4)
    0.6931
    """

    def __init__(
        self,
        *,
        margin: Any = "arcface",
        scale: float = 64.0,
        ignore_index: int = -100,
        **kwargs: Any,
    ) -> None:
        super().__init__(ignore_index, **kwargs)
        self._margins = margin_triple(margin)
        self.margin, self.scale = margin_config(margin), as_positive("scale", scale)

    def _rows(self, y_true: Any, y_pred: Any, mask: Any) -> tuple[tf.Tensor, tf.Tensor]:
        cosines = as_tensor("y_pred", y_pred)
        ids, counted = self._ids(y_true, cosines, mask)
        margins = dict(zip(("margin1", "margin2", "margin3"), self._margins, strict=True))
        return margin_cross_entropy(
            cosines, ids, **margins, scale=self.scale, ignore_index=self.ignore_index
        ), counted

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "margin": self.margin, "scale": self.scale}


@keras.saving.register_keras_serializable("manyclass")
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
        losses, labels = as_tensor("y_pred", y_pred), as_labels(y_true)
        losses = tf.cast(losses, wide(losses.dtype))
        rows = losses
        if not isinstance(labels, tf.Tensor):
            rows = tf.reshape(losses, [-1])
            counted = TrueClasses.of(labels, labels.shape[-1], self.ignore_index).counted
        elif labels.shape.rank > losses.shape.rank:
            counted = tf.reduce_any(tf.not_equal(labels, self.ignore_index), -1)
        else:
            counted = tf.not_equal(labels, self.ignore_index)
        counted = with_shape("y_true", counted, rows, "the labels for each row of the head's loss")
        counted = tf.reshape(counted, tf.shape(losses))
        if mask is not None:
            counted &= per_row("mask", mask, losses, tf.bool)
        return losses, counted
