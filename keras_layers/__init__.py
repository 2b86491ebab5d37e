"""Keras 3 layers, losses, optimizers and a model for training with very many classes."""

from keras_layers._cosine_dense import CosineDense
from keras_layers._kth_value import KthValue
from keras_layers._linear_softmax import LinearSoftmax
from keras_layers._losses import CrossEntropy, HeadLoss, MarginCrossEntropy
from keras_layers._model import EmbeddingModel
from keras_layers._nce import NCE
from keras_layers._optimizers import LazyAdagrad, LazyAdam, LazySGD
from keras_layers._partial_fc import PartialFC
from keras_layers._sampled_softmax import SampledSoftmax
from keras_layers._sampler import PartialFCSampler
from keras_layers._verification import Verification

__all__ = [
    "NCE",
    "CosineDense",
    "CrossEntropy",
    "EmbeddingModel",
    "HeadLoss",
    "KthValue",
    "LazyAdagrad",
    "LazyAdam",
    "LazySGD",
    "LinearSoftmax",
    "MarginCrossEntropy",
    "PartialFC",
    "PartialFCSampler",
    "SampledSoftmax",
    "Verification",
]
