"""The communication that a softmax needs, for a mirrored table and for a sharded table.

The *scored* rows and lines are those that this replica scores. With a mirrored table they are the
replica's own. With a sharded table they are the whole global batch.
"""

import tensorflow as tf

from keras_layers import replicas
from keras_layers.tables import Shards
from tf_ops.parts import TrueClasses, merged

Tensors = list[tf.Tensor]


class Mirrored:
    """Every replica holds all classes, and scores its own rows of the batch."""

    scores_all_rows = False

    def __init__(self, shards: Shards, true: TrueClasses) -> None:
        self.shards, self.true = shards, true
        self._layout: replicas.Layout | None = None

    @property
    def layout(self) -> replicas.Layout:
        """How many lines each replica has. The first use runs a collective."""
        if self._layout is None:  # `cached_property` would hold a lock that the replicas share.
            self._layout = replicas.Layout.of(tf.size(self.true.ids))
        return self._layout

    def rows_to_score(
        self, inputs: Tensors, weights: tf.Tensor | None
    ) -> tuple[Tensors, TrueClasses, tf.Tensor | None]:
        """Returns the embeddings, labels and weights of the rows that this replica scores."""
        return inputs, self.true, weights

    def lines_to_score(self, lines: TrueClasses) -> TrueClasses:
        """Returns other per-row classes, such as the excluded classes, for the scored rows."""
        return lines

    def to_global(self, *tensors: tf.Tensor | None, alike: bool = False) -> Tensors:
        """Takes values for the scored lines, and returns the values for the global batch."""
        return self.layout.gather(*tensors, alike=alike)

    def from_global(self, values: tf.Tensor) -> tf.Tensor:
        """Takes values for the global batch, and returns the values for the scored lines."""
        return self.layout.own(values)

    def to_own(self, values: tf.Tensor) -> tf.Tensor:
        """Takes values for the scored lines, and returns the values for this replica's lines."""
        return values

    def summed(self, values: Tensors) -> Tensors:
        """Sums values for the scored lines over all shards."""
        return values

    def merged(self, stats: tf.Tensor, alike: bool) -> tf.Tensor:
        """Merges each shard's statistics of the scored rows."""
        return stats

    def side_by_side(self, values: Tensors) -> Tensors:
        """Concatenates the shards' values `[B, n]` along the columns, with no gradient."""
        return values

    def stand_in(self, in_use: tf.Tensor) -> tf.Tensor:
        """Returns an id to read in place of -1, which stock optimizers reject in a gradient.

        A lazy optimizer moves every row that was read, so the id is one that is already `in_use`.
        """
        return in_use


class Sharded(Mirrored):
    """Every replica holds some of the classes, and scores the whole global batch against them."""

    scores_all_rows = True

    def rows_to_score(
        self, inputs: Tensors, weights: tf.Tensor | None
    ) -> tuple[Tensors, TrueClasses, tf.Tensor | None]:
        true = self.true
        if true.rows is not None:
            inputs = replicas.Layout.of(true.num_rows).gather(*inputs)
            return inputs, self.lines_to_score(true), None
        *inputs, labels, weights = self.layout.gather(*inputs, true.ids[:, 0], weights)
        return inputs, TrueClasses.of(labels, self.shards.rows, true.ignore_index), weights

    def lines_to_score(self, lines: TrueClasses) -> TrueClasses:
        return replicas.global_lines(lines)

    def to_global(self, *tensors: tf.Tensor | None, alike: bool = False) -> Tensors:
        return list(tensors)

    def from_global(self, values: tf.Tensor) -> tf.Tensor:
        return values

    def to_own(self, values: tf.Tensor) -> tf.Tensor:
        return self.layout.own(values)

    def summed(self, values: Tensors) -> Tensors:
        return replicas.total(values)

    def merged(self, stats: tf.Tensor, alike: bool) -> tf.Tensor:
        return merged(replicas.stack(stats, alike))

    def side_by_side(self, values: Tensors) -> Tensors:
        count, width = self.shards.count, values[0].shape[1]
        layout = replicas.Layout(tf.constant([width] * count))
        joined = layout.gather(*map(tf.transpose, values))
        return [tf.ensure_shape(tf.transpose(x), [None, count * width]) for x in joined]

    def stand_in(self, in_use: tf.Tensor) -> tf.Tensor:
        return tf.constant(-1, tf.int64)


def placement_of(shards: Shards, true: TrueClasses) -> Mirrored:
    shards.check_replicas()
    return (Sharded if shards.split else Mirrored)(shards, true)
