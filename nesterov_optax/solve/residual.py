"""How far a point is from a solution, measured without trusting the method that found it.

The residual is the gradient mapping's norm over the curvature along it, relative to ‖x‖. Both come
from a short probe down the proximal gradient. The probe's midpoint shows how much of the gradient
is rounding noise, which no method can remove.

That probe sees only the stiffest direction. So a point that passes must also pass entry by entry,
which does not depend on how the features are scaled.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.trees import Tree, precision
from nesterov_optax._core.vectors import combine, norm, ratio, safe_range
proximal = lambda prox, x, t: x if prox is None else prox.apply(x, t)  # noqa
from nesterov_optax.prox import Prox
from nesterov_optax.solve import entrywise
from nesterov_optax.solve.objective import ValueAndGradient

_SOLUTION_AT_ZERO = 1e-10  # of the start's norm: below this, ‖x‖ is no longer the yardstick
_LINEAR = 0.1  # the largest second difference, relative to the first, that is put down to noise
_WIDENING = 100.0
_STEP_SEARCHES = 8
_FLATTENED = 0.1  # the slope at a solution, relative to the mean slope on the way there


class Reading(NamedTuple):
    value: jax.Array  # f + h, or infinity where it or the gradient is not finite
    slope: jax.Array  # the gradient mapping's norm
    residual: jax.Array


class Origin(NamedTuple):
    """The start of the solve. Its value and slope are NaN until it has been measured."""

    size: jax.Array
    value: jax.Array
    slope: jax.Array


class _Probe(NamedTuple):
    aim: jax.Array  # the length that was asked for
    length: jax.Array
    step: jax.Array  # the proximal step that gave it
    change: jax.Array  # of the gradient, from end to end
    bend: jax.Array  # the gradient's second difference
    rounding: jax.Array  # the precision of the gradient in the entries that moved
    bends: Tree  # the second difference itself

    @property
    def is_linear(self) -> jax.Array:
        return jnp.less(self.bend, _LINEAR * self.change)

    @property
    def is_confined(self) -> jax.Array:
        """Whether h allows no longer move, however large the step."""
        return jnp.less(self.length, self.aim / 4)


def measure(
    evaluate: ValueAndGradient, prox: Prox | None, x: Tree, origin: Origin, tol: Any
) -> tuple[Reading, jax.Array]:
    """Returns the reading at `x`, and its evaluations: 3 as a rule, and 3 more within `tol`."""
    eps, size = precision(x), norm(x)
    value, gradient = evaluate(x)
    value = value.astype(size.dtype) + (0 if prox is None else prox.value(x))
    finite = jnp.isfinite(value) & jnp.isfinite(norm(gradient))
    scale = jnp.maximum(size, _SOLUTION_AT_ZERO * origin.size)

    def move(step: jax.Array) -> Tree:
        return optax.tree.sub(proximal(prox, combine((1, x), (-step, gradient)), step), x)

    take_probe = functools.partial(_probe, evaluate, move, x, gradient)
    first, last, probes = _widening_probes(take_probe, x, scale, finite & (scale > 0))
    slope = first.length / first.step

    # Where no probe is linear, there is a kink or a degenerate minimum such as that of x⁴.
    probe = optax.tree.where(last.is_linear, last, first)
    reach = ratio(probe.length, probe.change, jnp.inf)  # 1/L along the gradient
    reach = jnp.where(jnp.isfinite(probe.change), reach, probe.step)
    noise = probe.rounding + jnp.where(probe.is_linear & (scale > 0), probe.bend, 0)
    distance = jnp.where(first.is_confined, 0, slope * reach)
    beyond_noise = jnp.where(first.is_confined | (slope <= noise), 0, (slope - noise) * reach)
    # Where h bends the probe's path, its slope understates the distance that a real step goes.
    step = jnp.where(probe.is_linear, jnp.minimum(reach, probe.step), probe.step)
    stride = jnp.where(probe.is_linear | first.is_confined, norm(move(step)), 0)
    stride_noise = 4 * eps * scale + jnp.where(probe.is_linear, step * noise, 0)
    distance = jnp.maximum(distance, stride)
    beyond_noise = jnp.maximum(beyond_noise, stride - stride_noise)
    residual = jnp.minimum(
        ratio(distance, scale, jnp.inf), eps + ratio(beyond_noise, scale, jnp.inf)
    )
    # Only at a kink does the slope stay as steep as it is further off.
    steepness = slope / jnp.fmax(origin.slope, jnp.nan_to_num(last.change, posinf=0))
    smooth = last.is_linear | first.is_confined | (slope <= noise)
    residual = jnp.where(smooth, residual, jnp.maximum(residual, steepness))
    residual = jnp.where(first.length == 0, 0, residual)

    # Down an endless slope, ‖x‖ grows until any step looks small beside it.
    drop = jnp.maximum(origin.value - value, 0) + 4 * eps * jnp.abs(value)
    flatness = ratio(slope * size, drop, jnp.inf)
    runaway = (size > 2 * origin.size) & (flatness > _FLATTENED) & (slope > 0)
    residual = jnp.where(runaway & ~first.is_confined, jnp.maximum(residual, flatness), residual)

    def worst_entry() -> jax.Array:
        bends = jax.tree.map(lambda bend: jnp.where(probe.is_linear, bend, 0), probe.bends)
        return entrywise.residual(
            evaluate, prox, x, gradient, first.step, scale, bends, probe.rounding
        )

    promising = finite & (residual <= tol) & (first.length > 0)
    residual = jnp.maximum(residual, jax.lax.cond(promising, worst_entry, lambda: 0 * scale))

    reading = Reading(value, slope, residual)
    usable = jax.tree.map(lambda x: jnp.where(finite & ~jnp.isnan(x), x, jnp.inf), reading)
    return usable, 1 + 2 * probes + jnp.where(promising, entrywise.EVALUATIONS, 0)


def _widening_probes(
    take_probe: Callable[[jax.Array], _Probe], x: Tree, scale: jax.Array, may_widen: jax.Array
) -> tuple[_Probe, _Probe, jax.Array]:
    """Probes ever further until the gradient's change stands clear of its noise."""
    eps = precision(x)
    shortest = eps ** (2 / 3) * jnp.where(scale > 0, scale, 1)
    longest = 30 * eps**0.5 * jnp.maximum(scale, 1)

    def unclear(carry: tuple[_Probe, _Probe, jax.Array]) -> jax.Array:
        _, last, count = carry
        settled = last.is_linear | last.is_confined | ~jnp.isfinite(last.change)
        return jnp.logical_or(count == 0, may_widen & ~settled & (_WIDENING * last.aim <= longest))

    def widen(carry: tuple[_Probe, _Probe, jax.Array]) -> tuple[_Probe, _Probe, jax.Array]:
        first, last, count = carry
        last = take_probe(jnp.where(count == 0, shortest, _WIDENING * last.aim))
        return optax.tree.where(count == 0, last, first), last, count + 1

    blank = _Probe._make([*[jnp.zeros_like(scale)] * 6, optax.tree.zeros_like(x)])
    return jax.lax.while_loop(unclear, widen, (blank, blank, jnp.zeros((), jnp.int32)))


