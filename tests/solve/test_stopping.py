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
from tests.solve.references import EPS

pytestmark = pytest.mark.usefixtures("x64", "as_for_users")

RNG = np.random.default_rng(0)
MATRIX = matrix_with_condition(RNG, 30, 10, 100.0)
TARGET = RNG.normal(size=30)
SOLUTION = np.linalg.lstsq(MATRIX, TARGET)[0]
ZEROS = np.zeros(10)
FIXED = [partial(nag.fista, 1.0), partial(nag.pogm, 1.0)]
methods = pytest.mark.parametrize("method", [nag.auto_fista, *FIXED], ids=["auto", "fista", "pogm"])


def squares(x, target=TARGET, scale=1.0, constant=0.0):
    return scale * jnp.sum((MATRIX @ x - target) ** 2) / 2 + constant


def solve(start, target=TARGET, scale=1.0, constant=0.0, **options):
    return nag.minimize(squares, start, target, scale, constant, **options)


def assert_solved(result, solution=SOLUTION):
    assert np.linalg.norm(result.params - solution) <= 1000 * EPS * np.linalg.norm(solution)


def test_scale_and_constant_leave_the_answer_alone():
    for scale, constant in [(1.0, 0.0), (1e6, 0.0), (1e-6, 0.0), (1.0, 1e12), (1e-20, -1.0)]:
        assert_solved(solve(ZEROS, TARGET, scale, constant))
    for unit in (1e-12, 1e12):
        assert_solved(solve(ZEROS, unit * TARGET), unit * SOLUTION)


@methods
def test_a_start_at_the_solution_ends_at_once_and_a_far_one_does_not(method):
    for start in (SOLUTION, solve(ZEROS, method=method).params):
        assert solve(start, method=method).steps <= 20
    for distance in (1e3, 1e6, 1e9):
        assert_solved(solve(SOLUTION + distance, method=method))


def test_a_start_at_a_penalized_solution_ends_at_once():
    for operator in (prox.l1(0.05), prox.l1(100.0), prox.simplex(), prox.l2_ball(1.0)):
        first = solve(ZEROS, prox=operator)
        assert solve(first.params, prox=operator).steps <= 20


@methods
def test_a_solution_at_zero(method):
    assert np.abs(solve(ZEROS + 1, 0 * TARGET, method=method).params).max() < 1e-10
    assert solve(ZEROS, 0 * TARGET, method=method).steps == 0
    # Here the gradient at the solution is nothing but rounding error.
    targets = [TARGET, *np.random.default_rng(1).normal(size=(20, 30))]
    for start, target in itertools.product((ZEROS, ZEROS + 1), targets):
        result = solve(start, target - MATRIX @ np.linalg.lstsq(MATRIX, target)[0], method=method)
        assert np.abs(result.params).max() < 1000 * EPS


def test_terms_that_cancel_in_the_value():
    """Its rounding is then far more than its size suggests, from a near start too."""

    def fun(x, offset):
        return jnp.sum((MATRIX @ x - TARGET) ** 4 + offset) - 30 * offset

    answer = nag.minimize(fun, ZEROS, 0.0).params
    for offset, start in itertools.product(np.geomspace(1e2, 1e6, 20), (ZEROS, 1.001 * answer)):
        assert_allclose(nag.minimize(fun, start, offset).params, answer, rtol=1e-8)


def test_the_mean_of_centered_data():
    for y in np.random.default_rng(0).normal(size=(40, 7)):
        fit = nag.minimize(lambda mean, y: jnp.mean((mean - y) ** 2), 0.0, y - y.mean())
        assert abs(fit.params) < 10 * EPS


@pytest.mark.parametrize("factory", [nag.fista, nag.pogm])
def test_a_step_size_too_small_or_too_large_leaves_the_work_to_newton(factory):
    for start, rate in [(ZEROS, 1e-30), (ZEROS + 1, 1e-30), (ZEROS, 3.0), (ZEROS, 1e20)]:
        assert_solved(solve(start, method=partial(factory, rate)))


