"""`prox.check` passes what is right, and names what is wrong."""

import jax.numpy as jnp
import numpy as np
import pytest

from nesterov_optax import prox
from tests.problems import PENALTIES, STRUCTURED


@pytest.mark.parametrize("draw", PENALTIES[1:] + STRUCTURED, ids=lambda draw: draw.__name__)
def test_our_operators_pass(draw, eps):
    for unit, force, size in [(1, 1, 0), (1e-6, 1e9, 1e4), (1e6, 1e-9, 1e-20)]:
        operator, point, *_ = draw(np.random.default_rng(0), unit, force)
        prox.check(operator, size * point)


def shrink(x, threshold):
    return jnp.sign(x) * jnp.maximum(jnp.abs(x) - threshold, 0)


def lasso(x, strength):
    return strength * jnp.abs(x).sum()


def normalized(x, step, s):
    return jnp.abs(x) / jnp.abs(x).sum() * s


WRONG = {
    "no step": (lambda x, step, s: shrink(x, s), lasso, "ignores the step"),
    "no step or value": (lambda x, step, s: shrink(x, s), None, "ignores the step"),
    "no value": (lambda x, step, s: shrink(x, step * s), None, "`value` is missing"),
    "more": (lambda x, step, s: shrink(x, 1.1 * step * s), lasso, "does not match"),
    "less": (lambda x, step, s: shrink(x, 0.9 * step * s), lasso, "does not match"),
    "no half": (lambda x, step, s: x / (1 + step * s), lambda x, s: s * x @ x, "does not match"),
    "identity": (lambda x, step, s: x, lasso, "`value` is not constant"),
    "normalized": (normalized, None, "not the projection"),
    "radial": (lambda x, step, s: x / jnp.maximum(lasso(x, 1 / s), 1), None, "not the projection"),
    "sorted": (lambda x, step, s: jnp.sort(x), None, "not the projection"),
    "nan at step 0": (lambda x, step, s: x / step / (s + 1 / step), None, "NaN.* at step 0"),
}


@pytest.mark.parametrize(("apply", "value", "cause"), WRONG.values(), ids=WRONG.keys())
def test_faults_are_named(apply, value, cause, eps):
    for strength in (1e-5, 1e4):
        with pytest.raises(ValueError, match=cause):
            prox.check(prox.custom(apply, value, (strength,)), jnp.zeros(20))


def test_a_large_part_does_not_hide_the_fault_of_a_small_one():
    wrong = prox.custom(*WRONG["more"][:2], (1e-6,))
    with pytest.raises(ValueError, match="does not match"):
        prox.check(prox.by_leaf([prox.l1(1e6), wrong]), [jnp.full(50, 1e6), jnp.zeros(2)])
