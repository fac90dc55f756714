"""`path` against scikit-learn and closed forms."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_diabetes
from sklearn.linear_model import QuantileRegressor, lasso_path

import nesterov_optax as nag
from nesterov_optax import prox
from tests.solve.references import EPS
from tests.support import counting_compilations

pytestmark = pytest.mark.usefixtures("as_for_users")
SLOPES_ONLY = prox.by_leaf({"w": prox.l1(1.0), "b": None})


def squares(params, x, y):
    return jnp.mean((x @ params["w"] + params["b"] - y) ** 2) / 2


def lasso(x, y, **options):
    start = {"w": np.zeros(x.shape[1]), "b": 0.0}
    return nag.path(squares, start, x, y, prox=SLOPES_ONLY, **options)


def test_it_is_scikit_learns_path_on_raw_columns_with_an_intercept(x64):
    raw, y = load_diabetes(return_X_y=True, scaled=False)
    lasso(raw, -y)
    for x in (raw, raw / raw.std(0), raw * 10.0 ** np.arange(-3, 7)):
        with counting_compilations() as count:
            found = lasso(x, y)
        assert not count
        strengths, w, _ = lasso_path(x - x.mean(0), y - y.mean(), tol=1e-13, max_iter=10**5)
        assert_allclose(found.strengths, strengths, rtol=1000 * EPS)
        assert_array_equal(found.params["w"][0], 0)
        assert_array_equal(found.params["w"][1:] == 0, w.T[1:] == 0)
        assert_allclose(found.params["w"] * x.std(0), w.T * x.std(0), atol=y.std() * EPS**0.5)
        assert_allclose(found.params["b"], y.mean() - x.mean(0) @ w, atol=1e3 * EPS**0.5)


TARGET = np.array([[3.0, -1.0, 0.5], [0.0, 2.0, 2.0]])


def distance(x):
    return jnp.sum((x - TARGET) ** 2) / 2


@pytest.mark.parametrize(
    ("operator", "largest"),
    [
        (prox.group_l2(2.0), np.linalg.norm(TARGET[0]) / 2),
        (prox.total_variation(1.0), 13 / 6),
        (prox.nuclear(1.0), np.linalg.norm(TARGET, 2)),
    ],
    ids=["groups", "total variation", "nuclear"],
)
def test_any_penalty_starts_at_its_dual_norm(operator, largest):
    found = nag.path(distance, np.ones((2, 3)), prox=operator, strengths=5)
    assert_allclose(found.strengths, largest * np.geomspace(1, 1e-3, 5), rtol=1e-5)
    for strength, params in zip(found.strengths, found.params, strict=True):
        assert_allclose(params, operator.apply(TARGET, strength), atol=1e-4)


def test_an_array_keeps_its_order_and_has_derivatives():
    def solve(strengths):
        found = nag.path(distance, np.zeros((2, 3)), prox=prox.l1(1.0), strengths=strengths)
        return found.params[:, 0, 0].sum() + found.value.sum(), found

    strengths = jnp.array([0.25, 4.0, 1.5, 0.25])
    slopes, found = jax.jit(jax.grad(solve, has_aux=True))(strengths)
    shrunk = np.maximum(abs(TARGET) - np.asarray(strengths)[:, None, None], 0)
    assert_array_equal(found.strengths, strengths)
    assert_allclose(found.params, np.sign(TARGET) * shrunk, atol=1e-5)
    assert_allclose(slopes, shrunk.sum((1, 2)) - (strengths < 3), rtol=1e-5)


def test_a_strength_that_fails_is_named_and_the_others_are_kept():
    with pytest.raises(nag.ConvergenceError, match=r"at strengths\[1\] = 0 .*runs away") as caught:
        nag.path(jax.nn.softplus, 0.0, prox=prox.l1(1.0), strengths=[0.1, 0.0, 0.6])
    found = caught.value.result
    assert_array_equal(found.converged, [True, False, True])
    assert_allclose(found.params[::2], [np.log(0.1 / 0.9), 0], rtol=1e-4)


def test_penalties_without_a_largest_strength():
    def solve(l1, l2, target=TARGET):
        operator = prox.elastic_net(l1, l2)
        with jax.numpy_dtype_promotion("strict"):
            return nag.path(lambda x: jnp.sum((x - target) ** 2) / 2, 0 * TARGET, prox=operator)

    assert_allclose(solve(0.5, 1.0).strengths[0], 6, rtol=1e-6)
    for arguments in [(0.0, 1.0), (0.0, 0.0)]:
        with pytest.raises(ValueError, match="no largest strength"):
            solve(*arguments)
    assert_array_equal(solve(1.0, 1.0, 0 * TARGET).params, 0)
    with pytest.raises(nag.BadStartError):
        solve(1.0, 1.0, np.nan * TARGET)


def test_a_constant_response_gives_the_null_model(x64):
    raw, y = load_diabetes(return_X_y=True, scaled=False)
    for x, level in itertools.product([raw, raw - raw.mean(0)], [0, 3.7, 1e6 / 3]):
        found = lasso(x, 0 * y + level)
        assert_array_equal(found.params["w"], 0)
        assert_allclose(found.params["b"], level, rtol=1e-12)
        assert np.all(found.strengths > 0)


def test_with_a_zero_sum_it_starts_at_the_least_strength():
    """The multiplier centers the gradient, so half of its range is left."""
    terms = [(jnp.sum, prox.box(0, 0))]
    found = nag.path(distance, np.zeros((2, 3)), prox=prox.l1(1.0), terms=terms, strengths=3)
    assert_allclose(found.strengths[0], np.ptp(TARGET) / 2, rtol=3e-4)
    assert_array_equal(found.params[0], 0)


def test_a_path_with_terms(x64):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(61, 5))
    y = x[:, 0] - x[:, 1] + rng.laplace(size=61)
    terms = [(lambda p: y - x @ p["w"] - p["b"], prox.pinball(0.3, 1 / 61))]
    found = nag.path(None, {"w": np.zeros(5), "b": 0.0}, prox=SLOPES_ONLY, terms=terms, strengths=6)
    for strength, w in zip(found.strengths[1:], found.params["w"][1:], strict=True):
        peer = QuantileRegressor(quantile=0.3, alpha=float(strength)).fit(x, y)
        assert_allclose(w, peer.coef_, atol=1e-4)
    for share, moves in [(1.001, False), (0.999, True)]:
        peer = QuantileRegressor(quantile=0.3, alpha=share * float(found.strengths[0])).fit(x, y)
        assert peer.coef_.any() == moves


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strengths": 0}, "at least 1"),
        ({"strengths": 0.1}, "a count, or an array"),
        ({"strengths": []}, "not empty"),
        ({"strengths": [1.0, -1.0]}, "at least 0"),
        ({"prox": None}, "needs a penalty"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nag.path(distance, TARGET, **{"prox": prox.l1(1.0)} | options)


def test_it_starts_on_scikit_learns_largest_strength_where_an_entry_is_about_to_enter():
    for seed in range(12):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(50, 300))
        y = x[:, :5].sum(1) + rng.normal(size=50)
        x, y = x - x.mean(0), y - y.mean()
        found = lasso(x, y, strengths=[abs(x.T @ y).max() / 50])
        assert_allclose(found.params["w"], 0, atol=1e-14)
