"""Redundant, inconsistent and badly scaled equations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

from nesterov_optax import prox
from nesterov_optax._core.linear_algebra import ordered_qr

# The third row is the sum of the others, each in its own unit.
MATRIX = np.array([[1e-9, 1e-9, 0], [0, 1e9, 1e9], [0.1, 0.2, 0.1]])
TARGET, WRONG = np.array([1e-9, 2e9, 0.3]), np.array([1e-9, 2e9, 0.301])


def test_redundant_rows_are_met_and_inconsistent_ones_refused(eps):
    def nearest(matrix, target):
        return prox.affine(matrix, target).apply(jnp.zeros(3), 1.0)

    for solve in (nearest, jax.jit(nearest)):
        assert_allclose(solve(MATRIX, TARGET), [0, 1, 1], atol=10 * eps)
    assert np.isnan(jax.jit(nearest)(MATRIX, WRONG)).all()
    with pytest.raises(ValueError, match=r"inconsistent.*row \d"):
        nearest(MATRIX, WRONG)


def test_an_empty_row_needs_a_target_of_zero():
    with pytest.raises(ValueError, match=r"inconsistent.*row 1"):
        prox.affine([[1, 1, 0], [0, 0, 0], [0, 1, 0]], [1, 1e-3, 1])


def test_a_small_column_is_not_taken_for_rounding():
    operator = prox.affine([[1, 1e-9, 0], [1, 2e-9, 0], [0, 0, 1]], [1, 2, 3])
    assert_allclose(operator.kept, 1)


def test_a_concrete_matrix_is_factorized_only_once_but_still_has_derivatives(x64):
    x, operator = {"a": jnp.ones(2), "b": 3.0}, prox.affine([1.0, 2.0, 2.0], 0.0)
    assert "qr[" not in str(jax.make_jaxpr(lambda operator: operator.apply(x, 1.0))(operator))
    traced = jax.make_jaxpr(lambda row: prox.affine(row, 0.0).apply(x, 1.0))(operator.matrix)
    assert "qr[" in str(traced)
    # The last entry is 3 − a₃·(a·x)/‖a‖², with a·x = ‖a‖² = 9.
    gradient = jax.grad(lambda operator: operator.apply(x, 1.0)["b"])(operator)
    assert_allclose(gradient.matrix, [[2 / 9, 6 / 9, -7 / 9]])
    assert_allclose(gradient.target, [2 / 9])


@pytest.mark.parametrize("shape", [(9, 5), (4, 7)])
def test_the_accelerators_pivots_are_those_of_lapack(eps, shape):
    rng = np.random.default_rng(0)
    units = rng.permutation(np.logspace(0, -25, shape[1]))
    matrix = jnp.asarray(rng.normal(size=shape) * units)
    basis, triangle, order = jax.jit(ordered_qr)(matrix)
    expected = scipy.linalg.qr(np.asarray(matrix, float), mode="economic", pivoting=True)
    rank = min(shape)
    assert_allclose(order[:rank], expected[2][:rank])
    assert_allclose(np.abs(np.diag(triangle)), np.abs(np.diag(expected[1])), rtol=100 * eps)
    assert_allclose(basis @ triangle / units[order], (matrix / units)[:, order], atol=20 * eps)
    assert np.isfinite(jax.jit(ordered_qr)(0 * matrix)[1]).all()
