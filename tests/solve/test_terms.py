"""`minimize(terms=)` against cvxpy and closed forms."""

import functools

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from numpy.testing import assert_allclose

import nesterov_optax as nag
from nesterov_optax import prox
from tests.solve import structured
from tests.solve.references import EPS

pytestmark = pytest.mark.usefixtures("as_for_users")


@functools.cache
def problem_of(name, seed, raw):
    problem = getattr(structured, name)(np.random.default_rng(seed), raw)
    return problem, problem.least()


@pytest.mark.parametrize(
    ("name", "seeds"),
    [
        ("quantile_regression", 4),
        ("svm", 4),
        ("fused_lasso", 3),
        ("trend_filter", 2),
        ("basis_pursuit", 3),
        ("portfolio", 3),
        ("denoising", 1),
        ("deblurring", 1),
    ],
)
def test_the_objective_is_cvxpys_in_any_units(name, seeds, x64):
    limit = 1e-6
    for seed, raw in np.ndindex(seeds, 2):
        problem, least = problem_of(name, seed, raw)
        result = problem.solve()
        found = np.asarray(result.params, np.float64)
        assert_allclose([problem.value(found), result.value], least, rtol=limit)
        assert problem.missed(found) <= limit
        if problem.prox is not None:
            assert np.array_equal(problem.prox.apply(result.params, 0.0), result.params)


def linear_program(c, a, lower, upper, **options):
    terms = [(lambda w: a @ w, prox.box(lower, upper))]
    return nag.minimize(
        lambda w: c @ w, np.zeros(len(c)), prox=prox.nonnegative(), terms=terms, **options
    )


def test_linear_programs_end_as_highs_says(x64):
    """One program serves all three endings."""
    rng, endings = np.random.default_rng(0), []
    status_of = {0: nag.Status.CONVERGED, 2: nag.Status.INFEASIBLE, 3: nag.Status.NO_MINIMIZER}
    for _ in range(30):
        c, a, b = rng.normal(size=4), rng.normal(size=(4, 4)), rng.normal(size=4)
        truth = scipy.optimize.linprog(c, a, b)
        rows, columns = 10 ** rng.uniform(-3, 3, (2, 4))
        scaled = c * columns, a * rows[:, None] * columns
        result = linear_program(*scaled, np.full(4, -np.inf), b * rows, throw=False)
        assert result.status == status_of[truth.status]
        if truth.status == 0:
            assert_allclose(result.params * columns, truth.x, atol=EPS**0.5 * 100)
            prices = result.multipliers[0] * rows
            assert_allclose(prices, -truth.ineqlin.marginals, rtol=1e-2, atol=1e-3)
        endings.append(truth.status)
    assert set(endings) == set(status_of)
    # A cheap column with a tiny coefficient goes far, but stays bounded.
    a = np.diag([1.0, 1, 1, 1e-6])
    far = linear_program(np.array([-1, -1, -1, -1e-4]), a, np.full(4, -np.inf), np.ones(4))
    assert_allclose(far.params, [1, 1, 1, 1e6], rtol=1e-3)
    with pytest.raises(nag.ConvergenceError, match="infeasible: no point meets"):
        linear_program(np.ones(4), np.ones((4, 4)), np.arange(4.0), np.arange(4.0) + 0.5)


def median(y, quantile=0.5, **options):
    terms = [(lambda w: y - w["level"], prox.pinball(quantile))]
    return nag.minimize(None, {"level": 0.0}, terms=terms, **options)


def test_under_jit_and_vmap_with_a_history():
    y = np.random.default_rng(0).normal(size=11)
    solve = jax.jit(jax.vmap(lambda quantile: median(y, quantile, history=True)))
    result = solve(jnp.array([0.25, 0.5, 0.95]))
    assert_allclose(result.params["level"], np.sort(y)[[2, 5, 10]], atol=1e-4)
    for lane, (steps, _, values, residuals) in enumerate(zip(*result.history, strict=True)):
        last = np.sum(steps >= 0) - 1
        assert last > 1 and np.isnan(values[last + 1 :]).all()
        assert (values[last], residuals[last]) == (result.value[lane], result.residual[lane])
        assert residuals[0] > 100 * residuals[last]


