"""An optimizer's step that updates tables by rows, and leaves other weights to Keras."""

from typing import Any

import keras
import tensorflow as tf

from keras_layers import _gradients, _internals, _optimizer_internals, _replicas
from keras_layers._table import ClassTable, is_sharded, is_table
from tf_ops._arguments import as_wide, wide
from tf_ops._update_rows import update_rows

_STOCK = keras.optimizers


def whole_table_settings(optimizer: Any) -> list[str]:
    """The settings in use that sweep every row at every step."""
    return [name for name in ("use_ema", "gradient_accumulation_steps") if getattr(optimizer, name)]


class RowStep(_optimizer_internals.Base):
    """Goes before a Keras optimizer among a class's bases."""

    partner: Any = None  # Another `RowStep`, which takes the variables that `partner_owns`.

    def partner_owns(self, variable: Any) -> bool:
        return False

    @property
    def has_row_rule(self) -> bool:
        """Whether the update is that of SGD, Adam or Adagrad, as no subclass has changed it."""
        known = (_STOCK.SGD, _STOCK.Adam, _STOCK.Adagrad)
        return any(type(self).update_step is stock.update_step for stock in known)

    def _row_rule(self, variable: Any, rate: tf.Tensor) -> tuple[str, dict[str, Any]]:
        """The rule of `update_rows` that does what `update_step` does, and its settings."""
        if isinstance(self, _STOCK.SGD):
            rule = "sgd" if not self.momentum else "nesterov" if self.nesterov else "momentum"
            return rule, {"rate": rate, "first": self.momentum}
        if isinstance(self, _STOCK.Adagrad):
            return "adagrad", {"rate": rate, "epsilon": self.epsilon}
        step = tf.cast(self.iterations + 1, rate.dtype)
        first, second = (as_wide(beta, rate.dtype) for beta in (self.beta_1, self.beta_2))
        return "amsgrad" if self.amsgrad else "adam", {
            "rate": rate * tf.sqrt(1 - second**step) / (1 - first**step),
            "first": 1 - self.beta_1,
            "second": 1 - self.beta_2,
            "epsilon": self.epsilon,
        }

    def _dense_gradient(self, gradient: Any, variable: Any) -> tf.Tensor:
        """The gradient as Keras' own step should see it."""
        if not isinstance(gradient, tf.IndexedSlices):
            return gradient
        return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, variable.shape[0])

    def _slot_shape(self, variable: Any) -> tuple[int, ...]:
        return tuple(variable.shape)

    def add_variable_from_reference(
        self, reference_variable: Any, name: str | None = None, initializer: Any = "zeros"
    ) -> keras.Variable:
        table = reference_variable
        if not is_table(table):
            return super().add_variable_from_reference(table, name, initializer)
        name = f"{table.path.replace('/', '_')}_{name}"
        with tf.init_scope(), keras.name_scope(self.name), _replicas.scope_of(table.value):
            shape, sharded = self._slot_shape(table), is_sharded(table)
            return self.track(ClassTable(initializer, shape, table.dtype, name, sharded, False))

    def build(self, variables: Any) -> None:
        own = [v for v in variables if not self.partner_owns(v)]
        for table in filter(is_sharded, own):
            if not self.has_row_rule:
                table.refuse_stock_optimizer()
            for setting in whole_table_settings(self) + ["a constraint"] * bool(table.constraint):
                raise ValueError(f"'{table.path}' is sharded, which rules out {setting}.")
        super().build(own)
        if self.partner and not self.partner.built:
            self.partner.build([v for v in variables if self.partner_owns(v)])

    def save_own_variables(self, store: Any) -> None:
        """Keras' would hold two copies of each slot, since the store copies an array again."""
        for index, variable in enumerate(self.variables):
            store[str(index)] = variable

    def finalize_variable_values(self, var_list: Any) -> None:
        super().finalize_variable_values([v for v in var_list if not self.partner_owns(v)])
        if self.partner:
            self.partner.finalize_variable_values([v for v in var_list if self.partner_owns(v)])

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        if trainable_variables is None:
            trainable_variables = self.built_for
            if len(grads) != len(trainable_variables):
                raise ValueError(
                    f"Without `trainable_variables` the optimizer must be built for {len(grads)} "
                    f"variables, one for each gradient, but it is for {len(trainable_variables)}."
                )
        if len(grads):
            self._apply(list(grads), list(trainable_variables), None)

    def apply_scaled(self, grads: Any, variables: Any, scale: tf.Tensor) -> tf.Tensor:
        return self._apply(list(grads), list(variables), scale)

    def _apply(self, grads: list[Any], variables: list[Any], scale: tf.Tensor | None) -> Any:
        if not self.built:
            with keras.name_scope(self.name):
                self.build(variables)
        grads, variables = self.present(grads, variables)
        for table in filter(is_sharded, variables):
            table.check_replicas()
        grads = _gradients.summed(grads, variables)
        divisor = self.loss_scale_factor if scale is None else scale
        if divisor is not None:
            grads = [_gradients.scaled(g, 1 / divisor) for g in grads]
        finite = None if scale is None else _gradients.finite_everywhere(grads)
        for optimizer, partners in ((self, False), (self.partner, True)):
            own = [i for i, v in enumerate(variables) if self.partner_owns(v) == partners]
            if own or optimizer is self:  # The model's count of steps goes on, whatever is frozen.
                optimizer._step([grads[i] for i in own], [variables[i] for i in own], finite)
        return finite

    def _step(self, grads: list[Any], variables: list[Any], finite: tf.Tensor | None) -> None:
        self.check_known(variables)
        if self.gradient_accumulation_steps and _replicas.count() > 1:
            raise ValueError(
                "`gradient_accumulation_steps` must be None on several replicas, where Keras "
                f"cannot accumulate, got {self.gradient_accumulation_steps}."
            )
        for variable in [*variables, self.iterations] if _replicas.count() > 1 else []:
            _replicas.check_distributed(variable.name, _internals.stored(variable))
        by_rows = self.has_row_rule and not self.gradient_accumulation_steps
        if grads and not self.gradient_accumulation_steps:  # Else Keras clips their sum.
            grads = _gradients.clipped(grads, variables, self)
        dense_grads, dense_variables = [], []
        for gradient, variable in zip(grads, variables, strict=True):
            if by_rows and (isinstance(gradient, tf.IndexedSlices) or is_table(variable)):
                self._step_rows(gradient, variable, finite)
            else:
                dense_grads.append(self._dense_gradient(gradient, variable))
                dense_variables.append(variable)

        def finish() -> None:
            if variables:
                self.stock_step(dense_grads, dense_variables)
            for variable in variables:
                if variable.constraint is not None:
                    variable.assign(variable.constraint(variable))
            self.count_step()

        _replicas.only_if(finite, finish)

    def _step_rows(self, gradient: Any, variable: Any, finite: tf.Tensor | None) -> None:
        stored = variable.value if isinstance(variable, keras.Variable) else variable
        sparse = isinstance(gradient, tf.IndexedSlices)
        ids = tf.cast(gradient.indices if sparse else tf.range(stored.shape[0]), tf.int64)
        if finite is not None:  # No branch: under XLA one could copy the table.
            ids = tf.where(finite, ids, tf.constant(-1, tf.int64))
        rate = as_wide(self.learning_rate, wide(stored.dtype))
        rule, settings = self._row_rule(variable, rate)
        if self.weight_decay is not None and self.decays(variable):
            settings["shrink"] = rate * self.weight_decay
        values = _gradients.values_of(gradient)
        update_rows(stored, ids, values, rule, self.slots(variable, rule), **settings)
