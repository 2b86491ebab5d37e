"""A weight with a row for each class, which may be split over the replicas."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_layers import _internals, _replicas
from tf_ops._gather_rows import filled_table
from tf_ops._internals import local_variable
from tf_ops._update_rows import update_rows

BLOCK_ELEMENTS = 2**22  # Tables are filled and read in blocks, so that no second one is made.
_RANDOM = (
    keras.initializers.RandomNormal,
    keras.initializers.RandomUniform,
    keras.initializers.TruncatedNormal,
)


def _constant_of(initializer: Any) -> float | None:
    if type(initializer) is keras.initializers.Constant and np.ndim(initializer.value) == 0:
        return float(initializer.value)
    return {keras.initializers.Zeros: 0.0, keras.initializers.Ones: 1.0}.get(type(initializer))


class ClassTable(_internals.Weight):
    """Keras and its files see one `[C, ...]` weight, whatever the number of shards.

    When sharded, `value` holds each replica's `ceil(C / N)` rows.
    """

    def __init__(
        self,
        initializer: Any,
        shape: Any,
        dtype: str,
        name: str,
        sharded: bool = False,
        trainable: bool = True,
    ) -> None:
        self.strategy = tf.distribute.get_strategy()
        self.shards = self.strategy.num_replicas_in_sync if sharded else 1
        initializer = keras.initializers.get(initializer)
        super().__init__(initializer, tuple(shape), dtype, trainable, autocast=False, name=name)

    @property
    def shard_rows(self) -> int:
        return _replicas.shard_sizes(self.shape[0], self.shards)[0]

    def own_span(self) -> tuple[int, int]:
        """The first class of the calling replica's shard, and how many it holds."""
        sizes, rank = _replicas.shard_sizes(self.shape[0], self.shards), _replicas.rank()
        return sum(sizes[:rank]), sizes[rank]

    def parts(self) -> list[tuple[int, int, Any]]:
        """The first class, the number of classes and the rows of each shard, outside a replica."""
        if self._spans_workers:
            return [(0, self.shape[0], tf.constant(self.numpy()))]
        sizes = _replicas.shard_sizes(self.shape[0], self.shards)
        return [(sum(sizes[:r]), sizes[r], self._copies[r]) for r in range(self.shards)]

    def create(self, initializer: Any) -> tf.Variable:
        shape = [self.shard_rows, *self.shape[1:]]
        start = tf.constant(_constant_of(initializer) or 0, self.dtype)
        modes = tf.VariableSynchronization
        return tf.Variable(
            lambda: filled_table(shape, start),
            trainable=True,  # Keras decides what trains; tapes must be free to watch it.
            name=self.name,
            synchronization=modes.ON_READ if self.shards > 1 else modes.AUTO,
        )

    def fill(self, initializer: Any) -> None:
        """The values do not depend on the number of shards."""
        if _constant_of(initializer) is not None:
            return
        whole = math.prod(self.shape) <= BLOCK_ELEMENTS
        if whole or type(initializer) not in _RANDOM or not isinstance(initializer.seed, int):
            self._write(0, self._agreed(initializer(tuple(self.shape), dtype=self.dtype)))
            return
        config, seed = initializer.get_config(), int(self._agreed(np.int64(initializer.seed)))
        for start, end in self._blocks(self.shape[0]):
            config["seed"] = int(np.random.SeedSequence([seed, start]).generate_state(1)[0] >> 1)
            shape = (end - start, *self.shape[1:])
            self._write(start, type(initializer).from_config(config)(shape, dtype=self.dtype))

    def _agreed(self, value: Any) -> Any:
        """The first worker's value, which a new variable takes on every worker."""
        return tf.Variable(value).numpy() if self._spans_workers else value

    @property
    def _spans_workers(self) -> bool:
        return _replicas.spans_workers(self.strategy)

    @property
    def _copies(self) -> tuple[tf.Variable, ...]:
        return self.strategy.experimental_local_results(self.value)

    def _blocks(self, rows: int) -> Iterator[tuple[int, int]]:
        size = max(1, BLOCK_ELEMENTS // max(1, math.prod(self.shape[1:])))
        return ((start, min(start + size, rows)) for start in range(0, rows, size))

    def _write(self, start: int, rows: Any) -> None:
        ranks = _internals.replica_ids(self.strategy) if self.shards > 1 else None
        for index, copy in enumerate(self._copies):
            first = ranks[index] * self.shard_rows if ranks else 0
            low, high = max(start, first), min(start + rows.shape[0], first + self.shard_rows)
            if low < high:
                with tf.device(copy.device):
                    ids = tf.range(low - first, high - first, dtype=tf.int64)
                    update_rows(copy, ids, rows[low - start : high - start], "assign")

    def assign(self, value: Any) -> Any:
        """Replaces all `C` rows."""
        if not tf.executing_eagerly() or tf.is_tensor(value):
            if self.shards == 1:
                return super().assign(value)
            self._refuse_in_graph()
        if not hasattr(value, "shape") or isinstance(value, keras.Variable):
            value = np.asarray(value)
        if tuple(value.shape) != tuple(self.shape):
            raise ValueError(
                f"`value` must have the shape of '{self.path}', {self.shape}, got {value.shape}."
            )
        for start, end in self._blocks(self.shape[0]):
            self._write(start, value[start:end])
        return value

    def numpy(self) -> np.ndarray:
        """All `C` rows. If the shards lie on several workers, every worker must make the call."""
        self._refuse_in_graph()
        stored = np.empty(
            (self.shards, self.shard_rows, *self.shape[1:]), tf.as_dtype(self.dtype).as_numpy_dtype
        )
        for start, end in self._blocks(self.shard_rows):
            ids = tf.range(start, end, dtype=tf.int64)
            if self.shards > 1 and self._spans_workers:
                stored[:, start:end] = self._rows_of_all_shards(ids)
            else:
                for index, copy in enumerate(self._copies[: self.shards]):
                    stored[index, start:end] = copy.sparse_read(ids)
        return stored.reshape(-1, *self.shape[1:])[: self.shape[0]]

    @functools.cached_property
    def _rows_of_all_shards(self) -> Callable[[tf.Tensor], tf.Tensor]:
        """Takes ids within a shard, and fetches those rows from every worker."""

        def stacked(ids: tf.Tensor) -> tf.Tensor:
            return _replicas.stack(local_variable(self.value).sparse_read(ids))

        def fetch(ids: tf.Tensor) -> tf.Tensor:
            return self.strategy.experimental_local_results(self.strategy.run(stacked, (ids,)))[0]

        return tf.function(fetch, [tf.TensorSpec([None], tf.int64)], autograph=False)

    def __array__(self, dtype: Any = None, *, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self.value if self.shards == 1 else self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"<ClassTable path={self.path}, shape={self.shape}, shards={self.shards}>"

    def _refuse_in_graph(self) -> None:
        if self.shards > 1 and (not tf.executing_eagerly() or _replicas.count() > 1):
            raise ValueError(
                f"'{self.path}' is sharded, so it can be read or assigned as a whole only eagerly, "
                "outside `strategy.run`."
            )

    def check_replicas(self) -> None:
        """A step on a sharded table needs every shard's replica."""
        if self.shards not in (1, _replicas.count()) and not _internals.only_tracing_shapes():
            raise ValueError(
                f"'{self.path}' has {self.shards} shards, so this must run on as many replicas, "
                f"in `fit`, `evaluate` or `strategy.run`; got {_replicas.count()}."
            )

    def refuse_stock_optimizer(self) -> None:
        if self.shards > 1:
            raise ValueError(
                f"'{self.path}' is sharded, and this optimizer would update it wrongly. Use "
                "LazySGD, LazyAdam or LazyAdagrad, or give SGD, Adam, AdamW or Adagrad to "
                "`EmbeddingModel.compile`."
            )

    def refuse_tensorflow_checkpoint(self) -> None:
        if self.shards > 1:
            raise ValueError(
                f"'{self.path}' is sharded, and TensorFlow's formats would keep one shard only. "
                "Save to a `.keras` or `.weights.h5` file, or export `model.scorer()`."
            )


def _on_all_rows(name: str) -> Callable[..., Any]:
    """Keras' operator of this name, which would see one shard only."""

    def operator(table: ClassTable, *operands: Any) -> Any:
        if table.shards == 1:
            return getattr(keras.Variable, name)(table, *operands)
        return getattr(tf.convert_to_tensor(table), name)(*operands)

    return operator


for _name in ("add", "sub", "mul", "truediv", "matmul", "pow"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(ClassTable, _method, _on_all_rows(_method))
for _method in ("__getitem__", "__neg__", "__abs__", "__lt__", "__le__", "__gt__", "__ge__"):
    setattr(ClassTable, _method, _on_all_rows(_method))


def is_sharded(variable: Any) -> bool:
    return isinstance(variable, ClassTable) and variable.shards > 1


def is_table(variable: Any) -> bool:
    """Whether this is a head's table or bias, or the table of a `keras.layers.Embedding`."""
    embeddings = isinstance(variable, keras.Variable) and variable.name == "embeddings"
    return embeddings or isinstance(variable, ClassTable)
