"""The undocumented interfaces of Keras' optimizers."""

import collections
import functools
import re
import types
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_layers._compat._stack import objects_being_built
from keras_layers._compat._variables import is_overwritten
from tf_ops.parts import local_variable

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
ACCUMULATOR, AVERAGE = "gradient_accumulator", "average"  # Keras' names for these two slots.


class OpenOptimizer(keras.optimizers.Optimizer):
    """Opens Keras' step at its joints, for a subclass that sums and clips gradients itself."""

    def apply_scaled(self, grads: Any, variables: Any, scale: tf.Tensor) -> tf.Tensor:
        """Steps by `grads / scale` if they are finite on every replica, and says whether."""
        raise NotImplementedError

    def sweeps_for(self, table: Any) -> list[str]:
        """Why a step visits every row of this table, if it does."""
        raise NotImplementedError

    def present(self, grads: Any, variables: Any) -> tuple[list[Any], list[Any]]:
        """The gradients that are not None, and their variables. It warns of the others."""
        return self._filter_empty_gradients(grads, variables)

    def index_of(self, variable: Any) -> int:
        self._check_variables_are_known([variable])
        return self._get_variable_index(variable)

    @property
    def built_for(self) -> list[Any]:
        return list(self._trainable_variables) if self.built else []

    @property
    def batches(self) -> keras.Variable:
        """The count of gradients applied. `iterations` counts those accumulated together once."""
        return self._iterations

    def stock_step(self, grads: list[Any], variables: list[Any]) -> None:
        """Keras' own weight decay, update and moving average, without its accumulation."""
        if not self.gradient_accumulation_steps:
            self._backend_apply_gradients(grads, variables)
            return
        self._apply_weight_decay(variables)
        self._backend_update_step(grads, variables, self.learning_rate)
        self._update_model_variables_moving_average(self._trainable_variables)
        if self.use_ema and self.ema_overwrite_frequency:
            self._backend_maybe_overwrite_model_variables(self._trainable_variables)

    def decays(self, variable: Any) -> bool:
        return self._use_weight_decay(variable)

    def exclusions(self) -> np.ndarray | None:
        """What is kept from weight decay, as an array for a file: places, or else a pattern."""
        if self.built:
            places = [i for i, variable in enumerate(self.built_for) if not self.decays(variable)]
            return np.array(places, np.int64) if places else None
        by_name = getattr(self, "_exclude_from_weight_decay_pattern", None)
        lines = [by_name.pattern if by_name else "", *vars(self).get("_excluded_paths", [])]
        return np.frombuffer("\n".join(lines).encode(), np.uint8) if any(lines) else None

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        super().exclude_from_weight_decay(var_list, var_names)
        self.name_exclusions(var_list or [])

    def name_exclusions(self, variables: Any) -> None:
        """Before the build, Keras knows the excluded ones only by keys that no file can hold."""
        keys = getattr(self, "_exclude_from_weight_decay", ())
        self._excluded_paths = tuple(_short_path(v) for v in variables if self._var_key(v) in keys)

    def set_exclusions(self, saved: np.ndarray) -> None:
        if saved.dtype == np.uint8:
            pattern, *paths = saved.tobytes().decode().split("\n")
            named = [pattern and re.search(pattern, v.name) for v in self.built_for]
            saved = np.flatnonzero(
                [bool(named[i]) or _short_path(v) in paths for i, v in enumerate(self.built_for)]
            )
        known = vars(self).get("_weight_decay_by_var_key")
        if known is None:  # An older Keras keeps the same under another name.
            known = self.__dict__.setdefault("_exclude_from_weight_decay_cache", {})
        for index, variable in enumerate(self.built_for):
            known[self._var_key(variable)] = index not in saved

    def slots(self, variable: Any, rule: str) -> list[keras.Variable]:
        return [getattr(self, name)[self.index_of(variable)] for name in _SLOTS[rule]]

    def accumulator(self, variable: Any) -> keras.Variable:
        return self._accumulated_gradients[self.index_of(variable)]

    def track(self, slot: keras.Variable) -> keras.Variable:
        self._track_variable(slot)
        return slot

    def take_over_loss_scaling(self) -> None:
        """Called in `build`, which is all that an optimizer hears of being wrapped."""
        for wrapper in objects_being_built():
            if isinstance(wrapper, keras.optimizers.LossScaleOptimizer):
                set_inner(wrapper, wrapper.inner_optimizer)

    def _all_reduce_sum_gradients(self, grads_and_vars: Any) -> Any:
        return grads_and_vars

    def _clip_gradients(self, grads: Any) -> Any:
        return grads

    def _overwrite_variable_with_gradient(self, variable: Any) -> bool:
        return is_overwritten(variable)


