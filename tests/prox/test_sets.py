"""The simplex with upper bounds, at its edges."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nesterov_optax as nag
from nesterov_optax import prox


def test_bounds_are_exact_for_large_inputs_and_for_a_set_of_one_point():
    x = jnp.array([1e30, -1e30, 1e10, 1e10, 0, -5, 0, 0, 0, 0])
    assert_array_equal(prox.simplex(upper=0.5).apply(x, 1), [0.5, 0, 0.25, 0.25] + [0] * 6)
    assert_allclose(prox.simplex(upper=0.1).apply(x, 1), 0.1, rtol=1e-6)
    assert_array_equal(prox.simplex(0, upper=0.5).apply(x, 1), 0)


def test_an_open_bound_leaves_the_simplex_of_each_slice():
    x, totals = jnp.asarray(np.random.default_rng(0).normal(size=(5, 3))), np.array([0.1, 1, 9])
    capped = prox.simplex(totals, 0, upper=np.inf).apply(x, 1)
    assert_allclose(capped, prox.simplex(totals, 0).apply(x, 1), atol=1e-6)


def test_bounds_that_fall_short_of_the_total_are_refused():
    with pytest.raises(ValueError, match=r"add up to 0\.9, which is less than `total`"):
        nag.minimize(jnp.sum, jnp.zeros(3), prox=prox.simplex(upper=0.3))
    traced = jax.jit(lambda upper: prox.simplex(upper=upper).apply(jnp.zeros(3), 1))
    assert np.isnan(traced(0.3)).all()
