"""Problems past the size of a dense Hessian: the working set, and conjugate gradients."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Lasso, lars_path

import nesterov_optax as nag
from nesterov_optax import Status, prox
from tests.solve.references import least_squares, logistic, squares

pytestmark = pytest.mark.usefixtures("x64", "as_for_users")


def wide(seed, rows=120, columns=600):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, columns))
    return x, x[:, :8].sum(1) + rng.normal(size=rows)


def test_a_least_squares_path_measures_each_column_about_once():
    x, y = wide(0)
    x *= 10 ** np.random.default_rng(0).uniform(-1, 1, 600)
    found = nag.path(squares, np.zeros(600), x, y, prox=prox.l1(1.0), strengths=40)
    knots, _, fits = lars_path(x, y, method="lasso", alpha_min=0.99 * float(found.strengths[-1]))
    expected = [np.interp(found.strengths, knots[::-1], fit[::-1]) for fit in fits]
    assert_allclose(found.params, np.transpose(expected), atol=1e-7)
    assert found.evaluations.sum() < 1500


def test_a_set_that_overflows_goes_on_without_it():
    x, y = wide(1, 400)
    strengths = np.array([0.5, 0.05, 2e-3])
    found = nag.path(squares, np.zeros(600), x, y, prox=prox.l1(1.0), strengths=strengths)
    w = np.asarray(found.params)
    pulls = (y - w @ x.T) @ x / 400 / strengths[:, None]
    assert (w[1] != 0).sum() < 200 and (w[2] != 0).sum() > 300
    assert_allclose(pulls[w != 0], np.sign(w[w != 0]), rtol=1e-7)
    assert abs(pulls).max() < 1 + 1e-7


def test_a_logistic_loss_with_groups_and_a_free_intercept():
    x, y = wide(2)
    labels, y = np.arange(600) % 150, 1.0 * (y > 0)
    penalty = prox.by_leaf({"w": prox.sparse_group(0.01, 0.07, groups=labels), "b": None})

    def loss(p):
        z = x @ p["w"] + p["b"]
        return jnp.mean(jnp.logaddexp(0, z) - y * z)

    fit = nag.minimize(loss, {"w": np.zeros(600), "b": 0.0}, prox=penalty)
    w, b = np.asarray(fit.params["w"]), float(fit.params["b"])
    errors = (1 / (1 + np.exp(-(x @ w + b))) - y) / 120
    stepped = penalty.apply({"w": w - errors @ x, "b": b - errors.sum()}, 1.0)
    assert_allclose(np.r_[stepped["w"], stepped["b"]], np.r_[w, b], atol=1e-11)
    assert 5 < len(set(labels[w != 0])) < 60 and fit.steps < 20


def test_bounds_on_raw_columns_with_a_duplicate():
    for seed in range(3):
        x, y = wide(seed, 400, 300)
        x[:, 9] = x[:, 0]
        x *= 10 ** np.random.default_rng(seed).uniform(-3, 3, 300)
        found = nag.minimize(squares, np.zeros(300), x, y, prox=prox.nonnegative()).params
        lengths = np.linalg.norm(x, axis=0)
        expected = scipy.optimize.nnls(x / lengths, y)[0] / lengths
        assert_allclose(x @ found, x @ expected, atol=1e-9)
        assert_array_equal(found[10:] == 0, expected[10:] == 0)


def tall(seed, spread=1e-2):
    """An intercept, a column that varies by `spread` of its mean, and 148 in any units."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(1500, 149))
    x = np.c_[
        np.ones(1500), 2000 * (1 + spread * z[:, 0]), z[:, 1:] * 10 ** rng.uniform(-3, 3, 148)
    ]
    return x, z[:, :3].sum(1) + rng.logistic(size=1500)


def test_conjugate_gradients_on_nearly_and_exactly_dependent_columns():
    for seed, spread in enumerate([1e-2, 1e-4, 1e-7, 0]):
        x, y = tall(seed, spread)
        found = nag.minimize(squares, np.zeros(150), x, y).params
        assert_allclose(x @ found, x @ least_squares(x, y), atol=1e-6)


@pytest.mark.parametrize("baseline", [False, True])
def test_conjugate_gradients_find_a_rare_category_with_one_outcome(baseline):
    for seed in range(3):
        x, y = tall(seed)
        assert nag.minimize(logistic, np.zeros(150), x, 1.0 * (y > 0)).converged
        rare = np.arange(1500) < 3
        x[:, -1] = rare ^ baseline
        fit = nag.minimize(logistic, np.zeros(150), x, 1.0 * (y > 0) * ~rare, throw=False)
        assert fit.status == Status.NO_MINIMIZER


def test_conjugate_gradients_leave_a_saddle():
    """A factorization from zeros. Its minimizers form a curved valley."""
    target = np.random.default_rng(0).normal(size=(40, 30))
    fit = nag.minimize(
        lambda p: jnp.sum((p[0] @ p[1] - target) ** 2), (np.zeros((40, 2)), np.zeros((2, 30)))
    )
    assert_allclose(fit.value, np.sum(np.linalg.svdvals(target)[2:] ** 2), rtol=1e-10)


def test_conjugate_gradients_with_a_ridge_in_any_units():
    x, y = tall(0)
    ridge = np.mean(x**2, 0) * 10 ** np.random.default_rng(0).uniform(-3, 1, 150)
    rows = np.r_[x, np.diag(np.sqrt(1500 * ridge))]
    operator = prox.custom(lambda w, step: w, lambda w: 0.0)  # which no working set serves
    operator = prox.by_leaf([prox.elastic_net(0.0, ridge), operator])
    fit = nag.minimize(
        lambda p: squares(p[0], x, y) + p[1] ** 2, [np.zeros(150), 1.0], prox=operator
    )
    assert_allclose(x @ fit.params[0], x @ least_squares(rows, np.r_[y, np.zeros(150)]), atol=1e-10)


def test_a_wide_lasso_needs_no_centering():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 600))
    y = x[:, :5].sum(1) + rng.normal(size=100)
    lasso = prox.l1(np.r_[0, np.full(600, 0.2)])
    expected = Lasso(0.2, tol=1e-13).fit(x, y).coef_
    for mean in (10, 50, 1000):
        data = np.c_[np.ones(100), x + mean], y
        fit = nag.minimize(squares, np.zeros(601), *data, prox=lasso, max_steps=100)
        assert_allclose(fit.params[1:], expected, atol=1e-7)
