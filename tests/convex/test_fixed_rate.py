"""`fista` and `pogm`: their theorems at every step, and their known answers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import nesterov_optax as nag
from nesterov_optax import prox
from tests import problems
from tests.methods import CONVEX, each
from tests.support import run

STEPS = 200
COUNTS = np.arange(1, STEPS + 1)


def iterates(*arguments):
    return np.array([nag.eval_params(state, params) for params, state in run(*arguments)])


class Worst:
    """Nesterov's worst-case function for `STEPS` steps, with L = 1."""

    size = 2 * STEPS + 1
    start, solution = np.zeros(size), 1 - np.arange(1, size + 1) / (size + 1)
    smoothness, operator = 1.0, None
    convexity = np.sin(np.pi / (2 * size + 2)) ** 2

    def fun(self, x):
        return (x[0] ** 2 + ((x[1:] - x[:-1]) ** 2).sum() + x[-1] ** 2) / 8 - x[0] / 4

    def gap(self, x):
        return self.fun(x) + (1 - 1 / (self.size + 1)) / 8


class Random:
    def __init__(self, seed, draw):
        problem = problems.random_problem(seed, draw, decades=1)
        self.fun = lambda x: problems.smooth_part(x, *problem.data)
        self.gap, self.operator, self.solution = problem.gap, *problem.penalty[:2]
        self.start = problem.start
        if self.operator is not None:
            self.start = np.asarray(self.operator.apply(self.start, 0))
        self.convexity, self.smoothness = problem.curvatures


@pytest.fixture(params=[None, *enumerate(problems.PENALTIES)])
def problem(request, x64):
    return Worst() if request.param is None else Random(*request.param)


def gaps(problem, optimizer, steps=STEPS):
    found = np.array(
        [problem.gap(x) for x in iterates(optimizer, problem.start, steps, problem.fun)]
    )
    return found - 1e-12 * problem.gap(problem.start)  # less the rounding of the gap itself


def squared_radius(problem):
    return np.sum((problem.start - problem.solution) ** 2)


def test_fista_bound(problem):
    optimizer = nag.fista(1 / problem.smoothness, prox=problem.operator, restart=False)
    bound = 2 * problem.smoothness * squared_radius(problem) / (COUNTS + 1) ** 2
    assert (gaps(problem, optimizer) <= bound).all()


def test_gradient_descent_breaks_that_bound(x64):
    assert (gaps(Worst(), nag.sgd(1.0)) > 2 * squared_radius(Worst()) / (COUNTS + 1) ** 2).any()


def test_strongly_convex_bound(problem):
    rate, convexity = 1 / problem.smoothness, problem.convexity
    optimizer = nag.fista(rate, prox=problem.operator, restart=False, strong_convexity=convexity)
    initial = problem.gap(problem.start) + convexity * squared_radius(problem) / 2
    assert (gaps(problem, optimizer) <= (1 - np.sqrt(convexity * rate)) ** COUNTS * initial).all()


def final_t(steps):
    t = 1.0
    for step in range(1, steps + 1):
        t = (1 + np.sqrt(1 + (8 if step == steps else 4) * t**2)) / 2
    return t


def ogm_ends(rate, fun, start):
    """The last point of a run of each length."""

    def end(steps):
        optimizer = nag.pogm(rate, restart=False, num_steps=steps)

        def step(_, carry):
            updates, state = optimizer.update(jax.grad(fun)(carry[0]), carry[1], carry[0])
            return carry[0] + updates, state

        return jax.lax.fori_loop(0, steps, step, (start, optimizer.init(start)))[1].iterate

    return np.asarray(jax.vmap(end)(COUNTS))


@pytest.mark.parametrize("seed", [None, 0, 1, 2])
def test_ogm_bound(seed, x64):
    problem = Worst() if seed is None else Random(seed, problems.free)
    ends = ogm_ends(1 / problem.smoothness, problem.fun, problem.start)
    for steps, x in zip(COUNTS, ends, strict=True):
        assert problem.gap(x) <= problem.smoothness * squared_radius(problem) / (
            2 * final_t(steps) ** 2
        )


def test_ogm_meets_its_bound_with_equality(x64):
    ends = ogm_ends(1 / 3, lambda x: 3 * x**2 / 2, 2.0)
    assert_allclose(3 * ends**2 / 2, [3 * 4 / (2 * final_t(n) ** 2) for n in COUNTS], rtol=1e-9)