def _probe(
    evaluate: ValueAndGradient,
    move: Callable[[jax.Array], Tree],
    x: Tree,
    gradient: Tree,
    aim: jax.Array,
) -> _Probe:
    step = _step_for(move, aim, gradient)
    offset = move(step)

    def gradient_at(fraction: jax.Array) -> Tree:
        value, found = evaluate(combine((1, x), (fraction, offset)))
        return combine(
            (jnp.where(jnp.isfinite(value), 1.0, jnp.nan), optax.tree.sub(found, gradient))
        )

    changes = jax.lax.map(gradient_at, jnp.array([0.5, 1], aim.dtype))
    middle, end = (jax.tree.map(operator.itemgetter(index), changes) for index in (0, 1))
    free = jax.tree.map(lambda g, u: jnp.where(u == 0, 0, g), gradient, offset)
    bends = combine((1, end), (-2, middle))
    rounding = 2 * precision(x) * norm(free)
    return _Probe(aim, norm(offset), step, norm(end), norm(bends), rounding, bends)


def _step_for(move: Callable[[jax.Array], Tree], aim: jax.Array, gradient: Tree) -> jax.Array:
    """A step whose move is about `aim` long, or a huge one if h allows no such move."""
    low, high = safe_range(gradient)
    unhindered = jnp.clip(ratio(aim, norm(gradient), 1.0), low, high)
    high_step = jnp.minimum(unhindered / precision(gradient) ** 2, high)
    high_step = jnp.where(norm(gradient) > 0, high_step, high**0.5)

    def adjust(carry: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        step, _, count = carry
        shortfall = ratio(aim, norm(move(step)), precision(gradient) ** -0.5)
        done = ((shortfall > 0.5) & (shortfall < 2)) | ((shortfall > 1) & (step >= high_step))
        # Overshooting a little crosses a slowly saturating stretch in few turns.
        bolder = jnp.where(shortfall > 1, shortfall * 1.5 ** (count * count), shortfall)
        return jnp.where(done, step, jnp.clip(step * bolder, low, high_step)), done, count + 1

    start = (unhindered, jnp.zeros((), bool), jnp.zeros((), aim.dtype))
    return jax.lax.while_loop(lambda c: ~c[1] & (c[2] < _STEP_SEARCHES), adjust, start)[0]
