"""Every undocumented interface of Keras' optimizers that the project uses."""

import functools
from typing import Any

import keras
import tensorflow as tf

from tf_ops._internals import local_variable

# Where Keras keeps the slots of each rule of `update_rows`.
_SLOTS = {
    "sgd": (),
    "momentum": ("momentums",),
    "nesterov": ("momentums",),
    "adam": ("_momentums", "_velocities"),
    "amsgrad": ("_momentums", "_velocities", "_velocity_hats"),
    "adagrad": ("_accumulators",),
    "row_adagrad": ("_accumulators",),
}


class Base(keras.optimizers.Optimizer):
    """Opens Keras' step at its joints, for a subclass that sums and clips gradients itself."""

    def apply_scaled(self, grads: Any, variables: Any, scale: tf.Tensor) -> tf.Tensor:
        """Steps by `grads / scale` if they are finite on every replica, and says whether."""
        raise NotImplementedError

    def present(self, grads: Any, variables: Any) -> tuple[list[Any], list[Any]]:
        """The gradients that are not None, and their variables. It warns of the others."""
        return self._filter_empty_gradients(grads, variables)

    def check_known(self, variables: Any) -> None:
        self._check_variables_are_known(variables)

    @property
    def built_for(self) -> list[Any]:
        return list(self._trainable_variables) if self.built else []

    def stock_step(self, grads: list[Any], variables: list[Any]) -> None:
        """Keras' own step: accumulation, weight decay, the update and the moving average."""
        grads, variables = self._overwrite_variables_directly_with_gradients(grads, variables)
        self._backend_apply_gradients(list(grads), list(variables))

    def count_step(self) -> None:
        local_variable(self._iterations.value).assign_add(1)

    def decays(self, variable: Any) -> bool:
        return self._use_weight_decay(variable)

    def slots(self, variable: Any, rule: str) -> list[tf.Variable]:
        index = self._get_variable_index(variable)
        return [getattr(self, name)[index].value for name in _SLOTS[rule]]

    def track(self, slot: keras.Variable) -> keras.Variable:
        self._track_variable(slot)
        return slot

    def _all_reduce_sum_gradients(self, grads_and_vars: Any) -> Any:
        return grads_and_vars

    def _clip_gradients(self, grads: Any) -> Any:
        return super()._clip_gradients(grads) if self.gradient_accumulation_steps else grads

    def _overwrite_variable_with_gradient(self, variable: Any) -> bool:
        return getattr(variable, "_overwrite_with_gradient", False)


def view_of(optimizer: Any, mixin: type, **attributes: Any) -> Any:
    """An optimizer with the methods of `mixin` and the very state of `optimizer`.

    It claims the class of `optimizer`, and so is saved as that.
    """
    stock = optimizer.__class__
    bases = (stock,) if issubclass(stock, mixin) else (mixin, stock)
    members = {"__class__": property(lambda _: stock), **attributes}
    view: Any = object.__new__(type(stock.__name__, bases, members))
    object.__setattr__(view, "__dict__", optimizer.__dict__)
    return view


def replace_inner(wrapper: keras.optimizers.LossScaleOptimizer, inner: Any) -> None:
    wrapper.__dict__["inner_optimizer"] = inner


_stock_scaled_apply = keras.optimizers.LossScaleOptimizer.apply


@functools.wraps(_stock_scaled_apply)
def _scaled_apply(self: Any, grads: Any, trainable_variables: Any = None) -> None:
    """Keras' would make sparse gradients dense, and look for an overflow on one replica only."""
    if not isinstance(self.inner_optimizer, Base):
        _stock_scaled_apply(self, grads, trainable_variables)
        return
    if not self.built:
        with keras.name_scope(self.name):
            self.build(trainable_variables)
    variables = trainable_variables or self._trainable_variables
    scale, counter = (local_variable(v.value) for v in (self.dynamic_scale, self.step_counter))
    finite = self.inner_optimizer.apply_scaled(grads, variables, scale.read_value())
    grows = finite & (counter + 1 >= self.dynamic_growth_steps)
    scale.assign(scale * tf.where(grows, 2.0, tf.where(finite, 1.0, 0.5)))
    counter.assign(tf.where(finite & ~grows, counter + 1, tf.zeros_like(counter)))


keras.optimizers.LossScaleOptimizer.apply = _scaled_apply
