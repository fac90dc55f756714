"""The method of multipliers: outer iterations ("rounds") of warm-started smooth solves.

A round is a stage of the method and, where that is affordable, Newton's corrections. The last
round always has those, and the probe, so that its point is a minimizer in all units.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.trees import Tree
from nesterov_optax._core.vectors import combine, dot
from nesterov_optax.solve import continuation, loop, optimality, scaling, smoothing
from nesterov_optax.solve.envelope import Smoothing, augmented
from nesterov_optax.solve.history import Log
from nesterov_optax.solve.result import RUNNING, History, Status
from nesterov_optax.solve.state import Phase, Run, Task, repeat, select
from nesterov_optax.solve.stopping import relative
from nesterov_optax.solve.vector import Vector, choose

_TOLERANCE = (1e-7, 1e-5)  # by default, in float64 and in float32
_RECORD = 0.8  # of the least error so far
_PATIENCE = 100  # rounds without a new least error, beyond twice those that led to the last one
_NOISE = 4  # eps: what rounding may add to a difference of values


class Rounds(NamedTuple):
    first: smoothing.First
    smoothings: tuple[Smoothing, ...]
    multipliers: tuple[Tree, ...]  # those of `smoothings`, before their momentum
    schedule: continuation.Schedule
    violations: jax.Array  # of each term, in the last round
    residual: jax.Array
    count: jax.Array  # type: ignore[assignment]
    record: jax.Array  # the least error
    recorded: jax.Array  # its round
    value: jax.Array  # of the objective then
    evaluations: jax.Array  # of the rounds before this one
    status: jax.Array
    log: Log | None


def round_of(task: Task, rounds: Rounds) -> Task:
    problem = augmented(task.problem, task.terms, rounds.smoothings)
    return task.replace(problem=problem, tol=None, terms=(), inner=rounds.schedule.inner)


def start(task: Task, x: Vector, log: Log | None) -> Rounds:
    first = smoothing.first(task.problem, task.terms, x)
    return _from(first, first.smoothings, log)._replace(evaluations=first.evaluations)


def resumed(rounds: Rounds, smoothings: tuple[Smoothing, ...]) -> Rounds:
    """For a problem like the last. It keeps the multipliers, and goes halfway back in width."""
    wider = tuple(
        last._replace(width=jnp.sqrt(last.width) * jnp.sqrt(first.width))
        for last, first in zip(smoothings, rounds.first.smoothings, strict=True)
    )
    return _from(rounds.first, wider, None)


def _from(first: smoothing.First, smoothings: tuple[Smoothing, ...], log: Log | None) -> Rounds:
    zero, infinity = jnp.zeros((), jnp.int32), jnp.full_like(first.expected_decrease, jnp.inf)
    return Rounds(
        first=first,
        smoothings=smoothings,
        multipliers=tuple(s.multiplier for s in smoothings),
        schedule=continuation.first(first.units.size, first.expected_decrease),
        violations=jnp.full(len(smoothings), infinity),
        residual=infinity,
        count=zero,
        record=infinity,
        recorded=zero,
        value=infinity,
        evaluations=zero,
        status=select(otherwise=RUNNING),
        log=log,
    )


def advance(
    task: Task, run: Run, rounds: Rounds, until: jax.Array, report: Callable[[Run, Rounds], None]
) -> tuple[Run, Rounds]:
    def goes_on(both: tuple[Run, Rounds]) -> jax.Array:
        run, rounds = both
        return (rounds.status == RUNNING) & (rounds.evaluations + run.evaluations < until)

    def is_over(both: tuple[Run, Rounds]) -> jax.Array:
        run, rounds = both
        return (rounds.status == RUNNING) & (run.phase == int(Phase.DONE))

    def turn(both: tuple[Run, Rounds]) -> tuple[Run, Rounds]:
        run, rounds = both
        run = loop.advance(round_of(task, rounds), run, until - rounds.evaluations, lambda _: None)
        both = repeat(is_over, lambda both: _next(task, *both), (run, rounds))
        report(*both)
        return both

    return jax.lax.while_loop(goes_on, turn, (run, rounds))


def whole(run: Run, rounds: Rounds) -> Run:
    """The last round's run, as if it had come all the way from the start."""
    first = rounds.first
    flattened = first.curved & (
        run.scale.flattened | (run.scale.own > first.units * scaling.FLATTENED)
    )
    return run._replace(
        status=rounds.status,
        start=first.start,
        start_value=first.value,
        scale=run.scale._replace(flattened=flattened),
        # A round skips the verification, so nothing shows a flattened entry to be at a minimum.
        sides=run.sides._replace(parabolic=run.sides.parabolic & ~flattened.any()),
        correction=run.correction._replace(unconverged=run.correction.unconverged | flattened),
    )


