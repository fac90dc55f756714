"""The stopping rule: when a solve ends, and that it says honestly why."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import nesterov_optax as nag
from nesterov_optax import Status, prox
from tests.problems import matrix_with_condition

RNG = np.random.default_rng(0)
MATRIX = matrix_with_condition(RNG, 30, 10, 100.0)
TARGET = RNG.normal(size=30)
SOLUTION = np.linalg.lstsq(MATRIX, TARGET)[0]
ZEROS = np.zeros(10)
FIXED = [partial(nag.fista, 1.0), partial(nag.pogm, 1.0)]
methods = pytest.mark.parametrize("method", [nag.auto_fista, *FIXED], ids=["auto", "fista", "pogm"])


def squares(x, target=TARGET, scale=1.0, constant=0.0):
    # A copy, because JAX may keep a float32 version of an array across a switch to float64.
    return scale * jnp.sum((MATRIX.copy() @ x - target) ** 2) / 2 + constant


def solve(start, target=TARGET, scale=1.0, constant=0.0, **options):
    return nag.minimize(squares, start, target, scale, constant, **options)


def assert_solved(result, eps, solution=SOLUTION):
    assert np.linalg.norm(result.params - solution) <= 1000 * eps * np.linalg.norm(solution)


def test_scale_and_constant_leave_the_answer_alone(eps):
    for scale, constant in [(1.0, 0.0), (1e6, 0.0), (1e-6, 0.0), (1.0, 1e12), (1e-20, -1.0)]:
        assert_solved(solve(ZEROS, TARGET, scale, constant), eps)
    for unit in (1e-12, 1e12):
        assert_solved(solve(ZEROS, unit * TARGET), eps, unit * SOLUTION)


@methods
def test_a_start_at_the_solution_ends_at_once_and_a_far_one_does_not(method, eps):
    for start in (SOLUTION, solve(ZEROS, method=method).params):
        assert solve(start, method=method).evaluations <= 20
    for distance in (1e3, 1e6, 1e9):
        assert_solved(solve(SOLUTION + distance, method=method), eps)


def test_a_start_at_a_penalized_solution_ends_at_once(eps):
    for operator in (prox.l1(0.05), prox.l1(100.0), prox.simplex(), prox.l2_ball(1.0)):
        first = solve(ZEROS, prox=operator)
        assert solve(first.params, prox=operator).evaluations <= 20


@methods
def test_a_solution_at_zero(method, eps):
    assert np.abs(solve(ZEROS + 1, 0 * TARGET, method=method).params).max() < 1e-10
    assert solve(ZEROS, 0 * TARGET, method=method).steps == 0
    # Here the gradient at the solution is nothing but rounding error.
    for start in (ZEROS, ZEROS + 1):
        result = solve(start, TARGET - MATRIX @ SOLUTION, method=method)
        assert np.abs(result.params).max() < 1000 * eps


@pytest.mark.parametrize("factory", [nag.fista, nag.pogm])
def test_a_rate_too_small_or_too_large_is_not_convergence(factory, eps):
    for start in (ZEROS, ZEROS + 1):
        assert not solve(start, method=partial(factory, 1e-30), throw=False).converged
    diverged = solve(ZEROS, method=partial(factory, 3.0), throw=False)
    assert diverged.status in (Status.NONFINITE, Status.STALLED)
    assert diverged.value <= squares(ZEROS)


def test_a_fixed_rate_converges_where_rounding_freezes_it():
    curvatures = np.logspace(-2, 0, 10)
    result = nag.minimize(lambda x: curvatures @ (x - 1) ** 2 / 2, ZEROS, method=FIXED[0])
    assert_allclose(result.params, 1, atol=1e-4)


UNBOUNDED = {
    "linear": lambda x: x.sum(),
    "concave": lambda x: -x @ x,
    "logarithm": lambda x: -jnp.log(x).sum(),
    "trough": lambda x: (x[0] - 3) ** 2 - 1e-3 * x[1],
    "steep trough": lambda x: 1e6 * (x[0] - 1.1) ** 2 + 0.1 * x[1],
    "tilted trough": lambda x: (x[0] - 2 * x[1]) ** 2 + x[0],
    "rank deficient": lambda x: jnp.sum((MATRIX[:5] @ x) ** 2) + 0.1 * SOLUTION @ x,
}


@pytest.mark.parametrize("fun", UNBOUNDED.values(), ids=UNBOUNDED.keys())
def test_an_unbounded_objective_never_converges(fun, eps):
    assert not nag.minimize(fun, ZEROS + 1, throw=False).converged


def test_a_kink_in_the_objective_is_not_mistaken_for_the_solution():
    result = nag.minimize(lambda x: squares(x) + 0.1 * jnp.abs(x).sum(), ZEROS + 1, throw=False)
    lasso = solve(ZEROS, prox=prox.l1(0.1))
    assert not result.converged or result.value == pytest.approx(lasso.value, rel=1e-5)


AWKWARD = {
    "domain": (lambda x: 10 * x - jnp.log(x), 1, None, 0.1),
    "constant": (lambda x: 1e4 + jnp.array([1, 10]) @ (x - 1) ** 2 / 2, np.zeros(2), None, 1),
    "complex": (lambda z: jnp.abs(z - (1 + 2j)) ** 2, 0j, None, 1 + 2j),
    "degenerate": (lambda x: (x - 1) ** 4, 0, None, 1),
    "exponential": (lambda x: jnp.exp(x) - 2 * x, 40, None, np.log(2)),
    "flat far away": (lambda x: jnp.sqrt(1 + (x - 1) ** 2), 1e4, None, 1),
    "badly scaled": (lambda x: jnp.array([1e6, 1]) @ (x - 1) ** 2, np.zeros(2), None, 1),
    "undefined outside": (
        lambda x: jnp.sum(x**1.5 + jnp.array([1, -3]) * x),
        np.array([-1.0, 1]),
        prox.nonnegative(),
        [0, 4],
    ),
    "linear on a box": (lambda x: x[0] - x[1], np.zeros(2), prox.box(-0.1, 3), [-0.1, 3]),
    "linear on a ball": (lambda x: 3 * x[0] - 4 * x[1], np.ones(2), prox.l2_ball(1), [-0.6, 0.8]),
    "linear on a simplex": (lambda x: jnp.arange(3) @ x, np.ones(3), prox.simplex(), [1, 0, 0]),
    "penalty alone": (lambda x: 0.0, np.ones(2), prox.l1(1e-3), 0),
    "huge multiplier": (
        lambda x: 1e8 * x[0] + (x[1] - 1) ** 2,
        np.full(2, 3),
        prox.nonnegative(),
        [0, 1],
    ),
}


@pytest.mark.parametrize(
    ("fun", "start", "operator", "solution"), AWKWARD.values(), ids=AWKWARD.keys()
)
def test_awkward_problems(fun, start, operator, solution, eps):
    assert_allclose(nag.minimize(fun, start, prox=operator).params, solution, rtol=eps**0.6)


@pytest.mark.parametrize("curvatures", [[1, 1e8], np.logspace(0, 6, 6), [1, 2, 3, 1e6, 2e6]])
def test_gaps_in_the_spectrum_cost_few_steps(curvatures, x64):
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(len(curvatures),) * 2))[0]
    fun = lambda x: np.array(curvatures) @ (rotation @ (x - 1)) ** 2  # noqa: E731
    assert_allclose(
        nag.minimize(fun, np.zeros(len(curvatures)), max_steps=300).params, 1, rtol=1e-6
    )


def mean_squares(w, x, y):
    return jnp.mean((x @ w - y) ** 2) / 2


@pytest.mark.parametrize("operator", [None, prox.l1(1e-6)])
def test_unscaled_features_give_the_right_answer_or_none(operator, eps):
    converged = 0
    for seed, income in itertools.product(range(8), [2e1, 2e2, 2e4, 2e6]):
        z = np.random.default_rng(seed).normal(size=(3, 200))
        x = np.c_[np.ones(200), income * (2.5 + z[0]), 40 + 10 * z[1], z[2]]
        truth = np.array([5, 2 / income, 0.1, 2])
        result = nag.minimize(mean_squares, np.zeros(4), x, x @ truth, prox=operator, throw=False)
        if result.converged:
            converged += 1
            assert_allclose(result.params, truth, rtol=0.05)
    assert converged >= 8


def logistic(w, x, y):
    return jnp.mean(jnp.logaddexp(0, x @ w) - y * (x @ w))


@pytest.mark.parametrize("operator", [None, prox.l1(np.array([0, 0.01, 0.01, 0.01]))])
def test_logistic_regression_with_one_large_feature(operator, eps):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        z = rng.normal(size=(200, 3))
        y = 1.0 * (rng.random(200) < 1 / (1 + np.exp(-z.sum(1))))
        x, units = np.c_[np.ones(200), z], np.array([1, 100, 1, 1])
        scaled = None if operator is None else prox.l1(operator.strength / units)
        expected = nag.minimize(logistic, np.zeros(4), x, y, prox=scaled).params
        found = nag.minimize(logistic, np.zeros(4), x * units, y, prox=operator).params
        assert_allclose(found * units, expected, atol=eps**0.35)


def test_converged_means_within_tol():
    results = [solve(ZEROS, tol=tol, throw=False) for tol in (1e-2, 1e-5, 1e-12)]
    assert [
        bool(r.residual <= tol) for r, tol in zip(results, (1e-2, 1e-5, 1e-12), strict=True)
    ] == [True, True, False]
    assert [r.status for r in results] == [Status.CONVERGED, Status.CONVERGED, Status.STALLED]
    assert results[0].steps <= results[1].steps < results[2].steps


def test_a_spent_budget_keeps_the_best_point():
    with pytest.raises(nag.ConvergenceError, match="MAX_STEPS after 12 steps") as raised:
        solve(ZEROS, max_steps=12)
    result = raised.value.result
    assert (result.status, result.steps, result.converged) == (Status.MAX_STEPS, 12, False)
    assert result.value == pytest.approx(squares(result.params))
    assert squares(SOLUTION) < result.value < squares(ZEROS)


@methods
def test_evaluations_are_counted_honestly(method):
    calls = []

    def counted(x):
        jax.debug.callback(lambda _: calls.append(None), x)
        return squares(x)

    result = nag.minimize(counted, ZEROS, prox=prox.l1(0.01), method=method)
    jax.effects_barrier()
    assert result.evaluations == len(calls) > result.steps
