"""The faiss peer."""

import faiss

from benchmarks import inputs
from benchmarks.clock import Clock

VERSION = f"faiss {faiss.__version__}"


def top_k(clock: Clock, queries: int, dim: int, classes: int, k: int) -> None:
    index, x = faiss.IndexFlatIP(dim), inputs.normal(queries, dim)
    index.add(inputs.normal(classes, dim))
    clock.repeat(lambda: index.search(x, k))
