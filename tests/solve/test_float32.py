"""`dtype=jnp.float32`: an answer is right, or the solve fails and says what to do."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.api import OLS, Logit

import nesterov_optax as nag
from nesterov_optax import Status, prox
from tests.solve import structured
from tests.solve.references import logistic, on_standardized_columns, squares

pytestmark = pytest.mark.usefixtures("as_for_users")
minimize = partial(nag.minimize, dtype=jnp.float32)


def table(loss, seed, rows, spread):
    """A column varies by `spread` of its mean."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(2, rows))
    y = z.sum(0) + rng.logistic(size=rows)
    return np.c_[np.ones(rows), 2000 * (1 + spread * z[0]), z[1]], y if loss is squares else y > 0


@pytest.mark.parametrize(("loss", "model"), [(squares, OLS), (logistic, Logit)])
def test_it_solves_what_float32_resolves_and_nothing_else(loss, model):
    for seed in range(30):
        for spread in (1, 0.1):
            x, y = table(loss, seed, 200, spread)
            expected = on_standardized_columns(model, x, 1.0 * y)
            assert_allclose(minimize(loss, np.zeros(3), x, y).params[1:], expected[1:], rtol=1e-3)
        for spread in (1e-3, 1e-4, 3e-6, 1e-7, 0):
            assert not minimize(
                loss, np.zeros(3), *table(loss, seed, 200, spread), throw=False
            ).converged


def test_the_bias_of_a_long_sum_is_seen():
    """The curvature is far above eps, but the sums of 30,000 terms are far off."""
    for seed in range(3):
        x, y = table(logistic, seed, 30_000, 0.02)
        fit = minimize(logistic, np.zeros(3), x, y, throw=False)
        error = fit.params[1] / on_standardized_columns(Logit, x, 1.0 * y)[1] - 1
        assert fit.converged == (abs(error) < 1e-4), error


def test_a_plateau_of_rounding_is_not_a_minimum():
    x, y = (
        np.array([1.0, 2, 3, 5, 7, 10]),
        np.array([109.0, 149, 149, 191, 213, 224]),
    )  # NIST's BoxBOD
    loss = lambda b: jnp.sum((b[0] * (1 - jnp.exp(-b[1] * x)) - y) ** 2)  # noqa: E731
    for start in ([100, 0.75], [1.0, 1]):
        assert_allclose(minimize(loss, np.array(start)).params, [213.80941, 0.54723749], 1e-4)
    assert not minimize(loss, np.array([1.0, 30]), throw=False).converged


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jitted"])
def test_what_is_made_of_the_data_alone_is_exact(wrap):
    def loss(w, t, a, y):
        return jnp.mean((w[0] * (t - t.mean()) + w[1] * a**2 - y) ** 2)

    for origin in (1.7e9, 1.8e9):
        t, a = origin + np.arange(60), pd.Series(20_000 + 2000 * np.arange(60))
        y = 0.05 * (t - t.mean()) + 2e-9 * a**2
        assert_allclose(minimize(wrap(loss), np.zeros(2), t, a, y).params, [0.05, 2e-9], rtol=1e-4)


@pytest.mark.parametrize("name", ["svm", "portfolio"])
def test_terms(name):
    for raw in (False, True):
        problem = getattr(structured, name)(np.random.default_rng(0), raw)
        assert_allclose(problem.solve(dtype=jnp.float32).value, problem.least(), rtol=1e-4)


def test_terms_that_float32_cannot_resolve_fail():
    a, b = np.array([[1.0, 1, 1, 0], [2, 0, 1, 0], [0, 0, 0, 1]]), np.array([7.0, 5, 1])
    options = {"prox": prox.box(0, 100), "terms": [(lambda w: a @ w, prox.box(b, np.inf))]}
    fits = [
        minimize(jnp.dot, np.zeros(4), np.array([3, 2, 4, cost]), **options, throw=False)
        for cost in (1e2, 1e7, 1e11)
    ]
    assert_allclose(fits[0].params, [2.5, 4.5, 0, 1], atol=1e-3)
    assert [bool(fit.converged) for fit in fits] == [True, False, False]

    y = 100 + 0.1 * np.random.default_rng(2).normal(size=60)
    terms = [(lambda w: jnp.diff(w, 2), prox.l1(60.0))]
    assert not minimize(lambda w: jnp.sum((w - y) ** 2) / 2, y, terms=terms, throw=False).converged


def test_a_path_judges_each_strength():
    x, y = table(squares, 0, 200, 1e-3)
    penalty = prox.l1(np.array([0, 1.0, 0]))
    fits = nag.path(
        squares, np.zeros(3), x, y, prox=penalty, strengths=[9, 0.1], dtype="f", throw=False
    )
    assert fits.status.tolist() == [Status.CONVERGED, Status.STALLED]
    assert_allclose(fits.params[0, ::2], on_standardized_columns(OLS, x[:, ::2], y), rtol=1e-4)


def test_the_error_says_what_to_do(monkeypatch):
    data = table(squares, 0, 200, 1e-5)
    with pytest.raises(nag.ConvergenceError, match=r"STALLED.*center the data.*leave `dtype` out"):
        minimize(squares, np.zeros(3), *data)

    def rounded(w, x, y):
        value = jax.pure_callback(np.float32, jax.ShapeDtypeStruct((), "f"), y[0])
        return squares(w, x, y) + value

    with pytest.raises(nag.ConvergenceError, match=r"A callback returns float32.*center the data"):
        nag.minimize(rounded, np.zeros(3), *data)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with pytest.raises(nag.ConvergenceError, match="center the data") as raised:
        nag.minimize(squares, np.zeros(3), *data)
    assert "64" not in str(raised.value)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, int, "double precision"])
def test_other_dtypes_are_refused(dtype):
    with pytest.raises(ValueError, match="`dtype` must be None"):
        nag.minimize(jnp.sum, 0.0, dtype=dtype)


def test_a_response_that_float32_cannot_tell_apart_fails():
    def fit(offset):
        x = np.c_[np.ones(200), np.linspace(-1, 1, 200)]
        loss, y = lambda w, x, y: jnp.mean((x @ w - y) ** 2), x @ [offset, 0.2]
        return nag.minimize(loss, jnp.zeros(2), x, y, dtype=jnp.float32).params

    assert_allclose(fit(100), [100, 0.2], rtol=1e-3)
    with pytest.raises(nag.ConvergenceError, match="center the data"):
        fit(1e7)


def test_a_large_intercept_hides_no_wrong_sign():
    """A year as the response, on correlated measurements like those of Palmer's penguins."""
    lasso = prox.l1(np.r_[0, np.full(4, 0.02)])
    for seed in range(60):
        rng = np.random.default_rng(seed)
        z = rng.normal(size=(300, 4)) + rng.normal(size=(300, 1))
        x = np.c_[np.ones(300), [44, 17, 200, 4200] + z * [4, 1.4, 10, 560]]
        data = np.zeros(5), x, 2008 + 0.2 * z[:, 2] + 0.8 * rng.normal(size=300)
        found, exact = (f(squares, *data, prox=lasso).params for f in (minimize, nag.minimize))
        assert_allclose((found - exact) * x.std(0), 0, atol=5e-3, err_msg=seed)