def test_degenerate_data(x64):
    """A perfect fit, an answer at 0, an interval of answers, an outlier, and a missing value."""
    for y, lowest, highest in [
        (np.full(4, 0.1), 0.1, 0.1),
        (np.zeros(4), 0, 0),
        (np.array([-1.0, 0, 0, 1]), 0, 0),
        (np.array([1.0, 2, 3, 5]), 2, 3),
        (np.array([1.0, 2, 2, 1e7]), 2, 2),
    ]:
        assert lowest - 1e-3 <= median(y).params["level"] <= highest + 1e-3
    with pytest.raises(nag.BadStartError):
        median(np.array([1.0, 2, 3, np.nan]))
    assert median(np.array([1.0, 2, 4, 8]), 0.6, max_steps=0, throw=False).status == 1


def test_terms_take_sparse_data_through_args(x64):
    y = np.repeat([0.0, 4.0], 4)
    steps = scipy.sparse.csr_array(np.diff(np.eye(8), axis=0))
    terms = [(lambda w, y, d: d @ w, prox.l1(1.0)), (lambda w: w[0], prox.box(0.5, 9))]
    result = nag.minimize(lambda w, y, d: jnp.sum((w - y) ** 2) / 2, y, y, steps, terms=terms)
    assert_allclose(result.params, np.repeat([0.5, 3.75], 4), atol=1e-6)


def smoothed(numbers):
    """The fused lasso under a budget, with a number in each place that can hold one."""
    strength, budget, slope, shift = numbers
    y = jnp.array([0.0, 0.2, 0.1, 3.0, 3.3, 2.9, 1.0]) + shift * jnp.arange(7.0)
    terms = [
        (jnp.diff, prox.l1(strength)),
        (lambda w: w @ (1 + slope * jnp.arange(7.0)), prox.box(-jnp.inf, budget)),
    ]
    result = nag.minimize(lambda w: jnp.sum((w - y) ** 2) / 2, jnp.zeros(7), terms=terms)
    return jnp.r_[result.params, result.value, result.multipliers[1]]


def test_derivatives_match_differences(x64):
    at, step = jnp.array([0.5, 9.0, 0.1, 0.02]), 1e-3
    differences = [(smoothed(at + e) - smoothed(at - e)) / (2 * step) for e in step * np.eye(4)]
    assert_allclose(jax.jacrev(smoothed)(at).T, differences, rtol=1e-3, atol=1e-3)


def test_a_derivative_that_may_not_exist_is_refused(x64):
    def slope(field, y):
        return jax.grad(lambda y: jax.tree.leaves(getattr(median(y), field))[0])(jnp.array(y))

    assert_allclose(slope("params", [1.0, 2, 5, 7, 9]), [0, 0, 1, 0, 0], atol=1e-6)
    with pytest.raises(Exception, match="cannot differentiate this solution"):
        jax.block_until_ready(slope("params", [1.0, 5, 5, 7, 9]))
    assert_allclose(slope("value", [1.0, 5, 5, 7, 9])[np.array([0, 3, 4])], [-0.5, 0.5, 0.5])


@pytest.mark.parametrize(
    "function",
    [
        jnp.abs,
        jnp.square,
        jax.nn.relu,
        jnp.sign,
        jnp.sort,
        lambda w: w - jnp.floor(w),
        lambda w: jnp.clip(w, -1e9, 1e9),
        lambda w: w[0] * w[1],
        lambda w: w + (w > 0),
        lambda w: jnp.interp(w, np.arange(3.0), np.arange(3.0) ** 2),
    ],
)
def test_a_function_that_is_not_affine_is_refused_even_under_jit(function):
    terms = [(jnp.cumsum, prox.l1(1.0)), (function, prox.l1(1.0))]
    with pytest.raises(ValueError, match=r"`terms\[1\]` is not affine"):
        jax.jit(lambda w: nag.minimize(None, w, terms=terms))(jnp.ones(3))


