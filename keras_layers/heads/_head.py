"""The base of all heads: from embeddings and labels, in any form, to a loss for each row."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_layers import _compat, tables
from keras_layers._types import Initializer, Labels, Nested, Shape, Targets
from keras_layers.heads import _negatives, _plain_models, _ranks, _seeds
from keras_layers.heads._batch import Batch, Losses
from keras_layers.heads._requests import Request, listener_of, measured
from keras_layers.heads._softmax import Sample, softmax_losses
from keras_layers.heads._tables import ClassTables, as_list, build_for, class_weights, tied_layer
from keras_layers.inputs import (
    as_targets,
    one_per_row,
    other_classes,
    overrides,
    per_row,
    weighted_labels,
)
from keras_layers.losses import Margin
from tf_ops import parts


class Head(ClassTables):
    """The base class of all heads. A head owns a vector for each class, and gives a loss.

    `head([embeddings, labels])` returns a loss for each row. A class's score is
    `dot(embedding, table[c]) + bias[c]`. A head samples classes only with `training=True`.
    Otherwise its loss is the cross entropy of the scores of all classes, computed in bounded
    memory.

    To write your own head, subclass `Head` and define two methods. `negatives` chooses the classes
    that a training step scores. `sampled_loss` turns those scores into a loss. The base class
    supplies row updates, sharding, XLA, saving, the metrics and `top_k`. See docs/extending.md,
    which also lists the methods that each built-in head lets you override.

    Args:
        num_classes: The number of classes, `C`.
        use_bias: Whether each class has a bias.
        sharded: Whether to split the tables, the bias and their optimizer slots over the replicas.
            See docs/distribution.md.
        storage: `"bfloat16"` keeps the tables and their optimizer slots in 16 bits. Updates are
            then rounded stochastically. See docs/tables.md.
        on_host: Whether the tables, the bias and their optimizer slots stay in the host's memory
            when the model is on GPUs.
        ignore_index: A row with this label has a loss of 0, and is left out of every mean.
        seed: An integer that fixes the initial table and the sequence of draws.
        table_initializer: A Keras initializer. The default is `RandomNormal(0, 0.01)`. Constants,
            `RandomNormal`, `RandomUniform`, `TruncatedNormal` and the Glorot, He and LeCun families
            fill each shard in place. Any other initializer briefly makes a whole table in the
            host's memory.
        embedding_dim: The width `D`. If you give it, the constructor builds the weights. `NCE` also
            takes a list, with a width for each input.
        tie_to: A `keras.layers.Embedding` with `C` rows, whose variable becomes the head's table.
            The layer must belong to the same model.

            - The head follows the layer's `sharded`, `storage` and `on_host`.
            - The layer's `trainable` freezes the table. The head's `trainable` freezes only the
              bias.
            - Tying rules out `sub_centers`, LoRA and quantization.
            - If the layer has `on_host` and the model is on GPUs, training must sample the classes.
            - A `ReversibleEmbedding` also supplies its soft cap, which `NCE` and `PartialFC`
              refuse. If that layer has a separate output table, the head uses the output table.
              Keras stores that table transposed, so each step copies it.
        **kwargs: The arguments of `keras.Layer`, such as `name` and `dtype`.

    Attributes:
        bias (Table | None): The bias of each class, `[C]`. It is None if the head has no bias.

    Raises:
        ValueError: If an argument is out of range, or `tie_to` does not fit the head.

    Examples:
        >>> import keras_layers, tensorflow as tf
        >>> class Hinge(keras_layers.Head):
        ...     def negatives(self, labels, seed):
        ...         return tf.random.stateless_uniform([8], seed, 0, self.num_classes, tf.int64)
        ...
        ...     def sampled_loss(self, true_scores, negative_scores, labels, negatives):
        ...         return tf.reduce_mean(tf.nn.relu(1 + negative_scores - true_scores[:, None]), 1)
        >>> head = Hinge(1000, table_initializer="zeros")
        >>> head([tf.ones([2, 16]), [3, -100]], training=True).numpy()
        array([1., 0.], dtype=float32)
    """

    _takes_negatives = False

    def __init__(
        self,
        num_classes: int,
        *,
        use_bias: bool = True,
        sharded: bool = False,
        storage: str | None = None,
        on_host: bool = False,
        ignore_index: int = -100,
        seed: int | None = None,
        table_initializer: Initializer | None = None,
        embedding_dim: int | Sequence[int] | None = None,
        tie_to: keras.layers.Embedding | None = None,
        **kwargs: Any,
    ) -> None:
        self.num_classes, self.use_bias, self.sharded = num_classes, use_bias, sharded
        self.storage, self.ignore_index, self.seed = storage, ignore_index, seed
        self.table_initializer, self.embedding_dim = table_initializer, embedding_dim
        self.on_host = on_host
        super().__init__(tie_to, **kwargs)
        self.supports_masking = True

    def negatives(self, labels: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        """Chooses the wrong classes that a training step scores. A subclass defines this method.

        Args:
            labels: The int64 labels of all replicas, `[B]`. An ignored or masked row has -1. A row
                with several labels has the label with the largest weight.
            seed: Two int64 numbers, for TensorFlow's stateless random ops or for
                `NoiseDistribution.sample`. They change at each step, and are saved with the head.

        Returns:
            Class ids `[K]` that all rows share, or `[B, K]` with ids for each row.

        Raises:
            NotImplementedError: If the subclass does not define this method.

        Examples:
            >>> import keras_layers, tensorflow as tf
            >>> class NextClasses(keras_layers.Head):
            ...     def negatives(self, labels, seed):
            ...         return (labels[:, None] + [1, 2]) % self.num_classes
            >>> NextClasses(10).negatives(tf.constant([3, 9]), seed=None).numpy().tolist()
            [[4, 5], [0, 1]]
        """
        raise NotImplementedError(f"{type(self).__name__} must define `negatives`.")

    def sampled_loss(
        self,
        true_scores: tf.Tensor,
        negative_scores: tf.Tensor,
        labels: tf.Tensor,
        negatives: tf.Tensor,
    ) -> tf.Tensor:
        """Turns the scores of a training step into losses. A subclass defines this method.

        Args:
            true_scores: The score of each row's label, `[B]`. The scores are float32 under a mixed
                policy too.
            negative_scores: The scores of the negatives, `[B, K]`.
            labels: This replica's labels, `[B]`. An ignored row has some valid class here.
            negatives: The ids `[K]` that the method `negatives` returned. If it returned `[B, K]`,
                these are this replica's rows.

        Returns:
            The loss of each row, `[B]`. The head discards the loss of an ignored row.

        Raises:
            NotImplementedError: If the subclass does not define this method.

        Examples:
            >>> import keras_layers, tensorflow as tf
            >>> class Gap(keras_layers.Head):
            ...     def sampled_loss(self, true_scores, negative_scores, labels, negatives):
            ...         return tf.reduce_max(negative_scores, 1) - true_scores
            >>> Gap(10).sampled_loss([1.0], [[0.5, 3.0]], labels=[7], negatives=[2, 4]).numpy()
            array([2.], dtype=float32)
        """
        raise NotImplementedError(f"{type(self).__name__} must define `sampled_loss`.")

    def __call__(self, inputs: Sequence[Nested], *args: Any, **kwargs: Any) -> tf.Tensor:
        if not isinstance(inputs, list | tuple) or len(inputs) not in (2, 3):
            raise ValueError(
                "A head takes `[embeddings, labels]` or `[embeddings, labels, weights]`, "
                f"got {keras.tree.map_structure(type, inputs)}."
            )
        embeddings, labels, *weights = inputs
        weights = [w for w in weights if w is not None]
        targets = as_targets(labels)
        labels = targets if len(targets) > 1 else targets["labels"]
        if not keras.backend.is_keras_tensor(targets["labels"]):
            given = self._as_tensors(embeddings)
            embeddings = given if len(given) > 1 else given[0]
            weights = [tf.convert_to_tensor(w, dtype_hint=self._loss_dtype) for w in weights]
        build_for(self, embeddings)
        call = functools.partial(super().__call__, [embeddings, labels, *weights], *args, **kwargs)
        return _plain_models.with_metrics(self, call)

    def call(
        self, inputs: Sequence[Nested], training: bool | None = None, mask: Nested = None
    ) -> tf.Tensor:
        """Computes each row's loss. It runs when you write `head([embeddings, labels])`.

        A subclass may override this method, and change the losses that `super().call` returns.

        Args:
            inputs: `[embeddings, labels]` or `[embeddings, labels, weights]`.

                - `embeddings` is `[..., D]`.
                - `labels` holds class ids, `[...]` or `[..., 1]`. Ragged labels `[B, None]` give
                  each row several true classes, each of weight 1. `labels` may also be a dict of
                  `"labels"` and any of `"label_weights"`, `"negatives"` and `"exclude"`. See
                  docs/conventions.md.
                - `weights` multiplies the losses. It has a number for each row, or for each example
                  of a batch of sequences.
            training: Whether to compute the training loss, which samples classes.
            mask: The Keras mask of the embeddings, which Keras passes by itself. A masked row is
                ignored.

        Returns:
            The loss of each row, `[...]`.

        Raises:
            ValueError: If a shape or a type is wrong, or the head does not take `"negatives"`.
            tf.errors.InvalidArgumentError: If a label is out of range. On a GPU or under XLA, that
                row gets a loss of NaN instead.
        """
        _, request, receive = listener_of(self)
        training = _compat.called_for_training() if training is None else bool(training)
        if training:
            tables.warn_of_whole_tables(_compat.outermost_layer())
        batch, rows = self._batch(inputs, mask, request, training)
        found = self._losses_of(batch)
        receive(found)
        if found.is_global:  # The model takes the mean from `found`, not from this result.
            return found.loss
        loss = found.loss * batch.true.weights if len(inputs) == 3 else found.loss
        return tf.reshape(loss, tf.shape(rows))

    def _batch(
        self, inputs: Sequence[Nested], mask: Nested, request: Request, training: bool
    ) -> tuple[Batch, tf.Tensor]:
        """Returns the flattened batch, and a tensor that has the embeddings' leading shape."""
        embeddings, labels, weights = (*inputs, request.weights)[:3]
        (flat, rows), targets = self._flat_inputs(embeddings), as_targets(labels)
        classes = self.num_classes, self.ignore_index
        if "label_weights" in targets:
            true = weighted_labels(targets, rows, *classes, self._loss_dtype)
        else:
            true = self._true_classes(targets["labels"], rows)

        if mask is None:  # A subclass's `call` may not pass it on.
            mask = [keras.tree.map_structure(_compat.mask_of, embeddings)]
        if (mask := self.compute_mask(inputs, mask)) is not None:
            true = true.masked(tf.reshape(per_row("mask", mask, rows, tf.bool), [-1]))
        if weights is not None:
            weights = tf.reshape(per_row("sample_weight", weights, rows, self._loss_dtype), [-1])
            weights = tf.where(true.counted, weights, tf.zeros_like(weights))
            true = dataclasses.replace(true, weights=weights)
        elif mask is None and rows.shape.rank > 1:
            self._warn_if_mask_is_lost(request.lookups or [tied_layer(self)])

        if "negatives" in targets and not self._takes_negatives:
            name = type(self).__name__
            raise ValueError(f'"negatives" are for heads that sample, not for {name}.')
        lists = {}
        for key, needed in [("exclude", request.depth is not None), ("negatives", training)]:
            if key in targets and needed:
                lines = other_classes(key, targets[key], rows, *classes).masked(true.counted)
                is_label = true.contains(lines.line_rows, lines.ids[:, 0], self.num_classes)
                lists[key] = lines.without(is_label)
        sampled = training or request.sampled
        batch = Batch(
            flat, true, sampled, training, request.depth, request.for_mean, request.fused_update
        )
        exclude, negatives = lists.get("exclude"), lists.get("negatives")
        return dataclasses.replace(batch, exclude=exclude, negatives=negatives), rows

    def _true_classes(self, labels: Labels, rows: tf.Tensor) -> parts.TrueClasses:
        classes = self.num_classes, self.ignore_index
        if isinstance(labels, tf.RaggedTensor):
            targets = {"labels": labels, "label_weights": tf.ones_like(labels)}
            return weighted_labels(targets, rows, *classes, self._loss_dtype)
        advice = ' For several labels in a row, pass ragged labels, or a dict with "label_weights".'
        return parts.TrueClasses.of(tf.reshape(one_per_row(labels, rows, advice), [-1]), *classes)

    def _warn_if_mask_is_lost(self, lookups: Sequence[keras.Layer]) -> None:
        masking = [
            x
            for x in lookups
            if getattr(x, "mask_zero", False) and not getattr(x, "combiner", None)
        ]
        if masking and self.ignore_index != 0:
            warnings.warn(
                f"The layer '{masking[0].name}' masks id 0, but a later layer destroys the mask "
                "information, so the head will not see the mask and counts padding. Give the head "
                f"`ignore_index=0`, or pad the labels with {self.ignore_index}.",
                stacklevel=2,
            )

    def _losses_of(self, batch: Batch) -> Losses:
        if not batch.sampled:
            return self._softmax(batch, parts.Softmax(self.ignore_index))
        found = self._sampled_losses(batch, _seeds.current_seed(self.seed_and_step))
        if batch.training:
            _seeds.advance(self.seed_and_step, found.loss)
        return found

    def _check_exact_training(self, batch: Batch) -> None:
        """TensorFlow would add a tied table's two gradients on the GPU, and one is table-sized."""
        on_host = tied_layer(self) is not None and tables.store_of(self.table).on_host
        if on_host and batch.training and self.table.trainable:
            raise ValueError(
                f"'{self.name}' trains on all classes of a tied table with `on_host=True`. That "
                "would put a gradient of the table's size on the GPU. Sample the classes, or give "
                "the head a table of its own."
            )

    def _softmax(
        self,
        batch: Batch,
        softmax: parts.Softmax,
        sample: Sample | None = None,
        margin: Margin | None = None,
    ) -> Losses:
        if sample is None:
            self._check_exact_training(batch)
        batch, shards = batch.without_padding(), self._shards
        scores_of: Callable[[list[tf.Tensor]], parts.Scores] = self._scores
        if shards.interleaved and sample:  # Each replica samples from one range of the classes.
            shards, scores_of = dataclasses.replace(shards, interleaved=False), self._range_scores
        batch = dataclasses.replace(batch, in_order=not shards.interleaved)
        found = softmax_losses(batch, scores_of, shards, softmax, sample, margin)
        if batch.ranks_plainly or sample:
            return found
        rank = _ranks.among_all(batch, self._scores(batch.inputs), class_weights(self))
        return found._replace(rank=rank)

    def _sampled_losses(self, batch: Batch, seed: tf.Tensor) -> Losses:
        known = _negatives.Known.of(batch, self.num_classes)
        scored = self._scored(batch, known, self.negatives(known.label_of_rows, seed))
        loss = parts.as_wide(self.sampled_loss(*scored.by_lines(batch.true)), self._loss_dtype)
        loss = parts.with_shape("sampled_loss", loss, scored.true_scores, "one loss for each row")
        return self._ranked(batch.true.total(loss), batch, scored)

    def _scored(
        self,
        batch: Batch,
        known: _negatives.Known,
        negatives: tf.Tensor,
        notes: parts.RowSource | None = None,
    ) -> _negatives.Scored:
        scores = self._scores(batch.without_padding().inputs)
        return _negatives.score(batch, known, negatives, scores, self._shards, notes)

    def _ranked(self, loss: tf.Tensor, batch: Batch, scored: _negatives.Scored) -> Losses:
        loss = _negatives.of_usable_rows(batch.true, self.num_classes, loss)
        return _negatives.ranked(loss, batch, scored, self.num_classes)

    def _add_state(self) -> None:
        self.seed_and_step = _seeds.add_seed_weight(self, self.seed)

    def _refuse_overrides(self, base: type, names: Sequence[str], user: str) -> None:
        """Raises if a subclass overrides one of the methods `names`, which `user` never calls."""
        for name in names:
            if overrides(self, base, name):
                raise TypeError(
                    f"{type(self).__name__} overrides `{name}`, but {user} never calls it. "
                    "For your own sampling or loss, subclass `Head` or override `call`."
                )

    def compute_mask(self, inputs: Nested, mask: Nested = None) -> tf.Tensor | None:
        masks = keras.tree.flatten(mask[0] if isinstance(mask, list | tuple) else mask)
        masks = [one for one in masks if one is not None]
        return functools.reduce(keras.ops.logical_and, masks) if masks else None

    def compute_output_spec(
        self, inputs: Nested, training: bool | None = None, mask: Nested = None
    ) -> keras.KerasTensor:
        return keras.KerasTensor(as_list(inputs[0])[0].shape[:-1], self._loss_dtype.name)

    def compute_output_shape(self, input_shape: Nested) -> Shape:
        shapes = input_shape[0]
        return tuple((shapes[0] if isinstance(shapes[0], list | tuple) else shapes)[:-1])


def losses_for_model(
    head: Head, embeddings: Nested, labels: Targets, request: Request, training: bool
) -> Losses:
    """Calls the head for a model that takes the mean loss. It respects a subclass's overrides."""
    inputs = [embeddings, labels]
    changed = overrides(head, Head, "call") or overrides(head, Head, "__call__")
    changed = changed or head.activity_regularizer is not None
    request = dataclasses.replace(request, for_mean=not changed)
    with _compat.without_autocast():
        output, found = measured(head, request, lambda: head(inputs, training=training))
    if found is None:
        found = Losses(output, None, None, head._batch(inputs, None, request, training)[0].true)
    if not changed:
        return found
    loss = tf.reshape(parts.as_wide(output, head._loss_dtype), [-1])
    loss = parts.with_shape("call", loss, found.true.counted, "one loss for each row")
    return found._replace(loss=loss)
