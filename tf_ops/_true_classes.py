"""Labels for rows that may have any number of true classes."""

import dataclasses
from typing import Any

import tensorflow as tf

from tf_ops._arguments import INT64_MAX, as_ids, in_range
from tf_ops._devices import host_sees_values
from tf_ops._gradients import with_gradient
from tf_ops._internals import in_xla
from tf_ops._pool_rows import bags_of
from tf_ops._sparse_gradients import sum_rows

_FEW = 8  # Up to this many labels in a row, comparing all pairs is faster than searching.


@dataclasses.dataclass(frozen=True)
class TrueClasses:
    """The classes of each row of a batch, in one of two forms.

    If `rows` is None, `ids` is `[B, T]`, padded with `ignore_index`. Otherwise `ids` is `[n, 1]`,
    and `rows` gives the batch row of each id, so that no row needs padding.

    A *line* is one entry along the first axis of `ids`. After `one_by_one`, each line is one pair
    of a row and a class. A *gain* is the weight of a label within its row.
    """

    ids: tf.Tensor
    rows: tf.Tensor | None
    num_rows: tf.Tensor  # An int32, so that TensorFlow keeps it in host memory.
    ignore_index: int
    counted: tf.Tensor  # `[B]`: false for a row that has labels, all of which are ignored.
    weights: tf.Tensor | None = None  # `[B]`: what each row's loss will be multiplied by.
    gains: tf.Tensor | None = None  # `[n]`: the weight of each line within its row.

    @classmethod
    def of(
        cls, labels: Any, num_classes: int, ignore_index: int, num_rows: tf.Tensor | None = None
    ) -> "TrueClasses":
        """Converts labels `[B]`, `[B, T]`, ragged `[B, None]` or sparse `[B, C]`.

        A sparse tensor's shape is in device memory. Passing `num_rows` saves the host a wait for
        it.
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
        elif labels.shape.rank == 1:
            counted = tf.not_equal(labels, ignore_index)
            return cls(labels[:, None], None, tf.shape(labels)[0], ignore_index, counted)
        else:
            counted = tf.reduce_any(tf.not_equal(labels, ignore_index), 1)
            counted |= tf.shape(labels)[1] == 0
            return cls(labels, None, tf.shape(labels)[0], ignore_index, counted)

        def in_each_row(flags: tf.Tensor) -> tf.Tensor:
            return tf.math.unsorted_segment_sum(tf.cast(flags, tf.float32), rows, num_rows) > 0

        counted = in_each_row(tf.not_equal(ids, ignore_index)) | ~in_each_row(marked)
        return cls(ids[:, None], rows, num_rows, ignore_index, counted)

    @property
    def present(self) -> tf.Tensor:
        return tf.not_equal(self.ids, self.ignore_index)

    def masked(self, keep: tf.Tensor) -> "TrueClasses":
        """Returns a copy that ignores the rows where `keep` is false."""
        ignored = tf.constant(self.ignore_index, tf.int64)
        ids = tf.where(self.spread(keep)[:, None], self.ids, ignored)
        return dataclasses.replace(self, ids=ids, counted=self.counted & keep)

    def one_by_one(self) -> "TrueClasses":
        """Returns the same labels with one id in each line."""
        if self.ids.shape[1] == 1:
            return self
        rows = tf.cast(tf.range(self.num_rows), tf.int64)[:, None] + tf.zeros_like(self.ids)
        return dataclasses.replace(
            self, ids=tf.reshape(self.ids, [-1, 1]), rows=tf.reshape(rows, [-1])
        )

    def spread(self, per_row: tf.Tensor) -> tf.Tensor:
        """Takes a value for each row, and returns a value for each line."""
        return per_row if self.rows is None else take(per_row, self.rows)

    def collect(self, per_line: tf.Tensor) -> tf.Tensor:
        """Takes a value for each line, and returns each row's sum."""
        if self.rows is None:
            return per_line
        return tf.math.unsorted_segment_sum(per_line, self.rows, self.num_rows)

    @property
    def line_rows(self) -> tf.Tensor:
        """The row of each line of `ids`."""
        return tf.cast(tf.range(self.num_rows), tf.int64) if self.rows is None else self.rows

    def total(self, per_line: tf.Tensor) -> tf.Tensor:
        """Like `collect`, but weights each line by its gain, if there are gains."""
        if self.gains is not None:
            weighted = per_line * tf.cast(self.gains, per_line.dtype)
            per_line = tf.where(self.present[:, 0], weighted, tf.zeros_like(weighted))
        return self.collect(per_line)

    def without(self, dropped: tf.Tensor) -> "TrueClasses":
        """Returns a copy in which the `dropped` lines are padding."""
        ids = tf.where(dropped[:, None], tf.constant(self.ignore_index, tf.int64), self.ids)
        return dataclasses.replace(self, ids=ids)

    def _by_keys(self, values: tf.Tensor, base: int | tf.Tensor) -> tf.IndexedSlices:
        """Sums the lines' values by the key `row * base + id`. Keys ascend, padded with -1."""
        used = self.present[:, 0] & in_range(self.ids[:, 0], base)
        keys = tf.where(used, self.line_rows * base + self.ids[:, 0], tf.constant(-1, tf.int64))
        return sum_rows(tf.IndexedSlices(values, keys), INT64_MAX)

    def with_gains(self, gains: tf.Tensor, num_classes: int) -> "TrueClasses":
        """Returns a copy that lists each of a row's ids once, with the sum of that id's gains.

        A row that has an invalid id keeps only an invalid id, so that the row gets no gradient.
        """
        bad = num_classes + (self.ignore_index == num_classes)
        lines = self.one_by_one().without(tf.equal(gains, 0))
        faulty = tf.cast(lines.present & ~in_range(lines.ids, num_classes), tf.float32)
        spoilt = lines.present & (lines.spread(lines.collect(faulty)) > 0)
        lines = dataclasses.replace(
            lines, ids=tf.where(spoilt, tf.constant(bad, tf.int64), lines.ids)
        )
        merged = lines._by_keys(tf.stop_gradient(gains), bad + 1)
        keys = tf.maximum(merged.indices, 0)
        rows = keys // (bad + 1)
        ids = (keys - rows * (bad + 1))[:, None]
        lines = dataclasses.replace(self, ids=ids, rows=rows, gains=tf.stop_gradient(merged.values))
        return lines.without(merged.indices < 0)

    def keys(self, num_classes: int | tf.Tensor) -> tf.Tensor:
        """Returns each distinct `row * num_classes + id` in ascending order, padded with -1."""
        lines = self.one_by_one()
        return lines._by_keys(tf.zeros([tf.size(lines.ids), 0]), num_classes).indices

    def keyed(self, num_classes: int) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the `keys` and each key's gain. The lines must have gains."""
        found = self._by_keys(self.gains, num_classes)
        return found.indices, found.values

    def joined(self, other: "TrueClasses") -> "TrueClasses":
        """Concatenates the lines of both objects, without gains. Each line must hold one id."""
        ids = tf.concat([self.ids, other.ids], 0)
        rows = tf.concat([self.line_rows, other.line_rows], 0)
        return dataclasses.replace(self, ids=ids, rows=rows, gains=None)

    def keys_among(self, classes: tf.Tensor) -> tf.Tensor:
        """Returns the `keys`, with each id replaced by its index in `classes`.

        Ids that are not in `classes` are dropped. `classes` must ascend, and may be padded with -1.
        """
        lines, last = self.one_by_one(), tf.constant([INT64_MAX], tf.int64)
        ordered = tf.concat([tf.where(classes < 0, last, classes), last], 0)
        places = search_sorted(ordered, lines.ids[:, 0])
        among = lines.present[:, 0] & tf.equal(tf.gather(ordered, places), lines.ids[:, 0])
        lines = dataclasses.replace(lines, ids=places[:, None], ignore_index=-1).without(~among)
        return lines.keys(tf.size(classes, tf.int64))

    def contains(self, rows: tf.Tensor, ids: tf.Tensor, num_classes: int) -> tf.Tensor:
        """Whether each of `ids` is a class of its entry in `rows`. The two tensors broadcast."""
        keys, last = self.keys(num_classes), tf.constant([INT64_MAX], tf.int64)
        keys, wanted = (
            tf.concat([tf.where(keys < 0, last, keys), last], 0),
            rows * num_classes + ids,
        )
        found = tf.gather(keys, search_sorted(keys, tf.reshape(wanted, [-1])))
        return tf.equal(tf.reshape(found, tf.shape(wanted)), wanted) & in_range(ids, num_classes)

    def best_lines(self, values: tf.Tensor, usable: tf.Tensor) -> tf.Tensor:
        """Returns the index of each row's usable line with the highest value.

        The lower id wins a tie. A row with no usable line gets `n`, the number of lines.
        """
        lines = tf.cast(tf.range(tf.size(values)), tf.float64)
        values, none = tf.cast(tf.stop_gradient(values), tf.float64), tf.constant(1e300, tf.float64)
        keys = [
            tf.where(tf.math.is_nan(values), -none, -values),
            tf.cast(self.ids[:, 0], tf.float64),
        ]
        for key in [*keys, lines]:
            key = tf.where(usable, tf.clip_by_value(key, -none, none), none)
            least = tf.math.unsorted_segment_min(key, self.line_rows, self.num_rows)
            usable &= tf.equal(key, self.spread(least))
        return tf.cast(tf.minimum(least, tf.cast(tf.size(values), tf.float64)), tf.int64)

    def places(self, values: tf.Tensor) -> tf.Tensor:
        """Returns each line's rank in its row by value. Earlier lines win ties; padding is last."""
        if self.rows is None:
            return tf.zeros_like(values)
        keys = tf.where(self.present[:, 0], tf.stop_gradient(values), values.dtype.min)
        order = tf.cast(tf.argsort(keys, direction="DESCENDING", stable=True), tf.int64)
        rows = tf.cast(tf.gather(self.rows, order), tf.float64)
        order = tf.gather(order, tf.argsort(rows, stable=True))
        positions = tf.cast(tf.range(tf.size(order)), tf.float64)
        positions = tf.math.unsorted_segment_sum(positions, order, tf.size(order))
        starts = tf.cumsum(self.collect(tf.ones_like(positions)), exclusive=True)
        return tf.cast(positions - self.spread(starts), values.dtype)

    def hits(self, negatives: tf.Tensor, num_classes: int) -> tf.Tensor:
        """Returns flags `[B, K]`: which negatives, `[B, K]` or `[K]`, are labels of their row."""
        negatives = negatives[None] if negatives.shape.rank == 1 else negatives
        if self.rows is not None or self.ids.shape[1] not in range(_FEW + 1):
            rows = tf.cast(tf.range(self.num_rows), tf.int64)[:, None]
            return self.contains(rows, negatives, num_classes)
        same = tf.equal(self.ids[:, :, None], negatives[:, None, :])
        return tf.reduce_any(same & self.present[:, :, None], 1)


def search_sorted(keys: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
    """Like `tf.searchsorted`, which under XLA would compare all pairs.

    The last key must be at least as large as every wanted value.
    """
    if not in_xla():
        return tf.searchsorted(keys, wanted, out_type=tf.int64)
    places, last = tf.zeros_like(wanted), tf.cast(tf.size(keys) - 1, tf.int64)
    for bit in reversed(range((keys.shape[0] or 2**31).bit_length())):
        probes = tf.minimum(places + (2**bit - 1), last)
        places = tf.where(tf.gather(keys, probes) < wanted, probes + 1, places)
    return places


def take(values: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Like `tf.gather`, but with a dense gradient, which suits a layer's activations."""
    if not values.dtype.is_floating:
        return tf.gather(values, rows)

    def gradient(upstream: Any) -> list[tf.Tensor]:
        return [
            tf.math.unsorted_segment_sum(tf.convert_to_tensor(upstream), rows, tf.shape(values)[0])
        ]

    return with_gradient(tf.gather(tf.stop_gradient(values), rows), [values], gradient)
