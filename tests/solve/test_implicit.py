"""Derivatives of a solution, against finite differences and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import nesterov_optax as nag
from nesterov_optax import prox
from tests.problems import matrix_with_condition

RNG = np.random.default_rng(1)
MATRIX, HELD_OUT = RNG.normal(size=(2, 30, 12))
TARGET = MATRIX @ RNG.normal(size=12) + RNG.normal(size=30)
START = np.zeros((4, 3))


def training_loss(w, target):
    return jnp.mean(jnp.sqrt(1 + (MATRIX @ w.ravel() - target) ** 2))


def validation_loss(w):
    return jnp.mean((HELD_OUT @ w.ravel() - TARGET) ** 2)


OPERATORS = {
    "none": lambda a: None,
    "l1": lambda a: prox.l1(0.1 * a),
    "elastic_net": lambda a: prox.elastic_net(0.05 * a, 0.1 * a),
    "group_l2": lambda a: prox.group_l2(0.3 * a),
    "nuclear": lambda a: prox.nuclear(0.3 * a),
    "box": lambda a: prox.box(-0.5 * a, 0.3 * a),
    "simplex": lambda a: prox.simplex(a, axis=0),
    "l1_ball": lambda a: prox.l1_ball(3 * a),
    "l2_ball": lambda a: prox.l2_ball(a),
    "custom closure": lambda a: prox.custom(
        lambda x, s: x / (1 + s * a), lambda x: a * jnp.sum(x**2) / 2
    ),
}


@pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS.keys())
def test_derivatives_match_finite_differences(operator, x64):
    def outputs(numbers):
        strength, in_args, closed_over = numbers
        result = nag.minimize(
            lambda w, target: training_loss(w, target + closed_over * jnp.arange(30) / 30),
            START,
            in_args * TARGET,
            prox=operator(strength),
        )
        return jnp.array([validation_loss(result.params), result.value])

    point, shifts, compiled = np.array([1.0, 1.0, 0.5]), 1e-6 * np.eye(3), jax.jit(outputs)
    differences = np.transpose([compiled(point + h) - compiled(point - h) for h in shifts]) / 2e-6
    assert_allclose(jax.jit(jax.jacrev(outputs))(point), differences, rtol=1e-5, atol=1e-7)


def test_the_derivative_of_an_ill_conditioned_lasso():
    matrix = matrix_with_condition(np.random.default_rng(2), 30, 12, 1e4)

    def solution(strength):
        fun = lambda w: jnp.sum((matrix @ w - TARGET) ** 2) / 2  # noqa: E731
        return nag.minimize(fun, np.zeros(12), prox=prox.l1(strength)).params

    w, slope = jax.jvp(solution, (0.05,), (1.0,))
    active = np.asarray(w) != 0
    expected = np.zeros(12)
    expected[active] = -np.linalg.solve(matrix[:, active].T @ matrix[:, active], np.sign(w[active]))
    assert 0 < active.sum() < 12
    assert_allclose(slope, expected, atol=1e-6 * np.abs(expected).max())


def test_second_derivatives_and_a_start_at_the_solution():
    def logarithm(c):
        return nag.minimize(lambda x: jnp.exp(x) - c * x, jnp.log(c)).params

    assert_allclose(jax.grad(logarithm)(2.0), 1 / 2, rtol=1e-5)
    assert_allclose(jax.grad(jax.grad(logarithm))(2.0), -1 / 4, rtol=1e-5)


def test_complex_solutions():
    def shrunk(parts):
        target = jax.lax.complex(*parts)
        z = nag.minimize(lambda z: jnp.abs(z - target) ** 2 / 2, 0j, prox=prox.l1(1.0)).params
        return jnp.array([z.real, z.imag])

    point = jnp.array([3.0, 4.0])
    expected = jax.jacobian(lambda x: x - x / jnp.linalg.norm(x))(point)
    assert_allclose(jax.jacrev(shrunk)(point), expected, rtol=1e-4)


def test_a_cotangent_that_the_constraint_absorbs():
    def outputs(target):
        result = nag.minimize(
            lambda w, m: w @ w / 2 - m @ w, np.ones(3), target, prox=prox.simplex()
        )
        return jnp.array([result.value, 0.7 * result.params.sum()]), result.params

    targets = np.random.default_rng(0).random((100, 3))
    slopes, solutions = jax.vmap(jax.jacrev(outputs, has_aux=True))(targets)
    assert_allclose(slopes, np.stack([-solutions, 0 * solutions], axis=1), atol=1e-5)


def test_the_value_has_a_derivative_where_the_solution_is_not_unique():
    def least(strength):
        return nag.minimize(
            lambda w: (w.sum() - 3) ** 2 / 2, np.zeros(2), prox=prox.l1(strength)
        ).value

    assert_allclose([jax.grad(least)(1.0), jax.grad(jax.grad(least))(1.0)], [2, -1], rtol=1e-5)


def test_a_derivative_that_does_not_exist_is_nan():
    def solution(tilt):
        return nag.minimize(lambda x: (x[0] - 1) ** 2 + tilt * x[1], np.zeros(2)).params[1]

    assert np.isnan(jax.grad(solution)(0.0))


def test_a_failed_solve_raises_under_grad():
    def loss(scale):
        return validation_loss(
            nag.minimize(training_loss, START, scale * TARGET, max_steps=2).params
        )

    with pytest.raises(nag.ConvergenceError):
        jax.grad(loss)(1.0)
    with pytest.raises(jax.errors.JaxRuntimeError, match="MAX_STEPS"):
        jax.jit(jax.grad(loss))(1.0).block_until_ready()


def test_memory_does_not_grow_with_the_budget():
    def temporaries(max_steps):
        def loss(a):
            result = nag.minimize(
                training_loss, START, TARGET, prox=prox.l1(a), max_steps=max_steps
            )
            return validation_loss(result.params)

        return jax.jit(jax.grad(loss)).lower(0.1).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(10**6) == temporaries(100) < 10**5
