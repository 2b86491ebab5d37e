"""Keras 3 layers, losses, optimizers and a model for training with very many classes."""

import tf_ops as _  # noqa: F401  Without TensorFlow, it says what to install.

# isort: split
from keras_layers.evaluation import Identification, Verification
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
from keras_layers.training import EmbeddingModel

__all__ = [
    "Checkpoint",
    "CosineDense",
    "CrossEntropy",
    "Embedding",
    "EmbeddingModel",
    "Head",
    "HeadLoss",
    "Identification",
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
