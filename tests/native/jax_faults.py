"""Plants faults in the JAX side of benchmarks/gpu.py, and prints what is found, as JSON.

test_gpu_command.py runs it, in the environment that has JAX and PyTorch.
"""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np


def main(library):
    import jax
    import torch

    from benchmarks.on_gpu import steps
    from benchmarks.on_gpu.handler import Handler

    handler = Handler(library, emulated=True)
    partial_fc, nce = steps.workloads(emulated=True)

    def faults(work, spoilt_op=None, index=None, factors=None):
        def call(op, *inputs, **attrs):
            inputs = list(inputs)
            if op == spoilt_op:
                inputs[index] = inputs[index] * np.float32(factors)
            return handler.call(op, *inputs, **attrs)

        ours = steps.Ours(SimpleNamespace(call=call), work)
        return steps.faults(work, ours, steps.Theirs(work, torch.float32))

    def refusal(table):
        shape = jax.ShapeDtypeStruct(table.shape, table.dtype)
        inputs = np.int64([0]), table, np.zeros(6, np.float32), table
        try:
            np.array(jax.ffi.ffi_call("manyclass", shape)(*inputs, op="UpdateRows", attrs=""))
        except (ValueError, RuntimeError) as error:
            return str(error)

    found = {
        "another margin": faults(partial_fc, "SoftmaxCrossEntropy", 5, [1, 0.9, 1]),
        "no momentum": faults(partial_fc, "UpdateRows", 2, [1, 1, 1, 0, 1, 1]),
        "no step of the bias": faults(nce, "UpdateRows", 2, 0),
        "no alias": refusal(np.ones((1, 2), np.float32)),
        "a buffer of bytes": refusal(np.ones((1, 2), np.int8)),
    }
    with mock.patch.object(steps, "jax", wraps=jax, jit=lambda step, **_: jax.jit(step)):
        found["a table that is not donated"] = faults(nce)
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
