"""The input and the result of a head's loss, and the terms that all heads use.

- A *row* is one embedding of the batch.
- A *line* is one pair of a row and a class. A row with three labels has three lines.
- A row *counts* unless its label is ignored or a mask hides the row.
- A label's *rank* is the number of classes that beat it, so the best class has rank 0.
- The *global batch* is the rows of all replicas together.
"""

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from tf_ops.parts import TrueClasses, rows_or_zeros


@dataclasses.dataclass(frozen=True)
class Batch:
    """This replica's rows, flattened."""

    inputs: list[tf.Tensor]  # Each `[B, D]`.
    true: TrueClasses  # The labels, with the mask applied and with the rows' weights.
    sampled: bool
    training: bool
    # The metrics look at this many top places. A rank of `depth` or more need not be exact. None if
    # no metric reads the ranks.
    depth: int | None
    for_mean: bool = False  # Whether the caller uses only the mean loss of the global batch.
    # Whether nothing but the update will read the table's gradient. The update can then compute
    # that gradient itself.
    fused_update: bool = False
    exclude: TrueClasses | None = None  # The classes to leave out when ranking a row's labels.
    # The negatives that the user gave for each row, without the row's own labels.
    negatives: TrueClasses | None = None
    # Whether the shards, taken in turn, hold the classes by rising id. Ties are settled by that
    # order.
    in_order: bool = True

    @property
    def ranked(self) -> bool:
        return self.depth is not None

    @property
    def ranks_plainly(self) -> bool:
        """Whether the metrics need only the rank that the softmax gives each row's best label."""
        several = self.true.ids.shape[1] != 1 or self.true.rows is not None
        if not self.depth:
            return True
        return self.in_order and not (self.exclude or (several and self.depth > 1))

    def without_padding(self) -> "Batch":
        """Zeroes ignored and masked rows, so that a NaN in such a row reaches no gradient."""
        inputs = [rows_or_zeros(self.true.counted, x) for x in self.inputs]
        return dataclasses.replace(self, inputs=inputs)


class Losses(NamedTuple):
    """A head's losses and ranks."""

    loss: tf.Tensor  # The loss of each row, before sample weights.
    plain_loss: tf.Tensor  # For each line of `true`: the cross entropy without margin or smoothing.
    rank: tf.Tensor  # For each line of `true`: how many classes beat the label.
    true: TrueClasses
    # Whether the values cover the global batch. True only if the caller set `Batch.for_mean`.
    is_global: bool = False
    # The number of sampled classes among which the labels were ranked, if sampled.
    draws: int | None = None
