"""All scores, and the best classes."""

from keras_layers.serving._scores import StockRows, all_scores
from keras_layers.serving._top_k import Bans, best_scores, nearest