@pytest.mark.parametrize(
    "function",
    [
        lambda w: jnp.where(np.arange(3) > 0, w / 3, 1),
        lambda w: jnp.fft.fft(w) - 1,
        lambda w: jnp.convolve(jnp.pad(w, 1, "edge"), np.ones(2)),
        lambda w: {"picked": w[np.array([2, 0])], "mean": w.mean()},
        lambda w: jnp.linalg.solve(np.tri(3), w.at[0].set(2.0)),
        lambda w: jax.lax.scan(lambda state, push: (0.9 * state + push,) * 2, 1.0, w)[1],
        lambda w: jnp.interp(np.array([0.5]), np.arange(3.0), w),
    ],
)
def test_affine_functions_are_recognized(function):
    (term,) = nag.solve.terms.traced_terms([(function, prox.l1(1.0))], jnp.ones(3), ())
    jax.tree.map(assert_allclose, term.image(jnp.arange(3.0)), function(jnp.arange(3.0)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "must be in `terms`"),
        ({"terms": (jnp.diff, prox.l1(1.0))}, r"`terms\[0\]` must be a pair"),
        ({"terms": [(np.eye(3), prox.l1(1.0))]}, "pair of an affine function"),
        ({"terms": [(jnp.diff, prox.l1)]}, "must be an operator"),
        ({"terms": [(jnp.diff, prox.l1(np.ones(3)))]}, r"`terms\[0\]` does not fit"),
        ({"terms": [(lambda w, x: x @ w, prox.l1(1.0))]}, r"`\*args`"),
        (
            {"terms": [(jnp.diff, prox.l1(1.0))], "method": functools.partial(nag.fista, 0.1)},
            "fixed step size",
        ),
    ],
)
def test_bad_terms(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nag.minimize(None, jnp.ones(3), **options)


def test_third_order_trend_filtering(x64):
    for seed, strength in enumerate([1.0, 30.0, 1000.0]):
        y = np.sin(np.linspace(0, 6, 100)) + 0.3 * np.random.default_rng(seed).normal(size=100)
        terms, u = [(lambda w: jnp.diff(w, 4), prox.l1(strength))], cp.Variable(100)
        fit = nag.minimize(lambda w, y: jnp.sum((w - y) ** 2) / 2, np.zeros(100), y, terms=terms)
        least = structured.least(cp.sum_squares(u - y) / 2 + strength * cp.norm1(cp.diff(u, 4)))
        assert_allclose(fit.value, least(), rtol=1e-6)


def test_a_perfect_fit_converges():
    rng = np.random.default_rng(0)
    for _ in range(8):
        x, truth = rng.normal(size=(30, 8)) * 10 ** rng.uniform(-2, 2, 8), rng.normal(size=8)
        terms = [(lambda w, x, y: y - x @ w, prox.l1(1.0))]
        found = nag.minimize(None, np.zeros(8), x, x @ truth, terms=terms).params
        assert_allclose(x @ found, x @ truth, atol=1e-5 * abs(x @ truth).max())


def test_the_control_of_an_unstable_system():
    def solve(pole):
        response = np.tril(pole ** np.subtract.outer(np.arange(40.0), np.arange(40))) / 10
        drift = 0.01 * pole ** np.arange(1, 41)
        result = nag.minimize(
            lambda u: jnp.sum((drift + response @ u) ** 2) + u @ u / 10,
            np.zeros(40),
            terms=[(lambda u: (drift + response @ u)[-1], prox.box(0, 0))],
            max_steps=20_000,
            throw=False,
        )
        # In the states, the same problem is well conditioned.
        to_controls = 10 * (np.eye(40) - pole * np.eye(40, k=-1))[:, :-1] / 10**0.5
        target = np.r_[np.zeros(39), 0.1 * pole / 10**0.5, np.zeros(39)]
        return result, np.linalg.lstsq(np.r_[np.eye(39), to_controls], target)[1][0]

    for pole in (1.1, 1.3, 1.4, 1.5, 1.6):
        result, least = solve(pole)
        assert result.converged, pole
        assert_allclose(result.value, least, rtol=1e-4)


@pytest.mark.parametrize("label", [0, 1])
def test_a_category_with_one_label_diverges_under_constraints(label):
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(200), rng.normal(size=(200, 2)), np.arange(200) < 8]
    y = np.where(x[:, 3] == 1, label, rng.random(200) < 0.5)
    with pytest.raises(nag.ConvergenceError, match=r"params\[3\] runs away"):
        nag.minimize(
            lambda w: jnp.mean(jax.nn.softplus((1 - 2 * y) * (x @ w))),
            np.zeros(4),
            terms=[(lambda w: w[1] - w[2], prox.box(-1, 1))],
        )
