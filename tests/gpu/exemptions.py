"""The only waits that a training step may have: those of a stock optimizer that a user chose."""

from gpu.graphs import places_of
from gpu.placement import BRANCHES, PREDICATE

BELOW_THE_CALLER = ("tensorflow/", "keras/src/backend/", "keras/src/ops/", "keras/src/utils/")


def is_branch(wait):
    return wait.node.type in BRANCHES and wait.needs == PREDICATE


def is_keras_own_branch(wait):
    """Keras' optimizers branch on their variables, to scale the loss and to accumulate."""
    callers = [place for place in places_of(wait.node) if not place.startswith(BELOW_THE_CALLER)]
    return is_branch(wait) and callers[0].startswith("keras/src/optimizers/")


def not_exempt(waits):
    return [wait for wait in waits if not is_keras_own_branch(wait)]
