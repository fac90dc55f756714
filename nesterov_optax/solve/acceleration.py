"""Runs the method in stages of growing length, each accepted or rejected at its end."""

import jax
import jax.numpy as jnp

from nesterov_optax._core.trees import Scalar
from nesterov_optax.solve import divergence, rounding
from nesterov_optax.solve.result import Status
from nesterov_optax.solve.state import Phase, Progress, Run, Stage, Task, select
from nesterov_optax.solve.vector import Vector, choose

FIRST_STAGE = 20  # steps: enough for the method to find its step size, and to make use of it
_PATIENCE = 3  # rounds in a row with no new best value or residual, after which a solve has stalled


def _units(task: Task, run: Run) -> Vector:
    """A fixed step size is in the user's units."""
    return run.scale.d.filled(1) if task.rule.fixed_rate else run.scale.d


def restart(task: Task, run: Run) -> Run:
    u = run.point.x / _units(task, run)
    stage = run.stage._replace(
        lookahead=u,
        state=task.rule.start(u, None),
        best=run.point.x,
        lowest=run.point.value,
        stale=jnp.zeros((), bool),
    )
    return run._replace(stage=stage, phase=select(otherwise=Phase.ACCELERATE))


def accelerate(task: Task, run: Run, until: jax.Array) -> Run:
    """Takes the steps that the stage has left, or as many as fit before the next pause."""
    problem, rule, stage = task.problem, task.rule, run.stage
    d = _units(task, run)

    def proximal(u: Vector, step: Scalar) -> Vector:
        return problem.prox(u, step, d)

    noise = rounding.of_value(task, run.point.value, run.size)

    def step(index: jax.Array, last: Stage) -> Stage:
        u = last.lookahead
        value, gradient = jax.value_and_grad(problem.smooth)(u * d)
        tangent = run.point.gradient @ (u * d - run.point.x)
        value = jnp.where(divergence.is_below_tangent(task, run, value, tangent), jnp.inf, value)
        lookahead, state = rule.step(rule.numbers, proximal, gradient * d, u, last.state, value)
        last = last._replace(lookahead=lookahead, state=state)
        if rule.fixed_rate:  # whose look-ahead may be outside a constraint
            return last._replace(best=state.iterate)
        # An adaptive method's iterate is an untried step, which may be far too long.
        value += problem.penalty(u * d)
        if task.inner is not None:
            is_midway = left - index == task.inner.inner_steps // 2
            last = last._replace(midway=jnp.where(is_midway, last.lowest, last.midway))
        best = choose(value <= last.lowest + noise, u * d, last.best)
        return last._replace(best=best, lowest=jnp.fmin(value, last.lowest))

    left = jnp.minimum(stage.remaining, task.max_steps - run.steps)
    count = jnp.clip(left, 0, until - run.evaluations)
    stage = jax.lax.fori_loop(0 * count, count, step, stage)
    return run._replace(
        phase=select((count >= left, Phase.EVALUATE), otherwise=Phase.ACCELERATE),
        then=select(otherwise=Phase.ACCEPT_STAGE),
        steps=run.steps + count,
        evaluations=run.evaluations + count,
        stage=stage._replace(remaining=left - count),
    )


def accept_stage(task: Task, run: Run) -> Run:
    """Keeps the stage's end, unless it is higher than its start. The first trial is the start."""
    trial, first = run.trial.point, run.evaluations == 1
    noise = rounding.of_value(task, run.point.value, run.size)
    kept = first | (trial.value <= run.point.value + noise)
    bad_start = first & ~jnp.isfinite(trial.value)
    point = choose(kept, trial, run.point)
    run = run._replace(
        point=point,
        h_subgradient=-point.gradient * run.scale.d,
        start_value=jnp.where(first, trial.value, run.start_value),
        stage=run.stage._replace(stale=~kept | first),
        status=select(
            (bad_start, Status.NONFINITE),
            (trial.value == -jnp.inf, Status.NO_MINIMIZER),
            otherwise=run.status,
        ),
        phase=select((bad_start | (trial.value == -jnp.inf), Phase.DONE), otherwise=Phase.SCALE),
    )
    return recorded(task, run)


def recorded(task: Task, run: Run) -> Run:
    """Notes a value that is lower than all before it by more than rounding."""
    value, progress = run.point.value, run.progress
    record = value + rounding.of_value(task, value, run.size) < progress.value
    return run._replace(
        progress=progress._replace(
            value=jnp.where(record, value, progress.value),
            recent=progress.recent | record,
            misses=jnp.where(record, 0, progress.misses),
        )
    )


def next_round(task: Task, run: Run) -> Run:
    """Sets up a longer stage, or ends a solve that has stalled or used up its budget."""
    idle = jnp.where(run.progress.recent, 0, run.progress.idle + 1)
    spent, stalled = run.steps >= task.max_steps, idle >= _PATIENCE
    length = run.stage.length
    no, infinity = jnp.zeros((), bool), jnp.full_like(run.size, jnp.inf)
    return run._replace(
        # A stalled solve still probes, since its least curved direction shows divergence.
        phase=select(
            (stalled, Phase.PREPARE),
            (spent, Phase.DONE),
            (run.stage.stale, Phase.RESTART),
            otherwise=Phase.ACCELERATE,
        ),
        status=select((stalled, Status.STALLED), (spent, Status.MAX_STEPS), otherwise=run.status),
        stage=run.stage._replace(length=length + length // 2, remaining=length),
        progress=Progress(run.progress.value, run.progress.residual, no, idle, 0 * idle, 0 * idle),
        correction=run.correction._replace(
            distance=infinity,
            cg_residual=infinity,
            least_curvature=infinity,
            active_set_changed=no,
            cut_short=no,
        ),
        probe=run.probe._replace(valid=no, wanted=stalled, curvature=infinity),
    )
