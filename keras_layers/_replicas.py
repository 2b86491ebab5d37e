"""All that crosses between replicas. Each function does nothing when there is just one."""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_layers._internals import keeping_added_losses, replicas_can_branch


def count() -> int:
    """The number of replicas that run the calling code in step."""
    context = tf.distribute.get_replica_context()
    return 1 if context is None else context.num_replicas_in_sync


def rank() -> int:
    if count() == 1:
        return 0
    return int(tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group))


def spans_workers(strategy: tf.distribute.Strategy) -> bool:
    replicas = strategy.num_replicas_in_sync
    return replicas > 1 and len(strategy.extended.worker_devices) < replicas


def scope_of(variable: Any) -> contextlib.AbstractContextManager:
    """The scope in which a new variable is distributed over the same replicas as this one."""
    if isinstance(variable, tf.distribute.DistributedValues) and not tf.distribute.has_strategy():
        return variable.distribute_strategy.scope()
    return contextlib.nullcontext()


def check_distributed(name: str, variable: tf.Variable) -> None:
    """Each replica updates its own copy, so a variable that they share would step for each."""
    if count() > 1 and not isinstance(variable, tf.distribute.DistributedValues):
        raise ValueError(
            f"'{name}' must have a copy on each of the {count()} replicas. Make the layers and the "
            "optimizer in the scope of a MirroredStrategy or MultiWorkerMirroredStrategy."
        )


def shard_sizes(total: int, shards: int) -> list[int]:
    """Shard `r` starts at `r * ceil(total / shards)`, so the last ones may be short or empty."""
    most = -(-total // shards)
    return [max(0, min(most, total - r * most)) for r in range(shards)]


def total(values: Any) -> Any:
    """Each tensor of a structure summed over the replicas. The gradient is summed likewise."""
    if count() == 1 or not tf.nest.flatten(values):
        return values
    with keeping_added_losses():
        sums = tf.distribute.get_replica_context().all_reduce("sum", values)
    return tf.nest.map_structure(_shaped, sums, values)


def _shaped(tensor: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(tensor, like.shape)


def gather(rows: tf.Tensor) -> tf.Tensor:
    """Every replica's rows, in the order of their ranks. Each may have any number of them."""
    if count() == 1:
        return rows
    if rows.dtype in (tf.bool, tf.bfloat16, tf.int32):  # Not every collective takes these.
        carrier = tf.float32 if rows.dtype == tf.bfloat16 else tf.int64
        return tf.cast(gather(tf.cast(rows, carrier)), rows.dtype)
    with keeping_added_losses():
        gathered = tf.distribute.get_replica_context().all_gather(rows, axis=0)
    return tf.ensure_shape(gathered, [None, *rows.shape[1:]])


def stack(tensor: tf.Tensor) -> tf.Tensor:
    """Every replica's tensor along a new first axis. No gradient."""
    return gather(tf.stop_gradient(tensor)[None])


def check_same_step(step: Any) -> None:
    """Workers restore their backups each for itself, and one may have been killed before saving."""
    steps = stack(tf.convert_to_tensor(step))
    message = "The workers are at different steps. Give each a copy of the same checkpoint."
    tf.debugging.assert_equal(steps, steps[0], message)


def first_row(rows: tf.Tensor) -> tf.Tensor:
    """Where this replica's `rows` (a count) begin in the global batch, as int64."""
    if count() == 1:
        return tf.constant(0, tf.int64)
    return tf.reduce_sum(stack(tf.cast(rows, tf.int64))[: rank()])


def with_summed_gradient(tensor: tf.Tensor) -> tf.Tensor:
    """For a result that all replicas hold, and whose inputs each holds a part of."""
    if count() == 1:
        return tensor

    @tf.custom_gradient
    def identity(x: tf.Tensor) -> tuple[tf.Tensor, Any]:
        return tf.identity(x), lambda upstream: total(tf.convert_to_tensor(upstream))

    return identity(tensor)


def sum_gradients(gradients: list[Any]) -> list[Any]:
    """Sums over the replicas. Sparse gradients stay sparse, with their rows laid end to end."""
    sums = iter(total([g for g in gradients if not isinstance(g, tf.IndexedSlices)]))
    return [
        tf.IndexedSlices(gather(g.values), gather(g.indices), g.dense_shape)
        if isinstance(g, tf.IndexedSlices)
        else next(sums)
        for g in gradients
    ]


def only_if(condition: tf.Tensor | None, step: Callable[[], None]) -> None:
    """Runs `step`, which may use collectives, unless a condition that all replicas share fails."""
    if condition is None:
        step()
    elif replicas_can_branch():
        tf.cond(condition, step, lambda: None)
    else:

        def merged(strategy: tf.distribute.Strategy, condition: Any, step: Any) -> None:
            def on_each() -> None:
                strategy.extended.call_for_each_replica(lambda own: own(), args=(step,))

            tf.cond(strategy.experimental_local_results(condition)[0], on_each, lambda: None)

        tf.distribute.get_replica_context().merge_call(merged, args=(condition, step))
