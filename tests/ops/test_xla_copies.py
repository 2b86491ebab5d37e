"""XLA updates a table in place, also after a lookup that the update does not depend on."""

import numpy as np
import pytest
import tensorflow as tf
from support import hlo
from support.ops import assert_equal

import tf_ops
from tf_ops import parts

SHAPE = (1009, 8)
VALUES = np.arange(np.prod(SHAPE), dtype=np.float32).reshape(SHAPE) % 17
IDS = np.array([[1, 2], [3, 1]])
INPUTS = np.ones([2, SHAPE[1]], np.float32)


def scores_of(table):
    return parts.Scores([tf.constant(INPUTS)], [parts.RowSource.of(table)])


def rows(table, ids):
    return parts.RowSource.of(table).gather(ids)


def pooled(table, ids):
    return parts.pool_rows(parts.RowSource.of(table), ids, tf.ones(IDS.shape), None, tf.float32)


def best(table, _):
    if not parts.selects_while_scoring(scores_of(table)):
        pytest.skip("a GPU selects from cuBLAS' scores")
    return parts.top_rows(scores_of(table), 2, parts.span_of(0, SHAPE[0], SHAPE[0]), None, None)[0]


def in_a_loop(read, ids):
    def turn(i, total):
        return i + 1, total + read(ids + tf.cast(i, ids.dtype))

    return tf.while_loop(lambda i, _: i < 3, turn, (0, tf.zeros(IDS.shape)))[1]


def in_a_branch(read, ids):
    return tf.cond(ids[0, 0] > 0, lambda: read(ids), lambda: read(ids + 1))


LOOKUPS = {
    "rows": rows,
    "pooled": pooled,
    "scores": lambda table, ids: scores_of(table).of_classes(ids[0]),
    "best": best,
    "nce": lambda table, ids: tf_ops.nce_loss(INPUTS, table, ids[0], ids),
    "all_classes": lambda table, ids: tf_ops.linear_cross_entropy(INPUTS, table, ids[0]),
    "in_a_branch": lambda table, ids: in_a_branch(lambda ids: rows(table, ids), ids),
    "stock": tf.gather,
    "stock_of_one_id": lambda table, ids: tf.gather(table, ids[0, 0]),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_lookup_that_no_gradient_depends_on_costs_no_copy(name):
    table, ids = tf.Variable(VALUES), tf.constant(IDS)
    before = LOOKUPS[name](table, ids)

    @tf.function(jit_compile=True, autograph=False)
    def step(ids):
        found = LOOKUPS[name](table, ids)
        parts.update_rows(table, tf.IndexedSlices(tf.constant(INPUTS), ids[0]), "sgd", rate=1.0)
        return found

    program = step.experimental_get_compiler_ir(ids)(stage="optimized_hlo")
    assert hlo.copies(program, {SHAPE}) == []
    np.testing.assert_allclose(step(ids), before, rtol=1e-5)
    assert_equal(table, VALUES - np.isin(np.arange(SHAPE[0]), IDS[0])[:, None])


@pytest.mark.parametrize("within", [in_a_loop, in_a_branch])
def test_a_loop_or_branch_that_reads_two_variables_costs_no_copy_of_either(within):
    """A loop also returns both variables, and neither update may wait for the other's old value."""
    table, bias, ids = tf.Variable(VALUES), tf.Variable(VALUES[:, 0]), tf.constant(IDS)

    def read(ids):
        return tf.reduce_sum(rows(table, ids), -1) + rows(bias, ids)

    @tf.function(jit_compile=True, autograph=False)
    def step(ids):
        found = within(read, ids)
        for variable, gradient in [(table, INPUTS), (bias, INPUTS[:, 0])]:
            slices = tf.IndexedSlices(tf.constant(gradient), ids[0])
            parts.update_rows(variable, slices, "sgd", rate=1.0)
        return found

    before = within(read, ids)
    program = step.experimental_get_compiler_ir(ids)(stage="optimized_hlo")
    assert hlo.copies(program, {SHAPE, SHAPE[:1]}) == []
    assert_equal(step(ids), before)
    stepped = VALUES - np.isin(np.arange(SHAPE[0]), IDS[0])[:, None]
    assert_equal(table, stepped)
    assert_equal(bias, stepped[:, 0])