def test_a_fixed_step_size_is_in_the_users_units():
    found = solve(ZEROS, method=partial(nag.fista, 0.5), max_steps=5, throw=False).params
    assert_allclose(found, nag.trajectory(nag.fista(0.5), squares, ZEROS, steps=5).params[-1])


def test_a_fixed_step_size_converges_where_rounding_freezes_it():
    curvatures = np.logspace(-2, 0, 10)
    result = nag.minimize(lambda x: curvatures @ (x - 1) ** 2 / 2, ZEROS, method=FIXED[0])
    assert_allclose(result.params, 1, atol=1e-4)


def test_a_kink_in_the_objective_is_not_mistaken_for_the_solution():
    def with_kinks(strength):
        fun = lambda x: squares(x) + strength * jnp.abs(x).sum()  # noqa: E731
        return nag.minimize(fun, ZEROS + 1, throw=False), solve(ZEROS, prox=prox.l1(strength))

    on_a_kink, lasso = with_kinks(0.1)
    assert (lasso.params == 0).any() and not on_a_kink.converged
    clear_of_them, lasso = with_kinks(1e-4)
    assert lasso.params.all() and clear_of_them.converged
    assert_allclose(clear_of_them.params, lasso.params, rtol=1e-9)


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
def test_awkward_problems(fun, start, operator, solution):
    assert_allclose(nag.minimize(fun, start, prox=operator).params, solution, rtol=EPS**0.6)


@pytest.mark.parametrize("curvatures", [[1, 1e8], np.logspace(0, 6, 6), [1, 2, 3, 1e6, 2e6]])
def test_gaps_in_the_spectrum_cost_few_steps(curvatures):
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(len(curvatures),) * 2))[0]
    fun = lambda x: np.array(curvatures) @ (rotation @ (x - 1)) ** 2  # noqa: E731
    assert_allclose(
        nag.minimize(fun, np.zeros(len(curvatures)), max_steps=300).params, 1, rtol=1e-6
    )


def test_converged_means_within_tol():
    results = [solve(ZEROS, tol=tol, throw=False) for tol in (1e-2, 1e-5, 1e-20)]
    assert [
        bool(r.residual <= tol) for r, tol in zip(results, (1e-2, 1e-5, 1e-20), strict=True)
    ] == [True, True, False]
    assert [r.status for r in results] == [Status.CONVERGED, Status.CONVERGED, Status.STALLED]
    assert results[0].steps <= results[1].steps < results[2].steps


def test_a_spent_budget_keeps_the_best_point():
    with pytest.raises(nag.ConvergenceError, match="MAX_STEPS after 2 steps") as raised:
        solve(ZEROS, max_steps=2)
    result = raised.value.result
    assert (result.status, result.steps, result.converged) == (Status.MAX_STEPS, 2, False)
    assert result.value == pytest.approx(squares(result.params))
    assert squares(SOLUTION) < result.value < squares(ZEROS)


@methods
def test_evaluations_are_counted_honestly(method):
    calls = []

    @jax.custom_vjp
    def counted(x):
        jax.debug.callback(lambda _: calls.append(None), x)
        return squares(x)

    def forward(x):
        jax.debug.callback(lambda _: calls.append(None), x)
        return squares(x), watched(MATRIX.T @ (MATRIX @ x - TARGET))

    @jax.custom_jvp
    def watched(gradient):
        return gradient

    @watched.defjvp
    def product(primals, tangents):
        return primals[0], jax.lax.custom_linear_solve(lambda v: v, tangents[0], note, note)

    def note(_, v):
        jax.debug.callback(lambda _: calls.append(None), v)
        return v

    counted.defvjp(forward, lambda gradient, weight: (weight * gradient,))
    result = nag.minimize(counted, ZEROS, prox=prox.l1(0.01), method=method)
    jax.effects_barrier()
    assert result.steps < result.evaluations == pytest.approx(len(calls), abs=6)
