"""Callbacks that judge embeddings of identities which training never saw."""

from keras_layers.evaluation._identification import Identification
from keras_layers.evaluation._verification import Verification