def test_pogm_follows_its_literal_recurrence_with_restarts(x64):
    curvatures, s, strength = np.array([1, 0.3, 0.02]), 1.0, 0.01
    y = u = z = w = np.array([3.0, -2.0, 5.0])
    optimizer = nag.pogm(s, prox=prox.l1(strength), num_steps=30)
    found = iterates(optimizer, y, 30, lambda x: curvatures @ (x - 1) ** 2 / 2)
    t, zeta, restarts = 1, 1, 0
    for step in range(30):
        g = curvatures * (y - 1)
        next_t = (1 + np.sqrt(1 + (8 if step == 29 else 4) * t**2)) / 2
        beta, gamma, next_u = (t - 1) / next_t, t / next_t, y - s * g
        z = next_u + beta * (next_u - u) + gamma * (next_u - y) + beta * s * (z - y) / zeta
        zeta = s * (1 + beta + gamma)
        next_y = np.sign(z) * np.maximum(np.abs(z) - zeta * strength, 0)
        mapping = g - (next_y - z) / zeta
        restart = mapping @ (y - s * mapping - w) >= 0
        t, w, u, y, restarts = (
            1 if restart else next_t,
            y - s * mapping,
            next_u,
            next_y,
            restarts + restart,
        )
        assert_allclose(found[step], y, atol=1e-12)
    assert restarts > 0


@pytest.mark.parametrize("factory", [nag.fista, nag.pogm])
def test_restart_gives_a_linear_rate(factory, x64):
    def error(restart):
        fun = lambda x: np.logspace(-2, 0, 5) @ x**2 / 2  # noqa: E731
        return np.abs(iterates(factory(1.0, restart=restart), np.ones(5), 300, fun)[-10:]).max()

    assert error(True) < 1e-9 < 1e-5 < error(False)


def test_known_answers():
    assert iterates(nag.fista(0.5, prox=prox.l1(0.5)), 2.0, 3).tolist() == [0.75, 0.125, 0]
    shifted = iterates(nag.fista(0.25, prox=prox.l1(1.0)), 0.0, 60, lambda x: (x - 3) ** 2 / 2)
    assert_allclose(shifted[[0, -1]], [0.5, 2], rtol=1e-6)


@each(CONVEX)
def test_bounds_and_zeros_are_exact(method):
    operator = prox.by_leaf([prox.box(0.1, 3.0), prox.l1(50.0)])
    history = run(
        method.factory(**method.numbers, prox=operator), [3.0, 3.0], 30, lambda x: 40 * x[0]
    )
    bounded, penalized = np.transpose([nag.eval_params(state, params) for params, state in history])
    assert (bounded >= np.float32(0.1)).all()
    assert (bounded[-1], penalized[-1]) == (np.float32(0.1), 0)


@each(CONVEX)
def test_derivatives_through_the_steps_are_finite_from_the_solution(method):
    def end(centre):
        params, state = run(method.build(), 3.0, 3, lambda x: (x - centre) ** 2 / 2)[-1]
        return nag.eval_params(state, params)

    assert np.isfinite(jax.jacfwd(end)(3.0))
    assert np.isfinite(jax.grad(end)(3.0))


@each(CONVEX)
def test_refusals(method):
    optimizer = method.build()
    with pytest.raises(ValueError, match="needs `params`"):
        optimizer.update(1.0, optimizer.init(1.0))
    with pytest.raises(TypeError, match=r"prox\.custom"):
        method.factory(**method.numbers, prox=lambda x, step: x)
    with pytest.raises(ValueError, match="reduce_on_plateau"):
        nag.eval_params(optax.chain(optimizer, optax.contrib.reduce_on_plateau()).init(1.0), 1.0)


def test_bad_arguments():
    with pytest.raises(TypeError, match="not a schedule"):
        nag.fista(optax.constant_schedule(0.1))
    with pytest.raises(ValueError, match="at most 1"):
        nag.fista(0.5, strong_convexity=3)
    with pytest.raises(ValueError, match="`num_steps` must be at least 1"):
        nag.pogm(0.5, num_steps=0)
    with pytest.raises(ValueError, match="must be the scalar"):
        nag.auto_fista().update(1.0, nag.auto_fista().init(1.0), 1.0, value=jnp.ones(2))
