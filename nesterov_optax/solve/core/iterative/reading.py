"""What a solution of Newton's system says: a step, or a flat direction, or a saddle."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax._core.vectors import choose, ratio
from nesterov_optax.solve.core import newton, scaling, stopping
from nesterov_optax.solve.core.iterative import accuracy
from nesterov_optax.solve.core.krylov import Outcome, Solution
from nesterov_optax.solve.core.state import Correction, Probe, Run, Task
from nesterov_optax.solve.core.vector import Vector


class Equation(NamedTuple):
    """Newton's system at the point, as `newton.py` has it."""

    system: newton.System
    enforced: Vector  # e
    target: Vector  # the right-hand side, in each entry's own scale
    free: Vector  # whether each entry is
    size: jax.Array  # ‖u‖


def probe(task: Task, run: Run, system: newton.System, found: Solution) -> Probe:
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


def correction(
    task: Task, run: Run, equation: Equation, found: Solution
) -> tuple[Correction, jax.Array]:
    """Also says whether it slides along a level line."""
    system, size, d, probe = equation.system, equation.size, run.scale.d, run.probe
    step, slope, is_level = _step(task, run, equation, found)
    step, slope, is_saddle, slides = _escape(task, run, equation, step, slope)
    escapes, flat = is_saddle | slides, found.ended(Outcome.FLAT, Outcome.NEGATIVE)

    least = jnp.minimum(accuracy.least_curvature(task, run), found.least_curvature)
    length, unseen = run.scale.weighted(step).norm(), found.residual / least
    is_solved = (found.ended(Outcome.SOLVED) | is_level) & ~escapes
    is_concave = escapes | (found.ended(Outcome.NEGATIVE) & ~is_level)
    gain = jnp.where(flat, 0, found.residual * unseen) - slope
    subgradient = system.subgradient
    if not task.problem.is_polyhedral:  # along a curved face, it turns with the step
        subgradient = -(run.point.gradient * d + system.hessian(step))
    distance = length + jnp.where(is_level, 0, unseen)
    return Correction(
        end=task.problem.prox(run.point.x / d + step + subgradient, 1.0, d),
        step=step,
        subgradient=subgradient,
        slope=slope,
        curvature=jnp.where(is_concave, slope, -slope),
        size=size,
        length=jnp.where(found.ended(Outcome.BROKEN), 0, length),
        distance=jnp.where(is_solved & probe.valid, distance, jnp.inf),
        gain=jnp.where((is_solved | flat) & ~escapes, gain, jnp.inf),
        uncurved=(run.scale.uncurved & equation.free).any(),
    ), slides


def _step(
    task: Task, run: Run, equation: Equation, found: Solution
) -> tuple[Vector, jax.Array, jax.Array]:
    """Δ, its slope, and whether what is left unsolved is level."""
    (system, enforced, target, _, size), scale, probe = equation, run.scale, run.probe
    flat, reach = found.ended(Outcome.FLAT, Outcome.NEGATIVE), scaling.extent(size, run.point.value)
    # A direction without curvature is solved only if its slope is within rounding error.
    rounding = accuracy.level(task, run, size, target.norm(), found.curvature)
    is_level = flat & (found.residual <= rounding)
    # Otherwise the step goes on along that direction, at most as far as the point is large.
    onward = jnp.minimum(found.residual / jnp.abs(found.curvature), reach) / found.direction.norm()
    w = found.solution + choose(flat & ~is_level, found.direction * onward, target.filled(0))
    step, slope = enforced + system.free(scale.unweighted(w)), -(target @ w)
    if task.problem.operator is not None:
        slope += (run.point.gradient * scale.d + system.subgradient) @ enforced

    # Beside a flat direction, a long step that gains nothing only follows the gradient's rounding.
    is_futile = probe.valid & (probe.curvature == 0) & (scale.weighted(step).norm() > size / 10)
    is_futile &= jnp.abs(slope) <= stopping.value_noise(run.point.value, None, size)
    return choose(is_futile, step.filled(0), step), -jnp.abs(slope), is_level | is_futile


def _escape(
    task: Task, run: Run, equation: Equation, step: Vector, slope: jax.Array
) -> tuple[Vector, jax.Array, jax.Array, jax.Array]:
    """The step and its slope, after two cases in which it follows the probe. Also those cases."""
    scale, probe, size = run.scale, run.probe, equation.size
    heading, reach = scale.weighted(probe.direction), scaling.extent(size, run.point.value)
    is_saddle = probe.valid & (probe.curvature < 0)
    downhill = jnp.where(heading @ equation.target < 0, -reach, reach)
    step = choose(is_saddle, probe.direction * downhill, step)
    slope = jnp.where(is_saddle, probe.curvature * reach * reach, slope)

    # A level line of a non-convex f may lead to a saddle, as where two terms of a sum have merged.
    # Its point of least norm, at which they would share their weight, is tried once.
    slides = probe.valid & (probe.curvature == 0) & run.concave & ~run.pace.has_slid
    slides &= (scale.weighted(step).norm() <= size * task.problem.eps**0.5) & (task.goal is None)
    step = choose(slides, probe.direction * -(heading @ (run.point.x / scale.own)), step)
    slope = jnp.where(slides, -100 * stopping.noise_at(run, size), slope)
    return step, slope, is_saddle, slides
