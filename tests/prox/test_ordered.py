"""Total variation, isotonic regression and SLOPE, at size and on extreme scales."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.isotonic import isotonic_regression

from nesterov_optax import prox

LONG = 100_000
apply = jax.jit(lambda operator, x: operator.apply(x, 1.0))


def signals():
    ramp, noise = np.linspace(0, 1, LONG), np.random.default_rng(0).normal(size=LONG)
    fall_then_spike = np.r_[-ramp[1:], -0.49]
    return np.float32([ramp, -ramp, ramp + noise, (-1) ** np.arange(LONG) * ramp, fall_then_spike])


def test_long_signals_agree_with_scikit_learn_and_take_no_quadratic_time(optimized):
    expected = [isotonic_regression(signal.astype(float)) for signal in signals()]
    mapped = jax.jit(jax.vmap(lambda x: apply(prox.monotone(), x))).lower(signals()).compile()
    start = time.process_time()
    found = np.asarray(mapped(signals()))
    assert time.process_time() - start < 30  # copying the signal for each entry would take minutes
    assert_allclose(found, expected, atol=1e-6)
    assert (np.diff(found) >= 0).all()


def test_total_variation_of_long_signals_meets_the_optimality_condition(optimized, x64):
    y = signals().T.astype(float)
    x = np.asarray(apply(prox.total_variation(3.0, axis=0), y))
    flows, jumps = np.cumsum(x - y, 0), np.diff(x, axis=0)
    assert_allclose(flows[-1], 0, atol=1e-8)
    assert np.abs(flows).max() <= 3 + 1e-8
    assert_allclose(flows[:-1][jumps != 0], 3 * np.sign(jumps[jumps != 0]), atol=1e-8)


def test_float32_bears_weights_that_differ_by_more_than_its_precision():
    rng = np.random.default_rng(0)
    scale, y = 2.0 ** rng.integers(-15, 15, (20, 30)), np.float32(rng.normal(size=(20, 30)))
    found = prox.monotone().apply_scaled(jnp.asarray(y / scale), jnp.ones(()), jnp.asarray(scale))
    pairs = zip(y.astype(float), scale**-2, strict=True)
    expected = [isotonic_regression(row, sample_weight=weights) for row, weights in pairs]
    assert_allclose(found * scale, expected, atol=2e-6)


@pytest.mark.parametrize("operator", [prox.total_variation(0.0), prox.sorted_l1(np.full(3, 0.5))])
def test_equal_entries_that_nothing_holds_together_move_freely(operator):
    assert_array_equal(jax.jit(jax.jacfwd(apply, 1))(operator, jnp.ones(3)), np.eye(3))


def test_traced_strengths_that_increase_give_nan():
    lanes = jax.vmap(lambda s: apply(prox.sorted_l1(s), jnp.array([5.0, 1.0])))
    assert_array_equal(jax.jit(lanes)(jnp.array([[2.0, 1], [1, 2]])), [[3, 0], [np.nan, np.nan]])
