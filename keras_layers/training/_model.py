"""A backbone and a head as one Keras model."""

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_layers import _compat, heads, optimizers, replicas, saving, tables
from keras_layers._types import (
    Config,
    Labels,
    Logs,
    Nested,
    Optimizer,
    Path,
    Store,
    Targets,
    TensorLike,
    Variable,
)
from keras_layers.inputs import overrides
from keras_layers.training import _callbacks, _derived, _input_specs, _steps
from keras_layers.training._metrics import Metrics, mean_loss
from tf_ops.parts import as_choice

_EVALUATIONS = ("exact", "sampled")


@dataclasses.dataclass
class _State:
    """Holds the model's state that Keras and TensorFlow must not track."""

    inputs: Nested = None  # As `_input_specs` describes them.
    metrics: Metrics = dataclasses.field(default_factory=Metrics)
    compile_arguments: Config = dataclasses.field(default_factory=dict)


@keras.saving.register_keras_serializable("manyclass")
class EmbeddingModel(keras.Model):
    """A `keras.Model` that trains a backbone through a head, and updates only the rows in use.

    `fit` and `evaluate` take the backbone's inputs and the head's labels. The loss is the head's
    mean loss plus the layers' regularizers. Calling the model, `predict` and `export` run only the
    backbone, and give embeddings. For scores or the best classes, use `scorer`.

    Args:
        backbone: Any Keras layer or model that gives embeddings.
        head: Any `Head`, such as `PartialFC`, `NCE`, `SampledSoftmax` or `LinearSoftmax`.
        **kwargs: The arguments of `keras.Model`, such as `name`.

    Raises:
        ValueError: If `backbone` is no Keras 3 layer, `head` is no `Head`, or the head is tied to a
            layer outside the backbone.

    Examples:
        >>> import keras, keras_layers, tensorflow as tf
        >>> model = keras_layers.EmbeddingModel(keras.layers.Dense(8), keras_layers.PartialFC(1000))
        >>> model.compile("adam")
        >>> sorted(model.fit(tf.ones([4, 3]), tf.range(4), verbose=0).history)
        ['accuracy', 'loss']
        >>> model.predict(tf.ones([4, 3]), verbose=0).shape
        (4, 8)
    """

    def __init__(self, backbone: keras.Layer, head: heads.Head, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        if any(kind.__module__.startswith("tf_keras.") for kind in type(backbone).__mro__):
            raise ValueError(
                "`backbone` is a Keras 2 layer, as `tf.keras` makes under TF_USE_LEGACY_KERAS=1, "
                "but manyclass needs Keras 3. Unset that variable, or build with `import keras`."
            )
        if not isinstance(backbone, keras.Layer) or not isinstance(head, heads.Head):
            raise ValueError(
                "`backbone` must be a Keras layer and `head` a keras_layers.Head, got "
                f"{type(backbone).__name__} and {type(head).__name__}."
            )
        self.backbone, self.head, self.supports_masking = backbone, head, True
        self._state = _State()
        _compat.set_saved(self, "head_optimizer", None)
        if isinstance(backbone, keras.Model) and _compat.graph_inputs(backbone) is not None:
            self._build_for(_compat.graph_inputs(backbone))

    def _build_for(self, inputs: Nested) -> None:
        if self._state.inputs is None:
            self._build_as(_input_specs.describe(inputs))

    def _build_as(self, described: Nested) -> None:
        with tf.init_scope(), _compat.scope_of_model(self):
            heads.build_for(self.head, self.backbone(_input_specs.symbolic(described)))
        if heads.tied_layer(self.head) is not None and self._tied_position() is None:
            raise ValueError(
                f"`tie_to` must be a layer of the backbone, got {heads.tied_layer(self.head)}."
            )
        self._state.inputs, self.built = described, True

    @property
    def evaluation(self) -> str:
        """The `evaluation` that `compile` got, `"exact"` or `"sampled"`. You can set it later.

        Raises:
            ValueError: If it is set to another value.

        Examples:
            >>> import keras, keras_layers
            >>> model = keras_layers.EmbeddingModel(keras.layers.Dense(8), keras_layers.NCE(100))
            >>> model.compile("adam", evaluation="sampled")
            >>> model.evaluation = "exact"
            >>> model.evaluation
            'exact'
        """
        return self._state.compile_arguments.get("evaluation", "exact")

    @evaluation.setter
    def evaluation(self, value: str) -> None:
        self._state.compile_arguments["evaluation"] = as_choice("evaluation", value, _EVALUATIONS)
        self.test_function = None

    def _tied_position(self) -> int | None:
        tied, layers = heads.tied_layer(self.head), tables.embedding_layers(self.backbone)
        return next((i for i, layer in enumerate(layers) if layer is tied), None)

    def build(self, input_shape: Nested) -> None:
        """Builds for float inputs of these shapes. A first call or `fit` builds for any type."""
        self._build_for(keras.tree.map_shape_structure(keras.KerasTensor, input_shape))

    def __call__(self, inputs: Nested, *args: Any, **kwargs: Any) -> Nested:
        self._build_for(inputs)
        return super().__call__(inputs, *args, **kwargs)

    def call(self, inputs: Nested, training: bool | None = None) -> Nested:
        return self.backbone(inputs)

    def compile(
        self,
        optimizer: Optimizer | str | None = "adam",
        *,
        head_optimizer: Optimizer | str | None = None,
        metrics: Nested = None,
        evaluation: str = "exact",
        **kwargs: Any,
    ) -> None:
        """Configures the model for training. The head supplies the loss.

        Args:
            optimizer: Any Keras optimizer, or its name. SGD, Adam, AdamW and Adagrad update only
                the used rows of the head's tables and of `Embedding` layers. Other optimizers
                update whole tables, and warn. `model.optimizer` is an instance of a subclass,
                which shares all its state with the optimizer that you passed.
            head_optimizer: A second optimizer for the head's tables and bias, a tied table
                included. Each optimizer clips its own gradients. A callback that changes the
                learning rate reaches only `optimizer`. `fit` warns of that, and logs
                `head_learning_rate`. `SwapEMAWeights` swaps the weights of each optimizer that has
                `use_ema`.
            metrics: A list with any of `"accuracy"`, `"perplexity"`, `"recall@K"`, `"precision@K"`,
                `"map@K"`, `"ndcg@K"` and `"mrr@K"`, where `K` is a number. The default is
                `["accuracy"]`. See docs/conventions.md for their definitions. The list may also
                hold a `keras.Metric` of your own, which is called with `(labels, embeddings)`.
                Keras' built-in metrics are refused, because they would take the embeddings for
                scores.
            evaluation: `"exact"` evaluates over all classes. `"sampled"` evaluates over a sample,
                which stays the same until the next training step.
            **kwargs: The other arguments of `keras.Model.compile`, such as `jit_compile`.
                `weighted_metrics` has the same choices as `metrics`. `sample_weight` applies to
                `weighted_metrics`, and not to `metrics`.

        Raises:
            ValueError: If a metric or `evaluation` is unknown, or if `loss` is given. To add a term
                to the loss, override `compute_loss`.

        Examples:
            >>> import keras, keras_layers
            >>> model = keras_layers.EmbeddingModel(keras.layers.Dense(8), keras_layers.NCE(100))
            >>> model.compile("adam", head_optimizer="adagrad", metrics=["recall@10"])
            >>> [metric.name for metric in model.metrics]
            ['loss', 'recall@10']
        """
        as_choice("evaluation", evaluation, _EVALUATIONS)
        if kwargs.get("loss") is not None or kwargs.get("loss_weights") is not None:
            raise ValueError(
                "`loss` must be None: the head supplies the loss. To add a term to it, override "
                "`compute_loss`."
            )
        metrics = ["accuracy"] if metrics is None else metrics
        weighted = kwargs.pop("weighted_metrics", None)
        # Keras checks only the model's policy, but the backbone or the head may have its own.
        half = any(x.dtype_policy.name == "mixed_float16" for x in (self, self.backbone, self.head))
        scales, head = half and kwargs.get("auto_scale_loss", True), self.head

        def is_the_heads(variable: Variable) -> bool:
            return any(variable is getattr(w, "variable", w) for w in heads.class_weights(head))

        with _compat.scope_of_model(self):
            own_metrics = Metrics(metrics, weighted)
            optimizer, second = optimizers.for_model(
                optimizer, head_optimizer, is_the_heads, scales
            )
            super().compile(optimizer, **kwargs)
        _compat.set_saved(self, "head_optimizer", second)
        own = {"metrics": metrics, "weighted_metrics": weighted, "evaluation": evaluation}
        own |= {"optimizer": self.optimizer, "head_optimizer": second}
        self._state = _State(self._state.inputs, own_metrics, {**kwargs, **own})

    @property
    def metrics(self) -> list[keras.Metric]:
        stock = super().metrics
        return [*stock[:1], *self._state.metrics.listed, *stock[1:]]

    def compute_loss(
        self,
        x: Nested = None,
        y: Targets | None = None,
        y_pred: Nested = None,
        sample_weight: TensorLike | None = None,
        training: bool = True,
    ) -> tf.Tensor:
        """Computes the head's mean loss, plus the losses that layers have added.

        Override this method to add a term to the loss, or call it from your own `train_step`.

        Args:
            x: The backbone's inputs. They are there for overrides, and this method ignores them.
            y: The labels.
            y_pred: The backbone's embeddings.
            sample_weight: A weight for each row or each example, or None.
            training: Whether to compute the head's training loss, which samples classes.

        Returns:
            A scalar. On `N` replicas, each replica gets `1 / N` of the loss.

        Raises:
            ValueError: If `y` is None, or does not fit the embeddings.

        Examples:
            >>> import keras, keras_layers, tensorflow as tf
            >>> head = keras_layers.LinearSoftmax(4, table_initializer="zeros")
            >>> model = keras_layers.EmbeddingModel(keras.layers.Dense(8), head)
            >>> x, y = tf.ones([2, 3]), tf.constant([0, 3])
            >>> round(float(model.compute_loss(x, y, model(x))), 3)
            1.386
        """
        if y is None:
            raise ValueError("`y` must hold the labels, got None.")
        step, metrics = _steps.current(self), self._state.metrics
        training = training and (step is None or step.training)  # An override may not pass it on.
        lookups, sampled = tables.embedding_layers(self.backbone), self.evaluation == "sampled"
        request = heads.Request(
            metrics.depth,
            sampled,
            fused_update=bool(step and step.fused_update),
            weights=sample_weight,
            lookups=lookups,
        )
        found = heads.losses_for_model(self.head, y_pred, y, request, training)
        loss, rows, sums = mean_loss(found, metrics)
        if step is None:
            metrics.waiting[replicas.rank()] = sums
        else:
            metrics.add(sums)
            step.rows, step.has_ranks = rows, step.has_ranks or bool(sums)
        added = [_compat.added_loss(self, term) for term in self.losses]
        return tf.add_n([loss, *(tf.cast(term, loss.dtype) for term in added)])

    def compute_metrics(
        self, x: Nested, y: Targets, y_pred: Nested, sample_weight: TensorLike | None = None
    ) -> Logs:
        """Updates the metrics. Call `compute_loss` on the same batch first.

        Args:
            x: The backbone's inputs. They are there for overrides, and this method ignores them.
            y: The labels.
            y_pred: The backbone's embeddings.
            sample_weight: A weight for each row or each example, or None.

        Returns:
            A dict from each metric's name to its current value.

        Examples:
            >>> import keras, keras_layers, tensorflow as tf
            >>> head = keras_layers.LinearSoftmax(4, table_initializer="zeros")
            >>> model = keras_layers.EmbeddingModel(keras.layers.Dense(8), head)
            >>> model.compile("adam", metrics=["perplexity"])
            >>> x, y = tf.ones([2, 3]), tf.constant([0, 3])
            >>> loss = model.compute_loss(x, y, model(x))
            >>> round(float(model.compute_metrics(x, y, model(x))["perplexity"]), 3)
            4.0
        """
        self._state.metrics.update(y, y_pred, sample_weight)
        return self.get_metrics_result()

    def _forward(self, data: Nested, step: _steps.Step) -> tuple[tf.Tensor, tuple[Nested, ...]]:
        """Returns the loss, and the arguments of `compute_metrics`."""
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        self._build_for(x)
        # An override of `compute_loss` may make its labels from any `y`.
        are_labels = step.training and not overrides(self, EmbeddingModel, "compute_loss")
        with _steps.after_checking_labels(self.backbone, self.head, y if are_labels else None):
            batch = (x, y, self(x, training=step.training), sample_weight)
        loss = _compat.model_loss(self, *batch, step.training)
        _compat.loss_tracker(self).update_state(loss * replicas.count(), step.rows)
        return loss, batch

    def train_step(self, data: Nested) -> Logs:
        with _steps.running(self, self._state.metrics, training=True) as step:
            step.fused_update = optimizers.only_updates(self.optimizer)
            with tf.GradientTape() as tape:
                loss, batch = self._forward(data, step)
                loss = self.optimizer.scale_loss(loss)
            if weights := self.trainable_weights:
                gradients = optimizers.Gradients(tape.gradient(loss, weights), step.rows)
                self.optimizer.apply(gradients, weights)
            else:
                warnings.warn("The model does not have any trainable weights.", stacklevel=2)
            return self.compute_metrics(*batch)

    def test_step(self, data: Nested) -> Logs:
        with _steps.running(self, self._state.metrics, training=False) as step:
            _, batch = self._forward(data, step)
            return self.compute_metrics(*batch)

    def predict_step(self, data: Nested) -> Nested:
        with tables.read_by_rows(self.backbone):
            return super().predict_step(data)

    def _maybe_symbolic_build(
        self, iterator: Iterator[Nested] | None = None, data_batch: Nested = None
    ) -> None:
        """Builds the model from the first batch.

        Keras' version fails on several workers, and if the replicas cannot split that batch evenly.
        """
        if not self.built and self.distribute_strategy.num_replicas_in_sync > 1:
            batch = _compat.first_batch(self, iterator) if data_batch is None else data_batch
            self._build_for(keras.utils.unpack_x_y_sample_weight(batch)[0])

    def _make_function(self, step_function: Callable[[Nested], Logs]) -> Callable[..., Logs]:
        """Makes the function that runs steps, and avoids two problems of Keras' version.

        Keras' loop for `steps_per_execution` fails on several replicas. And Keras traces for
        unknown batch sizes, which makes gradient accumulation slow under XLA.
        """
        training = step_function == self.train_step
        step = _steps.surrounded(step_function, self, self._state.metrics, training)
        make = functools.partial(super()._make_function, step)
        both = filter(None, (_compat.unscaled(self.optimizer), self.head_optimizer))
        by_shape = self.jit_compile and any(one.gradient_accumulation_steps for one in both)
        loops = self.steps_per_execution > 1 and self.distribute_strategy.num_replicas_in_sync > 1
        if by_shape or loops:
            return _steps.one_by_one(make, self.steps_per_execution, by_shape)
        return make()

    @functools.wraps(keras.Model.fit)
    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        call = inspect.signature(super().fit).bind(*args, **kwargs)
        given = call.arguments.get("callbacks") or []
        if not isinstance(given, keras.callbacks.CallbackList):
            call.arguments["callbacks"] = _callbacks.with_own_callbacks(
                self, keras.tree.flatten(given)
            )
        return super().fit(*call.args, **call.kwargs)

    def make_train_function(self, force: bool = False) -> Callable[..., Logs] | None:
        self._build_optimizer()
        return super().make_train_function(force)

    def _build_optimizer(self) -> None:
        if self.built and self.optimizer and not self.optimizer.built:
            with _compat.scope_of_model(self):
                self.optimizer.build(self.trainable_variables)

    def _symbolic_inputs(self) -> Nested:
        if not self.built:
            raise ValueError("This model is not built yet: call it or fit it first.")
        return _input_specs.symbolic(self._state.inputs)

    def scorer(
        self,
        k: int | None = None,
        *,
        exclude: bool = False,
        allowed: TensorLike | None = None,
        probabilities: bool = False,
        names: TensorLike | None = None,
        storage: str | None = None,
    ) -> keras.Model:
        """Makes a model for serving, which gives the scores of all classes or the best `k`.

        The scorer uses only stock ops, so its export loads without this package. It shares this
        model's weights, with two exceptions. It copies sharded tables to the host, and with
        `storage` it copies all tables. It leaves out the head's weights that only training needs.
        See docs/serving.md.

        Args:
            k: With a number, the scorer gives `(scores, ids)` as `Head.top_k` does. With None, it
                gives all scores as `Head.logits` does.
            exclude: Whether the scorer takes `(inputs, excluded_ids)`. The int64 ids `[..., E]` are
                the classes to leave out for each row.
            allowed: `[C]` booleans. A class with False is left out for all rows. If you pass a
                variable, the scorer follows its later changes.
            probabilities: Whether the scorer gives probabilities in place of scores, as
                `Head.top_k` does.
            names: `[C]` strings or int64 keys, which replace the class ids in the results and in
                `excluded_ids`. Where no class is left, the result is `""` or -1.
            storage: `"int8"` or `"bfloat16"` stores the scorer's copy of every table in that type.
                That includes the backbone's `Embedding` layers. int8 has a scale for each row.

        Returns:
            A functional `keras.Model` that takes the backbone's inputs.

        Raises:
            ValueError: If this model is not built, `k` is out of range, or `names` comes with
                neither `k` nor `exclude`. Also if a table that must be copied belongs to a
                subclassed layer or model.

        Examples:
            >>> import keras, keras_layers, tensorflow as tf
            >>> backbone = keras.Sequential([keras.Input([3]), keras.layers.Dense(8)])
            >>> model = keras_layers.EmbeddingModel(backbone, keras_layers.PartialFC(1000))
            >>> scores, ids = model.scorer(k=5)(tf.ones([2, 3]))
            >>> ids.shape
            TensorShape([2, 5])
        """
        return _derived.scorer(self, k, exclude, allowed, probabilities, names, storage)

    def export(self, filepath: Path, *args: Any, **kwargs: Any) -> Any:
        """Exports the backbone alone, for serving embeddings. To serve scores, export a `scorer`.

        Args:
            filepath: Where to write the export.
            *args: The other arguments of `keras.Model.export`, such as `format`.
            **kwargs: The same arguments, by name.

        Returns:
            What `keras.Model.export` returns.

        Raises:
            ValueError: If the model is not built.

        Examples:
            >>> import tempfile, keras, keras_layers, tensorflow as tf
            >>> backbone = keras.Sequential([keras.Input([3]), keras.layers.Dense(8)])
            >>> model = keras_layers.EmbeddingModel(backbone, keras_layers.PartialFC(1000))
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     _ = model.export(folder, verbose=False)
            ...     loaded = tf.saved_model.load(folder)
            >>> loaded.serve(tf.ones([2, 3])).shape
            TensorShape([2, 8])
        """
        return _derived.embedder(self).export(filepath, *args, **kwargs)

    def resized(
        self, num_classes: int, *, keep: Labels | None = None, **head_arguments: Any
    ) -> "EmbeddingModel":
        """Makes a model with other classes, which continues this model's training.

        The new model has the same backbone and a new head. It is compiled as this model is. New
        rows are drawn from another seed than the old rows were, unless you pass `seed` or
        `table_initializer`.

        Args:
            num_classes: The new number of classes.
            keep: An array of old class ids. New class `i` gets the row, the bias and the optimizer
                slots of old class `keep[i]`. Class `i` starts afresh if `keep[i]` is -1, or if
                `keep` is too short to have that entry. With None, every class keeps its id.
            **head_arguments: New values for arguments of the head. They must not change which
                weights train. An argument with a value for each class, such as an array as `noise`,
                must be given again.

        Returns:
            The new `EmbeddingModel`.

        Raises:
            ValueError: If the model is not built, the head is tied, `keep` is out of range, or
                `head_arguments` breaks the rules above.

        Examples:
            >>> import keras, keras_layers, numpy as np
            >>> backbone = keras.Sequential([keras.Input([3]), keras.layers.Dense(8)])
            >>> model = keras_layers.EmbeddingModel(backbone, keras_layers.PartialFC(100))
            >>> larger = model.resized(120)
            >>> np.array_equal(larger.head.table.numpy()[:100], model.head.table.numpy())
            True
        """
        self._symbolic_inputs()
        is_own = overrides(self, EmbeddingModel, "get_config")
        config = self.get_config() if is_own else keras.Layer.get_config(self)
        return _derived.resized(self, config, num_classes, keep, head_arguments)

    def slots(self, weight: keras.Variable) -> list[keras.Variable]:
        """Lists the optimizer's state for a weight. It builds the optimizer if necessary.

        The slots of a `Table` are tables too. So you can copy another framework's state into them
        by rows. See docs/mapping.md.

        Args:
            weight: A trainable weight of this model.

        Returns:
            A list of variables. SGD has the momentum, or nothing if it uses no momentum. Adam has
            the two moments, and with `amsgrad` also the largest second moment so far. Adagrad has
            the accumulator.

        Raises:
            ValueError: If the model is not built and compiled, `weight` is none of its trainable
                weights, or the optimizer is not SGD, Adam, AdamW or Adagrad.

        Examples:
            >>> import keras, keras_layers
            >>> backbone = keras.Sequential([keras.Input([3]), keras.layers.Dense(8)])
            >>> model = keras_layers.EmbeddingModel(backbone, keras_layers.PartialFC(100))
            >>> model.compile("adam")
            >>> [tuple(slot.shape) for slot in model.slots(model.head.table)]
            [(100, 8), (100, 8)]
        """
        self._symbolic_inputs()
        if not self.compiled or self.optimizer is None:
            raise ValueError("This model has no optimizer yet: call `compile` first.")
        self._build_optimizer()
        return optimizers.slots_of(_compat.unscaled(self.optimizer), weight)

    def save(
        self, filepath: Path, overwrite: bool = True, zipped: bool | None = None, **kwargs: Any
    ) -> None:
        """Saves the model and its optimizers' state as Keras does, but in bounded memory.

        If the process is killed while it writes a local `.keras` file, the earlier file stays
        whole.

        Args:
            filepath: A path that ends in `.keras`, or a folder if `zipped` is False.
            overwrite: Whether to replace an existing file without asking.
            zipped: Whether to write one archive, as in `keras.Model.save`.
            **kwargs: The other arguments of `keras.Model.save`.

        Raises:
            ValueError: If the path ends in `.h5` or `.hdf5`. Keras' legacy format cannot restore
                this model.

        Examples:
            >>> import tempfile, keras, keras_layers
            >>> backbone = keras.Sequential([keras.Input([3]), keras.layers.Dense(8)])
            >>> model = keras_layers.EmbeddingModel(backbone, keras_layers.PartialFC(100))
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     model.save(f"{folder}/model.keras")
            ...     keras.saving.load_model(f"{folder}/model.keras").head.num_classes
            100
        """
        saving.save_model(self, filepath, overwrite, zipped, **kwargs)

    def save_weights(
        self, filepath: Path, overwrite: bool = True, max_shard_size: float | None = None
    ) -> None:
        """Saves the weights as Keras does, but in bounded memory.

        If the process is killed while it writes a local file, the earlier file stays whole.

        Args:
            filepath: A path that ends in `.weights.h5`, or in `.weights.json` for several files.
            overwrite: Whether to replace an existing file without asking.
            max_shard_size: The size in GB at which Keras starts another file, or None for one file.

        Raises:
            ValueError: If the path has another ending, or the model is not built.

        Examples:
            >>> import os, tempfile, keras, keras_layers
            >>> backbone = keras.Sequential([keras.Input([3]), keras.layers.Dense(8)])
            >>> model = keras_layers.EmbeddingModel(backbone, keras_layers.PartialFC(100))
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     model.save_weights(f"{folder}/model.weights.h5")
            ...     os.listdir(folder)
            ['model.weights.h5']
        """
        saving.save_weights(self, filepath, overwrite, max_shard_size=max_shard_size)

    def load_weights(self, filepath: Path, skip_mismatch: bool = False, **kwargs: Any) -> None:
        """Loads weights as Keras does, but in bounded memory.

        As in any Keras model, the optimizers' state is loaded only if they are built. A first
        training step builds them, and so does `model.optimizer.build(model.trainable_variables)`.

        Args:
            filepath: A file that `save` or `save_weights` wrote.
            skip_mismatch: Whether to skip the layers whose weights do not fit the file.
            **kwargs: The other arguments of `keras.Model.load_weights`.

        Raises:
            ValueError: If the file is of a different model. No weight is changed then.

        Examples:
            >>> import tempfile, keras, keras_layers
            >>> backbone = keras.Sequential([keras.Input([3]), keras.layers.Dense(8)])
            >>> model = keras_layers.EmbeddingModel(backbone, keras_layers.PartialFC(100))
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     model.save_weights(f"{folder}/model.weights.h5")
            ...     model.load_weights(f"{folder}/model.weights.h5")
        """
        saving.load_weights(self, filepath, skip_mismatch, **kwargs)

    def save_own_variables(self, store: Store) -> None:
        for optimizer in (_compat.unscaled(getattr(self, "optimizer", None)), self.head_optimizer):
            if isinstance(optimizer, _compat.OpenOptimizer):
                optimizer.name_exclusions(self.trainable_variables)
        super().save_own_variables(store)

    def get_config(self) -> Config:
        parts = {"backbone": self.backbone, "head": self.head}
        return {
            **keras.Layer.get_config(self),
            **{name: keras.saving.serialize_keras_object(part) for name, part in parts.items()},
            "tied_position": self._tied_position(),
        }

    @classmethod
    def from_config(cls, config: Config, custom_objects: Config | None = None) -> "EmbeddingModel":
        config = _compat.without_unknown_defaults(dict(config))
        backbone, head = (
            keras.saving.deserialize_keras_object(x, custom_objects) if isinstance(x, dict) else x
            for x in map(config.pop, ("backbone", "head"))
        )
        position, layers = config.pop("tied_position"), tables.embedding_layers(backbone)
        if position is not None and position < len(layers):
            heads.tie(head, layers[position])
        return cls(backbone, head, **config)

    def get_build_config(self) -> Config | None:
        return {"inputs": self._state.inputs} if self.built else None

    def build_from_config(self, config: Config) -> None:
        if self._state.inputs is None:
            self._build_as(config["inputs"])

    def get_compile_config(self) -> Config:
        if not self.compiled:
            return {}
        return keras.saving.serialize_keras_object(self._state.compile_arguments)

    def compile_from_config(self, config: Config) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        self._build_optimizer()
