"""A head's scores as a layer, for serving."""

from typing import Any

import keras

from keras_layers.heads._head import Head
from keras_layers.heads._tables import build_for
from tf_ops.parts import as_int


@keras.saving.register_keras_serializable("manyclass")
class Scorer(keras.Layer):
    """`head.logits`, or `head.top_k` if `k` is given."""

    def __init__(self, head: Head, k: int | None, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.head, self.supports_masking = head, True
        self.k = None if k is None else as_int("k", k, 1, head.num_classes)

    def __call__(self, embeddings: Any, **kwargs: Any) -> Any:
        build_for(self.head, embeddings)
        return super().__call__(embeddings, **kwargs)

    def call(self, embeddings: Any) -> Any:
        if self.k is None:
            return self.head.logits(embeddings)
        return self.head.top_k(embeddings, self.k)

    def compute_output_spec(self, embeddings: Any) -> Any:
        rows = self.head.compute_output_spec([embeddings])
        scores = keras.KerasTensor((*rows.shape, self.k or self.head.num_classes), rows.dtype)
        return scores if self.k is None else (scores, keras.KerasTensor(scores.shape, "int64"))

    def get_config(self) -> dict[str, Any]:
        head = keras.saving.serialize_keras_object(self.head)
        return {**super().get_config(), "head": head, "k": self.k}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Scorer":
        return cls(**{**config, "head": keras.saving.deserialize_keras_object(config["head"])})