def _next(task: Task, run: Run, rounds: Rounds) -> tuple[Run, Rounds]:
    """Judges the round that has ended, and sets up another if there is need."""
    problem, x, inner = task.problem, run.point.x, rounds.schedule.inner
    tol = _tolerance(task)
    found = optimality.of(problem, task.terms, rounds.smoothings, x, rounds.first)
    last = _summary(task, run, rounds, found, tol)
    residual = jnp.max(found.residuals)
    error = jnp.maximum(residual, relative(last.left, found.error_scale))
    record = error < _RECORD * rounds.record
    # A gap may be small while x is still on its way, so a clearly lower value counts too.
    lower = found.value < rounds.value - jnp.maximum(tol, rounds.record / 4) * found.error_scale
    recorded = jnp.where(record | lower, rounds.count, rounds.recorded)

    stuck = jnp.all((last.progress > continuation.STUCK) | last.met) & (residual > tol)
    # The objective is then lost in the rounding of the envelopes.
    below_rounding = last.change * problem.eps > rounds.first.expected_decrease + jnp.abs(
        found.value
    )
    nonfinite = run.status == int(Status.NONFINITE)
    # Noise can carry one round far off, but a problem without a minimizer has also fallen.
    diverged = run.status == int(Status.NO_MINIMIZER)
    fell = rounds.first.curved.any() | (
        found.value < rounds.first.value - rounds.first.expected_decrease
    )
    accurate = (inner.gain <= last.slack) | last.perfect
    idle = rounds.count > 3 * recorded + _PATIENCE
    status = select(
        (nonfinite & (rounds.count == 0), Status.NONFINITE),
        (found.unbounded | (diverged & fell), Status.NO_MINIMIZER),
        (last.solved & inner.probed & accurate & (residual <= tol), Status.CONVERGED),
        (stuck & found.infeasible, Status.INFEASIBLE),
        (nonfinite | diverged | (stuck & below_rounding) | idle, Status.STALLED),
        (run.steps >= task.max_steps, Status.MAX_STEPS),
        otherwise=RUNNING,
    )
    schedule, factors, momentum = continuation.following(rounds.schedule, last, x.size)
    smoothings = tuple(
        Smoothing(s.scale, s.width * factors[i], combine((1 + momentum, new), (-momentum, old)))
        for i, (s, new, old) in enumerate(
            zip(rounds.smoothings, found.multipliers, rounds.multipliers, strict=True)
        )
    )
    evaluations = rounds.evaluations + run.evaluations + optimality.EVALUATIONS
    entry = History(run.steps, evaluations, found.value, residual)
    going = status == RUNNING
    # A solve that fails with its gap closed has not shown that nothing is left to gain.
    unproven = ~going & (status != int(Status.CONVERGED)) & (residual <= tol)
    run = choose(going, loop.start(task, x, run.scale)._replace(steps=run.steps), run)
    return run, Rounds(
        first=rounds.first,
        smoothings=choose(going, smoothings, rounds.smoothings),
        multipliers=found.multipliers,
        schedule=choose(going, schedule, rounds.schedule),
        violations=found.violations,
        residual=jnp.where(unproven, jnp.inf, residual),
        count=rounds.count + 1,
        record=jnp.where(record, error, rounds.record),
        recorded=recorded,
        value=jnp.where(record | lower, found.value, rounds.value),
        evaluations=evaluations - run.evaluations,
        status=status,
        log=None if rounds.log is None else rounds.log.added(entry, going),
    )


def _tolerance(task: Task) -> jax.Array:
    default = _TOLERANCE[task.precision.single is not None]
    return jnp.asarray(default if task.tol is None else task.tol, task.problem.layout.dtype)


def _widths(smoothings: tuple[Smoothing, ...]) -> jax.Array:
    return jnp.stack([s.width for s in smoothings])


def _summary(
    task: Task, run: Run, rounds: Rounds, found: optimality.Found, tol: jax.Array
) -> continuation.Round:
    solved = run.status == int(Status.CONVERGED)
    noise = _NOISE * task.problem.eps * jnp.abs(run.point.value)
    agreement = sum(
        s.width * dot(optax.tree.sub(new, s.multiplier), optax.tree.sub(new, old)).astype(tol.dtype)
        for s, new, old in zip(
            rounds.smoothings, found.multipliers, rounds.multipliers, strict=True
        )
    )
    return continuation.Round(
        steps=run.steps,
        solved=solved,
        left=jnp.where(solved, 0, jnp.fmax(run.stage.midway - run.point.value - noise, 0)),
        noise=noise,
        change=found.violations**2 @ (1 / _widths(rounds.smoothings)),
        progress=found.violations / rounds.violations,
        met=found.residuals <= tol,
        turned=jnp.asarray(agreement < 0),
        curvature=jnp.where(
            run.probe.valid & run.probe.complete & ~run.probe.flat, run.probe.curvature, jnp.inf
        ),
        headroom=_widths(rounds.first.smoothings) / _widths(rounds.smoothings),
        perfect=found.perfect,
        slack=tol * found.error_scale,
    )
