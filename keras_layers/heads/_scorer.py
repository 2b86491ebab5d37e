"""A head's scores as a layer, for serving."""

from typing import Any

import keras

from keras_layers import _compat
from keras_layers.heads._head import Head
from keras_layers.heads._serving import as_allowed, served
from keras_layers.heads._tables import build_for
from tf_ops.parts import as_int


@keras.saving.register_keras_serializable("manyclass")
class Scorer(keras.Layer):
    """`head.logits`, or `head.top_k` if `k` is given."""

    def __init__(self, head: Head, k: int | None, allowed: Any = None, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.head, self.supports_masking = head, True
        self.k = None if k is None else as_int("k", k, 1, head.num_classes)
        self.allowed = None
        if allowed is not None:  # A variable is shared, not copied.
            own = keras.Variable(
                as_allowed(allowed, head.num_classes), trainable=False, name="allowed"
            )
            self.allowed = _compat.track_weight(self, own)

    def __call__(self, embeddings: Any, **kwargs: Any) -> Any:
        build_for(self.head, embeddings)
        return super().__call__(embeddings, **kwargs)

    def call(self, embeddings: Any, exclude: Any = None) -> Any:
        own = not self.k or type(self.head).top_k is not Head.top_k  # A subclass may have these.
        if own and exclude is None and self.allowed is None:
            return self.head.top_k(embeddings, self.k) if self.k else self.head.logits(embeddings)
        return served(self.head, embeddings, self.k, exclude, self.allowed, stock=True)

    def compute_output_spec(self, embeddings: Any, exclude: Any = None) -> Any:
        rows = self.head.compute_output_spec([embeddings])
        scores = keras.KerasTensor((*rows.shape, self.k or self.head.num_classes), rows.dtype)
        return scores if self.k is None else (scores, keras.KerasTensor(scores.shape, "int64"))

    def get_config(self) -> dict[str, Any]:
        head = keras.saving.serialize_keras_object(self.head)
        own = {"head": head, "k": self.k, "has_allowed": self.allowed is not None}
        return {**super().get_config(), **own}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Scorer":
        config = {**config, "head": keras.saving.deserialize_keras_object(config["head"])}
        if config.pop("has_allowed", False):
            config["allowed"] = keras.ops.ones([config["head"].num_classes], "bool")
        return cls(**config)
