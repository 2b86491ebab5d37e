"""The nodes of a traced step, the Python lines that made them, and their GPU kernels."""

import functools
import re
from pathlib import Path

import tensorflow as tf
from tensorflow.python.framework import kernels

ROOT = Path(__file__).parents[2]
PACKAGES = Path(tf.__file__).parents[1]
# Of TensorFlow's own frames, only gradients and collectives tell what a node is for.
PLUMBING = re.compile(
    r"tensorflow/(?!.*(/ops/\w+_grad|/cross_device_\w+)\.py)|keras/src/(utils|(backend/\w+/)?ops)/"
)
HOST = "/device:CPU:0"  # The tests' replicas are on other logical CPUs, which stand for GPUs.


def live_nodes(graph):
    """The nodes that a result or a side effect needs, inputs first. TensorFlow prunes the rest."""
    live, waiting = set(), [*(x.op for x in graph.outputs), *graph.control_outputs]
    while waiting:
        node = waiting.pop()
        if node not in live:
            live.add(node)
            waiting += [*(x.op for x in node.inputs), *node.control_inputs]
    return [node for node in graph.get_operations() if node in live]


def functions_of(node):
    """The graphs that a node calls, as `{attribute: [graph]}`."""
    found = {}
    for attr in node.op_def.attr:
        if "func" in attr.type:
            named = tf.nest.flatten(node.get_attr(attr.name))
            found[attr.name] = [node.graph._get_function(f.name).graph for f in named]
    return found


def is_pinned(node):
    """Whether the code put it on the host, by `tf.device("CPU")` or `tf.device("CPU:0")`."""
    return node.device.endswith((HOST, "/device:CPU:*"))


@functools.cache
def _registered(op):
    """A GPU's own kernels, and then those for any device, as TensorFlow looks for them."""
    found = [k for k in kernels.get_registered_kernels_for_op(op).kernel if not k.label]
    found.sort(key=lambda kernel: -kernel.priority)
    return [k for device in ("GPU", "DEFAULT") for k in found if k.device_type == device]


def gpu_kernel(op, get_attr):
    """The registry's entry for an op with these attributes, or None."""

    def allows(constraint):
        listed = constraint.allowed_values.list
        allowed = [*map(tf.as_dtype, listed.type), *listed.s, *listed.i, *listed.b]
        return set(tf.nest.flatten(get_attr(constraint.name))) <= set(allowed)

    return next((k for k in _registered(op) if all(map(allows, k.constraint))), None)


def argument_names(node, arguments):
    """For `node.op_def.input_arg` or `output_arg`, the name of each of the node's tensors."""
    names = []
    for argument in arguments:
        if argument.number_attr:
            names += [argument.name] * node.get_attr(argument.number_attr)
        elif argument.type_list_attr:
            names += [argument.name] * len(node.get_attr(argument.type_list_attr))
        else:
            names.append(argument.name)
    return names


def places_of(node):
    """`path:line (function)` of the Python frames that made a node, innermost first."""
    places = []
    for frame in list(node.traceback or [])[::-1]:
        path = Path(frame.filename)
        home = next((home for home in (PACKAGES, ROOT) if path.is_relative_to(home)), None)
        if home:
            places.append(f"{path.relative_to(home)}:{frame.lineno} ({frame.name})")
    return places


def describe(node):
    """Its op, types and name, and the innermost lines that made it, without the plumbing."""
    takes, gives = (", ".join(x.dtype.name for x in xs) for xs in (node.inputs, node.outputs))
    types = "" if functions_of(node) else f"({takes}) -> ({gives})"
    places = [place for place in places_of(node) if not PLUMBING.match(place)]
    return f"{node.type}{types} '{node.name}'\n      at {' < '.join(places[:3])}"
