"""Continuation: the smoothing parameter μ (the width) and the inner iterations of each subproblem.

A small μ moves the multipliers far, but makes the subproblem ill-conditioned. The two are in
balance when the decrease over the second half of the inner iterations equals the multipliers'
change, μ‖Δy‖². The number of inner iterations grows to a limit, since the method can take no
smaller step than the rounding of x allows. From there on, Nesterov's momentum on the multipliers
does what a smaller μ would.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax.solve.core.state import Goal
from nesterov_optax.solve.core.stopping import relative

_INNER_STEPS = (12, 200)  # the method's steps in the first subproblem, and in any
_NEWTON_BUDGET = 1600  # iterations, in the first attempt
_ROUGH = 1e-2  # of the multipliers' last change: what Newton's method may leave ungained
_NARROWING = 4  # after a subproblem that Newton's method solved
_FAST = 0.1  # of the last violation: a term that gets this near keeps its width
STUCK = 0.9  # of the last violation: above this, the width narrows twice over
_FACTORS = (0.35, 2)  # on a width, after a subproblem that it did not solve
_DAMPING = (0.25, 0.1)  # the power of the balance in that factor, without and with momentum
_GENTLE_WIDENING = 1.25  # with momentum, which assumes a steady width
_CAUTION = 30  # times the method's gain: momentum adds up the errors of many iterations


class Schedule(NamedTuple):
    goal: Goal
    granted: jax.Array  # the iterations of Newton's corrections after the stage, if any
    newton_budget: jax.Array  # of Newton's next attempt
    due: jax.Array  # the count of steps before which it makes none
    streak: jax.Array  # iterations with momentum


class Iteration(NamedTuple):
    """The outcome of one outer iteration."""

    steps: jax.Array  # of the whole solve
    solved: jax.Array  # by Newton's method
    left: jax.Array  # what the second half of it gained, beyond rounding
    noise: jax.Array  # that rounding
    change: jax.Array  # Σ μ‖Δy‖²
    progress: jax.Array  # each term's violation over its last
    met: jax.Array  # whether each term is within the tolerance
    turned: jax.Array  # whether the multipliers moved against their momentum
    curvature: jax.Array  # the least, if the probe found one
    headroom: jax.Array  # each term's first width over its present one
    perfect: jax.Array  # whether the value is 0 but for the rounding of the terms
    slack: jax.Array  # the tolerance, in the objective's units


def first(expected_decrease: jax.Array) -> Schedule:
    """The first subproblem is solved strictly, since the probe is cheapest at the first width."""
    zero, yes = jnp.zeros((), jnp.int32), jnp.ones((), bool)
    gain, one = expected_decrease * _ROUGH**2, jnp.ones_like(expected_decrease)
    budget = zero + _NEWTON_BUDGET
    return Schedule(Goal(gain, zero + _INNER_STEPS[0], one, yes, ~yes), budget, budget, zero, zero)


def following(
    schedule: Schedule, last: Iteration, is_dense: bool
) -> tuple[Schedule, jax.Array, jax.Array]:
    """Returns the next schedule, the factor on each width, and the multipliers' momentum."""
    inner, balance = schedule.goal, relative(last.left, last.change)
    with_momentum = (inner.stage == _INNER_STEPS[1]) & ~last.solved
    gentle = (_CAUTION * relative(last.left + last.noise, last.change)) ** _DAMPING[1]
    # A gain that is lost in rounding is no reason to widen.
    gentle = jnp.clip(gentle, _FACTORS[0], jnp.where(last.left > 0, _GENTLE_WIDENING, 1))
    factor = jnp.where(with_momentum, gentle, jnp.clip(balance ** _DAMPING[0], *_FACTORS))
    factor = jnp.where(last.solved, 1 / _NARROWING, factor)
    factors = jnp.where(last.solved & (last.progress > STUCK), factor**2, factor)
    keep_width = last.met | (last.solved & (last.progress <= _FAST))
    factors = jnp.where(keep_width, jnp.maximum(factor, 1), factors)
    # Beyond the first width, the envelopes are no longer what makes a subproblem hard.
    factors = jnp.minimum(factors, last.headroom)

    # After a failure, Newton's method waits until the method has had as many steps.
    failed = (schedule.granted > 0) & ~last.solved
    due = jnp.where(failed, last.steps + schedule.newton_budget, schedule.due)
    newton_budget = schedule.newton_budget + jnp.where(failed, schedule.newton_budget // 2, 0)
    near = jnp.all(last.met) & ((last.left <= last.slack) | last.perfect)
    corrected = (near & (last.steps >= due)) | is_dense
    granted = jnp.where(corrected, newton_budget, 0)
    inner_steps = inner.stage + jnp.where(last.solved, 0, (inner.stage + 4) // 5)
    inner_steps = jnp.minimum(inner_steps, _INNER_STEPS[1])
    gain = jnp.where(near, last.slack / 2, jnp.inf)
    gain = jnp.where(last.solved | ~near, jnp.minimum(gain, _ROUGH * last.change), gain)
    min_curvature = jnp.where(last.curvature < jnp.inf, last.curvature, inner.curvature)
    min_curvature = jnp.minimum(min_curvature * jnp.min(factors), 1)

    streak = jnp.where(with_momentum & ~last.turned & ~(near & corrected), schedule.streak + 1, 0)
    count = streak.astype(factor.dtype)
    goal = Goal(gain, inner_steps, min_curvature, near, last.perfect)
    return (
        Schedule(goal, granted, newton_budget, due, streak),
        factors,
        jnp.maximum(count - 1, 0) / (count + 2),
    )
