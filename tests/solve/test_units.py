"""The answer is the same in any units, and a converged one is right on raw columns."""

import itertools
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets, linear_model
from statsmodels.api import OLS, Logit

import nesterov_optax as nag
from nesterov_optax import prox
from tests.solve.references import (
    ALLOWED,
    EPS,
    logistic,
    on_standardized_columns,
    poisson,
    squares,
)

pytestmark = pytest.mark.usefixtures("x64", "as_for_users")

SHAPE = (4, 2)


def _each(rng):
    return 10.0 ** rng.uniform(-6, 6, SHAPE)


def _by_row(rng):
    return _each(rng)[:, :1] * np.ones(SHAPE)


def _common(rng):
    return _each(rng)[0, 0] * np.ones(SHAPE)


def _shrink(x, step, strength):
    return jnp.sign(x) * jnp.maximum(jnp.abs(x) - step * strength, 0)


def _size(x, strength):
    return strength * jnp.abs(x).sum()


# How the units may differ, and the operator for x = unit·w when the objective is multiplied by c.
IN_UNITS = {
    "none": (_each, lambda unit, c: None),
    "l1": (_each, lambda unit, c: prox.l1(0.1 * c / unit)),
    "elastic_net": (_each, lambda unit, c: prox.elastic_net(0.1 * c / unit, c / unit**2)),
    "box": (_each, lambda unit, c: prox.box(-0.2 * unit, 0.4 * unit)),
    "group_l2": (_by_row, lambda unit, c: prox.group_l2(0.15 * c / unit[:, :1])),
    "simplex": (_by_row, lambda unit, c: prox.simplex(unit[:, :1], axis=1)),
    "l2_ball": (_by_row, lambda unit, c: prox.l2_ball(0.5 * unit[:, :1], axis=1)),
    "nuclear": (_common, lambda unit, c: prox.nuclear(0.2 * c / unit[0, 0])),
    "custom": (_common, lambda unit, c: prox.custom(_shrink, _size, (0.1 * c / unit[0, 0],))),
}


def blended(w, x, y, share, c):
    w = w.ravel()
    return c * (share * squares(w, x, y) + (1 - share) * logistic(w, x, y > 0))


@pytest.mark.parametrize(("draw", "operator"), IN_UNITS.values(), ids=IN_UNITS.keys())
def test_units_do_not_matter(draw, operator):
    for seed in range(25):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(100, 8)) + rng.normal(size=(100, 1))
        y = x @ (rng.normal(size=8) * (rng.random(8) < 0.7)) + 2 * rng.normal(size=100)
        start, share = rng.choice([0, 1]) * rng.normal(size=SHAPE), float(rng.choice([0, 1]))

        def solve(unit, c, start=start, x=x, y=y, share=share):
            data = (x / unit.ravel(), y, share, c)
            return nag.minimize(blended, start * unit, *data, prox=operator(unit, c)).params / unit

        expected = solve(np.ones(SHAPE), 1.0)
        found = solve(draw(rng), 10.0 ** rng.uniform(-6, 6))
        assert_allclose(found, expected, atol=EPS**0.6, err_msg=f"seed {seed}")
        assert_array_equal(found == 0, expected == 0)


@pytest.mark.parametrize(
    "operator", [prox.simplex(), prox.l1_ball(1.0)], ids=["simplex", "l1_ball"]
)
def test_a_sum_constraint_on_columns_of_any_size(operator):
    """A residual that is the same multiple of each column's length makes `truth` the answer."""
    for seed in range(20):
        rng = np.random.default_rng(seed)
        lengths = 10.0 ** rng.uniform(-3, 3, 6)
        truth = np.r_[rng.uniform(0.5, 1, 4), 0, 0] / lengths
        truth /= truth.sum()
        x = rng.normal(size=(50, 6)) * lengths
        subgradient = lengths.min() * (truth @ lengths) / 10 * np.r_[1, 1, 1, 1, 0.5, 0.2]
        y = x @ truth + 50 * np.linalg.pinv(x.T) @ subgradient
        found = nag.minimize(squares, np.zeros(6), x, y, prox=operator).params
        assert_allclose(found * lengths, truth * lengths, atol=ALLOWED * (truth @ lengths) / 10)


