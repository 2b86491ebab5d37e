"""Every undocumented TensorFlow interface that the project uses."""

from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework import auto_control_deps_utils
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.saved_model import save_context


def in_xla() -> bool:
    """Whether the function being traced will be compiled. It misses one that was traced earlier."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def in_saving() -> bool:
    """Whether the function is being traced for a SavedModel."""
    return save_context.in_save_context()


def may_need_gradients() -> bool:
    """Whether a gradient tape is recording."""
    return record.could_possibly_record()


def local_variable(variable: tf.Variable) -> tf.Variable:
    """The current replica's own copy of a distributed variable; the first, outside a replica."""
    if isinstance(variable, tf.distribute.DistributedValues):
        return variable._get_on_device_or_primary()
    return variable


def watched_handle(variable: tf.Variable) -> tf.Tensor:
    """The variable's handle, after telling gradient tapes that it is being read."""
    variable = local_variable(variable)
    resource_variable_ops.variable_accessed(variable)
    return variable.handle


def variable_shape(handle: tf.Tensor, dtype: tf.DType = tf.int64) -> tf.Tensor:
    """The shape of the variable behind a handle, as a constant where it is known."""
    return resource_variable_ops.variable_shape(handle, out_type=dtype)


def declare_read_only(op_name: str) -> None:
    """Lets `tf.function` run reads of a variable by this op in any order, or prune them."""
    auto_control_deps_utils.register_read_only_resource_op(op_name)


def needs_gradient(op: Any, input_index: int) -> bool:
    """False if an eager tape has said that it does not want this input's gradient."""
    return input_index not in (getattr(op, "skip_input_indices", None) or ())
