"""The code that runs around each step of an `EmbeddingModel`, including a subclass's own steps."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from keras_layers import _compat, heads, replicas, tables
from keras_layers._types import Logs, Nested, Scalar, Targets
from keras_layers.inputs import as_labels
from keras_layers.training._metrics import Metrics
from tf_ops import parts


@dataclasses.dataclass
class Step:
    """State that a step shares with `compute_loss`, even if a user's override is between them."""

    model: keras.Model
    training: bool
    rows: Scalar = 1.0  # How many rows of the global batch are neither ignored nor masked.
    fused_update: bool = False  # Whether only the update will read the head's gradient.
    has_ranks: bool = False  # Whether the head has fed the metrics.


_step: contextvars.ContextVar[Step | None] = contextvars.ContextVar("step", default=None)


def current(model: keras.Model) -> Step | None:
    """Returns the step that this model is running on this replica, if any."""
    step = _step.get()
    return step if step and step.model is model else None


@contextlib.contextmanager
def running(model: keras.Model, metrics: Metrics, training: bool) -> Iterator[Step]:
    """In this scope, lookups read by rows, and every call of the head feeds the metrics."""
    step = current(model) or Step(model, training)

    def count(found: heads.Losses) -> None:
        step.has_ranks = True
        metrics.add(replicas.total(metrics.sums(found)))

    request = heads.Request(metrics.depth, sampled=model.evaluation == "sampled")
    token = _step.set(step)
    try:
        with tables.read_by_rows(model.backbone), heads.listening(model.head, request, count):
            yield step
    finally:
        _step.reset(token)
    if training:
        tables.warn_of_whole_tables(model)


def surrounded(
    function: Callable[[Nested], Logs], model: keras.Model, metrics: Metrics, training: bool
) -> Callable[[Nested], Logs]:
    """Wraps `train_step` or `test_step` for `fit` and `evaluate`."""

    @functools.wraps(function)
    def run(data: Nested) -> Logs:
        with running(model, metrics, training) as step:
            logs = function(data)
        names = [] if step.has_ranks else [metric.name for metric in metrics.of_head]
        if idle := [name for name in names if name in (logs or {})]:
            warnings.warn(
                f"This step never reaches `Head.call`, so the logs leave out {', '.join(idle)}. "
                "Call `super().compute_loss` or `self.head`, or compile with `metrics=[]`.",
                stacklevel=2,
            )
            logs = {name: value for name, value in logs.items() if name not in idle}
        # On several workers, Keras averages each log over its first axis.
        if replicas.spans_workers(model.distribute_strategy):
            return keras.tree.map_structure(lambda value: tf.expand_dims(value, 0), logs)
        return logs

    return run


def one_by_one(
    make: Callable[[], Callable[[Nested], Logs]], steps: int, by_shape: bool
) -> Callable[[Iterator[Nested]], Logs]:
    """Runs Keras' step function in a Python loop. `by_shape` traces it for each batch shape."""
    functions: dict[object, Callable[[Nested], Logs]] = collections.defaultdict(make)

    def run(iterator: Iterator[Nested]) -> Logs:
        logs = None
        for batch in itertools.islice(iterator, steps):
            shapes = [str(getattr(x, "shape", None)) for x in tf.nest.flatten(batch, True)]
            logs = functions[tuple(shapes) if by_shape else None]([batch])
        if logs is None:
            raise StopIteration
        return logs

    return run


def after_checking_labels(
    backbone: keras.Layer, head: heads.Head, labels: Targets | None
) -> contextlib.AbstractContextManager:
    """In this scope, a bad label raises before the backbone can change its own state.

    A masked row may have any label. So if the backbone could produce a mask, the check is left to
    the head.
    """
    labels = labels.get("labels") if isinstance(labels, dict) else labels
    layers = _compat.layers_of(backbone)
    has_state = len(backbone.variables) > len(backbone.trainable_variables)
    checks = has_state and parts.host_sees_values() and not any(map(_may_mask, layers))
    if not (checks and isinstance(labels, tf.Tensor | tf.RaggedTensor)):
        return contextlib.nullcontext()
    labels = as_labels(labels)
    ids = tf.reshape(getattr(labels, "flat_values", labels), [-1])
    return replicas.after_all(parts.check_labels(ids, head.num_classes, head.ignore_index))


def _may_mask(layer: keras.Layer) -> bool:
    foreign = not type(layer).compute_mask.__module__.startswith(("keras.", "keras_layers."))
    return foreign or isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False)
