"""The undocumented interfaces of Keras' files."""

import contextlib
import operator
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from keras.src.saving import saving_lib
from keras.src.utils import io_utils

_BFLOAT16 = tf.bfloat16.as_numpy_dtype


class _Groups(saving_lib.H5IOStore):
    """Gives each object that Keras visits a dict for its variables."""

    def __init__(self) -> None:
        self.groups: dict[str, dict[str, Any]] = {}

    def __bool__(self) -> bool:
        return True

    def make(self, path: str, metadata: Any = None) -> dict[str, Any]:
        return self.groups.setdefault(f"{path}/vars".removeprefix("/"), {})

    get = make

    def has_path(self, path: str) -> bool:
        return True


def saved_state(saveable: Any) -> dict[str, Any]:
    """What a weights file would hold, by the names that it would have there. Nothing is copied."""
    store = _Groups()
    saving_lib._save_state(saveable, store, None, "", set())
    return {f"{path}/{key}": x for path, group in store.groups.items() for key, x in group.items()}


def load_state(saveable: Any, state: dict[str, Any]) -> None:
    """Loads such values as from a file."""
    store = _Groups()
    for name, value in state.items():
        path, _, key = name.rpartition("/")
        store.groups.setdefault(path, {})[key] = value
    errors: dict[int, tuple[Any, Exception]] = {}
    options = {"visited_saveables": set(), "failed_saveables": set(), "error_msgs": errors}
    saving_lib._load_state(saveable, store, None, "", **options)
    for _, error in errors.values():
        raise error


def shapes_in_file(path: Any) -> dict[str, tuple[int, ...]]:
    """Of each array in a `.weights.h5` file, by its name."""
    shapes = {}

    def note(name: str, entry: Any) -> None:
        if hasattr(entry, "shape"):
            shapes[name] = entry.shape

    with contextlib.closing(saving_lib.H5IOStore(path)) as store:
        store.h5_file.visititems(note)
    return shapes


def may_write(path: Any, overwrite: bool) -> bool:
    """Asks as Keras does."""
    return (
        overwrite or not os.path.exists(path) or io_utils.ask_to_proceed_with_overwrite(str(path))
    )


class _Dataset:
    """An array in a file, which holds bfloat16 as opaque bytes."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self.shape = dataset, dataset.shape
        self._dtype = _BFLOAT16 if dataset.attrs.get("dtype") == "bfloat16" else dataset.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self._dataset[rows].view(self._dtype)

    def __array__(self, dtype: Any = None, *, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def dataset_in(store: Any, key: str) -> _Dataset | None:
    """An entry that can be read in slices, if the store is one plain file."""
    if type(store) is not saving_lib.H5IOStore:
        return None
    read = getattr(saving_lib, "safe_get_h5_dataset", operator.getitem)  # Keras 3.12.0 has none.
    return _Dataset(read(store._h5_entry_group, key))


@contextlib.contextmanager
def new_dataset(store: Any, key: str, shape: tuple[int, ...], dtype: Any) -> Iterator[Any]:
    """An entry to fill in slices. It is in memory meanwhile unless the store is one plain file."""
    if type(store) is not saving_lib.H5IOStore:
        yield (whole := np.empty(shape, dtype))
        store[key] = whole
        return
    if not store._h5_entry_initialized:
        store._create_h5_group(store._h5_entry_path)
    dataset = store._h5_entry_group.create_dataset(key, shape, dtype)
    if dtype == _BFLOAT16:
        dataset.attrs["dtype"] = "bfloat16"
    yield dataset
