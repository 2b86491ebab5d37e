"""The Paddle peers."""

import paddle
from paddle.nn import functional

from benchmarks import inputs
from benchmarks.clock import Clock

VERSION = f"Paddle {paddle.__version__}"


def sampler(clock: Clock, batch: int, classes: int, samples: int) -> None:
    labels = paddle.to_tensor(inputs.labels(batch, classes))
    clock.repeat(lambda: functional.class_center_sample(labels, classes, samples))


def softmax(clock: Clock, batch: int, classes: int) -> None:
    logits = paddle.to_tensor(inputs.normal(batch, classes), stop_gradient=False)
    labels = paddle.to_tensor(inputs.labels(batch, classes))
    clock.repeat(lambda: paddle.grad(functional.cross_entropy(logits, labels), logits))


def kth_value(clock: Clock, shape: list[int], k: int, axis: int) -> None:
    x = paddle.to_tensor(inputs.rows(shape))
    clock.repeat(lambda: paddle.kthvalue(x, k, axis))


def nce(clock: Clock, batch: int, dim: int, classes: int, negatives: int) -> None:
    initializer = paddle.nn.initializer.Normal(std=inputs.TABLE_DEVIATION)
    table = paddle.create_parameter([classes, dim], "float32", default_initializer=initializer)
    bias = paddle.create_parameter([classes, 1], "float32", is_bias=True)
    optimizer = paddle.optimizer.SGD(inputs.LEARNING_RATE, parameters=[table, bias])
    batches = inputs.batches(paddle.to_tensor, batch, dim, classes)
    weights = paddle.ones([batch])
    attributes = ("num_total_classes", classes, "num_neg_samples", negatives, "sampler", 0)

    def step() -> None:
        x, labels = next(batches)
        x.stop_gradient = False
        # The layer has left Paddle's eager API, but its kernel is still there.
        cost, *_ = paddle._legacy_C_ops.nce(
            x, labels[:, None], table, bias, weights, None, None, None, *attributes, "seed", 0
        )
        cost.mean().backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)

    clock.repeat(step)
