"""Tries Newton's correction: whole if it is damped, and otherwise by a search along its arc."""

from typing import Any

import jax
import jax.numpy as jnp

from nesterov_optax._core.vectors import choose, dots
from nesterov_optax.solve.core import stopping
from nesterov_optax.solve.core.line_search import Found, Line, line_search
from nesterov_optax.solve.core.problem import Point
from nesterov_optax.solve.core.state import Correction, Run, Task, Trial
from nesterov_optax.solve.core.vector import Vector

# Of the gain that its model promised: a damped step that loses less is good, and one that loses
# more is rejected. Where f is not convex only a good one is taken, so as not to jump a ridge.
LITTLE_LOST, MOST_LOST = 0.25, 0.75
_TRIES = 30  # enough for bisection to find a kink that is 10⁻⁹ of the step wide
_TANGENT_SLACK = 0.01  # of the tangent's fall: more than rounding adds to it


def attempt(task: Task, run: Run, correction: Correction, closing: jax.Array) -> Trial:
    """Tries the correction or, if it is `closing`, the point at which the check is made."""
    has_goal, noise = task.goal is not None, stopping.noise_at(run, correction.size)
    checking = closing & (not has_goal)
    # A damped step is taken or left, because a search would jump onto a curve fit's plateaus.
    is_searched = _is_iterative(task, run) | has_goal
    tries: Any = 1
    if _has_search(task):
        tries = jnp.where(~checking & is_searched, _TRIES, 1)
        tries = jnp.where(checking | (correction.length > 0), tries, 0)
    found = line_search(
        _line(task, run, correction, checking, noise),
        correction.slope,
        run.point,
        tries,
        exact=task.algebra.capacity > 0 or has_goal,
        negligible=stopping.ROUNDING * task.problem.eps * jnp.abs(run.point.value),
    )
    lost, is_clear = _lost_gain(run, correction, found, noise)
    accepted = (found.length > 0) & ~checking & (closing | (run.steps < task.max_steps))
    accepted &= is_searched | ~(is_clear & (lost > jnp.where(run.concave, LITTLE_LOST, MOST_LOST)))
    return Trial(found.result, found.length, lost, accepted, found.tries)


def _has_search(task: Task) -> bool:
    return task.algebra.krylov or task.goal is not None


def _is_iterative(task: Task, run: Run) -> Any:
    """Whether conjugate gradients gave the correction, so that it may cross kinks of h."""
    return run.needs_krylov if task.algebra.capacity else True


def _line(
    task: Task, run: Run, correction: Correction, checking: jax.Array, noise: jax.Array
) -> Line:
    problem, point, d = task.problem, run.point, run.scale.d
    u, gradient, near = point.x / d, point.gradient * d, stopping.is_near(run, correction)
    step, bias, bends = correction.step, correction.subgradient, _is_iterative(task, run)
    checked = u + run.probe.direction * stopping.check_length(run, correction)

    def arc(length: jax.Array) -> tuple[Vector, Vector]:
        """Through the prox, which keeps zeros and bounds exact. Also h's subgradient there."""
        t = jnp.where(bends, length, 0)
        z = u + (step * length + bias * t)
        moved = problem.prox(z, t, d)
        return moved, choose(bends, (z - moved) / length, bias)

    def line(length: jax.Array) -> tuple[jax.Array, jax.Array, Point]:
        moved, heading, turn = correction.end, step, bias.filled(0)
        if _has_search(task):
            (bent, subgradient), (heading, _) = jax.jvp(arc, (length,), (jnp.ones_like(length),))
            is_end = (length == 1) & ~jnp.asarray(bends)
            moved, heading = choose(is_end, (moved, step), (bent, heading))
            turn = subgradient - bias
        moved = choose(checking, checked, moved)
        there = problem.evaluate(moved * d)
        slope = (there.gradient * d) @ heading
        if problem.operator is not None:
            # As a change of the first slope, which is known more exactly than its large terms are.
            slope = correction.slope if problem.is_polyhedral else (gradient + bias) @ step
            slope += (there.gradient * d - gradient + turn) @ heading
            slope += (gradient + bias) @ (heading - step) if _has_search(task) else 0
        crossed = is_below_tangent(run, there.smooth, gradient @ (moved - u), noise)
        rise = (there.value - point.value) / noise
        rise = jnp.where(crossed & ~(correction.curvature < 0), jnp.inf, rise)
        if task.goal is not None:
            return rise, slope, there
        # Terms that cancel may leave the values noisier than they look. The slope bounds a rise.
        is_harmless = near & (there.value < jnp.inf) & ((rise <= 1) | (slope <= noise))
        return jnp.where(is_harmless, 0, rise), jnp.where(is_harmless, 0, slope), there

    return line


def _lost_gain(
    run: Run, correction: Correction, found: Found, noise: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The model's error over its gain, and whether values show it. Otherwise slopes give it."""
    point, there, d = run.point, found.result, run.scale.d
    chord, curved = (there.x - point.x) / d, found.length**2 * correction.curvature
    gain = -(found.length * correction.slope + curved / 2)
    first, last = dots((point.gradient * d, chord), (there.gradient * d, chord))
    is_clear = gain > 100 * noise
    above_tangent = jnp.where(is_clear, there.smooth - point.smooth - first, (last - first) / 2)
    return (above_tangent - curved / 2) / gain, is_clear


def is_below_tangent(run: Run, smooth: jax.Array, tangent: jax.Array, noise: Any) -> jax.Array:
    """Whether f has fallen below its tangent at the point, although it has shown no concavity.

    A step has then crossed a pole or a ridge, as one does that makes a scale parameter negative.
    """
    slack = _TANGENT_SLACK * jnp.abs(tangent) + noise
    return ~run.concave & (smooth - run.point.smooth < tangent - slack)  # type: ignore[no-any-return]
