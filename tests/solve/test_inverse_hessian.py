"""`inverse_hessian` against statsmodels' standard errors, on raw columns."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from statsmodels.api import OLS, Logit, PHReg

import nesterov_optax as nag


def logistic(w, x, y):
    return jnp.sum(jnp.logaddexp(0, x @ w) - y * (x @ w))


def table(rows=400):
    """A year, a price and a flag, and the logits that go with them."""
    rng = np.random.default_rng(0)
    x = np.c_[
        rng.integers(1990, 2021, rows), 2e5 * rng.lognormal(0, 0.4, rows), rng.random(rows) < 0.3
    ]
    return rng, x, (x - x.mean(0)) / x.std(0) @ [0.5, -0.5, 0.3]


def errors(*arguments):
    return np.sqrt(np.diag(nag.inverse_hessian(*arguments)))


@pytest.mark.parametrize("kind", [np.asarray, pd.DataFrame, sparse.csr_array])
def test_a_logistic_model(kind):
    rng, x, logits = table()
    x, y = np.c_[np.ones(400), x], 1.0 * (rng.logistic(size=400) < logits)
    peer = Logit(y, x).fit(disp=0, tol=1e-12)
    covariance = nag.inverse_hessian(logistic, peer.params, kind(x), y)
    assert covariance.dtype == np.float32
    assert_allclose(covariance, peer.cov_params(), rtol=1e-5)


def test_a_cox_model():
    rng, x, logits = table()
    times, events = rng.exponential(np.exp(-logits)), rng.random(400) < 0.7
    order = np.argsort(-times)

    def partial_likelihood(w, x, events):
        return jnp.sum(events * (jax.lax.cumlogsumexp(x @ w) - x @ w))

    data = x[order], events[order]
    fit = nag.minimize(partial_likelihood, np.zeros(3), *data)
    peer = PHReg(times, (x - x.mean(0)) / x.std(0), events).fit()
    assert_allclose(errors(partial_likelihood, fit.params, *data), peer.bse / x.std(0), rtol=1e-4)


def test_time_stamps_whose_hessian_rounds_to_singular():
    t = 1.7e9 + np.arange(60)
    found = errors(lambda w, t: jnp.sum((w[0] + w[1] * t) ** 2) / 2, np.zeros(2), t)
    slope = (60 * t.var()) ** -0.5
    assert_allclose(found, [np.hypot(60**-0.5, t.mean() * slope), slope], rtol=1e-5)


def bowl(p, c):
    return c * jnp.sum(p["w"] ** 2 * np.array([1, 2])) / 2 + (p["b"] - p["w"][0]) ** 2 / 2


def test_a_tree_in_the_order_of_ravel_pytree_under_transformations():
    def inverse(c):
        return nag.inverse_hessian(bowl, {"w": np.zeros(2), "b": 0.0}, c)

    def expected(c):
        return np.array([[1 + 1 / c, 1 / c, 0], [1 / c, 1 / c, 0], [0, 0, 0.5 / c]])

    found = jax.jit(jax.vmap(inverse))(np.array([1.0, 4]))
    assert_allclose(found, [expected(1), expected(4)], atol=1e-6)
    assert_allclose(jax.grad(lambda c: inverse(c)[2, 2])(2.0), -1 / 8, rtol=1e-6)


def test_entries_that_are_not_identified_are_named():
    rng, x, _ = table()
    group, y = rng.integers(2, size=400), 1.0 * (rng.random(400) < 0.5)
    trap = np.c_[np.ones(400), x[:, :2], group, 1 - group]
    with pytest.raises(ValueError, match=r": params\[0\], params\[3\], params\[4\] are not ident"):
        nag.inverse_hessian(logistic, np.zeros(5), trap, y)
    with pytest.raises(ValueError, match=r": params\[4\] is not identified"):
        nag.inverse_hessian(logistic, np.zeros(5), trap * [1, 1, 1, 1, 0], y)
    for seed in range(20):  # here a flat direction's curvature is rounding, of either sign
        root = np.random.default_rng(seed).normal(size=(3, 4))
        with pytest.raises(ValueError, match="not identified"):
            nag.inverse_hessian(lambda w, q: w @ q @ w, np.zeros(4), root.T @ root)
    saddle = jax.jit(lambda p: nag.inverse_hessian(lambda p: p["a"] ** 2 - p["b"] ** 2, p))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r": params\['b'\] is not identified"):
        saddle({"a": 0.0, "b": 0.0}).block_until_ready()


def test_bad_input():
    with pytest.raises(TypeError, match="must be real"):
        nag.inverse_hessian(lambda z: abs(z) ** 2, 1j)
    with pytest.raises(ValueError, match="the limit is 10,000"):
        nag.inverse_hessian(lambda w: w @ w, np.zeros(10_001))


@pytest.mark.parametrize("seed", range(3))
def test_an_answer_in_float32_on_time_stamps_has_the_errors_of_the_exact_one(seed):
    def gaussian(p, x, y):
        return jnp.sum(jnp.log(p["s"]) + (y - x @ p["w"]) ** 2 / (2 * p["s"] ** 2))

    def logit(w, x, y):
        return jnp.sum(jnp.logaddexp(0, x @ w) - y * (x @ w))

    rng = np.random.default_rng(seed)
    t = rng.uniform(0, 600, 500)
    x, centered = np.c_[np.ones(500), 1.7e9 + t], np.c_[np.ones(500), t]
    y, flags = t / 600 + 0.01 * rng.normal(size=500), 1.0 * (t / 300 + rng.logistic(size=500) > 1)
    for fun, start, response, expected in [
        (gaussian, {"s": 1.0, "w": jnp.zeros(2)}, y, OLS(y, centered).fit().bse[1] * 0.996**0.5),
        (logit, jnp.zeros(2), flags, Logit(flags, centered).fit(disp=0).bse[1]),
    ]:
        answer = nag.minimize(fun, start, x, response).params
        variance = nag.inverse_hessian(fun, answer, x, response)[-1, -1]
        assert variance.dtype == jnp.float32
        assert variance**0.5 == pytest.approx(expected, rel=1e-4)


def test_a_forgotten_sign_or_field_and_a_variance_out_of_range_are_named():
    def bowl(x, scale):
        return scale * x @ x

    with pytest.raises(ValueError, match="negative of a log-likelihood"):
        nag.inverse_hessian(bowl, np.zeros(2), -1.0)
    with pytest.raises(ValueError, match="too small for its dtype"):
        nag.inverse_hessian(bowl, np.zeros(2), 1e50)
    with pytest.raises(TypeError, match="whole `Result`"):
        nag.inverse_hessian(bowl, nag.Result(*range(8)), 1.0)
