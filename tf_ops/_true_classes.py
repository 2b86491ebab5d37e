"""The forms in which a row may have any number of true classes."""

import dataclasses
from typing import Any

import tensorflow as tf

from tf_ops._arguments import as_ids
from tf_ops._devices import host_sees_values
from tf_ops._gradients import with_gradient
from tf_ops._pool_rows import bags_of


@dataclasses.dataclass(frozen=True)
class TrueClasses:
    """Padded ids `[B, T]`; or ids `[n, 1]` with the row of each, so that no row is padded."""

    ids: tf.Tensor
    rows: tf.Tensor | None
    num_rows: tf.Tensor  # int32, which stays on the host.
    ignore_index: int
    counted: tf.Tensor  # `[B]`: false for a row that has labels, all of them ignored.
    weights: tf.Tensor | None = None  # `[B]`: what each row's loss will be multiplied by.

    @classmethod
    def of(
        cls, labels: Any, num_classes: int, ignore_index: int, num_rows: tf.Tensor | None = None
    ) -> "TrueClasses":
        """From labels `[B]`, `[B, T]`, ragged `[B, None]` or sparse `[B, C]`.

        A sparse tensor's shape lies on the device, so `num_rows` spares the host a wait for it.
        """
        if not isinstance(labels, tf.RaggedTensor | tf.SparseTensor):
            labels = as_ids("labels", labels)
        if labels.shape.rank not in (1, 2):
            raise ValueError(f"`labels` must have shape [B] or [B, T], got {labels.shape}.")
        if isinstance(labels, tf.RaggedTensor):
            ids = as_ids("labels", labels.values)
            rows, num_rows = bags_of(labels.row_splits, ids), tf.size(labels.row_splits) - 1
            marked = tf.ones_like(ids, tf.bool)
        elif isinstance(labels, tf.SparseTensor):
            if not labels.shape.is_compatible_with([None, num_classes]):
                raise ValueError(
                    f"Sparse `labels` must have shape [B, {num_classes}], got {labels.shape}."
                )
            if num_rows is None or host_sees_values():
                num_rows = tf.cast(labels.dense_shape[0], tf.int32)
            rows, ids = labels.indices[:, 0], labels.indices[:, 1]
            marked = tf.cast(labels.values, tf.bool)
            ids = tf.where(marked, ids, tf.constant(ignore_index, tf.int64))
        else:
            ids = labels[:, None] if labels.shape.rank == 1 else labels
            counted = tf.reduce_any(tf.not_equal(ids, ignore_index), 1) | (tf.shape(ids)[1] == 0)
            return cls(ids, None, tf.shape(ids)[0], ignore_index, counted)

        def in_each_row(flags: tf.Tensor) -> tf.Tensor:
            return tf.math.unsorted_segment_sum(tf.cast(flags, tf.float32), rows, num_rows) > 0

        counted = in_each_row(tf.not_equal(ids, ignore_index)) | ~in_each_row(marked)
        return cls(ids[:, None], rows, num_rows, ignore_index, counted)

    @property
    def present(self) -> tf.Tensor:
        return tf.not_equal(self.ids, self.ignore_index)

    def masked(self, keep: tf.Tensor) -> "TrueClasses":
        """With the rows where `keep` is false ignored."""
        ignored = tf.constant(self.ignore_index, tf.int64)
        ids = tf.where(self.spread(keep)[:, None], self.ids, ignored)
        return dataclasses.replace(self, ids=ids, counted=self.counted & keep)

    def one_by_one(self) -> "TrueClasses":
        """The same with one id to a line."""
        if self.ids.shape[1] == 1:
            return self
        rows = tf.cast(tf.range(self.num_rows), tf.int64)[:, None] + tf.zeros_like(self.ids)
        return dataclasses.replace(
            self, ids=tf.reshape(self.ids, [-1, 1]), rows=tf.reshape(rows, [-1])
        )

    def spread(self, per_row: tf.Tensor) -> tf.Tensor:
        """Gives each line of `ids` its row's value."""
        return per_row if self.rows is None else take(per_row, self.rows)

    def collect(self, per_line: tf.Tensor) -> tf.Tensor:
        """Sums a value of each line of `ids` by rows."""
        if self.rows is None:
            return per_line
        return tf.math.unsorted_segment_sum(per_line, self.rows, self.num_rows)

    def hits(self, negatives: tf.Tensor) -> tf.Tensor:
        """`[B, K]`: which negatives, `[B, K]` or `[K]`, are true classes of their row."""
        negatives = negatives[None] if negatives.shape.rank == 1 else negatives
        same = tf.equal(self.ids[:, :, None], self._per_line(negatives)[:, None, :])
        found = tf.reduce_any(same & self.present[:, :, None], 1)
        return found if self.rows is None else self.collect(tf.cast(found, tf.float32)) > 0

    def _per_line(self, negatives: tf.Tensor) -> tf.Tensor:
        return negatives if negatives.shape[0] == 1 else self.spread(negatives)


def take(values: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """`tf.gather` with a dense gradient, as a layer's activations should get."""
    if not values.dtype.is_floating:
        return tf.gather(values, rows)

    def gradient(upstream: Any) -> list[tf.Tensor]:
        return [
            tf.math.unsorted_segment_sum(tf.convert_to_tensor(upstream), rows, tf.shape(values)[0])
        ]

    return with_gradient(tf.gather(tf.stop_gradient(values), rows), [values], gradient)
