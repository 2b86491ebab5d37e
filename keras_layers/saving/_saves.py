"""One save: a folder with a TensorFlow checkpoint, in which each block of a table is a slice."""

import concurrent.futures
import dataclasses
import functools
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_layers import tables
from keras_layers.tables import Table
from tf_ops.parts import HOST

FORMAT = 2
MANIFEST = "manifest"  # The name of a tensor of JSON.
_THREADS = 4  # So that the disk works while a block is gathered and its checksum found.

Block = tuple[str, int, int]  # A table's name, and the start and end of some of its rows.


def flush(path: Any) -> None:
    """Waits until a file or a folder is on the disk, which is also when some find it full."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _in_threads(function: Callable[..., Any], blocks: Iterable[Block]) -> None:
    def without_result(block: Block) -> None:
        function(*block)

    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        try:
            list(pool.map(without_result, blocks))
        finally:
            pool.shutdown(cancel_futures=True)


def _slice_of(shape: Any, start: int, end: int) -> str:
    return " ".join(map(str, shape)) + f" {start},{end - start}" + ":-" * (len(shape) - 1)


def blocks_of(state: dict[str, Any], held: bool = True) -> list[Block]:
    """Those that this process holds, or else all."""
    return [
        (name, *bounds)
        for name, table in state.items()
        if isinstance(table, Table)
        for bounds in tables.bounds_of(table, tables.shards_of(table).local if held else None)
    ]


@dataclasses.dataclass(frozen=True)
class Save:
    """Its methods take a model's `state`: tables and tensors, by their names."""

    folder: Path

    @property
    def _prefix(self) -> str:
        return str(self.folder / "model")

    def _part(self, state: dict[str, Any], name: str, start: int) -> str:
        return str(self.folder / f"part-{list(state).index(name)}-{start}")

    def _write(self, prefix: str, names: list[str], slices: list[str], values: list[Any]) -> None:
        with tf.device(HOST):
            tf.raw_ops.SaveV2(
                prefix=prefix, tensor_names=names, shape_and_slices=slices, tensors=values
            )
        flush(f"{prefix}.data-00000-of-00001")

    def write_tables(self, state: dict[str, Any], mirrored_too: bool) -> None:
        """This worker's blocks."""

        def write(name: str, start: int, end: int) -> None:
            table = state[name]
            rows = tables.read_block(table, start, end, tables.stored_type(table))
            where = _slice_of(table.shape, start, end)
            self._write(self._part(state, name, start), [name], [where], [rows])

        blocks = blocks_of(state)
        _in_threads(write, (b for b in blocks if mirrored_too or tables.is_sharded(state[b[0]])))

    def finish(self, state: dict[str, Any], notes: dict[str, Any]) -> None:
        """Adds all that is no table, and joins the indexes of every worker's blocks."""
        entries = {
            name: [list(x.shape), (tables.stored_type(x) if isinstance(x, Table) else x.dtype).name]
            for name, x in state.items()
        }
        rest = {name: x for name, x in state.items() if not isinstance(x, Table)}
        rest[MANIFEST] = json.dumps({**notes, "format": FORMAT, "entries": entries})
        parts = [str(self.folder / "part-rest")]
        self._write(parts[0], list(rest), [""] * len(rest), list(rest.values()))
        parts += [self._part(state, name, start) for name, start, _ in blocks_of(state, False)]
        with tf.device(HOST):
            tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=parts, destination_prefix=self._prefix, delete_old_dirs=False
            )
        flush(f"{self._prefix}.index")
        flush(self.folder)

    def _read(self, name: str, dtype: Any, where: str = "") -> tf.Tensor:
        """It checks the checksum of all that it reads."""
        with tf.device(HOST):
            return tf.raw_ops.RestoreV2(
                prefix=self._prefix, tensor_names=[name], shape_and_slices=[where], dtypes=[dtype]
            )[0]

    @functools.cached_property
    def manifest(self) -> dict[str, Any]:
        found = json.loads(self._read(MANIFEST, tf.string).numpy())
        if found["format"] > FORMAT:
            raise ValueError(f"'{self.folder}' is from a later manyclass. Upgrade to read it.")
        return found

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {name: shape for name, (shape, _) in self.manifest["entries"].items()}

    def read(self, name: str, *bounds: int) -> tf.Tensor:
        """A whole entry, or its rows from a start to an end."""
        shape, dtype = self.manifest["entries"][name]
        return self._read(name, dtype, _slice_of(shape, *bounds) if bounds else "")

    def check_tables(self, state: dict[str, Any]) -> None:
        """It goes backwards, so that the system's cache then holds what is loaded first."""
        _in_threads(self.read, reversed(blocks_of(state)))

    def load_tables(self, state: dict[str, Any]) -> None:
        def load(name: str, start: int, end: int) -> None:
            tables.write_rows(state[name], np.arange(start, end), self.read(name, start, end))

        _in_threads(load, blocks_of(state))
