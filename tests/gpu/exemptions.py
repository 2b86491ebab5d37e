"""The only waits that a training step may have. Each is one that a stock Keras step has too."""

import keras
import tensorflow as tf
from gpu.graphs import places_of
from gpu.placement import BRANCHES, PREDICATE

BELOW_THE_CALLER = ("tensorflow/", "keras/src/backend/", "keras/src/ops/", "keras/src/utils/")


def is_branch(wait):
    return wait.node.type in BRANCHES and wait.needs == PREDICATE


def is_keras_own_branch(wait):
    """Keras' optimizers branch on their variables, to scale the loss and to accumulate."""
    callers = [place for place in places_of(wait.node) if not place.startswith(BELOW_THE_CALLER)]
    return is_branch(wait) and callers[0].startswith("keras/src/optimizers/")


def is_gathered_size(wait):
    """`all_gather` exchanges the replicas' numbers of rows, and reads them to shape its result."""
    made_there = places_of(wait.node)
    inside = any(p.startswith("tensorflow/python/distribute/cross_device_") for p in made_there)
    sizes = wait.source.type == "CollectiveGatherV2" and wait.source.get_attr("T") == tf.int32
    return inside and sizes


def follows_from(node, op):
    seen, waiting = set(), [node]
    while waiting and waiting[-1].type != op:
        before = {x.op for x in waiting.pop().inputs} - seen
        seen |= before
        waiting += before
    return bool(waiting)


def not_exempt(waits, optimizer):
    """Loss scaling may also read one flag on each device, of whether the gradients are finite."""
    waits = [wait for wait in waits if not is_keras_own_branch(wait) and not is_gathered_size(wait)]
    flags = {}
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        for wait in filter(is_branch, waits):
            if follows_from(wait.source, "IsFinite"):
                flags.setdefault(wait.source.device, wait.source)
    return [wait for wait in waits if not (is_branch(wait) and wait.source in flags.values())]
