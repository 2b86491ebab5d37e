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
    for_mean: bool  # Whether the caller wants the metrics, and only the mean of the losses.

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
