"""How a model tells a head what it needs, and gets the head's ranks back.

Keras fixes the arguments of `call`, users may override it, and it returns only the losses. So the
model passes a `Request` through a context variable, around the call. Each replica runs in its own
thread, and therefore has its own request.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from keras_layers._types import TensorLike
from keras_layers.heads._batch import Losses


@dataclasses.dataclass(frozen=True)
class Request:
    depth: int | None = None  # See `Batch.depth`.
    sampled: bool = False  # Whether to sample the classes outside training too.
    for_mean: bool = False  # See `Batch.for_mean`.
    fused_update: bool = False  # See `Batch.fused_update`.
    weights: TensorLike | None = None  # The sample weights, which the model itself will apply.
    lookups: Sequence[keras.Layer] = ()  # The layers whose mask should have reached the head.


class Listener(NamedTuple):
    head: keras.Layer | None
    request: Request
    receive: Callable[[Losses], None]


_NOBODY = Listener(None, Request(), lambda found: None)
_listener = contextvars.ContextVar("listener", default=_NOBODY)


def listener_of(head: keras.Layer) -> Listener:
    return _listener.get() if _listener.get().head is head else _NOBODY


@contextlib.contextmanager
def listening(
    head: keras.Layer, request: Request, receive: Callable[[Losses], None]
) -> Iterator[None]:
    """In this scope, each call of the head follows `request` and passes its result to `receive`."""
    token = _listener.set(Listener(head, request, receive))
    try:
        yield
    finally:
        _listener.reset(token)


def measured(
    head: keras.Layer, request: Request, call: Callable[[], tf.Tensor]
) -> tuple[tf.Tensor, Losses | None]:
    """Returns the output of a call of the head, and the losses and ranks that `Head.call` found.

    The losses and ranks are None if a subclass's `call` never reaches `Head.call`.
    """
    results: list[Losses] = []
    with listening(head, request, results.append):
        output = call()
    return output, results[0] if results else None
