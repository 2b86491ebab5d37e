"""A mask that was lost on its way to the head."""

import warnings
from typing import Any

import keras


def warn_if_mask_is_lost(sources: list[Any], embeddings: Any, ignore_index: int) -> None:
    """For embeddings that came with no mask and no weights, though `sources` may have made one."""
    masking = [
        layer.name
        for layer in sources
        if getattr(layer, "mask_zero", False) and not getattr(layer, "combiner", None)
    ]
    if masking and ignore_index != 0 and len(keras.tree.flatten(embeddings)[0].shape) > 2:
        warnings.warn(
            f"The layer '{masking[0]}' masks id 0, but a later layer destroys the mask "
            "information, so the head will not see the mask and counts padding. Give the head "
            f"`ignore_index=0`, or pad the labels with {ignore_index}.",
            stacklevel=2,
        )
