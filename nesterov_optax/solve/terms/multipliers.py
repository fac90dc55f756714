"""The method of multipliers: an outer loop of warm-started smooth solves.

Where a Hessian is held, Newton's method solves each subproblem. Elsewhere it is one stage of the
method, until the last, which is solved strictly, so that its point is a minimizer in all units.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.tracing import run_if
from nesterov_optax._core.trees import Tree
from nesterov_optax._core.vectors import choose, combine, dot, first_that_holds
from nesterov_optax.solve.core import round
from nesterov_optax.solve.core.state import Run, Task
from nesterov_optax.solve.core.stopping import relative
from nesterov_optax.solve.core.vector import Vector
from nesterov_optax.solve.job import Doubt, Job, Outcome
from nesterov_optax.solve.result import RUNNING, Status
from nesterov_optax.solve.terms import continuation, optimality, smoothing
from nesterov_optax.solve.terms.envelope import Smoothing, subproblem

_FLATTENED = 16  # times an entry's first scale: it may then be diverging
_TOLERANCE = (1e-7, 1e-5)  # by default, in float64 and in float32
_RECORD = 0.8  # of the least error so far
_PATIENCE = 100  # iterations without a new least error, beyond twice those that led to the last
_NOISE = 4  # eps: what rounding may add to a difference of values


class Outer(NamedTuple):
    first: smoothing.First
    smoothings: tuple[Smoothing, ...]
    multipliers: tuple[Tree, ...]  # those of `smoothings`, before their momentum
    schedule: continuation.Schedule
    violations: jax.Array  # of each term, in the last iteration
    residual: jax.Array
    count: jax.Array  # type: ignore[assignment]
    record: jax.Array  # the least error
    recorded: jax.Array  # its iteration
    lowest: jax.Array  # the objective then
    value: jax.Array  # the objective now
    deadline: jax.Array  # the count of steps at which the subproblem's budget is spent
    evaluations: jax.Array  # of the subproblems before this one
    status: jax.Array


def _subtask(job: Job, outer: Outer) -> Task:
    task = job.task
    return task.replace(
        problem=subproblem(task.problem, job.terms, outer.smoothings),
        tol=None,
        max_steps=jnp.minimum(task.max_steps, outer.deadline),
        goal=outer.schedule.goal,
    )


def start(job: Job, x: Vector) -> tuple[Run, Outer]:
    problem = job.task.problem
    first = smoothing.first(problem, job.terms, problem.prox(x, 0.0, x.filled(1)))
    outer = _from(first, first.smoothings)._replace(evaluations=first.evaluations)
    return round.start(_subtask(job, outer), first.start, units=first.units), outer


def resumed(job: Job, last: Outcome, run: Run, outer: Outer) -> tuple[Run, Outer]:
    """For a problem like the last. It keeps the multipliers, and goes halfway back in width."""
    wider = tuple(
        own._replace(width=jnp.sqrt(own.width) * jnp.sqrt(first.width))
        for own, first in zip(last.smoothings, outer.first.smoothings, strict=True)
    )
    outer = _from(outer.first, wider)
    return round.start(_subtask(job, outer), last.x, run), outer


def _from(first: smoothing.First, smoothings: tuple[Smoothing, ...]) -> Outer:
    zero, infinity = jnp.zeros((), jnp.int32), jnp.full_like(first.expected_decrease, jnp.inf)
    schedule = continuation.first(first.expected_decrease)
    return Outer(
        first=first,
        smoothings=smoothings,
        multipliers=tuple(s.multiplier for s in smoothings),
        schedule=schedule,
        violations=jnp.full(len(smoothings), infinity),
        residual=infinity,
        count=zero,
        record=infinity,
        recorded=zero,
        lowest=infinity,
        value=infinity,
        deadline=schedule.goal.stage + schedule.granted,
        evaluations=zero,
        status=zero + RUNNING,
    )


def advanced(job: Job, run: Run, outer: Outer) -> tuple[Run, Outer]:
    """After one more round of the core, and an outer iteration if that ends the subproblem."""
    run = round.one_round(_subtask(job, outer), run)
    return run_if(run.status != RUNNING, lambda both: _next(job, *both), (run, outer))[0]  # type: ignore[no-any-return]


def doubt(of_last: Doubt, run: Run, outer: Outer) -> Doubt:
    """That of the whole solve. Without curvature in f there is no asymptote."""
    first = outer.first
    faded = first.curved & (run.scale.uncurved | (run.scale.own > first.units * _FLATTENED))
    failed = outer.status != int(Status.CONVERGED)
    return of_last._replace(
        is_raised=faded.any() | failed | (run.start.dtype == jnp.float32),
        start=first.start,
        start_value=first.value,
        direction=run.probe.direction * first.curved.any().astype(run.start.dtype),
        unsettled=faded,
        perfect=outer.schedule.goal.perfect,
    )


def _next(job: Job, run: Run, outer: Outer) -> tuple[Run, Outer]:
    """Judges the subproblem that has ended, and sets up another if there is need."""
    task = job.task
    problem, x, inner = task.problem, run.point.x, outer.schedule.goal
    tol = _tolerance(job)
    found = optimality.of(problem, job.terms, outer.smoothings, x, outer.first)
    last = _summary(job, run, outer, found, tol)
    residual = jnp.max(found.residuals)
    error = jnp.maximum(residual, relative(last.left, found.error_scale))
    record = error < _RECORD * outer.record
    # A gap may be small while x is still on its way, so a clearly lower value counts too.
    lower = found.value < outer.lowest - jnp.maximum(tol, outer.record / 4) * found.error_scale
    recorded = jnp.where(record | lower, outer.count, outer.recorded)

    stuck = jnp.all((last.progress > continuation.STUCK) | last.met) & (residual > tol)
    # The objective is then lost in the rounding of the envelopes.
    decrease = outer.first.expected_decrease
    below_rounding = last.change * problem.eps > decrease + jnp.abs(found.value)
    nonfinite = run.status == int(Status.NONFINITE)
    # Noise can carry one iteration far off, but a problem without a minimizer has also fallen.
    diverged = run.status == int(Status.NO_MINIMIZER)
    fell = outer.first.curved.any() | (found.value < outer.first.value - decrease)
    accurate = (inner.gain <= last.slack) | last.perfect
    idle = outer.count > 3 * recorded + _PATIENCE
    status = first_that_holds(
        (nonfinite & (outer.count == 0), Status.NONFINITE),
        (found.unbounded | (diverged & fell), Status.NO_MINIMIZER),
        (last.solved & inner.strict & accurate & (residual <= tol), Status.CONVERGED),
        (stuck & found.infeasible, Status.INFEASIBLE),
        (nonfinite | diverged | (stuck & below_rounding) | idle, Status.STALLED),
        (run.steps >= task.max_steps, Status.MAX_STEPS),
        otherwise=outer.status,
    )
    schedule, factors, momentum = continuation.following(
        outer.schedule, last, task.algebra.capacity > 0
    )
    smoothings = tuple(
        Smoothing(s.scale, s.width * factors[i], combine((1 + momentum, new), (-momentum, old)))
        for i, (s, new, old) in enumerate(
            zip(outer.smoothings, found.multipliers, outer.multipliers, strict=True)
        )
    )
    evaluations = outer.evaluations + run.evaluations + optimality.EVALUATIONS
    going = status == RUNNING
    # A solve that fails with its gap closed has not shown that nothing is left to gain.
    unproven = ~going & (status != int(Status.CONVERGED)) & (residual <= tol)
    outer = Outer(
        first=outer.first,
        smoothings=choose(going, smoothings, outer.smoothings),
        multipliers=found.multipliers,
        schedule=choose(going, schedule, outer.schedule),
        violations=found.violations,
        residual=jnp.where(unproven, jnp.inf, residual),
        count=outer.count + 1,
        record=jnp.where(record, error, outer.record),
        recorded=recorded,
        lowest=jnp.where(record | lower, found.value, outer.lowest),
        value=found.value,
        deadline=run.steps + schedule.goal.stage + schedule.granted,
        evaluations=evaluations - jnp.where(going, 0, run.evaluations),
        status=status,
    )
    following = round.start(_subtask(job, outer), x, run)._replace(steps=run.steps)
    if following.model is not None:  # the widths have changed
        following = following._replace(model=following.model._replace(stale=going))
    return choose(going, following, run), outer


def _tolerance(job: Job) -> jax.Array:
    task, default = job.task, _TOLERANCE[job.precision.single is not None]
    return jnp.asarray(default if task.tol is None else task.tol, task.problem.layout.dtype)


def _widths(smoothings: tuple[Smoothing, ...]) -> jax.Array:
    return jnp.stack([s.width for s in smoothings])


def _summary(
    job: Job, run: Run, outer: Outer, found: optimality.Found, tol: jax.Array
) -> continuation.Iteration:
    solved = run.status == int(Status.CONVERGED)
    noise = _NOISE * job.task.problem.eps * jnp.abs(run.point.value)
    agreement = sum(
        s.width * dot(optax.tree.sub(new, s.multiplier), optax.tree.sub(new, old)).astype(tol.dtype)
        for s, new, old in zip(outer.smoothings, found.multipliers, outer.multipliers, strict=True)
    )
    return continuation.Iteration(
        steps=run.steps,
        solved=solved,
        left=jnp.where(solved, 0, jnp.fmax(run.pace.late_gain - noise, 0)),
        noise=noise,
        change=found.violations**2 @ (1 / _widths(outer.smoothings)),
        progress=found.violations / outer.violations,
        met=found.residuals <= tol,
        turned=jnp.asarray(agreement < 0),
        curvature=jnp.where(run.probe.valid & (run.probe.unit > 0), run.probe.curvature, jnp.inf),
        headroom=_widths(outer.first.smoothings) / _widths(outer.smoothings),
        perfect=found.perfect,
        slack=tol * found.error_scale,
    )
