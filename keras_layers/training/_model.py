"""A backbone and a head as one Keras model."""

import dataclasses
import functools
import inspect
import warnings
from typing import Any

import keras
import tensorflow as tf

from keras_layers import _compat, heads, optimizers, replicas, saving, tables
from keras_layers.training import _input_specs, _metrics, _steps
from tf_ops.parts import as_bool, as_choice, as_int


@dataclasses.dataclass
class _Step:
    """What a step and its `compute_loss`, which users may override, tell each other."""

    training: bool
    rows: Any = 1.0  # How many of the global batch count.


@dataclasses.dataclass
class _State:
    """What neither Keras nor TensorFlow is to track."""

    inputs: Any = None  # As `_input_specs` describes them.
    metrics: list[_compat.Monitored] = dataclasses.field(default_factory=list)
    compile_arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    checked_sample: bool = False
    steps: dict[int, _Step] = dataclasses.field(default_factory=dict)  # Those under way, by rank.


def _exportable(inputs: Any, outputs: Any, name: str | None = None) -> keras.Model:
    model = keras.Model(inputs, outputs, name=name)
    model(inputs)  # The ONNX exporter refuses a model that was never called.
    return model


@keras.saving.register_keras_serializable("manyclass")
class EmbeddingModel(keras.Model):
    """Trains a backbone through a head in plain `fit`, at the cost of the classes in use.

    `fit` and `evaluate` take the backbone's inputs and the head's labels. Calling the model,
    `predict` and `export` give the backbone's embeddings. To add a loss, override `compute_loss`.

    Args:
        backbone: Any layer or model that gives embeddings.
        head: Any `Head`, such as `PartialFC`, `NCE`, `SampledSoftmax` or `LinearSoftmax`.
        **kwargs: Those of any model, such as `name`.

    >>> import keras_layers
    >>> model = EmbeddingModel(keras.layers.Dense(8), keras_layers.PartialFC(1000))
    >>> model.compile("adam")
    >>> sorted(model.fit(tf.ones([4, 3]), tf.range(4), verbose=0).history)
    ['accuracy', 'loss']
    >>> model.predict(tf.ones([4, 3]), verbose=0).shape
    (4, 8)
    """

    def __init__(self, backbone: keras.Layer, head: heads.Head, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        if not isinstance(backbone, keras.Layer) or not isinstance(head, heads.Head):
            raise ValueError(
                "`backbone` must be a Keras layer and `head` a keras_layers.Head, got "
                f"{type(backbone).__name__} and {type(head).__name__}."
            )
        self.backbone, self.head, self.supports_masking = backbone, head, True
        self._state = _State()
        _compat.set_saved(self, "head_optimizer", None)
        if isinstance(backbone, keras.Model) and _compat.graph_inputs(backbone) is not None:
            self._build_for(_input_specs.describe(_compat.graph_inputs(backbone)))

    def _build_for(self, described: Any) -> None:
        if self._state.inputs is not None:
            return
        with tf.init_scope(), _compat.scope_of_model(self):
            heads.build_for(self.head, self.backbone(_input_specs.symbolic(described)))
        if heads.tied_layer(self.head) is not None and self._tied_position() is None:
            raise ValueError(
                f"`tie_to` must be a layer of the backbone, got {heads.tied_layer(self.head)}."
            )
        self._state.inputs, self.built = described, True

    @property
    def evaluation(self) -> str:
        return self._state.compile_arguments.get("evaluation", "exact")

    @evaluation.setter
    def evaluation(self, value: str) -> None:
        self._state.compile_arguments["evaluation"] = as_choice(
            "evaluation", value, ("exact", "sampled")
        )
        self.test_function = None

    def _tied_position(self) -> int | None:
        tied, layers = heads.tied_layer(self.head), tables.embedding_layers(self.backbone)
        return next((i for i, layer in enumerate(layers) if layer is tied), None)

    def build(self, input_shape: Any) -> None:
        """Builds for float inputs of these shapes. A first call or `fit` builds for any."""
        inputs = keras.tree.map_shape_structure(keras.KerasTensor, input_shape)
        self._build_for(_input_specs.describe(inputs))

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.built:
            self._build_for(_input_specs.describe(inputs))
        return super().__call__(inputs, *args, **kwargs)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return self.backbone(inputs)

    def compile(
        self,
        optimizer: Any = "adam",
        *,
        head_optimizer: Any = None,
        metrics: Any = None,
        evaluation: str = "exact",
        **kwargs: Any,
    ) -> None:
        """Configures training. The loss is the head's.

        Args:
            optimizer: Any Keras optimizer. SGD, Adam, AdamW and Adagrad update the tables of the
                head and of `Embedding` layers by rows; others cost the whole table, and warn.
            head_optimizer: An optimizer for the head's tables and bias alone.
            metrics: Of `"accuracy"` (the default), `"perplexity"`, `"recall@K"`, `"ndcg@K"` and
                `"mrr@K"`.
            evaluation: `"exact"` to evaluate over all classes, or `"sampled"` as in training.
            **kwargs: Keras' own, such as `jit_compile` and `weighted_metrics`, but for `loss`.
        """
        as_choice("evaluation", evaluation, ("exact", "sampled"))
        if kwargs.get("loss") is not None or kwargs.get("loss_weights") is not None:
            raise ValueError(
                "`loss` must be None: it is the head's. Override `compute_loss` to add."
            )
        metrics = ["accuracy"] if metrics is None else metrics
        weighted = kwargs.pop("weighted_metrics", None)
        # Keras looks at the model's own policy alone; the parts may have been given theirs.
        half = any(x.dtype_policy.name == "mixed_float16" for x in (self, self.backbone, self.head))
        scales, head = half and kwargs.get("auto_scale_loss", True), self.head

        def is_the_heads(variable: Any) -> bool:
            return any(
                variable is getattr(own, "variable", own) for own in heads.class_weights(head)
            )

        with _compat.scope_of_model(self):
            head_metrics = _metrics.head_metrics(metrics, weighted)
            optimizer, partner = optimizers.for_model(
                optimizer, head_optimizer, is_the_heads, scales
            )
            super().compile(optimizer, **kwargs)
        _compat.set_saved(self, "head_optimizer", partner)
        own = {"metrics": metrics, "weighted_metrics": weighted, "evaluation": evaluation}
        own |= {"optimizer": self.optimizer, "head_optimizer": partner}
        self._state = _State(self._state.inputs, head_metrics, {**kwargs, **own})

    @property
    def metrics(self) -> list[keras.Metric]:
        stock = super().metrics
        return [*stock[:1], *self._state.metrics, *stock[1:]]

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> tf.Tensor:
        """The head's mean loss for the embeddings `y_pred`, plus what the layers have added.

        On N replicas each gives its share, 1/N. In `fit` and `evaluate` it updates the metrics.
        """
        if y is None:
            raise ValueError("`y` must hold the labels, got None.")
        step, state = self._state.steps.get(replicas.rank()), self._state
        training = training if step is None else step.training
        mask = keras.tree.map_structure(_compat.mask_of, y_pred)
        if sample_weight is None and all(one is None for one in keras.tree.flatten(mask)):
            heads.warn_if_mask_is_lost(
                tables.embedding_layers(self.backbone), y_pred, self.head.ignore_index
            )
        sampled = training or self.evaluation == "sampled"
        metrics = [] if step is None else [one.metrics[0] for one in state.metrics]
        options: Any = {
            "sampled": sampled,
            "training": training,
            "depth": heads.depth_of(metrics),
        }
        found = heads.losses_for_mean(self.head, y_pred, y, sample_weight, mask, **options)
        loss, rows = _metrics.mean_loss(found, metrics)
        if step is not None:
            step.rows = rows
            if found.draws and not state.checked_sample:
                state.checked_sample = True
                heads.warn_of_small_samples(metrics, found.draws)
        added = [_compat.added_loss(self, term) for term in self.losses]
        return tf.add_n([loss, *(tf.cast(term, loss.dtype) for term in added)])

    def _forward(self, data: Any, training: bool) -> tuple[tf.Tensor, tf.Tensor, tuple[Any, ...]]:
        """The loss, how many rows count in it, and the arguments of `compute_metrics`."""
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        if not self.built:
            self._build_for(_input_specs.describe(x))
        step = self._state.steps[replicas.rank()] = _Step(training)
        # An override of `compute_loss` may make its labels from any `y`.
        early = training and type(self).compute_loss is EmbeddingModel.compute_loss
        try:
            with tables.read_by_rows(self.backbone):
                with _steps.after_checking_labels(self.backbone, self.head, y if early else None):
                    batch = (x, y, self(x, training=training), sample_weight)
                loss = _compat.model_loss(self, *batch, training)
        finally:
            del self._state.steps[replicas.rank()]
        _compat.loss_tracker(self).update_state(loss * replicas.count(), step.rows)
        return loss, step.rows, batch

    def _logs(self, batch: tuple[Any, ...]) -> dict[str, Any]:
        logs = self.compute_metrics(*batch)
        if replicas.spans_workers(self.distribute_strategy):  # Keras averages over an axis there.
            return {name: tf.expand_dims(value, 0) for name, value in logs.items()}
        return logs

    def train_step(self, data: Any) -> dict[str, Any]:
        with tf.GradientTape() as tape:
            loss, rows, batch = self._forward(data, training=True)
            loss = self.optimizer.scale_loss(loss)
        tables.warn_of_whole_tables(self)
        if weights := self.trainable_weights:
            self.optimizer.apply(optimizers.Gradients(tape.gradient(loss, weights), rows), weights)
        else:
            warnings.warn("The model does not have any trainable weights.", stacklevel=2)
        return self._logs(batch)

    def test_step(self, data: Any) -> dict[str, Any]:
        return self._logs(self._forward(data, training=False)[-1])

    def predict_step(self, data: Any) -> Any:
        with tables.read_by_rows(self.backbone):
            return super().predict_step(data)

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Keras' own fails on several workers, and on a first batch that does not divide evenly."""
        if not self.built and self.distribute_strategy.num_replicas_in_sync > 1:
            batch = _compat.first_batch(self, iterator) if data_batch is None else data_batch
            self._build_for(_input_specs.describe(keras.utils.unpack_x_y_sample_weight(batch)[0]))

    def _make_function(self, step_function: Any) -> Any:
        """Keras' loop over steps fails on replicas, and its loose shapes slow an accumulation."""
        make = functools.partial(super()._make_function, step_function)
        both = filter(None, (_compat.unscaled(self.optimizer), self.head_optimizer))
        by_shape = self.jit_compile and any(one.gradient_accumulation_steps for one in both)
        if by_shape or (
            self.steps_per_execution > 1 and self.distribute_strategy.num_replicas_in_sync > 1
        ):
            return _steps.one_by_one(make, self.steps_per_execution, by_shape)
        return make()

    @functools.wraps(keras.Model.fit)
    def fit(self, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(super().fit).bind(*args, **kwargs)
        given = call.arguments.get("callbacks") or []
        if not isinstance(given, keras.callbacks.CallbackList):
            given = keras.tree.flatten(given)
            before, after = _steps.own_callbacks(self, given)
            call.arguments["callbacks"] = [*before, *given, *after]
        return super().fit(*call.args, **call.kwargs)

    def make_train_function(self, force: bool = False) -> Any:
        self._build_optimizer()
        return super().make_train_function(force)

    def _build_optimizer(self) -> None:
        if self.built and self.optimizer and not self.optimizer.built:
            with _compat.scope_of_model(self):
                self.optimizer.build(self.trainable_variables)

    def _symbolic_inputs(self) -> Any:
        if not self.built:
            raise ValueError("This model is not built yet: call it or fit it first.")
        return _input_specs.symbolic(self._state.inputs)

    def scorer(
        self, k: int | None = None, *, exclude: bool = False, allowed: Any = None
    ) -> keras.Model:
        """A model of stock ops that gives all scores, or the best `k` as `(scores, ids)`.

        It shares this model's weights, but for sharded tables, of which it holds copies.

        Args:
            k: How many classes to give.
            exclude: Whether it takes `(inputs, excluded_ids)`, with int64 ids `[..., E]`.
            allowed: `[C]` booleans, as an array, or as a variable whose changes it follows.
        """
        inputs = self._symbolic_inputs()
        backbone, head = saving.unsharded(self.backbone, self.head)
        embeddings, options = backbone(inputs), {}
        if as_bool("exclude", exclude):
            shape = [*keras.tree.flatten(embeddings)[0].shape[1:-1], None]
            options["exclude"] = keras.Input(shape, dtype="int64", name="excluded_ids")
            inputs = (inputs, options["exclude"])
        scores = heads.Scorer(head, k, allowed)(embeddings, **options)
        return _exportable(inputs, scores, f"{self.name}_scorer")

    def export(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        """Exports the backbone alone, with the arguments of `keras.Model.export`."""
        inputs = self._symbolic_inputs()
        backbone, _ = saving.unsharded(self.backbone, None)
        return _exportable(inputs, backbone(inputs)).export(filepath, *args, **kwargs)

    def resized(
        self, num_classes: int, *, keep: Any = None, **head_arguments: Any
    ) -> "EmbeddingModel":
        """A model with the same backbone and a new head, which carries on this one's training.

        Args:
            num_classes: The new number of classes.
            keep: Class `i` continues old class `keep[i]`, with its row, bias and optimizer slots.
                It starts afresh where that is -1 or `keep` has ended. None keeps the ids.
            **head_arguments: Replace the head's own. One that has a value for each class, such as
                an array as `noise`, must be given anew.
        """
        self._symbolic_inputs()
        keep = saving.as_kept(keep, self.head.num_classes, as_int("num_classes", num_classes, 1))
        has_own = type(self).get_config is not EmbeddingModel.get_config
        config = self.get_config() if has_own else keras.Layer.get_config(self)
        with _compat.scope_of_model(self):
            head = saving.resized_head(
                self.head, keep, {**head_arguments, "num_classes": num_classes}
            )
            parts = {"backbone": self.backbone, "head": head, "tied_position": None}
            model = type(self).from_config(config | parts)
            model._build_for(self._state.inputs)
            for old, new in zip(self._added_weights(), model._added_weights(), strict=True):
                new.assign(old)
            if self.compiled:
                old = {name: getattr(self, name) for name in ("optimizer", "head_optimizer")}
                new = {name: one and _compat.unbuilt_copy(one) for name, one in old.items()}
                model.compile(**self._state.compile_arguments | new)
                self._build_optimizer()
                model._build_optimizer()
                for name, one in old.items():
                    if one is not None:
                        saving.carry_optimizer(one, getattr(model, name), self.head, head, keep)
        return model

    def slots(self, weight: keras.Variable) -> list[keras.Variable]:
        """The optimizer's state for a trainable weight. That of a `Table` is `Table`s too.

        For SGD it is the momentum, if there is any; for Adam the two moments, and with `amsgrad`
        the largest second one; for Adagrad the accumulator.
        """
        self._symbolic_inputs()
        if not self.compiled or self.optimizer is None:
            raise ValueError("This model has no optimizer yet: call `compile` first.")
        self._build_optimizer()
        return optimizers.slots_of(_compat.unscaled(self.optimizer), weight)

    def _added_weights(self) -> list[keras.Variable]:
        """Those of a subclass."""
        known = set(map(id, [*self.backbone.weights, *self.head.weights]))
        return [weight for weight in self.weights if id(weight) not in known]

    def save(
        self, filepath: Any, overwrite: bool = True, zipped: Any = None, **kwargs: Any
    ) -> None:
        """As in Keras, but in bounded memory, and a killed save leaves the earlier file whole."""
        saving.save_model(self, filepath, overwrite, zipped, **kwargs)

    def save_weights(
        self, filepath: Any, overwrite: bool = True, max_shard_size: Any = None
    ) -> None:
        """As in Keras, but in bounded memory, and a killed save leaves the earlier file whole."""
        saving.save_weights(self, filepath, overwrite, max_shard_size=max_shard_size)

    def load_weights(self, filepath: Any, skip_mismatch: bool = False, **kwargs: Any) -> None:
        """As in Keras, but in bounded memory, and another model's file changes no weight."""
        saving.load_weights(self, filepath, skip_mismatch, **kwargs)

    def save_own_variables(self, store: Any) -> None:
        for optimizer in (_compat.unscaled(getattr(self, "optimizer", None)), self.head_optimizer):
            if isinstance(optimizer, _compat.OpenOptimizer):
                optimizer.name_exclusions(self.trainable_variables)
        super().save_own_variables(store)

    def get_config(self) -> dict[str, Any]:
        parts = {"backbone": self.backbone, "head": self.head}
        return {
            **keras.Layer.get_config(self),
            **{name: keras.saving.serialize_keras_object(part) for name, part in parts.items()},
            "tied_position": self._tied_position(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "EmbeddingModel":
        config = _compat.without_unknown_defaults(dict(config))
        backbone, head = (
            keras.saving.deserialize_keras_object(x, custom_objects) if isinstance(x, dict) else x
            for x in map(config.pop, ("backbone", "head"))
        )
        position, layers = config.pop("tied_position"), tables.embedding_layers(backbone)
        if position is not None and position < len(layers):
            heads.tie(head, layers[position])
        return cls(backbone, head, **config)

    def get_build_config(self) -> dict[str, Any] | None:
        return {"inputs": self._state.inputs} if self.built else None

    def build_from_config(self, config: dict[str, Any]) -> None:
        self._build_for(config["inputs"])

    def get_compile_config(self) -> dict[str, Any]:
        if not self.compiled:
            return {}
        return keras.saving.serialize_keras_object(self._state.compile_arguments)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        self._build_optimizer()
