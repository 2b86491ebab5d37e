"""The model that joins a backbone and a head."""

from keras_layers.training._model import EmbeddingModel