def _short_path(variable: Any) -> str:
    """The layer's name and the variable's. What precedes them may differ after loading."""
    return "/".join(getattr(variable, "path", variable.name).split("/")[-2:])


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


def swaps_for_two_optimizers() -> bool:
    """Whether `SwapEMAWeights` can, which it learnt together with this class."""
    return hasattr(keras.optimizers, "MultiOptimizer")


def swapping_averages_of(partner: Any, scaled: bool) -> dict[str, Any]:
    """Attributes by which `SwapEMAWeights`, and no other callback, finds a second optimizer."""

    def both(main: Any) -> Any:
        return _Unsaved([main, partner])

    if scaled:
        return {"optimizers": property(both)}
    return {"inner_optimizer": property(lambda main: types.SimpleNamespace(optimizers=both(main)))}


class _Unsaved(collections.UserList):
    """Keras would look for things to save in a real list."""


def unscaled(optimizer: Any) -> Any:
    scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if scaled else optimizer


def set_inner(wrapper: keras.optimizers.LossScaleOptimizer, inner: Any) -> None:
    """Around one of ours, this one wrapper also gets another step, and another file entry."""
    vars(wrapper)["inner_optimizer"] = inner
    if isinstance(inner, OpenOptimizer):
        vars(wrapper)["_tf_apply"] = functools.partial(_scaled_apply, wrapper)
        vars(wrapper)["save_own_variables"] = functools.partial(_save_scale, wrapper)
        vars(wrapper)["load_own_variables"] = functools.partial(_load_scale, wrapper)


def _save_scale(wrapper: Any, store: Any) -> None:
    """Keras' would add a second copy of each of the inner optimizer's slots."""
    for index, variable in enumerate(wrapper._variables):
        store[str(index)] = variable


def _load_scale(wrapper: Any, store: Any) -> None:
    if wrapper.built and len(store.keys()) >= len(wrapper._variables):
        for index, variable in enumerate(wrapper._variables):
            variable.assign(store[str(index)])


def unbuilt_copy(optimizer: Any) -> Any:
    """An optimizer with the same settings. It shares a schedule, which need not be registered."""
    config = optimizer.get_config()
    if unscaled(optimizer) is not optimizer:
        return optimizer.__class__(
            **{**config, "inner_optimizer": unbuilt_copy(unscaled(optimizer))}
        )
    if callable(optimizer._learning_rate):
        config["learning_rate"] = optimizer._learning_rate
    return optimizer.__class__.from_config(config)


def _scaled_apply(wrapper: Any, grads: Any, trainable_variables: Any = None) -> None:
    """Keras' would make sparse gradients dense, and look for an overflow on one replica only."""
    variables = trainable_variables or wrapper._trainable_variables
    scale, counter = (
        local_variable(v.value) for v in (wrapper.dynamic_scale, wrapper.step_counter)
    )
    finite = wrapper.inner_optimizer.apply_scaled(grads, variables, scale.read_value())
    grows = finite & (counter + 1 >= wrapper.dynamic_growth_steps)
    scale.assign(scale * tf.where(grows, 2.0, tf.where(finite, 1.0, 0.5)))
    counter.assign(tf.where(finite & ~grows, counter + 1, tf.zeros_like(counter)))
