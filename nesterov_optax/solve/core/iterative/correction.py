"""Newton's correction by conjugate gradients, from products with the true Hessian."""

from typing import Any

import jax
import jax.numpy as jnp

from nesterov_optax._core.vectors import choose, dots
from nesterov_optax.solve.core import krylov, newton, scaling, stopping
from nesterov_optax.solve.core.dense.correction import preconditioned
from nesterov_optax.solve.core.iterative import accuracy, reading
from nesterov_optax.solve.core.krylov import Outcome, Solution
from nesterov_optax.solve.core.problem import Linear, guarded
from nesterov_optax.solve.core.state import Correction, Probe, Run, Task
from nesterov_optax.solve.core.vector import Vector, each, where

_SETTLED = 0.02  # the share of the free entries that may have changed in a stage
_RESCALE = 0.25  # of ‖u‖: the distance after which the scale is measured again


def rescale(task: Task, run: Run) -> Run:
    """Equilibrates again if the point has come far, or before a probe."""
    pace = run.pace
    if run.model is not None:  # a probe of the working set does not hold for the whole
        run = run._replace(
            probe=run.probe._replace(valid=run.probe.valid & (pace.travelled < jnp.inf))
        )
    wanted = (pace.travelled > _RESCALE) | (accuracy.wants_probe(task, run) & (pace.travelled > 0))
    scale, spent = scaling.equilibrate(task.problem, run.point, run.scale, wanted)
    changed = (abs(scale.own - run.scale.own) > 0).any()
    pace = pace._replace(
        travelled=jnp.where(wanted, 0, pace.travelled),
        unsolved=jnp.where(changed, jnp.inf, pace.unsolved),
        curvature=jnp.where(changed, jnp.inf, pace.curvature),
    )
    probe = run.probe._replace(valid=run.probe.valid & ~changed)
    return run._replace(scale=scale, evaluations=run.evaluations + spent, pace=pace, probe=probe)


def correct(task: Task, run: Run, rough: Correction | None) -> tuple[Run, Correction]:
    """`rough` is the correction from a Hessian that is held, which then preconditions."""
    t, z, precondition = preconditioned(run, rough)
    equation = _equation(task, run, z, t)
    if rough is None:
        wanted = _is_worthwhile(task, run, equation.free)
        probing = wanted & accuracy.wants_probe(task, run)
    else:
        wanted = probing = run.needs_krylov
    probe, found, spent = _solve(task, run, equation, precondition, wanted, probing)
    # A correction that is less curved than the probe shows that the curvature has changed.
    outdated = ~probing & (found.least_curvature < probe.curvature / 4)
    probe = probe._replace(valid=probe.valid & ~outdated)
    correction, slides = reading.correction(task, run._replace(probe=probe), equation, found)
    if task.goal is None:
        probe = probe._replace(response=equation.system.hessian(probe.direction))

    if rough is None:  # one that goes nowhere
        never, zero = jnp.full_like(correction.size, jnp.inf), jnp.zeros_like(correction.size)
        rough = correction._replace(step=z.filled(0), length=zero, distance=never, gain=never)
    pace = run.pace._replace(
        has_slid=run.pace.has_slid | (slides & wanted),
        free=equation.free,
        target=equation.target.norm(),
        unsolved=found.residual,
        curvature=jnp.minimum(run.pace.curvature, found.least_curvature),
    )
    return run._replace(
        steps=run.steps + jnp.maximum(found.count - 1, 0),  # the round counts one more
        evaluations=run.evaluations + spent + jnp.where(wanted, 3, 0),
        idle=jnp.where(found.ended(Outcome.UNFINISHED) & (found.count > 0), 0, run.idle),
        probe=choose(wanted, probe, run.probe),
        pace=pace,
    ), choose(wanted, correction, rough)


def _equation(task: Task, run: Run, z: Vector, t: Any) -> reading.Equation:
    """With the prox of step `t` linearized at `z`."""
    problem, x, scale, d = task.problem, run.point.x, run.scale, run.scale.d
    u, hessian = x / d, guarded(problem.hessian(x, d))
    system = newton.system(problem, u if problem.operator is None else z, t, d, hessian)
    enforced, target = system.equation(u, run.point.gradient * d)
    free = each(lambda x: x != 0, system.free(d.random(-1)))
    size = (stopping.magnitudes(x, run.start) / scale.own).norm()
    return reading.Equation(system, enforced, scale.unweighted(target), free, size)


def _solve(
    task: Task,
    run: Run,
    equation: reading.Equation,
    precondition: Linear,
    wanted: jax.Array,
    probing: jax.Array,
) -> tuple[Probe, Solution, jax.Array]:
    """The probe and then the correction, in a loop so that one solver is compiled. Counts both."""
    (system, _, target, _, size), scale, problem = equation, run.scale, task.problem
    random = scale.weighted(where(scale.uncurved, 0, target.random(-4)))
    random, slope = scale.unweighted(system.free(random)), target.norm()
    # A correction may cost as much as all before it. The probe is a check, and not a step.
    limit = jnp.minimum(task.max_steps - run.steps, run.steps + accuracy.LEAST_BUDGET)

    def solve(index: jax.Array, carry: tuple[Probe, Solution, jax.Array]) -> Any:
        (probe, _, spent), is_probe = carry, index == 0
        close = accuracy.of_correction(task, run._replace(probe=probe), size, slope)
        found = krylov.solve(
            lambda v: scale.unweighted(system.symmetric(scale.unweighted(v))),
            choose(is_probe, random, target),
            choose(is_probe, accuracy.OF_PROBE, close),
            jnp.where(is_probe, accuracy.probe_budget(task, run), jnp.where(wanted, limit, 0)),
            (problem.eps, problem.hessian_eps),
            precondition,
        )
        probe = choose(is_probe, reading.probe(task, run, system, found), probe)
        return probe, found, spent + found.count

    zero, nowhere = jnp.zeros_like(run.steps), target.filled(0)
    start = run.probe, Solution(nowhere, size, size, nowhere, size, zero, zero), zero
    return jax.lax.fori_loop(1 - probing.astype(jnp.int32), zero + 2, solve, start)  # type: ignore[no-any-return]


def _is_worthwhile(task: Task, run: Run, free: Vector) -> Any:
    """A correction waits while stages are still changing the active set."""
    if task.goal is not None:
        return run.steps < task.max_steps
    if task.problem.operator is None:
        return jnp.ones((), bool)
    ones = run.start.filled(1)
    flipped, kept = where(each(jnp.not_equal, free, run.pace.free), ones, 0), where(free, ones, 0)
    changed, count = dots((flipped, flipped), (kept, kept))
    # With few free entries, a correction costs no more than the stage that would settle them.
    cheap = count <= run.pace.stage.astype(count.dtype)
    return (changed <= _SETTLED * count) | cheap | ~run.pace.due
