"""Keras' optimizers, stepping only the rows in use."""

from keras_layers.optimizers._for_models import for_model, slots_of
from keras_layers.optimizers._gradients import Gradients
from keras_layers.optimizers._lazy import LazyAdagrad, LazyAdam, LazySGD
