"""The optimizer class that steps tables by rows, and the loss scaling around it."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from keras_layers import _compat, replicas, tables
from keras_layers._types import Gradient, Store, Variable
from keras_layers.optimizers._gradients import Gradients, Update, clips_by_norm, sum_over_replicas
from keras_layers.optimizers._rules import has_rule
from keras_layers.optimizers._self_check import check_untested_keras
from keras_layers.optimizers._state import RowState
from keras_layers.optimizers._step import step
from tf_ops import parts

Grads = Sequence[Gradient | None]


class RowStep(RowState):
    """A mixin that makes a Keras optimizer update tables by rows. List it before the optimizer."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        # A new `LossScaleOptimizer` sets this attribute on the optimizer that it wraps.
        if name == "loss_scale_factor" and hasattr(self, "built"):
            for wrapper in _compat.loss_scalers_around(self):
                RowLossScaler.convert(wrapper)

    def build(self, variables: Sequence[Variable]) -> None:
        check_untested_keras(RowStep)
        super().build(variables)

    def members(self) -> list["RowStep"]:
        """Returns the optimizers that take part in a step."""
        return [self]

    def owner_of(self, variable: Variable) -> "RowStep":
        """Returns the optimizer, among `members`, that updates this variable."""
        return self

    def whole_table_causes(self, table: Variable) -> list[str]:
        """Returns the reasons why a step visits every row of this table, if it does."""
        owner = self.owner_of(table)
        causes = [] if has_rule(owner) else [f"the optimizer {type(owner).__name__}"]
        return [*causes, "`use_ema`"] if owner.use_ema else causes

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Grads, trainable_variables: Sequence[Variable] | None = None) -> None:
        if trainable_variables is None:
            trainable_variables = self.built_for
            if len(grads) != len(trainable_variables):
                raise ValueError(
                    f"Without `trainable_variables` the optimizer must be built for {len(grads)} "
                    "variables, one for each gradient, but it is built for "
                    f"{len(trainable_variables)}."
                )
        # In `fit`, nothing changes a table between its gradient and its update, unless a subclass
        # does so in its own `apply`.
        if isinstance(grads, Gradients) and type(self).apply is RowStep.apply:
            grads = Gradients(list(map(parts.deferred, grads)), grads.rows)
        if len(grads):
            self.apply_scaled(grads, trainable_variables, None)

    @tf.autograph.experimental.do_not_convert
    def apply_scaled(
        self, grads: Grads, variables: Sequence[Variable], scale: tf.Tensor | None
    ) -> tf.Tensor | None:
        """Applies gradients that loss scaling has multiplied by `scale`, if a scale is given.

        With a scale, the step is skipped unless the gradients are finite on every replica, and the
        result says whether they were.
        """
        if not self.built:
            with keras.name_scope(self.name):
                self.build(list(variables))
        rows = getattr(grads, "rows", 1.0)
        divisor = self.loss_scale_factor if scale is None else scale
        grads, variables = self.present(list(grads), list(variables))
        updates, measured = list(map(Update, variables, grads)), []
        for u in updates:
            owner, store = self.owner_of(u.variable), tables.store_of(u.variable)
            owner.index_of(u.variable)  # Refuses an unknown variable.
            store.check_steppable()
            if divisor is not None and not u.is_overwritten:
                u.scale(1 / divisor)
            clips_now = clips_by_norm(owner) and not owner.gradient_accumulation_steps
            if store.shards.split and clips_now:
                # The table's norm is summed in the same collective as the dense gradients.
                measured.append(u)
        finite = sum_over_replicas(updates, measured, checks=scale is not None)
        # Update only after all gradients exist, so a bad label that raises changes nothing.
        with tf.control_dependencies([x for u in updates for x in parts.floats_of(u.gradient)]):
            for member in self.members():
                own = [u for u in updates if self.owner_of(u.variable) is member]
                # The main optimizer counts the step even if all its weights are frozen.
                if own or member is self:
                    step(member, own, rows, finite)
        return finite


def only_updates(optimizer: keras.Optimizer) -> bool:
    """Whether a table's gradient goes to our update kernel as it is, and nothing else reads it."""
    if not isinstance(optimizer, RowStep) or type(optimizer).apply is not RowStep.apply:
        return False
    changes = (
        clips_by_norm(one) or one.clipvalue or one.gradient_accumulation_steps or not has_rule(one)
        for one in optimizer.members()
    )
    return replicas.count() == 1 and not (optimizer.loss_scale_factor or any(changes))


class RowLossScaler(keras.optimizers.LossScaleOptimizer):
    """Loss scaling around a `RowStep`.

    Keras' class makes sparse gradients dense, looks for an overflow on one replica only, and saves
    every slot a second time.
    """

    @classmethod
    def convert(cls, wrapper: keras.optimizers.LossScaleOptimizer) -> None:
        """Changes the wrapper's class in place, because the user or a model already holds it."""
        if not isinstance(wrapper, cls):
            kind: type = type(wrapper)
            bases: tuple[type, ...] = (cls,) if issubclass(cls, kind) else (kind, cls)
            wrapper.__class__ = _compat.subclass_saved_as(kind, *bases)

    def apply(self, grads: Grads, trainable_variables: Sequence[Variable] | None = None) -> None:
        inner = self.inner_optimizer
        if not self.built:
            with keras.name_scope(self.name):
                self.build(trainable_variables)
        scale, counter = (
            parts.local_variable(v.value) for v in (self.dynamic_scale, self.step_counter)
        )
        finite = inner.apply_scaled(
            grads, trainable_variables or inner.built_for, scale.read_value()
        )
        grows = finite & (counter + 1 >= self.dynamic_growth_steps)
        scale.assign(scale * tf.where(grows, 2.0, tf.where(finite, 1.0, 0.5)))
        counter.assign(tf.where(finite & ~grows, counter + 1, tf.zeros_like(counter)))

    def save_own_variables(self, store: Store) -> None:
        for index, variable in enumerate(_compat.state_of_scaler(self)):
            store[str(index)] = variable

    def load_own_variables(self, store: Store) -> None:
        own = _compat.state_of_scaler(self)
        if self.built and len(store.keys()) >= len(own):
            for index, variable in enumerate(own):
                variable.assign(store[str(index)])
