"""Keras 3 layers, losses, optimizers and a model for training with very many classes."""

from keras_layers.heads import NCE, Head, LinearSoftmax, PartialFC, PartialFCSampler, SampledSoftmax
from keras_layers.losses import (
    CosineDense,
    CrossEntropy,
    HeadLoss,
    KthValue,
    Margin,
    MarginCrossEntropy,
)
from keras_layers.optimizers import LazyAdagrad, LazyAdam, LazySGD
from keras_layers.saving import Checkpoint
from keras_layers.tables import Embedding, Table
from keras_layers.training import EmbeddingModel, Verification

__all__ = [
    "Checkpoint",
    "CosineDense",
    "CrossEntropy",
    "Embedding",
    "EmbeddingModel",
    "Head",
    "HeadLoss",
    "KthValue",
    "LazyAdagrad",
    "LazyAdam",
    "LazySGD",
    "LinearSoftmax",
    "Margin",
    "MarginCrossEntropy",
    "NCE",
    "PartialFC",
    "PartialFCSampler",
    "SampledSoftmax",
    "Table",
    "Verification",
]
