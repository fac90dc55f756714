"""The bare convex methods and their peers, as steps with no stopping rule."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jaxopt
import optax

import nesterov_optax as nag
from bench.fitting.problems import Problem

GROWTH, SHRINKAGE = 1.25, 0.5  # of the backtracking peer's step


class Solver(NamedTuple):
    start: Callable[[Any], Any]
    step: Callable[[Any], Any]
    answer: Callable[[Any], Any]


def _stepping(optimizer: optax.GradientTransformationExtraArgs, fun: Callable[..., Any]) -> Solver:
    def step(carry: Any) -> Any:
        params, state = carry
        value, gradient = jax.value_and_grad(fun)(params)
        updates, state = optimizer.update(gradient, state, params, value=value)
        return optax.apply_updates(params, updates), state

    return Solver(lambda x: (x, optimizer.init(x)), step, lambda c: nag.eval_params(c[1], c[0]))


def auto_fista(fun: Callable[..., Any], problem: Problem) -> Solver:
    return _stepping(nag.auto_fista(prox=problem.penalty.ours), fun)


def fista(fun: Callable[..., Any], problem: Problem) -> Solver:
    return _stepping(nag.fista(1 / problem.lipschitz, prox=problem.penalty.ours), fun)


def pogm(fun: Callable[..., Any], problem: Problem) -> Solver:
    return _stepping(nag.pogm(1 / problem.lipschitz, prox=problem.penalty.ours), fun)


def restarted_fista(fun: Callable[..., Any], problem: Problem) -> Solver:
    """FISTA with backtracking, a step that also grows, and restarts when the momentum goes uphill.

    A trial step is tested by its value. Once rounding would decide that test, it is tested by its
    gradient, so that the method can reach full precision.
    """

    def step(carry: Any) -> Any:
        x, y, t, rate = carry
        value, gradient = jax.value_and_grad(fun)(y)
        noise = 100 * jnp.finfo(value.dtype).eps * jnp.abs(value)

        def attempt(trial: Any) -> Any:
            rate = trial[0] * SHRINKAGE
            new = problem.penalty.theirs(y - rate * gradient, problem.penalty.their_numbers, rate)
            move = new - y
            allowed = jnp.vdot(move, move) / (2 * rate)
            excess = jax.lax.cond(
                allowed > noise,
                lambda: fun(new) - value - jnp.vdot(gradient, move),
                lambda: jnp.vdot(jax.grad(fun)(new) - gradient, move) / 2,
            )
            return rate, new, (excess <= allowed) | (rate == 0)

        # A step that no longer moves passes any test, so it must stay bounded.
        first = (jnp.minimum(rate * GROWTH, 1e30) / SHRINKAGE, y, False)
        rate, new, _ = jax.lax.while_loop(lambda trial: ~trial[2], attempt, first)
        t = jnp.where(jnp.vdot(y - new, new - x) > 0, 1.0, t)
        next_t = (1 + jnp.sqrt(1 + 4 * t**2)) / 2
        return new, new + (t - 1) / next_t * (new - x), next_t, rate

    return Solver(lambda x: (x, x, jnp.ones(()), jnp.ones(())), step, lambda carry: carry[0])


def proximal_gradient(fun: Callable[..., Any], problem: Problem) -> Solver:
    solver = jaxopt.ProximalGradient(fun, problem.penalty.theirs)
    numbers = problem.penalty.their_numbers
    return Solver(
        lambda x: (x, solver.init_state(x, numbers)),
        lambda carry: tuple(solver.update(*carry, numbers)),
        lambda carry: carry[0],
    )


def lbfgs(fun: Callable[..., Any], problem: Problem) -> Solver:
    optimizer = optax.lbfgs()

    def step(carry: Any) -> Any:
        params, state = carry
        value, gradient = optax.value_and_grad_from_state(fun)(params, state=state)
        updates, state = optimizer.update(
            gradient, state, params, value=value, grad=gradient, value_fn=fun
        )
        return optax.apply_updates(params, updates), state

    return Solver(lambda x: (x, optimizer.init(x)), step, lambda carry: carry[0])


SOLVERS = {
    "`auto_fista`": auto_fista,
    "restarted FISTA": restarted_fista,
    "jaxopt": proximal_gradient,
    "L-BFGS": lbfgs,
    "`fista`": fista,
    "`pogm`": pogm,
}


def solvers_for(problem: Problem) -> dict[str, Callable[..., Solver]]:
    has_rate = problem.lipschitz is not None
    applies = {lbfgs: problem.penalty.ours is None, fista: has_rate, pogm: has_rate}
    return {name: make for name, make in SOLVERS.items() if applies.get(make, True)}


def compiled_loop(make: Callable[..., Solver], problem: Problem) -> functools.partial[Any]:
    """One compiled loop, which takes a number of steps and gives the answer after them."""

    def run(start: Any, data: Any, steps: Any) -> Any:
        solver = make(lambda x: problem.fun(x, *data), problem)
        carry = jax.lax.fori_loop(0, steps, lambda _, c: solver.step(c), solver.start(start))
        return solver.answer(carry)

    return problem.compiled(run, 0)


def compiled_run(
    make: Callable[..., Solver], problem: Problem, steps: int
) -> functools.partial[Any]:
    return functools.partial(compiled_loop(make, problem), steps)
