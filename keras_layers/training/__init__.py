"""The model that joins a backbone and a head, its metrics and its callbacks."""

from keras_layers.training._model import EmbeddingModel
from keras_layers.training._verification import Verification
