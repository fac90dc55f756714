"""The line search, and the line along Newton's correction."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax._core.trees import epsilon
from nesterov_optax._core.vectors import choose, dots
from nesterov_optax.solve.core import stopping
from nesterov_optax.solve.core.problem import Point
from nesterov_optax.solve.core.state import Correction, Run, Task
from nesterov_optax.solve.core.vector import Vector

TRIES = 30  # enough for bisection to find a kink that is 10⁻⁹ of the step wide
MOST_LOST = 0.75  # of the gain that its model promised: a damped step that loses more is rejected
_LEVEL = 0.1  # of the first slope: a point with less ends the search (Wolfe's condition)
_LONGEST = 64  # Newton steps: enough to take an exponential tail below rounding
_TANGENT_SLACK = 0.01  # of the tangent's fall: more than rounding adds to it


class End(NamedTuple):
    """A point of the line."""

    length: jax.Array
    slope: jax.Array


class Found(NamedTuple):
    length: jax.Array  # of the best step, or 0 if none will do
    rise: jax.Array
    result: Any  # of that step or, lacking one, of the last that was tried
    tries: jax.Array


# From a length to the rise of the value in units of its rounding, the slope, and anything else.
Line = Callable[[jax.Array], tuple[Any, jax.Array, Any]]


def line_search(
    line: Line, slope: jax.Array, like: Any, tries: Any, exact: Any = True, negligible: Any = 0.0
) -> Found:
    """Brackets the root of the slope, from a length of 1. Values only rule points out.

    Slopes stay accurate where values differ by rounding alone, as in Hager and Zhang's search.
    Unless it is `exact`, it ends within a factor of 2.
    """
    zero, level = jnp.zeros_like(slope), -_LEVEL * slope
    width = jnp.where(exact, epsilon(slope.dtype) ** 0.5, 1)

    def narrow(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        best, low, high, length, _ = carry
        rise, slope, result = line(length)
        here, sound = End(length, slope), rise <= best.rise + 1
        falling = sound & (slope < 0)
        accepted = sound & ((slope <= level) | (rise < best.rise - 1))
        beyond, low, high = high, choose(falling, here, low), choose(falling, high, here)
        # A slope that only fades is followed until it has a `negligible` fall left.
        onward = falling & (high.length == jnp.inf)
        fading = onward & (length > 1)
        done = accepted & (jnp.abs(slope) <= level) & ~fading
        done |= onward & ((-slope * length <= negligible) | (length >= _LONGEST))
        done |= (accepted | (best.length > 0)) & (high.length - low.length <= width * length)
        best = Found(
            jnp.where(accepted, length, best.length),
            jnp.where(accepted, rise, best.rise),
            choose(accepted | (best.length == 0), result, best.result),
            best.tries + 1,
        )
        return (
            best,
            low,
            high,
            jnp.where(onward, 2 * length, _between(low, high, beyond, falling)),
            done,
        )

    nothing = Found(zero, zero, like, jnp.zeros((), jnp.int32))
    first = nothing, End(zero, slope), End(zero + jnp.inf, zero), zero + 1, jnp.zeros((), bool)
    if isinstance(tries, int) and tries == 1:
        return narrow(first)[0]  # type: ignore[no-any-return]
    return jax.lax.while_loop(lambda c: ~c[-1] & (c[0].tries < tries), narrow, first)[0]


def _between(low: End, high: End, beyond: End, was_short: jax.Array) -> jax.Array:
    """By a secant. After a kink the slope is a steep ramp, whose foot two points on it give."""
    span = high.length - low.length
    ramp = 1 - high.slope / (beyond.slope - high.slope) * ((beyond.length - high.length) / span)
    least = jnp.where(was_short, 0.5, 0.1)  # or a steep far end would hold the secant back
    secant = jnp.clip(jnp.nan_to_num(low.slope / (low.slope - high.slope)), least, 0.9)
    on_ramp = (high.slope > 0) & (ramp > 0) & (ramp < 1)
    share = jnp.where(on_ramp, jnp.minimum(ramp, 0.5), jnp.where(high.slope > 0, secant, 0.3))
    return low.length + span * share


class Trial(NamedTuple):
    point: Point
    share: jax.Array  # of the correction
    lost: (
        jax.Array
    )  # the share of the gain that the quadratic model promised, and that did not come
    accepted: jax.Array
    evaluations: jax.Array


def along(task: Task, run: Run, correction: Correction, closing: jax.Array) -> Trial:
    """Tries the correction or, if it is `closing`, the point at which the check is made."""
    problem, point, d, algebra = task.problem, run.point, run.scale.d, task.algebra
    u, gradient, noise = point.x / d, point.gradient * d, stopping.noise_at(run, correction.size)
    step, bias, near = correction.step, correction.subgradient, stopping.is_near(correction)
    checking = closing & (task.goal is None)
    checked = u + run.probe.direction * stopping.check_length(run, correction)
    # A damped step is taken or left, because a search would jump onto a curve fit's plateaus.
    searches = algebra.krylov or task.goal is not None
    bends = run.needs_krylov if algebra.capacity else True

    def arc(length: jax.Array) -> tuple[Vector, Vector]:
        """Through the prox, which keeps zeros and bounds exact. Also h's subgradient there."""
        t = jnp.where(bends, length, 0)
        z = u + (step * length + bias * t)
        moved = problem.prox(z, t, d)
        return moved, choose(bends, (z - moved) / length, bias)

    def line(length: jax.Array) -> tuple[jax.Array, jax.Array, Point]:
        moved, heading, turn = correction.end, step, bias.filled(0)
        if searches:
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
            slope += (gradient + bias) @ (heading - step) if searches else 0
        crossed = is_below_tangent(run, there.smooth, gradient @ (moved - u), noise)
        rise = (there.value - point.value) / noise
        rise = jnp.where(crossed & ~(correction.curvature < 0), jnp.inf, rise)
        return rise, jnp.where(near & (rise <= 1) & (task.goal is None), 0, slope), there

    tries: Any = 1
    if searches:
        tries = jnp.where(~checking & (bends | (task.goal is not None)), TRIES, 1)
        tries = jnp.where(checking | (correction.length > 0), tries, 0)
    exact = algebra.capacity > 0 or task.goal is not None
    found = line_search(
        line,
        correction.slope,
        point,
        tries,
        exact,
        stopping.ROUNDING * problem.eps * jnp.abs(point.value),
    )
    accepted = (found.length > 0) & ~checking & (closing | (run.steps < task.max_steps))
    there, share = found.result, found.length

    # Slopes give the model's error where values cannot.
    chord, curved = (there.x - point.x) / d, share * share * correction.curvature
    gain = -(share * correction.slope + curved / 2)
    first, last = dots((gradient, chord), (there.gradient * d, chord))
    is_clear = gain > 100 * noise
    lost = (
        jnp.where(is_clear, there.smooth - point.smooth - first, (last - first) / 2) - curved / 2
    ) / gain
    accepted &= ~(is_clear & (lost > MOST_LOST)) | bends | (task.goal is not None)
    return Trial(there, share, lost, accepted, found.tries)


def is_below_tangent(run: Run, smooth: jax.Array, tangent: jax.Array, noise: Any) -> jax.Array:
    """Whether f has fallen below its tangent at the point, although it has shown no concavity.

    A step has then crossed a pole or a ridge, as one does that makes a scale parameter negative.
    """
    slack = _TANGENT_SLACK * jnp.abs(tangent) + noise
    return ~run.concave & (smooth - run.point.smooth < tangent - slack)  # type: ignore[no-any-return]
