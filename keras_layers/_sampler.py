"""Partial FC's sample of classes as a layer."""

from typing import Any

import keras
import tensorflow as tf

from keras_layers import _internals, _replicas
from keras_layers._labels import as_labels
from keras_layers._seeds import add_seed_weight, checked_seed, next_seed
from tf_ops import class_center_sample
from tf_ops._arguments import as_int


@keras.saving.register_keras_serializable("manyclass")
class PartialFCSampler(keras.Layer):
    """`labels -> (remapped, sampled)`: `class_center_sample` of the labels of all replicas.

    Both results are int32 for int32 labels, and int64 otherwise.

    Args:
        num_classes: The number of classes in all.
        num_samples: The least size of the sample; of each replica's, if sharded.
        sharded: If false, every replica gets the same sample and its own rows' remapped labels.
            If true, replica `r` samples among the classes from `r * ceil(C / N)` on, in local
            ids, and `remapped` covers the global batch and indexes the samples laid end to end.
        ignore_index: A label that samples nothing, and is remapped to -100.
        seed: An integer that fixes the sequence of samples.

    >>> remapped, sampled = PartialFCSampler(10, 4)([7, 2, 7])
    >>> remapped.numpy().tolist(), len(sampled)
    ([1, 0, 1], 4)
    """

    def __init__(
        self,
        num_classes: int,
        num_samples: int,
        *,
        sharded: bool = False,
        ignore_index: int = -100,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        _internals.take_any_inputs(self)
        self.num_classes = as_int("num_classes", num_classes, 1)
        self.num_samples = as_int("num_samples", num_samples, 1, self.num_classes)
        self.sharded, self.seed = bool(sharded), checked_seed(seed)
        self.ignore_index = as_int("ignore_index", ignore_index)
        self.seed_and_step = add_seed_weight(self, self.seed)
        self.built = True

    def _id_type(self, labels: Any) -> str:
        narrow = tf.as_dtype(getattr(labels, "dtype", "int64")) == tf.int32
        return "int32" if narrow and self.num_classes <= 2**31 else "int64"

    def call(self, labels: Any) -> tuple[tf.Tensor, tf.Tensor]:
        own = as_labels(labels)
        classes = _replicas.shard_sizes(self.num_classes, _replicas.count() if self.sharded else 1)
        remapped, sampled = class_center_sample(
            _replicas.gather(own),
            classes,
            [min(self.num_samples, size) for size in classes],
            rank=_replicas.rank() if self.sharded else 0,
            ignore_index=self.ignore_index,
            seed=next_seed(self.seed_and_step),
        )
        if not self.sharded and _replicas.count() > 1:
            rows = tf.shape(own, tf.int64)[0]
            first = _replicas.first_row(rows)
            remapped = tf.ensure_shape(remapped[first : first + rows], own.shape)
        dtype = self._id_type(labels)
        return tf.cast(remapped, dtype), tf.cast(sampled, dtype)

    def compute_output_spec(self, labels: Any) -> Any:
        shape = (None, *labels.shape[1:]) if self.sharded else labels.shape
        dtype = self._id_type(labels)
        return keras.KerasTensor(shape, dtype), keras.KerasTensor((None,), dtype)

    def get_config(self) -> dict[str, Any]:
        names = ("num_classes", "num_samples", "sharded", "ignore_index", "seed")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}
