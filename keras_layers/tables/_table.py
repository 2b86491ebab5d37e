"""A weight with a row for each class, wherever those rows are stored."""

import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_layers import _compat, replicas
from keras_layers.inputs import as_labels
from keras_layers.tables._shards import Shards
from tf_ops import parts

BLOCK_ELEMENTS = 2**22  # Tables are filled and read in blocks, so that no second one is made.
_ONE_DEVICE = tf.distribute.get_strategy()
_RANDOM = (
    keras.initializers.RandomNormal,
    keras.initializers.RandomUniform,
    keras.initializers.TruncatedNormal,
)


def _constant_of(initializer: Any) -> float | None:
    if type(initializer) is keras.initializers.Constant and np.ndim(initializer.value) == 0:
        return float(initializer.value)
    return {keras.initializers.Zeros: 0.0, keras.initializers.Ones: 1.0}.get(type(initializer))


class Table(_compat.Weight):
    """The variable behind `head.table`, `head.bias` and `Embedding.embeddings`.

    To its user, to Keras and in files it is one `[C, ...]` weight, however many shards hold it.

    Args:
        initializer: A Keras initializer.
        shape: The number of rows, and then the shape of each.
        dtype: A float type; Keras' `floatx` by default.
        sharded: Whether each replica holds only its share of the rows and of their slots.
        trainable: Whether it trains.
        name: The variable's name.

    >>> table = Table("zeros", (1000, 2))
    >>> table.assign_rows([7], [[1.0, 2.0]])
    >>> table.rows([7, 0]).numpy().tolist()
    [[1.0, 2.0], [0.0, 0.0]]
    """

    def __init__(
        self,
        initializer: Any,
        shape: Any,
        dtype: Any = None,
        *,
        sharded: bool = False,
        trainable: bool = True,
        name: str | None = None,
    ) -> None:
        shape = tuple(parts.as_int("shape", size, 0) for size in shape)
        if not shape:
            raise ValueError("`shape` must have an axis of rows, got ().")
        self._strategy = tf.distribute.get_strategy()
        self.shards = (
            self._strategy.num_replicas_in_sync if parts.as_bool("sharded", sharded) else 1
        )
        initializer = keras.initializers.get(initializer)
        super().__init__(initializer, shape, dtype, trainable, autocast=False, name=name)

    @functools.cached_property
    def _shards(self) -> Shards:
        return Shards(self.path, self.shape[0], self.shards, self._strategy)

    @property
    def _copies(self) -> list[tuple[int, tf.Variable]]:
        """The shard and the variable of each replica in this process."""
        copies = self._strategy.experimental_local_results(_compat.stored(self))
        return list(zip(self._shards.local, copies, strict=False))

    def _create(self, initializer: Any) -> tf.Variable:
        shape = [self._shards.sizes[0], *self.shape[1:]]
        needed = math.prod(shape) * tf.as_dtype(self.dtype).size * len(self._shards.local)
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if needed > memory and not parts.has_gpu():
            raise ValueError(
                f"'{self.path}' of shape {self.shape} needs {needed / 1e9:,.0f} GB, but this "
                f"machine has {memory / 1e9:,.0f}. Lower `num_classes` or `embedding_dim`."
            )
        start = tf.constant(_constant_of(initializer) or 0, self.dtype)
        modes = tf.VariableSynchronization
        return tf.Variable(
            lambda: parts.filled_table(shape, start),
            trainable=True,  # Keras decides what trains; tapes must be free to watch it.
            name=self.name,
            synchronization=modes.ON_READ if self.shards > 1 else modes.AUTO,
        )

    def _fill(self, initializer: Any) -> None:
        """The values do not depend on the number of shards."""
        if _constant_of(initializer) is not None:
            return
        whole = math.prod(self.shape) <= BLOCK_ELEMENTS
        if whole or type(initializer) not in _RANDOM or not isinstance(initializer.seed, int):
            self._write_from(0, self._agreed(initializer(tuple(self.shape), dtype=self.dtype)))
            return
        config, seed = initializer.get_config(), int(self._agreed(np.int64(initializer.seed)))
        for start, end in self._bounds(0, self.shape[0]):
            config["seed"] = int(np.random.SeedSequence([seed, start]).generate_state(1)[0] >> 1)
            shape = (end - start, *self.shape[1:])
            self._write_from(start, type(initializer).from_config(config)(shape, dtype=self.dtype))

    def _agreed(self, value: Any) -> Any:
        """The first worker's value, which a new variable takes on every worker."""
        return tf.Variable(value).numpy() if replicas.spans_workers(self._strategy) else value

    def _bounds(self, first: int, rows: int) -> Iterator[tuple[int, int]]:
        size, end = max(1, BLOCK_ELEMENTS // max(1, math.prod(self.shape[1:]))), first + rows
        return ((start, min(start + size, end)) for start in range(first, end, size))

    def _write(self, ids: Any, values: Any) -> None:
        for shard, copy in self._copies:
            with tf.device(copy.device):
                own = self._shards.within(shard, tf.constant(ids, tf.int64))
                parts.update_rows(copy, tf.IndexedSlices(values, own), "assign")

    def _write_from(self, start: int, values: Any) -> None:
        self._write(np.arange(start, start + values.shape[0]), values)

    def rows(self, ids: Any) -> tf.Tensor:
        """`[..., D]` for ids of any shape, at the cost of those rows. The gradient is sparse.

        On a sharded table, every replica of a step must make the call, each with ids of its own.
        Outside a step, every worker must make it with the same ids.
        """
        ids = as_labels(ids, "ids")
        if isinstance(ids, tf.RaggedTensor):
            return ids.with_flat_values(self.rows(ids.flat_values))
        return rows_as(self, ids, tf.as_dtype(self.dtype))

    def _rows_outside_steps(self, ids: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        if self._shards.span_workers:
            return tf.cast(self._rows_from_workers(ids), dtype)
        ids, found = parts.check_ids(ids, self.shape[0]), []
        for shard, copy in self._copies:
            with tf.device(copy.device):
                own = self._shards.within(shard, ids)
                found.append(parts.RowSource.of(copy).gather(own, dtype, padded=True))
        return tf.add_n(found)

    @functools.cached_property
    def _rows_from_workers(self) -> Callable[[tf.Tensor], tf.Tensor]:
        def on_replica(ids: tf.Tensor) -> tf.Tensor:
            return self._shards.fetch(_reader(self, tf.as_dtype(self.dtype)), [(ids, None)])[0][0]

        def fetch(ids: tf.Tensor) -> tf.Tensor:
            return self._strategy.experimental_local_results(
                self._strategy.run(on_replica, (ids,))
            )[0]

        return tf.function(fetch, reduce_retracing=True, autograph=False)

    def assign_rows(self, ids: Any, values: Any) -> None:
        """Replaces those rows, eagerly. A repeated id, or one out of range, changes nothing."""
        if not tf.executing_eagerly() or replicas.count() > 1:
            raise ValueError("`assign_rows` works only eagerly, outside `strategy.run`.")
        ids, values = np.asarray(as_labels(ids, "ids")), np.asarray(values)
        shape = (*ids.shape, *self.shape[1:])
        if (values.shape != shape and (ids.size or values.size)) or values.dtype.kind in "OSU":
            raise ValueError(
                f"`values` must be numbers of shape {shape}, got {values.dtype} {values.shape}."
            )
        distinct, counts = np.unique(ids, return_counts=True)
        if (bad := distinct[(counts > 1) | (distinct < 0) | (distinct >= self.shape[0])]).size:
            raise ValueError(f"`ids` must be distinct and in [0, {self.shape[0]}), got {bad[0]}.")
        self._write(ids.ravel(), values.reshape(ids.size, *self.shape[1:]))

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yields `(first_id, array)` for all rows in order, each array of at most 64 MB.

        If the shards lie on several workers, every worker must go through them.
        """
        self._shards.check_outside_graphs()
        if self._shards.span_workers:
            for start, end in self._bounds(0, self.shape[0]):
                yield start, self.rows(np.arange(start, end)).numpy()
            return
        for shard, copy in self._copies[: self.shards]:
            first, size = self._shards.span(shard)
            for start, end in self._bounds(first, size):
                with tf.device(copy.device):
                    block = parts.RowSource.of(copy).gather(np.arange(start, end) - first)
                yield start, block.numpy()

    def assign(self, value: Any) -> Any:
        """Replaces all `C` rows."""
        if not tf.executing_eagerly() or tf.is_tensor(value):
            if self.shards == 1:
                return super().assign(value)
            self._shards.check_outside_graphs()
        if not hasattr(value, "shape") or isinstance(value, keras.Variable):
            value = np.asarray(value)
        if tuple(value.shape) != tuple(self.shape):
            raise ValueError(
                f"`value` must have the shape of '{self.path}', {self.shape}, got {value.shape}."
            )
        for start, end in self._bounds(0, self.shape[0]):
            self._write_from(start, value[start:end])
        return value

    def numpy(self) -> np.ndarray:
        """All `C` rows. If the shards lie on several workers, every worker must make the call."""
        self._shards.check_outside_graphs()
        whole = np.empty(self.shape, tf.as_dtype(self.dtype).as_numpy_dtype)
        for first, block in self.blocks():
            whole[first : first + len(block)] = block
        return whole

    def __array__(self, dtype: Any = None, *, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self.value if self.shards == 1 else self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"<Table path={self.path}, shape={self.shape}, shards={self.shards}>"

    def _before_stock_optimizer(self) -> None:
        self._shards.refuse_stock_optimizer()

    def _before_tensorflow_checkpoint(self) -> None:
        if self.shards > 1:
            raise ValueError(
                f"'{self.path}' is sharded, and TensorFlow's formats would keep one shard only. "
                "Save to a `.keras` or `.weights.h5` file, or export `model.scorer()`."
            )


def _on_all_rows(name: str) -> Callable[..., Any]:
    """Keras' operator of this name, which would see one shard only."""

    def operator(table: Table, *operands: Any) -> Any:
        if table.shards == 1:
            return getattr(keras.Variable, name)(table, *operands)
        return getattr(tf.convert_to_tensor(table), name)(*operands)

    return operator


for _name in ("add", "sub", "mul", "truediv", "matmul", "pow"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(Table, _method, _on_all_rows(_method))
for _method in ("__getitem__", "__neg__", "__abs__", "__lt__", "__le__", "__gt__", "__ge__"):
    setattr(Table, _method, _on_all_rows(_method))


def _reader(table: Table, dtype: tf.DType) -> Callable[[tf.Tensor, bool], list[tf.Tensor]]:
    return lambda ids, padded: [source_of(table).gather(ids, dtype, padded=padded)]


def source_of(table: Table) -> parts.RowSource:
    """The calling replica's rows, for the kernels."""
    return parts.RowSource.of(_compat.stored(table))


def shards_of(table: Table) -> Shards:
    return table._shards


@tf.autograph.experimental.do_not_convert
def rows_as(table: Table, ids: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """`table.rows` for int64 ids, in another type."""
    if table.shards == 1 or _compat.only_tracing_shapes():
        return source_of(table).gather(ids, dtype)
    if replicas.count() == 1:
        return table._rows_outside_steps(ids, dtype)
    layout = replicas.Layout.of(tf.size(ids))
    (all_ids,) = layout.gather(tf.reshape(ids, [-1]))
    ((rows,),) = table._shards.fetch(_reader(table, dtype), [(all_ids, layout)])
    return tf.reshape(rows, tf.concat([tf.shape(ids), table.shape[1:]], 0))


def local_parts(table: Table) -> list[tuple[int, int, Any]]:
    """The first row, the number of rows and the variable of each shard, outside a step."""
    if table._shards.span_workers:
        return [(0, table.shape[0], tf.constant(table.numpy()))]
    return [(*table._shards.span(shard), copy) for shard, copy in table._copies[: table.shards]]


def adopted(variable: keras.Variable) -> Table:
    """Makes a stock layer's variable a `Table`. It stays the same object, with the same values."""
    if not isinstance(variable, Table):
        variable.__class__, variable.shards = Table, 1
        variable._strategy = getattr(_compat.stored(variable), "distribute_strategy", _ONE_DEVICE)
    return variable
