"""Versions of Keras' optimizers that update only the table rows that a step uses."""

from keras_layers.optimizers._gradients import Gradients
from keras_layers.optimizers._lazy import LazyAdagrad, LazyAdam, LazySGD
from keras_layers.optimizers._router import for_model, slots_of
from keras_layers.optimizers._row_step import only_updates
