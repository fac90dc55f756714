"""Labelled groups."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from nesterov_optax import prox


@pytest.mark.parametrize(
    "groups",
    [[40, -3, 40], np.array([2.0, 0.0, 2.0]), pd.Series(["z", "a", "z"], index=[2, 0, 1])],
)
def test_strengths_follow_the_sorted_labels(groups):
    moved = prox.group_l2([0.25, 2.5], groups=groups).apply(jnp.array([3.0, 1.0, 4.0]), 1.0)
    assert_allclose(moved, [1.5, 0.75, 2], rtol=1e-6)


def test_the_program_does_not_grow_with_the_number_of_groups():
    def lines(count):
        operator, x = prox.group_l2(1.0, groups=np.arange(1000) % count), jnp.ones(1000)
        return str(jax.make_jaxpr(operator.apply_scaled)(x, 1.0, x)).count(" = ")

    assert lines(500) == lines(2)


def test_other_labels_never_share_a_compiled_program():
    value = jax.jit(lambda operator: operator.value(jnp.array([3.0, 4.0, 0.0])))
    assert [value(prox.group_l2(1, groups=g)) for g in ([0, 0, 1], [0, 1, 1])] == [5, 7]
