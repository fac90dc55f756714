"""Runs the method in stages of growing length, between Newton's corrections."""

from typing import Any

import jax
import jax.numpy as jnp

from nesterov_optax._core.trees import Scalar
from nesterov_optax._core.vectors import choose
from nesterov_optax.solve.core import stopping
from nesterov_optax.solve.core.problem import Point
from nesterov_optax.solve.core.state import Correction, Pace, Run, Task, Trial
from nesterov_optax.solve.core.trial import is_below_tangent
from nesterov_optax.solve.core.vector import Vector

_FIRST = 20  # steps: enough for the method to find its step size, and to make use of it
_LONGEST = 2000  # so that a round stays short enough to interrupt
_TRUSTED = 0.1  # of a correction: after a shorter step, the method takes over again
_IDLE = 4  # rounds without progress, after which it does too


def first(task: Task, x: Vector) -> Pace:
    infinity = jnp.full((), jnp.inf, x.dtype)
    return Pace(
        stage=jnp.asarray(_FIRST if task.goal is None else task.goal.stage, jnp.int32),
        due=jnp.ones((), bool),
        late_gain=jnp.zeros_like(infinity),
        travelled=infinity,
        has_slid=jnp.zeros((), bool),
        free=x.filled(False, bool),
        target=infinity,
        unsolved=infinity,
        curvature=infinity,
    )


def accelerate(task: Task, run: Run) -> Run:
    """Runs a stage if one is due, and goes to the lowest point that it has tried."""
    problem, rule, pace, point = task.problem, task.rule, run.pace, run.point
    assert rule is not None
    # A fixed step size is in the user's units.
    d = run.scale.d.filled(1) if rule.fixed_rate else run.scale.d
    size = (point.x / run.scale.own).norm()
    noise = stopping.noise_at(run, size)

    def proximal(u: Vector, step: Scalar) -> Vector:
        return problem.prox(u, step, d)

    def step(index: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        u, state, best, midway = carry
        # Its look-ahead may be outside a constraint, so a fixed step's last try is its iterate.
        u = choose(index == count, state.iterate, u) if rule.fixed_rate else u
        here = problem.evaluate(u * d)
        tangent = point.gradient @ (here.x - point.x)
        usable = ~is_below_tangent(run, here.smooth, tangent, noise)
        value = jnp.where(usable, here.smooth, jnp.inf)
        u, state = rule.step(rule.numbers, proximal, here.gradient * d, u, state, value)
        usable &= (index == count) | (not rule.fixed_rate)
        best = choose(usable & (here.value <= best.value + noise), here, best)
        return u, state, best, jnp.where(index == count // 2, best.value, midway)

    # At the start, the method has nothing to do if the point is the answer.
    origin, pull = point.x / run.scale.d, point.gradient * run.scale.d
    mapping = (origin - problem.prox(origin - pull, 1.0, run.scale.d)).norm()
    wanted = pace.due & (mapping > problem.eps**0.75 * size)
    count = jnp.where(wanted, jnp.clip(task.max_steps - run.steps, 0, pace.stage), 0)
    tried = count + (wanted & rule.fixed_rate).astype(jnp.int32)
    start = point.x / d, rule.start(point.x / d, None), point, point.value
    best: Point
    _, _, best, midway = jax.lax.fori_loop(0 * tried, tried, step, start)

    lower = best.value < point.value - noise
    moved = stopping.relative(((best.x - point.x) / run.scale.own).norm(), size)
    pace = pace._replace(
        stage=jnp.where(wanted, jnp.minimum(pace.stage + pace.stage // 2, _LONGEST), pace.stage),
        due=lower,  # which tells conjugate gradients whether to wait for more of it
        late_gain=midway - best.value,
        travelled=pace.travelled + moved,
    )
    return run._replace(
        steps=run.steps + count,
        evaluations=run.evaluations + tried,
        point=best,
        length=jnp.where(lower, jnp.inf, run.length),
        idle=jnp.where(lower, 0, run.idle),
        probe=run.probe._replace(valid=run.probe.valid & ~wanted),
        pace=pace,
    )


def plan(task: Task, run: Run, correction: Correction, trial: Trial, closing: jax.Array) -> Run:
    """Says whether the next round has a stage, and whether the probe still holds."""
    moved = stopping.relative(trial.share * correction.length, correction.size)
    skipped = (correction.length == 0) & run.pace.due
    cut_short = (trial.share < _TRUSTED) & ~stopping.is_near(run, correction)
    due = ~closing & (skipped | cut_short | (run.idle % _IDLE == _IDLE - 1))
    pace = run.pace._replace(due=due & (task.goal is None), travelled=run.pace.travelled + moved)
    nearby = moved <= task.problem.eps**0.25
    return run._replace(pace=pace, probe=run.probe._replace(valid=run.probe.valid & nearby))
