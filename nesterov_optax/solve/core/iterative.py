"""Newton's correction by conjugate gradients, from products with the true Hessian."""

from typing import Any

import jax
import jax.numpy as jnp

from nesterov_optax._core.vectors import choose, dots, ratio
from nesterov_optax.solve.core import direct, krylov, newton, scaling, stopping
from nesterov_optax.solve.core.krylov import Accuracy, Outcome, Solution
from nesterov_optax.solve.core.problem import guarded
from nesterov_optax.solve.core.state import Correction, Probe, Run, Task
from nesterov_optax.solve.core.vector import Vector, each, where

_FORCING = 0.1  # of the gradient: the most that a correction leaves unsolved
_UNSOLVED = 0.25  # of the correction: the most that ‖r‖/λ adds to it, once λ is known
_MARGIN = 16  # how far below its target the last correction takes the residual
_SETTLED = 0.02  # the share of the free entries that may have changed in a stage
_LEAST_BUDGET = 64  # products, enough to finish a small system
_HIDDEN = 5e-3  # the probe's last residual, which is about the chance that it misses a direction
_RESCALE = 0.25  # of ‖u‖: the distance after which the scale is measured again


def _wants_probe(task: Task, run: Run) -> jax.Array:
    """Near the end, and in a solve that is stalling, whose diagnosis will need it."""
    near = ~(run.length > task.problem.eps**0.3 * run.size) | (run.residual == 0)
    if task.goal is not None:
        return task.goal.strict & ~run.probe.valid
    return ~run.probe.valid & (near | (run.idle > 1))


def measure(task: Task, run: Run) -> Run:
    pace = run.pace
    if run.model is not None:  # a probe of the working set does not hold for the whole
        run = run._replace(
            probe=run.probe._replace(valid=run.probe.valid & (pace.travelled < jnp.inf))
        )
    wanted = (pace.travelled > _RESCALE) | (_wants_probe(task, run) & (pace.travelled > 0))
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
    problem, scale, pace, d = task.problem, run.scale, run.pace, run.scale.d
    u, gradient = run.point.x / d, run.point.gradient * d
    size = (stopping.magnitudes(run.point.x, run.start) / scale.own).norm()
    t, z, precondition = direct.lead(run, rough)
    system = newton.system(
        problem,
        u if problem.operator is None else z,
        t,
        d,
        guarded(problem.hessian(run.point.x, d)),
    )
    enforced, target = system.equation(u, gradient)
    target = scale.unweighted(target)
    target_norm = target.norm()
    free = each(lambda x: x != 0, system.free(d.random(-1)))

    if rough is None:
        wanted, probing = _is_worthwhile(task, run, free), _wants_probe(task, run)
    else:
        wanted = probing = run.needs_krylov
    left = jnp.maximum(task.max_steps - run.steps, 0)
    random = scale.unweighted(system.free(scale.weighted(where(scale.uncurved, 0, d.random(-4)))))

    def solve(index: jax.Array, carry: tuple[Probe, Solution, jax.Array]) -> Any:
        """The probe, which is a check and not a step, and then the correction."""
        probe, _, spent = carry
        is_probe = index == 0
        accuracy = _accuracy(task, run._replace(probe=probe), size, target_norm)
        # A correction may cost as much as all before it.
        limit = jnp.where(wanted, jnp.minimum(left, run.steps) + _LEAST_BUDGET, 0)
        found = krylov.solve(
            lambda v: scale.unweighted(system.symmetric(scale.unweighted(v))),
            choose(is_probe, random, target),
            choose(is_probe, Accuracy(_HIDDEN, 0.0, 0.0), accuracy),
            jnp.where(is_probe, _probe_budget(task, run), jnp.minimum(limit, left)),
            (problem.eps, problem.hessian_eps),
            precondition,
        )
        return choose(is_probe, _probe(task, run, system, found), probe), found, spent + found.count

    zero = jnp.zeros_like(run.steps)
    nothing = Solution(u.filled(0), size, size, u.filled(0), size, zero, zero)
    probing &= wanted
    probe, found, spent = jax.lax.fori_loop(
        1 - probing.astype(jnp.int32), zero + 2, solve, (run.probe, nothing, zero)
    )
    # A correction that is less curved than the probe shows that the curvature has changed.
    outdated = probe.valid & ~probing & (found.least_curvature < probe.curvature / 4)
    probe = probe._replace(valid=probe.valid & ~outdated)
    probed = run._replace(probe=probe)
    correction, curvature, slides = _read(task, probed, system, found, enforced, target, size)
    correction = correction._replace(unscaled=(scale.uncurved & free).any())
    if task.goal is None:
        probe = probe._replace(response=system.hessian(probe.direction))

    if rough is None:
        never = correction.distance + jnp.inf
        rough = correction._replace(step=u.filled(0), length=0 * size, distance=never, gain=never)
    return run._replace(
        steps=run.steps + jnp.maximum(found.count - 1, 0),
        evaluations=run.evaluations + spent + jnp.where(wanted, 3, 0),
        idle=jnp.where(found.ended(Outcome.UNFINISHED) & (found.count > 0), 0, run.idle),
        probe=choose(wanted, probe, run.probe),
        pace=pace._replace(
            has_slid=pace.has_slid | (slides & wanted),
            free=free,
            target=target_norm,
            unsolved=found.residual,
            curvature=curvature,
        ),
    ), choose(wanted, correction, rough)


