"""Finds λ_max, the least strength at which the answer has h = 0, from a few solves."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nesterov_optax._core.trees import DType
from nesterov_optax._core.vectors import first_that_holds, safe_range
from nesterov_optax.solve.call.single import Single
from nesterov_optax.solve.core.problem import Problem
from nesterov_optax.solve.core.state import Run
from nesterov_optax.solve.job import Job
from nesterov_optax.solve.result import Status

_BEYOND = 4  # times the estimate of λ_max: the strength at which the null model is fitted
_TRIES = 40  # solves; as a rule the first has h = 0
_WIDTH = 1e-4  # of λ_max: how closely solves bracket it, where multipliers leave it open


class Bracket(NamedTuple):
    low: jax.Array  # a strength whose answer has h > 0, or 0
    high: jax.Array  # one whose answer has h = 0, or infinity, or NaN if there is no such
    next: jax.Array  # to try
    tries: jax.Array
    is_open: jax.Array


def first(dtype: DType) -> Bracket:
    zero = jnp.zeros((), dtype)
    return Bracket(zero, zero + jnp.inf, zero, jnp.zeros((), jnp.int32), jnp.ones((), bool))


def narrowed(
    job: Job, old: Bracket, strength: jax.Array, solve: Single
) -> tuple[Bracket, jax.Array]:
    """After `solve` at `strength`. Also says whether its answer is the null model."""
    run, measuring = solve.run, old.tries == 0
    problem = job.task.problem.prepared(run.start)
    least, penalty = _least_strength(problem, run), problem.penalty(run.point.x)
    # Where nothing is left to fit, every strength gives the null model.
    at_rest = _is_at_rest(job.smoothed(solve.outcome().smoothings), run) & (penalty == 0)
    is_idle = ~measuring & (at_rest | (least == 0))
    is_null = is_idle | (~measuring & (least <= strength * (1 + _WIDTH / 8)))
    high = jnp.where(is_idle, strength, jnp.where(is_null, least, old.high))
    low = jnp.where(is_null | measuring, old.low, strength)

    # Other multipliers of the terms may hold the null model at a smaller strength.
    found = (high < jnp.inf) & (is_idle | (low >= high * (1 - 2 * _WIDTH)) | (not job.terms))
    anywhere = problem.prox(run.start.random(0), 0.0, run.start.filled(1))
    give_up = (run.status == int(Status.NONFINITE)) | (is_idle & (problem.penalty(anywhere) == 0))
    give_up |= ~found & ((least == jnp.inf) | (old.tries == _TRIES))
    following = first_that_holds(
        (measuring & (least > 0), _BEYOND * least),
        (high == jnp.inf, _BEYOND * jnp.maximum(least, strength)),
        (old.high == jnp.inf, high * (1 - _WIDTH)),
        otherwise=jnp.sqrt(jnp.maximum(low, high / _BEYOND**2) * high),
    )
    high = jnp.where(give_up, jnp.nan, high)
    bracket = Bracket(low, high, following, old.tries + 1, ~found & ~give_up)
    return bracket, is_null & ((penalty == 0) | (old.high == jnp.inf))


def _is_at_rest(problem: Problem, run: Run) -> jax.Array:
    """Whether an exact step down the gradient of f would be lost in the solve's tolerance."""
    gradient = run.point.gradient * run.scale.d
    length = gradient.norm()
    curvature = (gradient / length) @ problem.hessian(run.point.x, run.scale.d)(gradient / length)
    return length <= jnp.sqrt(curvature) * problem.eps**0.75 * run.size  # type: ignore[no-any-return]


def _least_strength(problem: Problem, run: Run) -> jax.Array:
    """The least at which a step from the point ends where h is 0, or infinity."""
    d, dtype = run.scale.d, problem.layout.dtype
    z = run.point.x / d - run.point.gradient * d

    def penalty(strength: jax.Array) -> jax.Array:
        return jnp.asarray(problem.penalty(problem.prox(z, strength, d) * d), dtype)

    def halve(_: jax.Array, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        """Positive floats are in the order of their bits."""
        middle = ends[0] + (ends[1] - ends[0]) // 2
        moves = penalty(jax.lax.bitcast_convert_type(middle, dtype)) > 0
        return jnp.where(moves, middle, ends[0]), jnp.where(moves, ends[1], middle)

    bits, (tiny, huge) = 8 * dtype.itemsize, safe_range(z)
    ends = tuple(np.array(end, dtype).view(f"int{bits}") for end in (tiny, huge))
    least = jax.lax.bitcast_convert_type(jax.lax.fori_loop(0, bits, halve, ends)[1], dtype)
    # A ridge reaches h = 0 only by underflow.
    sharp = (least < huge / 2) & (penalty(least / 2) > tiny**0.75)
    return jnp.where(least < 2 * tiny, 0, jnp.where(sharp, least, jnp.inf))
