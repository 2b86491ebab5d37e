"""Without XLA, every node of a step has a GPU kernel, and none in training makes the host wait."""

import functools

import pytest
from gpu import steps
from gpu.exemptions import not_exempt
from gpu.graphs import describe
from gpu.placement import Placement

pytestmark = steps.needs_cuda


@functools.cache
def faults(name):
    """Text only, so that the models are freed."""
    case = steps.CASES[name]
    model = steps.build(case)
    training, evaluation = (Placement(steps.traced(case, model, mode)) for mode in (True, False))
    missing = [f"In training, {describe(node)}" for node in training.missing]
    missing += [f"In evaluation, {describe(node)}" for node in evaluation.missing]
    return missing, [str(wait) for wait in not_exempt(training.waits)]


@pytest.mark.parametrize("name", steps.CASES)
class TestStep:
    def test_every_node_has_a_gpu_kernel(self, name):
        steps.report("nodes have no GPU kernel for their types", faults(name)[0])

    def test_training_never_makes_the_host_wait(self, name):
        steps.report("inputs or nodes make the host wait for the device", faults(name)[1])