@pytest.mark.parametrize("kind", ["group_l2", "l2_ball"])
def test_a_norm_of_columns_of_any_size(kind):
    """The residual is chosen so that the gradient at `truth` cancels a subgradient."""
    for seed in range(20):
        rng = np.random.default_rng(seed)
        lengths = 10.0 ** rng.uniform(-3, 3, SHAPE)
        truth = rng.normal(size=SHAPE) / lengths * [[1], [1], [1], [0]]
        x = (rng.normal(size=(50, 8)) + rng.uniform(0, 3, 8)) * lengths.ravel()
        axis, strength = (1 if kind == "group_l2" else None), lengths.min() / 10
        norms = np.linalg.norm(truth, axis=axis, keepdims=True)
        subgradient = strength * truth / np.where(norms > 0, norms, 1)
        y = (
            x @ truth.ravel()
            + 50 * np.linalg.pinv((x / lengths.ravel()).T) @ (subgradient / lengths).ravel()
        )
        operator = prox.group_l2(strength) if kind == "group_l2" else prox.l2_ball(norms.item())
        found = nag.minimize(blended, 0 * truth, x, y, 1.0, 1.0, prox=operator).params
        assert_allclose(found * lengths, truth * lengths, atol=ALLOWED / 10)


@pytest.mark.parametrize("operator", [None, prox.l1(1e-6)], ids=["free", "l1"])
def test_unscaled_features(operator):
    for seed, income in itertools.product(range(8), [2e1, 2e2, 2e4, 2e6]):
        z = np.random.default_rng(seed).normal(size=(3, 200))
        x = np.c_[np.ones(200), income * (2.5 + z[0]), 40 + 10 * z[1], z[2]]
        truth = np.array([5, 2 / income, 0.1, 2])
        found = nag.minimize(squares, np.zeros(4), x, x @ truth, prox=operator).params
        assert_allclose(found, truth, rtol=1e-4)


def test_poisson_regression_on_raw_counts():
    x, y = np.c_[np.ones(4), [1e3, 2e3, 3e3, 4e3]], np.array([2e3, 4e3, 8e3, 16e3])
    for column, counts in itertools.product([1, 1e-6, 1e3], [1, 1e-3, 1e3]):
        found = nag.minimize(poisson, np.zeros(2), x * [1, column], y * counts).params
        expected = [np.log(1000 * counts), np.log(2) / 1000 / column]
        assert_allclose(found, expected, rtol=EPS**0.6, atol=EPS**0.6 * (counts < 1))


def test_nonnegative_least_squares_on_columns_far_apart():
    x = np.array([[1, 1, 0, 1], [0, 1, 1, 1], [1, 0, 1, 1]]).T * [1e-4, 1, 1e4]
    result = nag.minimize(
        squares, np.zeros(3), x, np.array([4.0, 3, 5, 6]), prox=prox.nonnegative()
    )
    assert_allclose(result.params, [1e4, 2, 3e-4], rtol=100 * EPS)


def test_nonnegative_least_squares_with_one_heavy_row():
    for seed in range(40):
        rng = np.random.default_rng(seed)
        x, y = np.r_[rng.random((10, 4)), [[2e3] * 4]], np.r_[rng.random(10), 2e3]
        found = nag.minimize(squares, np.zeros(4), x, y, prox=prox.nonnegative()).params
        assert_allclose(found, scipy.optimize.nnls(x, y)[0], atol=ALLOWED / 3)


