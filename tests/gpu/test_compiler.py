"""XLA's GPU compiler accepts the step of one device, and leaves the tables where they are."""

import keras
import pytest
import tensorflow as tf
from gpu import compiler, steps
from gpu.steps import CLASSES, WIDTH

pytestmark = steps.needs_cuda

# Each head and loss, in each policy between them. All of the cases would take twice as long.
NAMES = [
    "partial_fc_f16",
    "partial_fc_tied_float_labels",
    "partial_fc_every_class_f16",
    "adaface_sub_centers_bf16",
    "stored_nce_f16",
    "nce_two_inputs_ragged",
    "nce_shared_bf16",
    "sampled_softmax_tied_sequence_bf16",
    "linear_softmax",
    "in_batch_targets_bf16",
    "head_loss_f16",
    "sampler",
    "cross_entropy_hardest",
    "cross_entropy_soft_logits_f16",
    "margin_bf16",
    "lookups_pooled_f16",
    "nce_accumulating_f16",
]


def program_of(case, step=lambda model: model.train_step):
    model = steps.build(case, jit_compile=True)
    return model, compiler.compiled(compiler.lowered(step(model), steps.batch(case, model)))


def table_shapes(model):
    variables = [*model.trainable_variables, *model.optimizer.variables]
    return {tuple(v.shape) for v in variables if v.shape[:1] == (CLASSES,)}


@pytest.mark.parametrize("name", NAMES)
def test_the_training_step_compiles_and_copies_no_table(name):
    case = steps.CASES[name]
    model, program = program_of(case)
    assert 'custom_call_target="manyclass"' in program
    steps.report("copies of a table or slot", compiler.copies(program, table_shapes(model)))
    if not case.dense and not isinstance(model, keras.Sequential):  # That scores every class.
        steps.report("instructions visit every class", compiler.sweeps(program, CLASSES))


def test_the_exact_evaluation_compiles_and_copies_no_table():
    model, program = program_of(steps.CASES["nce_several_labels_bf16"], lambda m: m.test_step)
    assert table_shapes(model) >= {(CLASSES, WIDTH)}
    steps.report("copies of a table", compiler.copies(program, table_shapes(model)))


def test_a_sampler_with_fewer_samples_than_labels_takes_the_default_compile(monkeypatch):
    case = steps.CASES["sampler_few_samples_bf16"]
    with monkeypatch.context() as patch:
        patch.setattr(tf.config, "list_physical_devices", lambda *_: [steps.GPU])
        model = steps.build(case, jit_compile="auto")
    batch = steps.batch(case, model)
    if model.jit_compile:
        compiler.compiled(compiler.lowered(model.train_step, batch))
    assert tf.math.is_finite(model.train_on_batch(*batch))


def test_a_custom_call_with_no_handler_is_refused():
    case = steps.CASES["sampler"]
    model = steps.build(case, jit_compile=True)
    module = compiler.lowered(model.train_step, steps.batch(case, model))
    with pytest.raises(compiler.Refused, match="otherlib_"):
        compiler.compiled(module.replace(b"manyclass", b"otherlib_"))


def test_a_table_whose_old_rows_outlive_its_update_is_seen_copied():
    def keeping_the_old_rows(model):
        def step(batch):
            old = tf.convert_to_tensor(model.head.table)
            logs = model.train_step(batch)
            return logs, tf.reduce_sum(tf.abs(tf.convert_to_tensor(model.head.table) - old))

        return step

    model, program = program_of(steps.CASES["nce"], keeping_the_old_rows)
    assert any(
        f"f32[{CLASSES},{WIDTH}]" in x for x in compiler.copies(program, table_shapes(model))
    )


def test_an_optimizer_with_no_rule_for_rows_is_seen_to_visit_every_class():
    case = steps.Case(steps.CASES["nce"].make, keras.optimizers.RMSprop)
    model, program = program_of(case)
    assert any(f"f32[{CLASSES},{WIDTH}]" in x for x in compiler.sweeps(program, CLASSES))
    assert not compiler.copies(program, table_shapes(model))
