"""What `auto_fista` learns from its last move, and whether it keeps that move."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.trees import Scalar, Tree, epsilon
from nesterov_optax._core.vectors import combine, dots, first_that_holds, ratio, root
from nesterov_optax.convex._auto_state import AutoFistaState

# The reach τ says where the minimum lies along the last move, in lengths of that move.
_TOO_LONG = 1e-3  # below this, the secant spans too much to be trusted
_AIM = 0.7  # a slight overshoot: interpolating damps the anchor's error, extrapolating may not
TOO_SHORT = 10.0  # above this, sliding would extrapolate too far
_DESCENDS = 2.0  # from this up, convexity proves that a plain step lowered the objective
_RETRIES = 3  # of one direction at other lengths, each within a factor of 100 of the last


class Secant(NamedTuple):
    """What the new gradient shows about the last move. Products are in units of its length."""

    move: Tree  # d
    change: Tree  # Δg
    moved: jax.Array
    surprising: jax.Array  # whether s‖Δg‖ > ‖d‖
    slope: jax.Array  # ⟨g, d⟩, in the units of f
    curvature: jax.Array  # s⟨d, Δg⟩
    reach: jax.Array  # τ
    residual: jax.Array  # a bound on the norm of a subgradient of f + h at y


def secant_of(gradient: Tree, y: Tree, state: AutoFistaState) -> Secant:
    s, unit = state.step_size, state.move_length
    move = optax.tree.sub(y, state.anchor)
    change = optax.tree.sub(gradient, state.anchor_gradient)
    direction, bend = combine((1 / unit, move)), combine((s / unit, change))
    mismatch = optax.tree.sub(bend, direction)
    squared, curvature, unexplained, slope = dots(
        (direction, direction), (direction, bend), (mismatch, mismatch), (gradient, move)
    )
    return Secant(
        move,
        change,
        moved=squared > 0,
        surprising=unexplained + 2 * curvature > 2 * squared,
        slope=slope,
        curvature=curvature,
        reach=ratio(state.move_descent, curvature, jnp.inf),
        residual=ratio((root(unexplained) + state.move_inertia) * unit, s, jnp.inf),
    )


class Fit(NamedTuple):
    """The parabola along the move that has the value and slope of f at y."""

    value: jax.Array
    slope: jax.Array
    curvature: jax.Array
    penalty_rise: jax.Array  # a bound on what the move added to h
    misfit: jax.Array  # whether it misses the anchor's value by much more than the move gains
    too_high: jax.Array  # whether f + h, even after the slide, is above where the method started

    def value_at(self, moves_past_y: Scalar) -> jax.Array:
        return self.value + moves_past_y * (self.slope + moves_past_y * self.curvature / 2)


def fit_values(
    state: AutoFistaState,
    secant: Secant,
    value: Any,
    finite: jax.Array,
    size: jax.Array,
) -> Fit:
    """A saturating gradient, such as the logistic loss's, hides an overshoot from the secant."""
    zero, no, unit = jnp.zeros_like(size), jnp.zeros((), bool), state.move_length
    if value is None:
        return Fit(zero, zero, zero, zero, no, no)
    to_values = unit * ratio(unit, state.step_size, 0.0)
    value = jnp.where(finite, jnp.asarray(value).astype(size.dtype), 0)
    slope, curvature = secant.slope, secant.curvature * to_values
    descent = state.move_descent * to_values
    penalty_rise = jnp.where(state.probing & secant.moved, curvature - slope - descent, 0)
    fit = Fit(value, slope, curvature, penalty_rise, no, no)

    # Over a short move f is as good as quadratic, and values differ by little but rounding.
    judged = finite & state.probing & (state.safeguard.safe_steps == 0) & (unit > 1e-3 * size)
    rounding = 100 * epsilon(size.dtype) * jnp.maximum(jnp.abs(state.ceiling), jnp.abs(value))
    miss, gain = (
        jnp.abs(fit.value_at(-1) - state.anchor_value),
        descent * jnp.minimum(secant.reach, 1),
    )
    # The best that the move offers: an overshoot may be high, as long as the slide undoes it.
    best = jnp.minimum(secant.reach, 1)
    lowest = fit.value_at(best - 1) + best * penalty_rise
    return fit._replace(
        misfit=judged & (miss > 3 * gain + rounding),
        too_high=judged & (lowest > state.ceiling + rounding),
    )


class Verdict(NamedTuple):
    accepted: jax.Array  # y becomes the anchor, or slides to it
    retried: jax.Array  # the same move is made again, at a better length
    growth: jax.Array  # the factor on the step size


def judge(
    state: AutoFistaState, secant: Secant, finite: jax.Array, fit: Fit, ample: jax.Array
) -> Verdict:
    """`ample` says that the step is already so large that not moving means being at a solution."""
    reach, measured, safe = secant.reach, state.anchor_is_measured, state.safeguard.safe_steps > 0
    too_long = ~(reach >= jnp.where(safe, _DESCENDS, _TOO_LONG)) | fit.too_high
    too_short = reach > TOO_SHORT
    # Starting afresh would lose the conjugate direction, which a gap in the spectrum makes dear.
    may_retry = finite & ~safe & jnp.isfinite(reach) & (state.retries < _RETRIES)
    retried = state.probing & may_retry & (too_long | (too_short & ~measured))
    too_long |= fit.misfit & (reach < 0.5)  # by the secant, y is then higher than the anchor
    accepted = finite & ~retried & ~(state.probing & too_long)

    aim = jnp.where(safe, 2 * _DESCENDS, _AIM)
    ideal = jnp.clip(jnp.nan_to_num(reach), 0, 1e3) / aim
    ideal = jnp.where(fit.too_high, jnp.minimum(ideal, 0.2), ideal)
    # From an interpolated anchor, the fault may lie with its gradient rather than with the step.
    shortened = jnp.clip(ideal, jnp.where(measured, 0.1, 0.3), 0.5)
    lengthened = jnp.where(safe, TOO_SHORT / aim, TOO_SHORT)
    growth = first_that_holds(
        (~state.probing, 1.0),
        (~finite, 0.1),
        (retried, jnp.clip(ideal, 0.01, 100)),
        (too_long, shortened),
        (too_short & secant.surprising & ~measured, 0.5),  # the move before this was too long
        (too_short & ~secant.moved & ample, 1.0),
        (too_short, lengthened),
        # The reach varies much from step to step, so the step follows it slowly.
        otherwise=jnp.sqrt(jnp.sqrt(jnp.clip(ideal, 0.5, 2))),
    )
    return Verdict(accepted, retried, growth)
