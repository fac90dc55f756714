"""JAX's upgrade flags change how derivative rules and checkpoints are traced, and no answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import nesterov_optax as nag
from nesterov_optax import prox
from nesterov_optax._core import programs

NAMES = ("jax_custom_vjp3", "jax_custom_jvp3", "jax_remat3")
FLAGS = {name: jax.config.values[name] for name in NAMES if name in jax.config.values}
pytestmark = pytest.mark.skipif(not FLAGS, reason="this jax has none of the flags")


@pytest.fixture(autouse=True)
def _upgraded():
    for name in FLAGS:
        jax.config.update(name, True)
    yield
    for name, value in FLAGS.items():
        jax.config.update(name, value)


def with_rule(slope):
    @jax.custom_vjp
    def cosh(x):
        return jnp.cosh(x)

    cosh.defvjp(lambda x: (jnp.cosh(x), x), lambda x, g: (slope(x) * g,))
    return cosh


def test_a_rule_and_a_checkpoint_are_solved_in_float64():
    cosh, center = with_rule(jnp.sinh), np.array([1e4 + 0.1, -2.0])
    shifted = jax.checkpoint(lambda w: w.astype("f") - center)
    result = nag.minimize(lambda w: jnp.sum(cosh(shifted(w) / 1e3)), np.zeros(2))
    assert_allclose(result.params, center, rtol=1e-6)


def test_a_rule_and_a_checkpoint_in_float32_are_not_taken_for_callbacks():
    """Only float64 can solve for a raw year beside an intercept."""
    x = np.c_[np.ones(4), [2018, 2019, 2020, 2021]]
    y, cosh = x @ [-1000, 0.5], jax.checkpoint(with_rule(jnp.sinh))
    result = nag.minimize(lambda w: jnp.sum(cosh((x @ w - y).astype("f") / 10)), np.zeros(2))
    assert_allclose(result.params, [-1000, 0.5], rtol=1e-6)


def test_the_answer_has_a_derivative_through_a_rule():
    cosh = with_rule(jnp.sinh)

    def answer(y):
        return nag.minimize(lambda w: jnp.sum(cosh(w - 3 * y)), np.zeros(2)).params.sum()

    assert_allclose(jax.grad(answer)(jnp.array([0.1, 0.2])), 3, rtol=1e-5)


def test_a_custom_vjp_has_no_forward_derivative():
    assert not programs.has_forward_derivative(with_rule(jnp.sinh), jnp.ones(2))


def test_programs_are_told_apart_by_what_they_compute():
    def code(slope, outer):
        return programs.trace(lambda x: jax.checkpoint(outer)(with_rule(slope)(x)), 1.0).code

    assert code(jnp.sinh, jnp.sin) == code(lambda x: jnp.sinh(x), lambda x: jnp.sin(x))
    assert code(jnp.sinh, jnp.sin) != code(jnp.tanh, jnp.sin)
    assert code(jnp.sinh, jnp.sin) != code(jnp.sinh, jnp.cos)


def test_a_checkpointed_step_is_not_affine():
    with pytest.raises(ValueError, match="affine"):
        nag.minimize(jnp.sum, np.ones(2), terms=[(jax.checkpoint(jnp.floor), prox.l1(1.0))])
