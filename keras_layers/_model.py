"""A backbone and a head as one Keras model."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_layers import _input_specs, _internals, _metrics, _model_optimizers, _replicas
from keras_layers._embedding_rows import embedding_layers, read_by_rows
from keras_layers._head import Head
from keras_layers._reduction import reduce_rows
from keras_layers._scorer import Scorer, unsharded
from tf_ops._arguments import check_choice


class _Step(threading.local):
    """What a step and its `compute_loss` tell each other. Each replica has a thread."""

    training: bool | None = None
    rows: Any = 1.0  # How many of the global batch count.


_step = _Step()


@keras.saving.register_keras_serializable("manyclass")
class EmbeddingModel(keras.Model):
    """Trains a backbone through a head in plain `fit`, at the cost of the classes in use.

    `fit` and `evaluate` take the backbone's inputs and the head's labels. Calling the model,
    `predict` and `export` give the backbone's embeddings. To add a loss, override `compute_loss`.

    Args:
        backbone: Any layer or model that gives embeddings.
        head: A `PartialFC`, `NCE`, `SampledSoftmax` or `LinearSoftmax`.

    >>> import keras_layers
    >>> model = EmbeddingModel(keras.layers.Dense(8), keras_layers.PartialFC(1000))
    >>> model.compile("adam")
    >>> sorted(model.fit(tf.ones([4, 3]), tf.range(4), verbose=0).history)
    ['accuracy', 'loss']
    >>> model.predict(tf.ones([4, 3]), verbose=0).shape
    (4, 8)
    """

    def __init__(self, backbone: keras.Layer, head: Head, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        if not isinstance(backbone, keras.Layer) or not isinstance(head, Head):
            raise ValueError(
                "`backbone` must be a Keras layer and `head` one of this package's heads, got "
                f"{type(backbone).__name__} and {type(head).__name__}."
            )
        self.backbone, self.head, self.supports_masking = backbone, head, True
        self.evaluation = "exact"
        _internals.hold_untracked(self, "_head_metrics", [])
        _internals.hold_untracked(self, "_described_inputs", None)
        _internals.set_saved(self, "head_optimizer", None)
        if isinstance(backbone, keras.Model) and _internals.graph_inputs(backbone) is not None:
            self._build_for(_input_specs.describe(_internals.graph_inputs(backbone)))

    def _build_for(self, described: Any) -> None:
        if self._described_inputs() is not None:
            return
        with tf.init_scope(), _internals.scope_of_model(self):
            self.head._build_for(self.backbone(_input_specs.symbolic(described)))
        if self.head._tied() is not None and self._tied_position() is None:
            raise ValueError(f"`tie_to` must be a layer of the backbone, got {self.head._tied()}.")
        _internals.hold_untracked(self, "_described_inputs", described)
        self.built = True

    def _tied_position(self) -> int | None:
        tied, layers = self.head._tied(), embedding_layers(self.backbone)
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
            metrics: Of `"accuracy"` (the default), `"perplexity"` and `"recall@K"`.
            evaluation: `"exact"` to evaluate over all classes, or `"sampled"` as in training.
            **kwargs: Keras' own, such as `jit_compile` and `weighted_metrics`, but for `loss`.
        """
        check_choice("evaluation", evaluation, ("exact", "sampled"))
        if kwargs.get("loss") is not None or kwargs.get("loss_weights") is not None:
            raise ValueError(
                "`loss` must be None: it is the head's. Override `compute_loss` to add."
            )
        metrics = ["accuracy"] if metrics is None else metrics
        weighted = kwargs.pop("weighted_metrics", None)
        with _internals.scope_of_model(self):
            head_metrics = _metrics.head_metrics(metrics, weighted)
            optimizer, partner = _model_optimizers.for_model(optimizer, head_optimizer, self.head)
            super().compile(self._loss_scaled(optimizer, kwargs), **kwargs)
        self.evaluation = evaluation
        _internals.set_saved(self, "head_optimizer", partner)
        _internals.hold_untracked(self, "_head_metrics", head_metrics)
        _internals.hold_untracked(self, "_warned", False)
        own = {"metrics": metrics, "weighted_metrics": weighted, "evaluation": evaluation}
        own |= {"optimizer": self.optimizer, "head_optimizer": partner}
        _internals.hold_untracked(self, "_compile_arguments", {**kwargs, **own})

    def _loss_scaled(self, optimizer: Any, options: dict[str, Any]) -> Any:
        """Keras looks at the model's own policy alone; the parts may have been given theirs."""
        half = any(x.dtype_policy.name == "mixed_float16" for x in (self.backbone, self.head))
        wrapper = keras.optimizers.LossScaleOptimizer
        if half and options.get("auto_scale_loss", True) and not isinstance(optimizer, wrapper):
            return optimizer and wrapper(optimizer, name="loss_scale_optimizer")
        return optimizer

    @property
    def metrics(self) -> list[keras.Metric]:
        stock = super().metrics
        return [*stock[:1], *self._head_metrics(), *stock[1:]]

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
        added = [_internals.added_loss(self, loss) for loss in self.losses]
        training = training if _step.training is None else _step.training
        sampled = training or self.evaluation == "sampled"
        mask = keras.tree.map_structure(_internals.mask_of, y_pred)
        outcome = self.head._outcome(y_pred, y, sample_weight, mask, sampled, training)
        if _step.training is not None:
            _step.rows = _metrics.update(self._head_metrics(), outcome)
        loss = reduce_rows(outcome.loss, outcome.counted, outcome.weights)
        return tf.add_n([loss, *(tf.cast(term, loss.dtype) for term in added)])

    @contextlib.contextmanager
    def _in_step(self, training: bool) -> Iterator[None]:
        _step.training, _step.rows = training, 1.0
        try:
            with read_by_rows(self.backbone):
                yield
        finally:
            _step.training = None

    def _forward(self, data: Any, training: bool) -> tuple[tf.Tensor, tuple[Any, ...]]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        if not self.built:
            self._build_for(_input_specs.describe(x))
        with self._in_step(training):
            batch = (x, y, self(x, training=training), sample_weight)
            loss = _internals.model_loss(self, *batch, training)
        _internals.loss_tracker(self).update_state(loss * _replicas.count(), _step.rows)
        return loss, batch

    def _logs(self, batch: tuple[Any, ...]) -> dict[str, Any]:
        logs = self.compute_metrics(*batch)
        if _replicas.spans_workers(self.distribute_strategy):  # Keras averages over an axis there.
            return {name: tf.expand_dims(value, 0) for name, value in logs.items()}
        return logs

    def train_step(self, data: Any) -> dict[str, Any]:
        if _replicas.spans_workers(self.distribute_strategy):
            _replicas.check_same_step(self.optimizer.iterations)
        with tf.GradientTape() as tape:
            loss, batch = self._forward(data, training=True)
            loss = self.optimizer.scale_loss(loss)
        weights = self.trainable_weights
        if not weights:
            warnings.warn("The model does not have any trainable weights.", stacklevel=2)
        if not self._warned():
            _internals.hold_untracked(self, "_warned", True)
            _model_optimizers.warn_of_whole_tables(self.optimizer, weights)
        if weights:
            self.optimizer.apply(tape.gradient(loss, weights), weights)
        return self._logs(batch)

    def test_step(self, data: Any) -> dict[str, Any]:
        return self._logs(self._forward(data, training=False)[1])

    def predict_step(self, data: Any) -> Any:
        with read_by_rows(self.backbone):
            return super().predict_step(data)

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Keras' own fails on several workers, and on a first batch that does not divide evenly."""
        if not self.built and self.distribute_strategy.num_replicas_in_sync > 1:
            batch = _internals.first_batch(self, iterator) if data_batch is None else data_batch
            self._build_for(_input_specs.describe(keras.utils.unpack_x_y_sample_weight(batch)[0]))

    def make_train_function(self, force: bool = False) -> Any:
        self._build_optimizer()
        return super().make_train_function(force)

    def _build_optimizer(self) -> None:
        if self.built and self.optimizer and not self.optimizer.built:
            with _internals.scope_of_model(self):
                self.optimizer.build(self.trainable_variables)

    def _inputs_for_serving(self) -> Any:
        if not self.built:
            raise ValueError("This model is not built yet: call it or fit it first.")
        return _input_specs.symbolic(self._described_inputs())

    def scorer(self, k: int | None = None) -> keras.Model:
        """A model of stock ops that gives all scores, or the best `k` as `(scores, ids)`.

        It shares this model's weights, but for a sharded table, of which it holds a copy.
        """
        inputs = self._inputs_for_serving()
        scores = Scorer(unsharded(self.head), k)(self.backbone(inputs))
        return keras.Model(inputs, scores, name=f"{self.name}_scorer")

    def export(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        """Exports the backbone alone, with the arguments of `keras.Model.export`."""
        inputs = self._inputs_for_serving()
        return keras.Model(inputs, self.backbone(inputs)).export(filepath, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        parts = {"backbone": self.backbone, "head": self.head}
        return {
            **keras.Layer.get_config(self),
            **{name: keras.saving.serialize_keras_object(part) for name, part in parts.items()},
            "tied_position": self._tied_position(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "EmbeddingModel":
        config = dict(config)
        backbone, head = (
            keras.saving.deserialize_keras_object(config.pop(name), custom_objects)
            for name in ("backbone", "head")
        )
        position, layers = config.pop("tied_position"), embedding_layers(backbone)
        if position is not None and position < len(layers):
            head._tie(layers[position])
        return cls(backbone, head, **config)

    def get_build_config(self) -> dict[str, Any] | None:
        return {"inputs": self._described_inputs()} if self.built else None

    def build_from_config(self, config: dict[str, Any]) -> None:
        self._build_for(config["inputs"])

    def get_compile_config(self) -> dict[str, Any]:
        if not self.compiled:
            return {}
        return keras.saving.serialize_keras_object(self._compile_arguments())

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        self._build_optimizer()
