"""Places a traced step on a GPU as TensorFlow would, and follows which memory holds each tensor.

A kernel's entry in the registry names the arguments that it keeps in host memory: shapes, bounds,
predicates, and most int32 arithmetic. Its other arguments are on the device. To give a host
argument a tensor from the device, the host must wait for all the work that it has queued.
"""

import enum
from typing import NamedTuple

import tensorflow as tf
from gpu.graphs import argument_names, describe, functions_of, gpu_kernel, is_pinned, live_nodes

CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
BRANCHES = {"If", "StatelessIf", "Case", "StatelessCase"}
LOOPS = {"While", "StatelessWhile"}
REMOVED = {"Identity", "StopGradient", "PreventGradient"}  # By the graph optimizer.
SHAPES = {"Shape", "ShapeN", "Size", "Rank"}
PREDICATE = "its predicate"
HANDLES = {tf.resource, tf.string, tf.variant}  # These are objects of the host, for any kernel.

# These read a size or a flag back from the device, which their entries in the registry do not show.
READS_BACK = {
    *("Where", "Unique", "UniqueV2", "UniqueWithCounts", "UniqueWithCountsV2", "DynamicPartition"),
    *(f"Segment{kind}" for kind in ("Sum", "Mean", "Prod", "Min", "Max")),
    *(f"SparseSegment{kind}{end}" for kind in ("Sum", "Mean", "SqrtN") for end in ("", "GradV2")),
    *(f"NonMaxSuppression{version}" for version in ("V2", "V3", "V4")),
    *("SparseFillEmptyRows", "RaggedFillEmptyRows", "SparseSlice", "SparseSplit", "SparseToDense"),
    *("Bincount", "DenseBincount", "CheckNumerics", "CheckNumericsV2"),
}


class Memory(enum.Enum):
    FOLDED = "follows from constants and known shapes, so is found before the step"
    HOST = "host"
    DEVICE = "device"


class Wait(NamedTuple):
    """`node` needs on the host a value that `source` left on the device."""

    node: tf.Operation
    needs: str
    source: tf.Operation

    def __str__(self):
        origin = "" if self.source is self.node else f"\n    from {describe(self.source)}"
        return f"{describe(self.node)}\n    waits for {self.needs}{origin}"


class Value(NamedTuple):
    memory: Memory
    source: tf.Operation


class Placement:
    """`missing` lists the nodes that have no GPU kernel, and `waits` those that make the host wait.

    Nested functions are included. Nodes that are pruned, folded or pinned to the host need no
    kernel. A node without one is taken to run on the host, as soft placement would have it.
    """

    def __init__(self, graph):
        self.missing, self.waits = [], []
        self._follow(graph, [self._passed("_Arg", x.dtype, x.op) for x in graph.inputs], False)

    def _passed(self, op, dtype, source):
        """The value that comes out of an `_Arg` or `Switch` of this type."""
        kernel = gpu_kernel(op, lambda _: dtype)
        on_host = dtype in HANDLES or {"output", "output_true"} & set(kernel.host_memory_arg)
        return Value(Memory.HOST if on_host else Memory.DEVICE, source)

    def _need(self, node, name, value):
        if value.memory is Memory.DEVICE:
            self.waits.append(Wait(node, name, value.source))

    def _follow(self, graph, arguments, pinned):
        values = {x.ref(): value for x, value in zip(graph.inputs, arguments, strict=True)}
        for node in live_nodes(graph):
            if node.type != "Placeholder":
                inputs = [values[x.ref()] for x in node.inputs]
                outputs = self._run(node, inputs, is_pinned(node) or (pinned and not node.device))
                values.update(zip((x.ref() for x in node.outputs), outputs, strict=True))
        return [values[x.ref()] for x in graph.outputs]

    def _run(self, node, inputs, pinned):
        if node.type in REMOVED and not pinned:
            return inputs
        if node.type in CALLS:
            return self._follow(functions_of(node)["f"][0], inputs, pinned)
        if node.type in BRANCHES:
            return self._branch(node, inputs, pinned)
        if node.type in LOOPS:
            return self._loop(node, inputs, pinned)
        assert not functions_of(node), f"Cannot follow the functions of {describe(node)}"
        if self._folds(node, inputs):
            return [Value(Memory.FOLDED, node)] * len(node.outputs)
        kernel = None if pinned else gpu_kernel(node.type, node.get_attr)
        if kernel is None and not pinned:
            self.missing.append(node)

        def on_host(name):
            return kernel is None or name in kernel.host_memory_arg

        names = argument_names(node, node.op_def.input_arg)
        for name, value in zip(names, inputs, strict=True):
            if on_host(name):
                self._need(node, f"its input `{name}`", value)
        names = argument_names(node, node.op_def.output_arg)
        if node.type in READS_BACK and not any(map(on_host, names)):
            self.waits.append(Wait(node, "a size or a flag that it finds on the device", node))
        return [
            Value(Memory.HOST if on_host(name) or x.dtype in HANDLES else Memory.DEVICE, node)
            for name, x in zip(names, node.outputs, strict=True)
        ]

    def _folds(self, node, inputs):
        if node.type in SHAPES and all(x.shape.is_fully_defined() for x in node.inputs):
            return True
        pure = node.outputs and not node.op_def.is_stateful
        return pure and all(value.memory is Memory.FOLDED for value in inputs)

    def _cross(self, node, tensors, values, pinned):
        """A branch or a loop passes its tensors through `Switch` and `Merge`, which go by type."""
        passed = []
        for x, value in zip(tensors, values, strict=True):
            after = Value(Memory.HOST, node) if pinned else self._passed("Switch", x.dtype, node)
            if after.memory is Memory.HOST:
                self._need(node, f"the {x.dtype.name} tensor '{x.name}' that it passes on", value)
            passed.append(value if value.memory is Memory.DEVICE is after.memory else after)
        return passed

    def _branch(self, node, inputs, pinned):
        self._need(node, PREDICATE, inputs[0])
        arguments = self._cross(node, node.inputs[1:], inputs[1:], pinned)
        for graph in tf.nest.flatten(functions_of(node)):
            results = self._follow(graph, arguments, pinned)
            results = self._cross(node, graph.outputs, results, pinned)
        return results

    def _loop(self, node, inputs, pinned):
        (condition,), (body,) = (functions_of(node)[name] for name in ("cond", "body"))
        state = self._cross(node, node.inputs, inputs, pinned)
        self._need(node, PREDICATE, self._follow(condition, state, pinned)[0])
        return self._cross(node, body.outputs, self._follow(body, state, pinned), pinned)
