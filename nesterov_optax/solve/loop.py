"""The compiled loop: scale, accelerate, correct. It is a state machine, so that it can pause."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from nesterov_optax.solve import (
    acceleration,
    correction,
    krylov,
    scaling,
    search,
    verification,
)
from nesterov_optax.solve.problem import Point
from nesterov_optax.solve.result import RUNNING
from nesterov_optax.solve.state import (
    Correction,
    Line,
    Phase,
    Probe,
    Progress,
    Run,
    Stretch,
    Task,
    Trial,
    select,
)
from nesterov_optax.solve.vector import Vector


def start(task: Task, x: Vector) -> Run:
    """A run at the projection of `x`, which its first phase evaluates."""
    problem = task.problem
    scale = scaling.unscaled(problem, x)
    x = problem.prox(x, 0.0, scale.d)
    zero, endless = (jnp.full((), value, problem.layout.dtype) for value in (0, jnp.inf))
    count, no, nothing = jnp.zeros((), jnp.int32), jnp.zeros((), bool), x.filled(0)
    point = Point(x, endless, endless, nothing)
    return Run(
        phase=select(otherwise=Phase.EVALUATE),
        then=select(otherwise=Phase.WEIGH),
        status=select(otherwise=RUNNING),
        steps=count,
        evaluations=count,
        start=x,
        start_value=endless,
        point=point,
        face=nothing,
        scale=scale,
        size=zero,
        residual=endless,
        free=x.filled(False, bool),
        concave=no,
        stretch=Stretch(
            x, task.rule.start(x, None), x, endless, no, count + acceleration.FIRST_STRETCH, count
        ),
        line=Line(x, nothing, nothing, nothing, nothing, endless, zero, count, zero),
        trial=Trial(point, nothing, zero, zero, zero),
        krylov=krylov.start(nothing),
        correction=Correction(
            **dict.fromkeys(("distance", "unmet", "softest"), endless),
            **dict.fromkeys(("size", "pull", "forcing", "noise", "travelled"), zero),
            **dict.fromkeys(("samples", "polished"), count),
            **dict.fromkeys(("drowned", "small", "holds", "wavered", "final"), no),
            **dict.fromkeys(("erratic", "descended", "cut_short"), no),
            restless=x.filled(False, bool),
        ),
        probe=Probe(no, no, nothing, endless, no),
        sides=verification.unseen(zero.dtype),
        progress=Progress(endless, endless, no, count, count, count),
    )


def _rescale(task: Task, run: Run) -> Run:
    scale, changed, spent = scaling.equilibrate(
        task.problem, run.point, run.scale, first=run.evaluations == 1
    )
    last = run.correction
    return run._replace(
        phase=select(otherwise=Phase.PREPARE),
        face=run.face * (scale.d / run.scale.d),
        scale=scale,
        evaluations=run.evaluations + spent,
        stretch=run.stretch._replace(
            stale=run.stretch.stale | (changed & (not task.rule.fixed_rate))
        ),
        correction=last._replace(
            travelled=jnp.zeros_like(last.travelled),
            softest=jnp.where(changed, jnp.inf, last.softest),
            unmet=jnp.where(changed, jnp.inf, last.unmet),
        ),
        probe=run.probe._replace(curvature=jnp.where(changed, jnp.inf, run.probe.curvature)),
    )


def advance(task: Task, run: Run, until: jax.Array, report: Callable[[Run], None] | None) -> Run:
    """Runs until the solve is done, or has spent `until` evaluations. A pause changes nothing."""
    phases: dict[Phase, Callable[[Task, Run], Run]] = {
        Phase.NEXT_ROUND: acceleration.next_round,
        Phase.RESTART: acceleration.restart,
        Phase.ACCELERATE: functools.partial(acceleration.accelerate, until=until),
        Phase.SURVEY: verification.survey,
        Phase.EVALUATE: search.evaluate,
        Phase.WEIGH: acceleration.weigh,
        Phase.SEARCH: search.search,
        Phase.VERIFY: verification.verify,
        Phase.SCALE: _rescale,
        Phase.PREPARE: correction.prepare,
        Phase.SOLVE: functools.partial(correction.solve, until=until),
    }

    def is_in(phase: Phase, run: Run) -> jax.Array:
        return (run.phase == int(phase)) & (run.evaluations < until)

    def pinned(act: Callable[[Task, Run], Run], run: Run) -> Run:
        # XLA would hoist most of a phase out of its loop, and so run it in every turn.
        inside = jax.lax.optimization_barrier(run)
        changed: Run = jax.tree.map(
            lambda a, b, old: old if a is b else a, act(task, inside), inside, run
        )
        return changed

    def turn(run: Run) -> Run:
        # A loop in place of `lax.switch`, which under `vmap` would run every phase each time.
        for phase, act in phases.items():
            run = jax.lax.while_loop(
                functools.partial(is_in, phase), functools.partial(pinned, act), run
            )
        if report is not None:
            report(run)
        return run

    return jax.lax.while_loop(
        lambda run: (run.phase != int(Phase.DONE)) & (run.evaluations < until), turn, run
    )
