"""Derivatives where singular values or eigenvalues repeat."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import nesterov_optax as nag
from nesterov_optax import prox


@pytest.mark.parametrize(
    "matrix", [2 * np.eye(3), np.ones((2, 4)), np.arange(8).reshape(4, 2) ** (1 + 1j)]
)
def test_nuclear_derivative_where_singular_values_repeat(matrix, x64):
    change = np.cos(np.arange(matrix.size)).reshape(matrix.shape) * (
        1 + 1j * np.iscomplexobj(matrix)
    )

    def along(t):
        return prox.nuclear(0.5 + t).apply(matrix + t * change, 1.0)

    assert_allclose(jax.jacfwd(along)(0.0), (along(1e-6) - along(-1e-6)) / 2e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("make", "diagonal"),
    [(prox.nuclear, [2, 2, 0]), (lambda _: prox.positive_semidefinite(), [2, 2, -1, -1])],
    ids=["nuclear", "positive_semidefinite"],
)
def test_second_derivative_on_a_complex_matrix(make, diagonal, x64):
    rng = np.random.default_rng(0)
    change, weights = rng.normal(size=(2, len(diagonal), 4, 2)) @ [1, 1j]
    matrix = np.diag(diagonal) @ np.eye(len(diagonal), 4)

    def along(t):
        return jnp.sum(weights * make(0.5 + t).apply(matrix + t * change, 1.0)).real

    both = jax.jit(jax.value_and_grad(jax.grad(along)))
    assert_allclose(both(0.0)[0], (along(1e-6) - along(-1e-6)) / 2e-6, rtol=1e-7)
    assert_allclose(both(0.0)[1], (both(1e-6)[0] - both(-1e-6)[0]) / 2e-6, rtol=1e-7)


def least_value(target, operator):
    return nag.minimize(lambda w: jnp.sum((w - target) ** 2) / 2, 0 * target, prox=operator).value


def test_second_derivative_of_the_least_value_in_the_nuclear_strength(eps):
    """Each singular value σ above s adds sσ − s²/2."""
    second = jax.jit(jax.grad(jax.grad(lambda s, target: least_value(target, prox.nuclear(s)))))
    found = [second(0.5, jnp.diag(jnp.array(values))) for values in ([2.0, 2, 2], [2.0, 0, 0])]
    assert_allclose(found, [-3, -1], rtol=100 * eps)


def test_second_derivative_of_the_distance_to_the_cone():
    """Each eigenvalue λ below s adds (λ − s)²/2."""

    def distance(s, target):
        return least_value(target - s * jnp.eye(3), prox.positive_semidefinite())

    second = jax.jit(jax.hessian(distance))
    found = [second(0.5, jnp.diag(jnp.array(values))) for values in ([0.0, 0, 0], [2.0, 2, 0])]
    assert_allclose(found, [3, 1], rtol=1e-5)
