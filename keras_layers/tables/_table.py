"""A weight with a row for each class, wherever those rows are stored."""

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_layers import _compat, replicas
from keras_layers.inputs import as_labels, optional
from keras_layers.tables._initializers import Distribution, constant_of, distribution_of
from keras_layers.tables._shards import Shards
from tf_ops import parts

BLOCK_ELEMENTS = 2**22  # Tables are filled and read in blocks, so that no second one is made.
_MOST_BLOCK_ROWS = 2**18  # The ids of narrow rows take more room than the rows do.
_ONE_DEVICE = tf.distribute.get_strategy()
STORAGES = ("bfloat16",)


class Table(_compat.Weight):
    """The variable behind `head.table`, `head.bias` and `Embedding.embeddings`.

    To its user, to Keras and in files it is one `[C, ...]` weight, however many shards hold it.

    Args:
        initializer: A Keras initializer.
        shape: The number of rows, and then the shape of each.
        dtype: A float type; Keras' `floatx` by default.
        sharded: Whether each replica holds only its share of the rows and of their slots.
        storage: `"bfloat16"` to store float32 rows in 16 bits, which updates round stochastically.
        trainable: Whether it trains.
        name: The variable's name.

    >>> table = Table("zeros", (1000, 2))
    >>> table.assign_rows([7], [[1.0, 2.0]])
    >>> table.rows([7, 0]).numpy().tolist()
    [[1.0, 2.0], [0.0, 0.0]]
    """

    storage: str | None = None
    rounding_seed = 0
    _start: Any = None  # The seed and the distribution that gave its values, until they change.

    def __init__(
        self,
        initializer: Any,
        shape: Any,
        dtype: Any = None,
        *,
        sharded: bool = False,
        storage: str | None = None,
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
        self.storage = optional(parts.as_choice)("storage", storage, STORAGES)
        if self.storage and (found := keras.backend.standardize_dtype(dtype)) != "float32":
            raise ValueError(f"`storage` needs float32 weights, got {found}.")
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
        shape, dtype = [self._shards.sizes[0], *self.shape[1:]], stored_type(self)
        needed = math.prod(shape) * dtype.size * len(self._shards.local)
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if needed > memory and not parts.has_gpu():
            raise ValueError(
                f"'{self.path}' of shape {self.shape} needs {needed / 1e9:,.0f} GB, but this "
                f"machine has {memory / 1e9:,.0f}. Lower `num_classes` or `embedding_dim`."
            )
        start = tf.cast(tf.constant(constant_of(initializer) or 0, tf.float64), dtype)
        modes = tf.VariableSynchronization
        return tf.Variable(
            lambda: (parts.filled_table if dtype.is_floating else tf.fill)(shape, start),
            trainable=dtype.is_floating,  # Keras decides what trains; tapes must be free to watch.
            name=self.name,
            synchronization=modes.ON_READ if self.shards > 1 else modes.AUTO,
        )

    def _fill(self, initializer: Any) -> None:
        """The values do not depend on the number of shards."""
        if (constant := constant_of(initializer)) is not None:
            self._start = (
                (0, Distribution((constant, 0, 1), False)) if self.dtype == "float32" else None
            )
            return
        distribution = distribution_of(initializer, self.shape)
        if distribution is None or math.prod(self.shape) <= BLOCK_ELEMENTS:
            with tf.device(parts.HOST):
                values = initializer(tuple(self.shape), dtype=self.dtype)
            self._assign_whole(self._agreed(values))
            return
        self._start = int(self._agreed(np.int64(initializer.seed))), distribution
        self._refill(*self._start)

    def _refill(self, seed: int, distribution: Distribution) -> None:
        for shard, copy in self._copies:
            with tf.device(copy.device):
                parts.fill_rows(copy, [seed, 0, self._shards.span(shard)[0]], *distribution)
        self._start = seed, distribution

    def _agreed(self, value: Any) -> Any:
        """The first worker's value, which a new variable takes on every worker."""
        return tf.Variable(value).numpy() if replicas.spans_workers(self._strategy) else value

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
                found.append(source_of(self, copy).gather(own, dtype, padded=True))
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
        write_rows(self, ids.ravel(), values.reshape(ids.size, *self.shape[1:]))

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yields `(first_id, array)` for all rows in order, each array of at most 64 MB.

        If the shards lie on several workers, every worker must go through them.
        """
        self._shards.check_outside_graphs()
        for start, end in bounds_of(self):
            if self._shards.span_workers:
                yield start, self.rows(np.arange(start, end)).numpy()
            else:
                yield start, read_block(self, start, end, tf.as_dtype(self.dtype)).numpy()

    def assign(self, value: Any) -> Any:
        """Replaces all `C` rows."""
        if value is self:
            return value
        note_change(self)
        if not tf.executing_eagerly() or (tf.is_tensor(value) and not isinstance(value, Table)):
            if self.shards == 1:
                return super().assign(value)
            self._shards.check_outside_graphs()
        self._assign_whole(value)
        return value

    def _assign_whole(self, value: Any) -> None:
        value = value if hasattr(value, "shape") else np.asarray(value)
        if tuple(value.shape) != tuple(self.shape):
            raise ValueError(misfit(self, value.shape, "`value`"))
        if isinstance(value, Table):
            for first, block in value.blocks():
                write_rows(self, first + np.arange(len(block)), block)
        else:
            for start, end in bounds_of(self, self._shards.local):
                write_rows(self, np.arange(start, end), value[start:end])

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
        if self.storage and self.shards == 1:  # A cast would give a bfloat16 gradient.
            return tf.convert_to_tensor(self.rows(tf.range(self.shape[0], dtype=tf.int64)), dtype)
        return tf.convert_to_tensor(self.value if self.shards == 1 else self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"<Table path={self.path}, shape={self.shape}, shards={self.shards}>"

    def _before_stock_optimizer(self) -> None:
        note_change(self)
        refuse_stock_optimizer(self)

    def _before_tensorflow_checkpoint(self) -> None:
        note_change(self)
        if self.shards > 1:
            raise ValueError(
                f"'{self.path}' is sharded, and TensorFlow's formats would keep one shard only. "
                "Use `keras_layers.Checkpoint`, a `.keras` or `.weights.h5` file, or export "
                "`model.scorer()`."
            )


def _on_all_rows(name: str) -> Callable[..., Any]:
    """Keras' operator of this name, which would see one shard only, or the stored type."""

    def operator(table: Table, *operands: Any) -> Any:
        if not peculiarity(table):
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


def source_of(table: Table, copy: tf.Variable | None = None) -> parts.RowSource:
    """The calling replica's rows, or those of another copy, for the kernels."""
    source = parts.RowSource.of(_compat.stored(table) if copy is None else copy)
    source = dataclasses.replace(source, frozen=not table.trainable)
    return source.as_float32() if table.storage else source


def note_change(variable: Any) -> None:
    if isinstance(variable, Table):
        variable._start = None


def way_back(table: Table) -> Callable[[], None] | None:
    """A function that gives it its present values again, if it is still as it was made."""
    return table._start and functools.partial(table._refill, *table._start)


def stored_type(table: Table) -> tf.DType:
    return tf.as_dtype(table.storage or table.dtype)


def peculiarity(variable: Any) -> str | None:
    """Why Keras cannot treat it as one plain variable, if it cannot."""
    if not isinstance(variable, Table):
        return None
    stored = variable.storage and f"stored in {variable.storage}"
    return "sharded" if variable.shards > 1 else stored


def refuse_stock_optimizer(table: Table) -> None:
    if cause := peculiarity(table):
        raise ValueError(
            f"'{table.path}' is {cause}, and this optimizer would update it wrongly. Use "
            "LazySGD, LazyAdam or LazyAdagrad, or give SGD, Adam, AdamW or Adagrad to "
            "`EmbeddingModel.compile`."
        )


def misfit(table: keras.Variable, shape: Any, source: str) -> str:
    """The message for values of another shape."""
    if len(shape) and tuple(shape[1:]) == tuple(table.shape[1:]):
        return (
            f"{source} has {shape[0]:,} classes, but '{table.path}' has {table.shape[0]:,}, in "
            f"shape {table.shape}. To change their number, load a model of {shape[0]:,} and call "
            "its `resized`."
        )
    return f"{source} must have the shape of '{table.path}', {table.shape}, got {tuple(shape)}."


def bounds_of(table: Table, shards: Iterable[int] | None = None) -> list[tuple[int, int]]:
    """The start and end of each block of these shards, or of all. No block spans two shards."""
    size = max(1, BLOCK_ELEMENTS // max(1, math.prod(table.shape[1:])))
    size = min(2 * size if table.storage and size > 1 else size, _MOST_BLOCK_ROWS)
    bounds: list[tuple[int, int]] = []
    for shard in sorted(set(range(table.shards) if shards is None else shards)):
        first, rows = table._shards.span(shard)
        cuts = {first, *range(-(-first // size) * size, first + rows, size), first + rows}
        bounds += itertools.pairwise(sorted(cuts))
    return bounds


def read_block(table: Table, start: int, end: int, dtype: tf.DType) -> tf.Tensor:
    """One of the blocks that this process holds."""
    shard = start // table._shards.sizes[0]
    copy = next(copy for own, copy in table._copies if own == shard)
    ids = np.arange(start, end) - table._shards.span(shard)[0]
    with tf.device(copy.device):
        return (
            source_of(table, copy).gather(ids, dtype)
            if dtype.is_floating
            else copy.sparse_read(ids)
        )


def write_rows(table: Table, ids: np.ndarray, values: Any) -> None:
    """Replaces those of these distinct rows that this process holds."""
    note_change(table)
    for shard, copy in table._copies:
        first, rows = table._shards.span(shard)
        held = (ids >= first) & (ids < first + rows)
        if not held.any():
            continue
        with tf.device(copy.device):
            slices = tf.IndexedSlices(values, np.where(held, ids - first, -1))
            if copy.dtype.is_floating:
                parts.update_rows(copy, slices, "assign")
            else:
                copy.scatter_update(tf.IndexedSlices(np.asarray(values)[held], ids[held] - first))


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
    """The first row, the number of rows and the variable of each shard in this process."""
    return [(*table._shards.span(shard), copy) for shard, copy in table._copies[: table.shards]]


def adopted(variable: keras.Variable) -> Table:
    """Makes a stock layer's variable a `Table`. It stays the same object, with the same values."""
    if not isinstance(variable, Table):
        variable.__class__, variable.shards = Table, 1
        variable._strategy = getattr(_compat.stored(variable), "distribute_strategy", _ONE_DEVICE)
    return variable
