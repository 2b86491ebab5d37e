"""What a head's loss is given, and what it finds."""

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from tf_ops.parts import TrueClasses, rows_or_zeros


@dataclasses.dataclass(frozen=True)
class Batch:
    """This replica's flat rows."""

    inputs: list[tf.Tensor]  # Each `[B, D]`.
    true: TrueClasses  # With the mask applied, and with the weights.
    sampled: bool
    training: bool
    ranked: bool  # Whether the caller wants the metrics.
    for_mean: bool = False  # Whether it wants only the mean of the losses.
    depth: int = 1  # A rank from here on need only be known to be so high.
    exclude: TrueClasses | None = None  # What cannot outrank a label, one to a line.
    negatives: TrueClasses | None = None  # Given for each row, one to a line. None is a label.

    @property
    def ranks_plainly(self) -> bool:
        """Whether the metrics need no more than the rank of each row's best label."""
        several = self.true.ids.shape[1] != 1 or self.true.rows is not None
        return not (self.ranked and self.depth) or not (self.exclude or several and self.depth > 1)

    def without_padding(self) -> "Batch":
        """With zeros in the rows that do not count, so that a NaN there reaches no gradient."""
        inputs = [rows_or_zeros(self.true.counted, x) for x in self.inputs]
        return dataclasses.replace(self, inputs=inputs)


class Losses(NamedTuple):
    """Of this replica's rows; or of all replicas' rows, which only a `for_mean` batch can get."""

    loss: tf.Tensor  # For each row, not yet weighted.
    plain_loss: tf.Tensor  # For each line of `true`: the cross entropy of the scores.
    rank: tf.Tensor  # For each line of `true`: how many classes come before it.
    true: TrueClasses  # With one id to a line.
    is_global: bool = False
    draws: int | None = None  # The size of the sample in which the ranks were found.
