"""Scores and the best classes, from stock ops alone."""

from keras_layers.serving._scores import Bans, StockRows, all_scores, best_scores
