"""The compiled loop: scale, accelerate, correct. It is a state machine, so that it can pause."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from nesterov_optax.solve import (
    acceleration,
    correction,
    envelope,
    krylov,
    scaling,
    search,
    subproblem,
    verification,
)
from nesterov_optax.solve.history import Log
from nesterov_optax.solve.problem import Point
from nesterov_optax.solve.result import RUNNING, History
from nesterov_optax.solve.scaling import Scale
from nesterov_optax.solve.state import (
    Bracket,
    Correction,
    End,
    Line,
    Phase,
    Probe,
    Progress,
    Run,
    Stage,
    Task,
    Trial,
    repeat,
    select,
)
from nesterov_optax.solve.vector import Vector


def start(task: Task, x: Vector, scale: Scale | None = None, log: Log | None = None) -> Run:
    """A run at the projection of `x`, which its first phase evaluates. `scale` is a first guess."""
    problem = task.problem
    scale = scaling.unscaled(problem, x) if scale is None else scale
    x = problem.prox(x, 0.0, scale.d)
    zero, infinity = (jnp.full((), value, problem.layout.dtype) for value in (0, jnp.inf))
    count, no, nothing = jnp.zeros((), jnp.int32), jnp.zeros((), bool), x.filled(0)
    point = Point(x, infinity, infinity, nothing)
    return Run(
        phase=select(otherwise=Phase.EVALUATE),
        then=select(otherwise=Phase.ACCEPT_STAGE),
        status=select(otherwise=RUNNING),
        steps=count,
        evaluations=count,
        start=x,
        start_value=infinity,
        point=point,
        h_subgradient=nothing,
        scale=scale,
        size=zero,
        residual=infinity,
        free=x.filled(False, bool),
        concave=no,
        stage=Stage(
            x,
            task.rule.start(x, None),
            x,
            infinity,
            no,
            count + acceleration.FIRST_STAGE,
            count,
            infinity if task.terms else None,
        ),
        line=Line(x, nothing, nothing, nothing, infinity, zero, count, zero),
        bracket=Bracket(*[End(zero, zero, zero)] * 3) if task.terms else None,
        trial=Trial(point, nothing, zero, zero, zero),
        krylov=krylov.start(nothing),
        correction=Correction(
            **dict.fromkeys(("distance", "gain", "cg_residual", "least_curvature"), infinity),
            **dict.fromkeys(("size", "gradient_norm", "forcing", "travelled"), zero),
            polished=count,
            **dict.fromkeys(
                ("below_rounding", "small", "same_active_set", "active_set_changed", "final"), no
            ),
            **dict.fromkeys(("descended", "cut_short"), no),
            unconverged=x.filled(False, bool),
        ),
        probe=Probe(no, no, nothing, infinity, no, no),
        sides=verification.unseen(zero.dtype),
        progress=Progress(infinity, infinity, no, count, count, count),
        log=log,
    )


def _rescale(task: Task, run: Run) -> Run:
    scale, changed, spent = scaling.equilibrate(
        envelope.most_curved(task.problem), run.point, run.scale, first=run.evaluations == 1
    )
    last = run.correction
    return run._replace(
        phase=select(otherwise=Phase.PREPARE),
        h_subgradient=run.h_subgradient * (scale.d / run.scale.d),
        scale=scale,
        evaluations=run.evaluations + spent,
        stage=run.stage._replace(stale=run.stage.stale | (changed & (not task.rule.fixed_rate))),
        correction=last._replace(
            travelled=jnp.zeros_like(last.travelled),
            least_curvature=jnp.where(changed, jnp.inf, last.least_curvature),
            cg_residual=jnp.where(changed, jnp.inf, last.cg_residual),
        ),
        probe=run.probe._replace(curvature=jnp.where(changed, jnp.inf, run.probe.curvature)),
    )


def _logged(phase: Callable[[Task, Run], Run]) -> Callable[[Task, Run], Run]:
    """Adds an entry to the log when the phase has settled on a point."""

    def act(task: Task, run: Run) -> Run:
        run = phase(task, run)
        if run.log is None:
            return run
        entry = History(run.steps, run.evaluations, run.point.value, run.residual)
        return run._replace(log=run.log.added(entry, run.phase != int(Phase.EVALUATE)))

    return act


def advance(task: Task, run: Run, until: jax.Array, report: Callable[[Run], None]) -> Run:
    """Runs until the solve is done, or has spent `until` evaluations. A pause changes nothing."""
    phases: dict[Phase, Callable[[Task, Run], Run]] = {
        Phase.NEXT_ROUND: acceleration.next_round if task.inner is None else subproblem.next_round,
        Phase.RESTART: acceleration.restart,
        Phase.ACCELERATE: functools.partial(acceleration.accelerate, until=until),
        Phase.BEGIN_VERIFY: verification.begin_verify,
        Phase.EVALUATE: search.evaluate,
        Phase.ACCEPT_STAGE: _logged(
            acceleration.accept_stage if task.inner is None else subproblem.accept_stage
        ),
        Phase.SEARCH: _logged(search.search if task.inner is None else subproblem.search),
        Phase.VERIFY: verification.verify,
        Phase.SCALE: _rescale,
        Phase.PREPARE: correction.prepare,
        Phase.SOLVE: functools.partial(correction.solve, until=until),
    }

    def is_in(phase: Phase, run: Run) -> jax.Array:
        return (run.phase == int(phase)) & (run.evaluations < until)

    def turn(run: Run) -> Run:
        for phase, act in phases.items():
            run = repeat(functools.partial(is_in, phase), functools.partial(act, task), run)
        report(run)
        return run

    return jax.lax.while_loop(
        lambda run: (run.phase != int(Phase.DONE)) & (run.evaluations < until), turn, run
    )