def _is_worthwhile(task: Task, run: Run, free: Vector) -> jax.Array:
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


def _probe_budget(task: Task, run: Run) -> jax.Array:
    """For a goal, it need only find an isolated eigenvalue."""
    if task.goal is None:
        return task.max_steps + _LEAST_BUDGET  # type: ignore[no-any-return]
    return jnp.maximum((task.max_steps - run.steps) // 12, _LEAST_BUDGET)  # type: ignore[no-any-return]


def _least_curvature(task: Task, run: Run) -> jax.Array:
    """λ: that of the probe or, if that is unknown or flat, the least along which it has moved."""
    probe = run.probe
    known = probe.valid & (probe.curvature > 0)
    least = jnp.where(known, probe.curvature, run.pace.curvature)
    if task.goal is not None:
        least = jnp.where(known & (probe.unit > 0), least, jnp.minimum(least, task.goal.curvature))
    return jnp.minimum(least, 1)


def _level(task: Task, run: Run, size: jax.Array, slope: jax.Array, noise: jax.Array) -> jax.Array:
    """The most slope that a flat direction may have. Its measured curvature is `noise`."""
    eps = task.problem.eps
    # The gradient sums terms of size √f. A constant in f is no such term, hence the limit.
    terms = jnp.minimum(jnp.sqrt(jnp.abs(run.point.value)), size / eps**0.25)
    rounding = eps * (terms + slope) + jnp.minimum(4 * jnp.abs(noise), eps) * size
    return 4 * rounding + krylov.flat_curvature(eps) ** 0.5 * terms  # type: ignore[no-any-return]


def _accuracy(task: Task, run: Run, size: jax.Array, slope: jax.Array) -> Accuracy:
    eps, pace, least = task.problem.eps, run.pace, _least_curvature(task, run)
    # Eisenstat and Walker's forcing term: solve as well as the last model predicted this gradient.
    error = jnp.nan_to_num(jnp.abs(slope - pace.unsolved) / pace.target, nan=_FORCING)
    forcing = jnp.clip(error, eps**0.5, _FORCING) * slope
    if task.goal is not None:
        enough = jnp.sqrt(stopping.negligible(task, run, size) * least) / 2
        return Accuracy(jnp.maximum(enough, 8 * eps * slope), forcing, jnp.full_like(size, 1 / eps))
    enough = least * jnp.maximum(stopping.target(task) / _MARGIN, eps) * size
    singular = run.probe.valid & (run.probe.curvature == 0)
    enough = jnp.maximum(enough, jnp.where(singular, _level(task, run, size, slope, 0 * size), 0))
    enough = jnp.where(run.probe.valid, enough, jnp.minimum(enough, _FORCING * slope))
    return Accuracy(jnp.maximum(enough, 8 * eps * slope), forcing, _UNSOLVED * least)


def _probe(task: Task, run: Run, system: newton.System, found: Solution) -> Probe:
    curved = found.ended(Outcome.SOLVED, Outcome.UNFINISHED)
    w: Vector = choose(curved, found.solution, found.direction)
    unit = ratio(1.0, w.norm(), 0.0)
    # On a curved valley of minimizers, rounding leaves a curvature of either sign.
    negative = found.curvature < -(task.problem.hessian_eps**0.5)
    solved = found.ended(Outcome.SOLVED)
    return Probe(
        direction=system.free(run.scale.unweighted(w * unit)),
        response=run.probe.response,
        unit=jnp.where(solved, unit, 0),
        curvature=jnp.where(curved, found.least_curvature, jnp.where(negative, found.curvature, 0)),
        valid=~found.ended(Outcome.BROKEN) & (solved | ~curved | (task.goal is not None)),
    )


def _read(
    task: Task,
    run: Run,
    system: newton.System,
    found: Solution,
    enforced: Vector,
    target: Vector,
    size: jax.Array,
) -> tuple[Correction, jax.Array, jax.Array]:
    """The correction, and the least curvature that corrections have met."""
    scale, probe, reach = run.scale, run.probe, scaling.extent(size, run.point.value)
    flat = found.ended(Outcome.FLAT, Outcome.NEGATIVE)
    # A direction without curvature is solved only if its slope is within rounding error.
    level = flat & (found.residual <= _level(task, run, size, target.norm(), found.curvature))
    # Otherwise the step goes on along that direction, at most as far as the point is large.
    onward = jnp.minimum(found.residual / jnp.abs(found.curvature), reach) / found.direction.norm()
    w = found.solution + choose(flat & ~level, found.direction * onward, target.filled(0))
    step = enforced + system.free(scale.unweighted(w))
    slope = -(target @ w)
    if task.problem.operator is not None:
        slope += (run.point.gradient * scale.d + system.subgradient) @ enforced

    # Beside a flat direction, a long step that gains nothing only follows the gradient's rounding.
    is_futile = probe.valid & (probe.curvature == 0) & (scale.weighted(step).norm() > size / 10)
    is_futile &= jnp.abs(slope) <= stopping.value_noise(run.point.value, None, size)
    step, level = choose(is_futile, step.filled(0), step), level | is_futile

    # From a saddle, it goes down the probe's direction.
    saddle = probe.valid & (probe.curvature < 0)
    side = jnp.where(scale.weighted(probe.direction) @ target < 0, -reach, reach)
    step = choose(saddle, probe.direction * side, step)
    slope = jnp.where(saddle, probe.curvature * reach * reach, -jnp.abs(slope))

    # A level line of a non-convex f may lead to a saddle, as where two terms of a sum have merged.
    # Its point of least norm, at which they would share their weight, is tried once.
    offset = scale.weighted(probe.direction) @ (run.point.x / scale.own)
    slides = probe.valid & (probe.curvature == 0) & run.concave & ~run.pace.has_slid
    slides &= (scale.weighted(step).norm() <= size * task.problem.eps**0.5) & (task.goal is None)
    step = choose(slides, probe.direction * -offset, step)
    slope = jnp.where(slides, -100 * stopping.noise_at(run, size), slope)
    saddle |= slides

    along = jnp.minimum(run.pace.curvature, found.least_curvature)
    least = jnp.minimum(_least_curvature(task, run), found.least_curvature)
    length, unseen = scale.weighted(step).norm(), found.residual / least
    known = (found.ended(Outcome.SOLVED) | level) & ~saddle
    is_bounded = known & probe.valid
    subgradient = system.subgradient
    if not task.problem.is_polyhedral:  # along a curved face, it turns with the step
        subgradient = -(run.point.gradient * scale.d + system.hessian(step))
    gain = jnp.where(flat, 0, found.residual * unseen) - slope
    return (
        Correction(
            end=task.problem.prox(run.point.x / scale.d + step + subgradient, 1.0, scale.d),
            step=step,
            subgradient=subgradient,
            slope=slope,
            curvature=jnp.where(saddle | found.ended(Outcome.NEGATIVE) & ~level, slope, -slope),
            size=size,
            length=jnp.where(found.ended(Outcome.BROKEN), 0, length),
            distance=jnp.where(is_bounded, length + jnp.where(level, 0, unseen), jnp.inf),
            gain=jnp.where((known | flat) & ~saddle, gain, jnp.inf),
            unscaled=saddle,
        ),
        along,
        slides,
    )
