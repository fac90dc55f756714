"""Non-convex fits: damping keeps them off their plateaus, and a plateau is never an answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import nesterov_optax as nag
from nesterov_optax import Status, prox

TIMES = np.linspace(0, 40, 80)


def peak(p, t, xp=jnp):
    return p[0] * xp.exp(-(((t - p[1]) / p[2]) ** 2) / 2)


def misfit(p, t, y):
    return jnp.mean((peak(p, t) - y) ** 2)


def readings(seed):
    return peak([250, 22, 2.5], TIMES, np) + 3 * np.random.default_rng(seed).normal(size=80)


@pytest.mark.parametrize("start", [(300, 28, 8), (1000, 30, 10)])
def test_a_peak_is_found_from_afar(start):
    for y in map(readings, range(5)):
        peer = scipy.optimize.least_squares(lambda p, y=y: peak(p, TIMES, np) - y, [250, 22, 2.5])
        found = nag.minimize(misfit, np.array(start, float), TIMES, y).params
        assert_allclose(abs(found), peer.x, rtol=1e-5)


def test_a_start_where_the_curve_is_flat_names_the_parameters_without_effect():
    message = r"STALLED.*params\[0\], params\[1\], params\[2\] have no effect"
    with pytest.raises(nag.ConvergenceError, match=message):
        nag.minimize(misfit, np.array([1.0, 60, 1]), TIMES, readings(0))


@pytest.mark.parametrize("width", [0.02, 0.04])
def test_a_peak_that_has_shrunk_onto_one_point_is_no_answer(width):
    for seed, index in enumerate(range(35, 50)):
        start = np.array([900, TIMES[index] + width, width])
        fit = nag.minimize(misfit, start, TIMES, readings(seed), throw=False)
        assert not fit.converged or fit.value < 20, seed


def test_a_curved_valley_of_answers_converges():
    found = nag.minimize(
        lambda p, t, y: misfit((p[0] * p[3], p[1], p[2]), t, y),
        np.array([10.0, 21, 3, 5]),
        TIMES,
        readings(0),
    ).params
    assert_allclose([found[0] * found[3], *found[1:3]], [250, 22, 2.5], rtol=0.03)


def test_a_mixture_with_redundant_logits_converges():
    rng = np.random.default_rng(0)
    draws = np.r_[rng.normal(size=300), rng.normal(8, size=100)]

    def likelihood(p):
        terms = jax.nn.log_softmax(p["logits"]) - (draws[:, None] - p["means"]) ** 2 / 2
        return -jax.nn.logsumexp(terms, axis=1).sum()

    for logits in ([0.0, 0], [5.0, 3]):
        start = {"logits": np.array(logits), "means": np.array([2.0, 3])}
        found = nag.minimize(likelihood, start).params
        assert_allclose(jax.nn.softmax(found["logits"]), [0.75, 0.25], atol=1e-3)


def test_a_weight_held_at_zero_leaves_its_component_without_effect():
    bounds = prox.box(np.array([0, -np.inf, -np.inf]), np.inf)
    with pytest.raises(nag.ConvergenceError, match=r"params\[1\], params\[2\] have no effect"):
        nag.minimize(misfit, np.array([0.0, 22, 2]), TIMES, -readings(0), prox=bounds)


def test_a_parameter_that_never_has_an_effect_is_left_alone():
    found = nag.minimize(misfit, np.array([200.0, 21, 3, 7]), TIMES, readings(0)).params
    assert_allclose(found, [250, 22, 2.5, 7], rtol=0.03)
    assert found[3] == 7


def test_a_gaussian_process_from_zeros():
    """Data like those of Silverman's motorcycle: far from 0, with ties, and smooth over 5 units."""
    rng = np.random.default_rng(0)
    t = np.sort(rng.uniform(2, 58, 100).round(1))
    y = -110 * np.exp(-(((t - 21) / 4) ** 2)) + 35 * np.exp(-(((t - 32) / 4) ** 2))
    y += 22 * rng.normal(size=100)

    def likelihood(p, xp=jnp):
        kernel = xp.exp(p[0] - (t[:, None] - t) ** 2 / 2 / xp.exp(2 * p[1]))
        kernel += xp.exp(p[2]) * xp.eye(100)
        return (y @ xp.linalg.solve(kernel, y) + xp.linalg.slogdet(kernel)[1]) / 2

    peer = scipy.optimize.minimize(likelihood, [7.0, 1.5, 6], args=(np,), method="BFGS")
    assert_allclose(nag.minimize(likelihood, np.zeros(3)).params, peer.x, atol=1e-3)


def test_two_terms_that_have_merged_come_apart():
    """With equal rates only the sum of the weights counts, and the point is a local minimum."""
    t = np.linspace(0, 3, 40)
    y = np.exp(-t) + 2 * np.exp(-3 * t)

    def loss(p):
        return jnp.sum((p[0] * jnp.exp(-p[1] * t) + p[2] * jnp.exp(-p[3] * t) - y) ** 2)

    height, rate = scipy.optimize.curve_fit(lambda t, a, b: a * np.exp(-b * t), t, y, [3, 2])[0]
    fit = nag.minimize(loss, np.array([height + 1, rate, -1, rate]), throw=False)
    assert fit.status == Status.CONVERGED
    assert_allclose(np.sort(fit.params[1::2]), [1, 3], rtol=1e-5)
