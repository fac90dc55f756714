"""Accelerated proximal gradient that measures its own step and momentum.

docs/auto-fista.md derives the step, and proves what the safeguard guarantees.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._trees import Tree, epsilon, scalar_dtype, zeros
from nesterov_optax._vectors import combine, dot, first_that_holds, largest, ratio, root, safe_range
from nesterov_optax.convex import _common, _safeguard
from nesterov_optax.points import Request
from nesterov_optax.prox import Prox

_FIRST_MOVE = 2**-13  # relative to the parameters
# The reach τ says where the minimum lies along the last move, in lengths of that move.
_TOO_LONG = 1e-3  # below this, the secant spans too much to be trusted
_AIM = 0.7  # a slight overshoot: interpolating damps the anchor's error, extrapolating may not
_TOO_SHORT = 10.0  # above this, sliding would extrapolate too far
_DESCENDS = 2.0  # from this up, convexity proves that a plain step lowered the objective
_RETRIES = 3  # of one direction at other lengths, each within a factor of 100 of the last
_ATTEMPTS = 3  # at finding a finite gradient without a step: the anchor, then the refuge twice


class AutoFistaState(NamedTuple):
    iterate: Tree
    anchor: Tree  # where the move to `params` began
    anchor_gradient: Tree
    anchor_is_measured: jax.Array  # false if its gradient is interpolated
    probing: jax.Array  # whether `params` ends a move; otherwise it is to become the anchor
    retries: jax.Array  # moves in a row that were tried again at another length
    failures: jax.Array  # would-be anchors in a row that were not finite
    step_size: jax.Array  # s, or 0 before the first gradient
    move_length: jax.Array  # the unit of all inner products, which keeps them in range
    move_descent: jax.Array  # −s times the objective's slope along the move
    move_inertia: jax.Array  # the length of the move's momentum term
    safeguard: _safeguard.Safeguard
    has_prox: _common.HasProx | None

    def layout(self) -> Tree:
        return self.iterate

    def locate(self, params: Tree, request: Request) -> Tree:
        return _common.locate(self, params, request)


def auto_fista(*, prox: Prox | None = None) -> optax.GradientTransformationExtraArgs:
    """Accelerated proximal gradient with no learning rate, no line search and one gradient a step.

    From an anchor a with gradient ĝ it moved by d to y, where it is given g. With Δg = g − ĝ:

        a⁺ = a + τd,  ĝ⁺ = ĝ + τΔg        τ: the minimum along d, by the secant
        x⁺ = prox_s(a⁺ − sĝ⁺)             β = max(0, ⟨a⁺ − x⁺, Δg⟩/⟨d, Δg⟩)
        y⁺ = prox_s(a⁺ − sĝ⁺ + βd)        s grows if τ is large, and shrinks if it is small

    `params` holds y, and `eval_params` gives x. On a quadratic this is the conjugate gradient
    method. Gradients are asked for only inside a constraint set, to rounding. When progress stops,
    a safeguard takes plain steps that are proven to descend.

    Args:
        prox: The penalty or constraint h.

    Returns:
        A transformation whose state holds four vectors. Its `update` needs `params`, and also
        takes `value=f(params)`. Pass that if f is undefined somewhere but its gradient is finite
        there, as with a logarithm.

    Examples:
        >>> opt = nag.auto_fista(prox=nag.prox.l1(1.0))
        >>> params, state = 0.0, opt.init(0.0)
        >>> for _ in range(10):  # the gradient of (x − 3)²/2 is x − 3
        ...     updates, state = opt.update(params - 3, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(f"{nag.eval_params(state, params):.4f}")
        2.0000
    """
    return _common.transformation(AutoFistaState, prox, _start, functools.partial(_step, prox))


def _start(params: Tree, has_prox: _common.HasProx | None) -> AutoFistaState:
    dtype = scalar_dtype(params)
    return AutoFistaState(
        iterate=params,
        anchor=_common.copied(params),
        anchor_gradient=jax.tree.map(lambda leaf: zeros(leaf, leaf.dtype), params),
        anchor_is_measured=jnp.zeros((), bool),
        probing=jnp.zeros((), bool),
        retries=jnp.zeros((), jnp.int32),
        failures=jnp.zeros((), jnp.int32),
        step_size=jnp.zeros((), dtype),
        move_length=jnp.ones((), dtype),
        move_descent=jnp.zeros((), dtype),
        move_inertia=jnp.zeros((), dtype),
        safeguard=_safeguard.start(_common.copied(params)),
        has_prox=has_prox,
    )


class _Secant(NamedTuple):
    """What the new gradient shows about the last move. Products are in units of its length."""

    move: Tree  # d
    change: Tree  # Δg
    moved: jax.Array
    surprising: jax.Array  # whether s‖Δg‖ > ‖d‖
    curvature: jax.Array  # s⟨d, Δg⟩
    reach: jax.Array  # τ
    residual: jax.Array  # a bound on the norm of a subgradient of f + h at y


def _secant(gradient: Tree, y: Tree, state: AutoFistaState) -> _Secant:
    s, unit = state.step_size, state.move_length
    move = optax.tree.sub(y, state.anchor)
    change = optax.tree.sub(gradient, state.anchor_gradient)
    direction, bend = combine((1 / unit, move)), combine((s / unit, change))
    squared, curvature = dot(direction, direction), dot(direction, bend)
    mismatch = optax.tree.sub(bend, direction)
    unexplained = dot(mismatch, mismatch)
    return _Secant(
        move,
        change,
        moved=squared > 0,
        surprising=unexplained + 2 * curvature > 2 * squared,
        curvature=curvature,
        reach=ratio(state.move_descent, curvature, jnp.inf),
        residual=ratio((root(unexplained) + state.move_inertia) * unit, s, jnp.inf),
    )


class _Verdict(NamedTuple):
    accepted: jax.Array  # y becomes the anchor, or slides to it
    retried: jax.Array  # the same move is made again, at a better length
    growth: jax.Array  # the factor on the step size


def _judge(state: AutoFistaState, secant: _Secant, finite: jax.Array, ample: jax.Array) -> _Verdict:
    """`ample` says that the step is already so large that not moving means being at a solution."""
    reach, measured, safe = secant.reach, state.anchor_is_measured, state.safeguard.safe_steps > 0
    too_long = ~(reach >= jnp.where(safe, _DESCENDS, _TOO_LONG))
    too_short = reach > _TOO_SHORT
    # Starting afresh would lose the conjugate direction, which a gap in the spectrum makes dear.
    may_retry = finite & ~safe & jnp.isfinite(reach) & (state.retries < _RETRIES)
    retried = state.probing & may_retry & (too_long | (too_short & ~measured))
    accepted = finite & ~retried & ~(state.probing & too_long)

    aim = jnp.where(safe, 2 * _DESCENDS, _AIM)
    ideal = jnp.clip(jnp.nan_to_num(reach), 0, 1e3) / aim
    # From an interpolated anchor, the fault may lie with its gradient rather than with the step.
    shortened = jnp.clip(ideal, jnp.where(measured, 0.1, 0.3), 0.5)
    lengthened = jnp.where(safe, _TOO_SHORT / aim, _TOO_SHORT)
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
    return _Verdict(accepted, retried, growth)


def _step(
    prox: Prox | None, gradient: Tree, y: Tree, state: AutoFistaState, value: Any
) -> tuple[Tree, AutoFistaState]:
    size, steepness = largest(y), largest(gradient)
    finite = jnp.isfinite(size) & jnp.isfinite(steepness) & _is_finite(value)
    y, gradient = optax.tree.where(finite, (y, gradient), (state.anchor, state.anchor_gradient))
    secant = _secant(gradient, y, state)
    ample = (steepness == 0) | (state.step_size * steepness * epsilon(size.dtype) >= size)
    accepted, retried, growth = _judge(state, secant, finite, ample)

    informative = accepted & state.probing & secant.moved
    curved = informative & (secant.reach <= _TOO_SHORT)
    residual = jnp.where(informative, secant.residual, jnp.inf)
    safeguard, strayed = _safeguard.observe(state.safeguard, y, size, residual, accepted, curved)
    accelerating = curved & (state.safeguard.safe_steps == 0) & (safeguard.safe_steps == 0)

    # Slide to the minimum along the move. On a quadratic, the gradient there is exact.
    slide = jnp.where(accelerating, secant.reach - 1, 0)
    anchor, anchor_gradient = optax.tree.where(
        accepted,
        (combine((1, y), (slide, secant.move)), combine((1, gradient), (slide, secant.change))),
        (state.anchor, state.anchor_gradient),
    )
    # After a failed move, measure an interpolated anchor. If that fails, go to the refuge.
    failed_anchor = ~finite & ~state.probing
    anchor = optax.tree.where(failed_anchor | strayed, safeguard.refuge, anchor)
    probing = ~(failed_anchor | strayed) & (accepted | retried | state.anchor_is_measured)

    starting = finite & (state.step_size == 0)
    first_move = _FIRST_MOVE * jnp.where(size > 0, size, 1)
    unit = jnp.clip(jnp.where(starting, first_move, state.move_length), *safe_range(y))
    step_size = jnp.where(starting, ratio(first_move, steepness, 1.0), state.step_size * growth)
    step_size = jnp.where(step_size > 0, jnp.clip(step_size, *safe_range(y)), 0)

    s = jnp.where(probing, step_size, 0)
    descended = combine((1, anchor), (-s, anchor_gradient))
    stepped = _common.proximal(prox, descended, s)
    plain = combine((1 / unit, optax.tree.sub(stepped, anchor)))
    # This momentum makes the next move conjugate to the last, within the prox's free directions.
    bend = combine((state.step_size / unit, secant.change))
    momentum = jnp.maximum(ratio(-dot(plain, bend), secant.curvature, 0.0), 0)
    weight = jnp.where(retried, growth, jnp.where(accelerating, momentum, 0))
    # A retry only rescales the last move, so it takes the plain step back out.
    inertia = combine((weight, secant.move), (jnp.where(retried, -unit, 0), plain))
    next_y = _common.proximal(prox, optax.tree.add(descended, inertia), s)

    move, push = combine((1 / unit, optax.tree.sub(next_y, anchor))), combine((1 / unit, inertia))
    squared = dot(move, move)
    descent = squared - dot(push, move)
    downhill = descent > 0
    next_y = optax.tree.where(downhill, next_y, stepped)
    length = root(jnp.where(downhill, squared, dot(plain, plain)))

    # A longer retry is a guess, and no better an answer until it has been tried.
    iterate = optax.tree.where(retried & (growth > 1), state.iterate, stepped)
    failures = jnp.where(failed_anchor, state.failures + 1, 0)
    # With no finite point to return to, a NaN is more honest than standing still.
    poison = jnp.where(failures >= _ATTEMPTS, jnp.nan, 1.0)
    return combine((poison, next_y)), AutoFistaState(
        iterate=combine((poison, iterate)),
        anchor=anchor,
        anchor_gradient=anchor_gradient,
        anchor_is_measured=probing & jnp.where(accepted, ~accelerating, state.anchor_is_measured),
        probing=probing,
        retries=jnp.where(accepted, 0, state.retries + retried.astype(jnp.int32)),
        failures=failures,
        step_size=step_size,
        move_length=jnp.clip(unit * jnp.where(length > 0, length, 1), *safe_range(y)),
        move_descent=jnp.where(downhill, ratio(descent, squared, 1.0), 1),
        move_inertia=jnp.where(downhill, ratio(root(dot(push, push)), length, 0.0), 0),
        safeguard=safeguard,
        has_prox=state.has_prox,
    )


def _is_finite(value: Any) -> Any:
    if value is not None and jnp.ndim(value) != 0:
        raise ValueError(f"`value` must be the scalar f(params), got shape {jnp.shape(value)}.")
    return True if value is None else jnp.isfinite(value)
