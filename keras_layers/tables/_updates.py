"""A table's optimizer slots and its step, which lie and run wherever its rows do."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_layers import _compat, replicas
from keras_layers.tables._table import Table, note_change, shards_of
from tf_ops.parts import as_int64, update_rows

_checked: weakref.WeakSet = weakref.WeakSet()  # Loss trackers, of which each `compile` makes one.


def is_table(variable: Any) -> bool:
    """Whether this is a `Table`, or the variable of a stock `Embedding` layer."""
    stock = isinstance(variable, keras.Variable) and variable.name == "embeddings"
    return stock or isinstance(variable, Table)


def is_sharded(variable: Any) -> bool:
    return isinstance(variable, Table) and variable.shards > 1


def new_slot(variable: Any, name: str, initializer: Any, shape: Any, dtype: Any) -> Table:
    """A table with the same rows in the same places. A `shape` of None is one number for each."""
    path = getattr(variable, "path", variable.name).replace("/", "_").replace(":", "_")
    options: Any = {"sharded": is_sharded(variable), "trainable": False, "name": f"{path}_{name}"}
    options["storage"] = None if shape is None else getattr(variable, "storage", None)
    shape = variable.shape[:1] if shape is None else shape
    with tf.init_scope(), replicas.scope_of(_compat.stored(variable)):
        return Table(initializer, shape, dtype, **options)


def as_rows(gradient: Any, variable: Any) -> tf.IndexedSlices:
    """A dense gradient names every row that the calling replica holds."""
    if isinstance(gradient, tf.IndexedSlices):
        return gradient
    return tf.IndexedSlices(gradient, tf.range(_compat.stored(variable).shape[0], dtype=tf.int64))


def step_rows(
    variable: Any,
    gradient: Any,
    rule: str,
    slots: Sequence[Any] = (),
    turn: Any = None,
    **settings: Any,
) -> None:
    """`update_rows` on the calling replica's rows of any variable, and of its slots.

    A 16-bit storage takes its random bits from `turn()`, an integer that no other step repeats.
    """
    if getattr(variable, "storage", None) and turn:
        first, _ = shards_of(variable).span(shards_of(variable).own)
        settings["key"] = tf.stack(list(map(as_int64, (variable.rounding_seed, turn(), first))))
    for changed in (variable, *slots):
        note_change(changed)
    stored, *slots = map(_compat.stored, (variable, *slots))
    update_rows(stored, as_rows(gradient, variable), rule, slots, **settings)


def warn_of_whole_tables(model: Any) -> None:
    """Warns, once for each `compile`, if a model's step will cost what its tables cost."""
    optimizer = _compat.unscaled(getattr(model, "optimizer", None))
    if optimizer is None or _compat.loss_tracker(model) in _checked:
        return
    _checked.add(_compat.loss_tracker(model))
    causes: list[str] = []
    for table in filter(is_table, model.trainable_weights):
        ours = isinstance(optimizer, _compat.OpenOptimizer)
        causes += (
            optimizer.sweeps_for(table) if ours else [f"the optimizer {type(optimizer).__name__}"]
        )
        for name in ("constraint", "regularizer"):
            if getattr(table, name) is not None:
                causes.append(f"the {name} of '{table.path}'")
    if causes:
        warnings.warn(
            f"Each step will cost the whole table, because of {' and '.join(dict.fromkeys(causes))}"
            ". LazySGD, LazyAdam and LazyAdagrad update only the rows in use, and so do SGD, Adam, "
            "AdamW and Adagrad in an EmbeddingModel.",
            stacklevel=2,
        )
