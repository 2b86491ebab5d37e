"""What all heads share: their weights, the form of their inputs, and the exact loss."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_layers import _internals, _serving
from keras_layers._embedding_rows import has_plain_table
from keras_layers._labels import as_labels, one_per_row, per_row, row_marks
from keras_layers._seeds import checked_seed
from keras_layers._table import ClassTable
from tf_ops._arguments import as_int, as_tensor, wide, with_shape
from tf_ops._fused_softmax import linear_losses
from tf_ops._gather_rows import Table
from tf_ops._scores import Scores, rows_or_zeros
from tf_ops._softmax import Softmax
from tf_ops._true_classes import TrueClasses


class Losses(NamedTuple):
    """What a head finds for flat rows."""

    loss: tf.Tensor  # For each row.
    plain_loss: tf.Tensor  # For each line of `true`: the cross entropy of the scores.
    ahead: tf.Tensor  # For each line of `true`: how many classes outscore it.
    true: TrueClasses  # With one id to a line.


class Outcome(NamedTuple):
    """What a head finds for a batch. The first three have the leading shape of the embeddings."""

    loss: tf.Tensor  # Not yet weighted.
    counted: tf.Tensor
    weights: tf.Tensor | None
    flat: Losses


def _as_list(embeddings: Any) -> list[Any]:
    several = isinstance(embeddings, list | tuple) and all(hasattr(x, "shape") for x in embeddings)
    return list(embeddings) if several and embeddings else [embeddings]


class Head(keras.Layer):
    """`[embeddings, labels]` or `[embeddings, labels, weights]` -> a loss for each row.

    A subclass gives `_losses_of`, and says in `_scores` how a class is scored.
    """

    _most_inputs = 1
    _sampling_skips_padding = False  # Whether the sampled loss needs no zeros in ignored rows.
    _scale = 1.0  # The public scores are this times `_scores`.
    _vectors: tuple[int, ...] = ()  # The table's axes between the class and the width.
    sharded = False

    def __init__(
        self,
        num_classes: int,
        use_bias: bool,
        *,
        ignore_index: int = -100,
        seed: int | None = None,
        table_initializer: Any = None,
        embedding_dim: Any = None,
        tie_to: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.supports_masking = True
        self.num_classes, self.use_bias = as_int("num_classes", num_classes, 1), bool(use_bias)
        self.ignore_index, self.seed = as_int("ignore_index", ignore_index), checked_seed(seed)
        self.table_initializer = keras.initializers.get(table_initializer)
        widths = [] if embedding_dim is None else np.ravel(embedding_dim).tolist()
        widths = [as_int("embedding_dim", width, 1) for width in widths]
        self.embedding_dim = tuple(widths) if np.ndim(embedding_dim) else (*widths, None)[0]
        self._tables: list[ClassTable] = []
        self.bias: ClassTable | None = None
        self._tie(tie_to)

    def _tie(self, layer: Any) -> None:
        """`layer` is an `Embedding`, None, or the name of one that a loading model will find."""
        if not isinstance(layer, keras.layers.Embedding | str | None):
            raise ValueError(f"`tie_to` must be a keras.layers.Embedding, got {layer!r}.")
        if isinstance(layer, keras.Layer) and layer.input_dim != self.num_classes:
            raise ValueError(
                f"`tie_to` must have `input_dim={self.num_classes}`, a row for each class, "
                f"got {layer.input_dim}."
            )
        _internals.hold_untracked(self, "_tied", layer)

    def _build_at_once(self) -> None:
        """Ends a subclass's constructor."""
        tied = self._tied()
        width = self.embedding_dim or getattr(tied, "output_dim", None)
        if width and not isinstance(tied, str):
            self.build([[(None, int(w)) for w in np.ravel(width)], (None,)])

    def build(self, input_shape: Any) -> None:
        """Takes the shapes of `[embeddings, labels]`, or the shape of the embeddings alone."""
        if self.built:
            return
        shapes = input_shape if np.isscalar(input_shape[-1]) else input_shape[0]
        widths = [s[-1] for s in (shapes if isinstance(shapes[0], list | tuple) else [shapes])]
        if not all(widths) or len(widths) > self._most_inputs:
            raise ValueError(
                f"{type(self).__name__} takes at most {self._most_inputs} `embeddings`, each with "
                f"a known last axis, got shapes {shapes}."
            )
        tied = self._tied()
        if isinstance(tied, str):
            raise ValueError(
                f"This head is tied to the layer '{tied}', so it loads only with a model in which "
                "that layer comes before it."
            )
        if tied is not None:
            if widths[0] != tied.output_dim:
                raise ValueError(
                    f"`embeddings` must have the width of `tie_to`, {tied.output_dim}, "
                    f"got {widths[0]}."
                )
            if not tied.built:
                tied.build(None)
        for index, width in list(enumerate(widths))[tied is not None :]:
            seed = None if self.seed is None else (self.seed + index) % 2**31
            initializer = self.table_initializer or keras.initializers.RandomNormal(0, 0.01, seed)
            name, shape = f"table_{index}".removesuffix("_0"), (*self._vectors, width)
            self._tables.append(self._class_table(name, shape, initializer))
            setattr(self, f"_{name}", self._tables[-1])  # TensorFlow's checkpoints skip lists.
        if self.use_bias:
            self.bias = self._class_table("bias", (), "zeros")
        self._add_state()
        for weight in self.weights:  # Keras freezes only those that `add_weight` made.
            weight.trainable &= self.trainable

    def get_build_config(self) -> dict[str, Any] | None:
        """A tied head builds once it has found its layer again, which the loading model sees to."""
        return super().get_build_config() if self._tied() is None else None

    def _class_table(self, name: str, row_shape: tuple[int, ...], initializer: Any) -> ClassTable:
        shape = (self.num_classes, *row_shape)
        return ClassTable(initializer, shape, self.variable_dtype, name, self.sharded)

    def _add_state(self) -> None:
        """Adds the weights that do not train."""

    def _build_for(self, embeddings: Any) -> None:
        """Builds, after finding the tied layer among those that led to symbolic `embeddings`."""
        name = self._tied()
        if isinstance(name, str):
            found = [
                layer
                for layer in _internals.layers_before(embeddings)
                if isinstance(layer, keras.layers.Embedding) and layer.name == name
            ]
            if len(found) == 1:
                self._tie(found[0])
        if not self.built:
            self.build([[tuple(x.shape) for x in _as_list(embeddings)], (None,)])

    @property
    def tables(self) -> list[keras.Variable]:
        """A table for each of the embeddings."""
        if not self.built:
            raise AttributeError("This head has no table yet: call it, or pass `embedding_dim`.")
        tied = self._tied()
        return [*([] if tied is None else [tied.embeddings]), *self._tables]

    @property
    def table(self) -> keras.Variable:
        """The `[C, D]` weight. Its `assign` takes pretrained rows."""
        return self.tables[0]

    def _as_tensors(self, embeddings: Any) -> list[tf.Tensor]:
        """Python's floats take the type of the loss; arrays and tensors keep their own."""
        return [
            as_tensor("embeddings", x if hasattr(x, "dtype") else tf.constant(x, self._loss_dtype))
            for x in _as_list(embeddings)
        ]

    def _flat_inputs(self, embeddings: Any) -> tuple[list[tf.Tensor], tf.Tensor]:
        """The embeddings as `[B, D]`, and marks in their leading shape."""
        inputs = self._as_tensors(embeddings)
        if any(not x.shape.rank for x in inputs):
            raise ValueError("`embeddings` must have shape [..., D], with a known rank.")
        self._build_for(inputs)
        if self._tied() is not None and not has_plain_table(self._tied()):
            raise ValueError(f"`tie_to` rules out LoRA and quantization, got {self._tied()}.")
        widths = [table.shape[-1] for table in self.tables]
        if len(inputs) != len(widths) or any(
            x.shape[-1] not in (width, None) for x, width in zip(inputs, widths, strict=True)
        ):
            raise ValueError(
                f"`embeddings` must have the widths {widths} of this head's tables, got shapes "
                f"{[tuple(x.shape) for x in inputs]}."
            )
        marks = row_marks(inputs[0])
        for x in inputs[1:]:
            marks |= with_shape("embeddings", row_marks(x), marks, "the same leading dimensions")
        rows = tf.size(marks)
        return [tf.reshape(x, [rows, w]) for x, w in zip(inputs, widths, strict=True)], marks

    def _true_classes(self, labels: Any, marks: tf.Tensor) -> TrueClasses:
        ids = tf.reshape(one_per_row(labels, marks), [-1])
        return TrueClasses.of(ids, self.num_classes, self.ignore_index)

    def _scores(self, inputs: list[tf.Tensor], reader: Callable[..., Any] = Table.of) -> Scores:
        tables = [reader(_internals.stored(table)) for table in self.tables]
        bias = None if self.bias is None else reader(_internals.stored(self.bias))
        return Scores([tf.cast(x, self.compute_dtype) for x in inputs], tables, bias)

    def _losses_of(
        self, inputs: list[tf.Tensor], true: TrueClasses, sampled: bool, training: bool
    ) -> Losses:
        raise NotImplementedError

    def _exact_losses(self, scores: Scores, true: TrueClasses, smoothing: float = 0.0) -> Losses:
        true = true.one_by_one()
        rows = linear_losses(
            scores.with_inputs([true.spread(x) for x in scores.inputs]),
            true.ids[:, 0],
            Softmax(self.ignore_index, smoothing=smoothing),
            None if true.weights is None else true.spread(true.weights),
        )
        return Losses(true.collect(rows.loss), rows.plain_loss, rows.ahead, true)

    def _outcome(
        self, embeddings: Any, labels: Any, weights: Any, mask: Any, sampled: bool, training: bool
    ) -> Outcome:
        inputs, marks = self._flat_inputs(embeddings)
        true = self._true_classes(labels, marks)
        for one in keras.tree.flatten(mask):
            if one is not None:
                true = true.masked(tf.reshape(per_row("mask", one, marks, tf.bool), [-1]))
        if not (sampled and self._sampling_skips_padding):
            # Whatever padding holds, NaN included, must reach no gradient.
            inputs = [rows_or_zeros(true.counted, x) for x in inputs]
        counted = tf.reshape(true.counted, tf.shape(marks))
        if weights is not None:
            weights = per_row("sample_weight", weights, marks, self._loss_dtype)
            weights = tf.where(counted, weights, tf.zeros_like(weights))
            true = dataclasses.replace(true, weights=tf.reshape(weights, [-1]))
        flat = self._losses_of(inputs, true, sampled, training)
        return Outcome(tf.reshape(flat.loss, tf.shape(marks)), counted, weights, flat)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(inputs, list | tuple) or len(inputs) not in (2, 3):
            raise ValueError(
                "A head takes `[embeddings, labels]` or `[embeddings, labels, weights]`, "
                f"got {keras.tree.map_structure(type, inputs)}."
            )
        embeddings, labels, *weights = inputs
        weights = [w for w in weights if w is not None]
        if not keras.backend.is_keras_tensor(labels):
            given = self._as_tensors(embeddings)
            embeddings, labels = given if len(given) > 1 else given[0], as_labels(labels)
            weights = [tf.convert_to_tensor(w, dtype_hint=self._loss_dtype) for w in weights]
        self._build_for(embeddings)
        return super().__call__([embeddings, labels, *weights], *args, **kwargs)

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> tf.Tensor:
        embeddings, labels, weights = (*inputs, None)[:3]
        mask = self.compute_mask(inputs, mask)
        outcome = self._outcome(embeddings, labels, weights, mask, bool(training), bool(training))
        return outcome.loss if outcome.weights is None else outcome.loss * outcome.weights

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        masks = keras.tree.flatten(mask[0] if isinstance(mask, list | tuple) else mask)
        masks = [one for one in masks if one is not None]
        return functools.reduce(keras.ops.logical_and, masks) if masks else None

    @property
    def _loss_dtype(self) -> tf.DType:
        return wide(tf.as_dtype(self.compute_dtype))

    def compute_output_spec(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        return keras.KerasTensor(_as_list(inputs[0])[0].shape[:-1], self._loss_dtype.name)

    def compute_output_shape(self, input_shape: Any) -> Any:
        shapes = input_shape[0]
        return tuple((shapes[0] if isinstance(shapes[0], list | tuple) else shapes)[:-1])

    def _served(self, embeddings: Any, serve: Callable[..., Any], width: int) -> Any:
        inputs, marks = self._flat_inputs(embeddings)
        scores = self._scores(inputs, _serving.StockTable.of)
        scores = dataclasses.replace(scores, best=lambda x: tf.reduce_max(x, -1))

        def unflattened(flat: tf.Tensor) -> tf.Tensor:
            shaped = tf.reshape(flat, tf.concat([tf.shape(marks), [width]], 0))
            return tf.ensure_shape(shaped, [*marks.shape, width])

        return tf.nest.map_structure(unflattened, serve(scores, self.table, self._scale))

    def logits(self, embeddings: Any) -> tf.Tensor:
        """The scores of all classes, `[..., C]`."""
        return self._served(embeddings, _serving.all_scores, self.num_classes)

    def top_k(self, embeddings: Any, k: int) -> tuple[tf.Tensor, tf.Tensor]:
        """The `k` best scores and their int64 ids, each `[..., k]`, in bounded memory."""
        k = as_int("k", k, 1, self.num_classes)
        return self._served(embeddings, functools.partial(_serving.best_scores, k=k), k)

    def get_config(self) -> dict[str, Any]:
        tied, initializer = self._tied(), self.table_initializer
        names = ("num_classes", "ignore_index", "seed", "embedding_dim")
        return {
            **super().get_config(),
            **{name: getattr(self, name) for name in names},
            "table_initializer": initializer and keras.initializers.serialize(initializer),
            "tie_to": getattr(tied, "name", tied),
        }
