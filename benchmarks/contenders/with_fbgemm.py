"""The FBGEMM peer, whose backward pass also makes the update."""

import fbgemm_gpu
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as bags
from fbgemm_gpu.split_embedding_configs import EmbOptimType

from benchmarks import inputs
from benchmarks.clock import Clock

VERSION = f"FBGEMM {fbgemm_gpu.__version__}"


def pooled(clock: Clock, batch: int, size: int, dim: int, rows: int) -> None:
    layer = bags.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, dim, bags.EmbeddingLocation.HOST, bags.ComputeDevice.CPU)],
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=inputs.LEARNING_RATE,
        eps=inputs.ADAGRAD_EPSILON,
    )
    ids = inputs.bags(lambda bag: torch.from_numpy(bag.ravel()), batch, size, rows)
    starts, upstream = torch.arange(batch + 1) * size, torch.from_numpy(inputs.normal(batch, dim))
    clock.repeat(lambda: layer(next(ids), starts).backward(upstream))
