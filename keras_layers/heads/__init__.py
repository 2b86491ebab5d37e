"""A head says which classes a step scores, and what those scores cost."""

from keras_layers.heads._batch import Losses
from keras_layers.heads._copies import arguments_by_class, learnt_weights, rebuilt
from keras_layers.heads._head import Head, losses_for_mean
from keras_layers.heads._linear_softmax import LinearSoftmax
from keras_layers.heads._masks import warn_if_mask_is_lost
from keras_layers.heads._metrics import HeadMetric, depth_of, warn_of_small_samples
from keras_layers.heads._nce import NCE
from keras_layers.heads._partial_fc import PartialFC
from keras_layers.heads._sampled_softmax import SampledSoftmax
from keras_layers.heads._sampler import PartialFCSampler
from keras_layers.heads._scorer import Scorer
from keras_layers.heads._serving import class_weights
from keras_layers.heads._tables import build_for, tie, tied_layer