def test_huber_regression_with_its_scale():
    x, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    peer = linear_model.HuberRegressor(alpha=0, tol=1e-10, max_iter=10**4)
    peer.fit((x - x.mean(0)) / x.std(0), y)

    def loss(model):
        r = jnp.abs(y - x @ model["w"] - model["b"]) / model["scale"]
        return model["scale"] * jnp.sum(1 + jnp.where(r < 1.35, r**2, 2 * 1.35 * r - 1.35**2))

    start = {"w": np.zeros(10), "b": 0.0, "scale": 1.0}
    model = nag.minimize(loss, start).params
    assert_allclose(model["scale"], 37.33, rtol=1e-3)
    assert_allclose(model["w"] * x.std(0), peer.coef_, atol=0.02)


def test_si_units():
    def loss(p, big):
        return (big * p[0] - 3) ** 2 + (p[1] - big * p[0]) ** 2

    for big, start in [(1e21, [1e-21, 1]), (1e21, [0, 0]), (1e-23, [1e23, 1]), (1e-23, [0, 0])]:
        found = nag.minimize(loss, np.array(start, float), big).params
        assert_allclose(found, [3 / big, 3], rtol=100 * EPS)


def test_a_large_entry_does_not_hide_a_small_one():
    def loss(p, large):
        return (p[0] - large) ** 2 + jnp.sqrt(1 + (p[1] - 3) ** 2) + jnp.exp(p[2]) - 2 * p[2]

    for large in (1e3, 1e5, 1e7):
        found = nag.minimize(loss, np.zeros(3), large).params
        assert_allclose(found, [large, 3, np.log(2)], rtol=ALLOWED)


@pytest.mark.parametrize("loss", [squares, logistic])
def test_nearly_collinear_columns(loss):
    """A year, or a time stamp, beside an intercept."""
    for seed, spread in itertools.product(range(12), 10.0 ** -np.arange(2, 7.1, 0.5)):
        rng = np.random.default_rng(seed)
        z = rng.normal(size=(2, 200))
        y = rng.choice([0, 100]) * (loss is squares) + z.sum(0)
        y += rng.choice([1, 5]) * rng.normal(size=200)
        x = np.c_[np.ones(200), 2000 * (1 + spread * z[0]), z[1]]
        model, y = (OLS, y) if loss is squares else (Logit, 1.0 * (y > 0))
        expected = on_standardized_columns(model, x, y)[1:] * x.std(0)[1:]
        slopes = nag.minimize(loss, np.zeros(3), x, y).params[1:] * x.std(0)[1:]
        assert np.linalg.norm(slopes - expected) < ALLOWED * np.linalg.norm(expected), (
            seed,
            spread,
        )


def solved_exactly(matrix, b):
    """By Gauss and Jordan, in fractions."""
    rows = np.vectorize(Fraction)(np.c_[matrix, b])
    for i in range(len(b)):
        pivot = rows[i] / rows[i, i]
        rows -= np.outer(rows[:, i], pivot)
        rows[i] = pivot
    return rows[:, -1].astype(float)


@pytest.mark.parametrize(("condition", "error"), [(1e4, 1e-11), (1e8, 1e-7), (1e10, 1e-5)])
def test_a_gram_matrix_is_solved_as_exactly_as_its_rounding_allows(condition, error):
    """Its gradient rounds to exactly 0 along a whole segment of the valley."""
    for seed in range(20):
        rng = np.random.default_rng(seed)
        rotation = np.linalg.qr(rng.normal(size=(3, 3)))[0]
        gram = rotation * [1, 0.1, 1 / condition] @ rotation.T
        gram = (gram + gram.T) / 2
        b = gram @ rng.normal(size=3)
        result = nag.minimize(lambda w, q, b: w @ q @ w / 2 - b @ w, np.zeros(3), gram, b)
        expected = solved_exactly(gram, b)
        assert np.linalg.norm(result.params - expected) < error * np.linalg.norm(expected), seed
