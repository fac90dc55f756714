"""Accelerated proximal gradient that measures its own step and momentum.

docs/auto-fista.md derives the step, and proves what the safeguard guarantees.
"""

from typing import Any

import jax.numpy as jnp
import optax

from nesterov_optax._core.trees import Tree, epsilon
from nesterov_optax._core.vectors import combine, dot, dots, largest, ratio, root, safe_range
from nesterov_optax.convex import _safeguard, _secant, method
from nesterov_optax.convex._auto_state import AutoFistaState, start
from nesterov_optax.prox import Prox

_FIRST_MOVE = 2**-13  # relative to the parameters
_ATTEMPTS = 3  # at finding a finite gradient without a step: the anchor, then the refuge twice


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
        takes `value=f(params)`. Pass that if you have it: it shows overshoots that gradients hide,
        as on separable logistic data, or where a logarithm's argument has turned negative.

    Examples:
        >>> opt = nag.auto_fista(prox=nag.prox.l1(1.0))
        >>> params, state = 0.0, opt.init(0.0)
        >>> for _ in range(10):  # the gradient of (x − 3)²/2 is x − 3
        ...     updates, state = opt.update(params - 3, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(f"{nag.eval_params(state, params):.4f}")
        2.0000
    """
    return method.transformation(AutoFistaState, prox, method.Rule(start, _step, fixed_rate=False))


def _step(
    numbers: None,
    proximal: method.Proximal,
    gradient: Tree,
    y: Tree,
    state: AutoFistaState,
    value: Any,
) -> tuple[Tree, AutoFistaState]:
    size, steepness = largest(y), largest(gradient)
    finite = jnp.isfinite(size) & jnp.isfinite(steepness) & _is_usable(value, state)
    y, gradient = optax.tree.where(finite, (y, gradient), (state.anchor, state.anchor_gradient))
    secant = _secant.secant_of(gradient, y, state)
    ample = (steepness == 0) | (state.step_size * steepness * epsilon(size.dtype) >= size)
    fit = _secant.fit_values(state, secant, value, finite, size)
    accepted, retried, growth = _secant.judge(state, secant, finite, fit, ample)

    informative = accepted & state.probing & secant.moved
    curved = informative & (secant.reach <= _secant.TOO_SHORT)
    residual = jnp.where(informative, secant.residual, jnp.inf)
    safeguard, strayed = _safeguard.observe(state.safeguard, y, size, residual, accepted, curved)
    accelerating = (
        curved & ~fit.misfit & (state.safeguard.safe_steps == 0) & (safeguard.safe_steps == 0)
    )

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
    stepped = proximal(descended, s)
    plain = combine((1 / unit, optax.tree.sub(stepped, anchor)))
    # This momentum makes the next move conjugate to the last, within the prox's free directions.
    bend = combine((state.step_size / unit, secant.change))
    momentum = jnp.maximum(ratio(-dot(plain, bend), secant.curvature, 0.0), 0)
    weight = jnp.where(retried, growth, jnp.where(accelerating, momentum, 0))
    # A retry only rescales the last move, so it takes the plain step back out.
    inertia = combine((weight, secant.move), (jnp.where(retried, -unit, 0), plain))
    next_y = proximal(optax.tree.add(descended, inertia), s)

    move, push = combine((1 / unit, optax.tree.sub(next_y, anchor))), combine((1 / unit, inertia))
    squared, pushed, inertial, unpushed = dots(
        (move, move), (push, move), (push, push), (plain, plain)
    )
    descent = squared - pushed
    downhill = descent > 0
    next_y = optax.tree.where(downhill, next_y, stepped)
    length = root(jnp.where(downhill, squared, unpushed))

    # A longer retry is a guess, and no better an answer until it has been tried.
    iterate = optax.tree.where(retried & (growth > 1), state.iterate, stepped)
    ceiling = jnp.where(starting, fit.value, state.ceiling) - (1 + slide) * fit.penalty_rise
    ceiling = jnp.maximum(ceiling, jnp.minimum(fit.value, fit.value_at(slide)))
    failures = jnp.where(failed_anchor, state.failures + 1, 0)
    # With no finite point to return to, a NaN is more honest than standing still.
    poison = jnp.where(failures >= _ATTEMPTS, jnp.nan, 1.0)
    return combine((poison, next_y)), AutoFistaState(
        iterate=combine((poison, iterate)),
        anchor=anchor,
        anchor_gradient=anchor_gradient,
        anchor_value=jnp.where(accepted, fit.value_at(slide), state.anchor_value),
        ceiling=jnp.where(accepted, ceiling, state.ceiling),
        anchor_is_measured=probing & jnp.where(accepted, ~accelerating, state.anchor_is_measured),
        probing=probing,
        retries=jnp.where(accepted, 0, state.retries + retried.astype(jnp.int32)),
        failures=failures,
        step_size=step_size,
        move_length=jnp.clip(unit * jnp.where(length > 0, length, 1), *safe_range(y)),
        move_descent=jnp.where(downhill, ratio(descent, squared, 1.0), 1),
        move_inertia=jnp.where(downhill, ratio(root(inertial), length, 0.0), 0),
        safeguard=safeguard,
        has_prox=state.has_prox,
    )


def _is_usable(value: Any, state: AutoFistaState) -> Any:
    """Whether the value is finite, and does not show that a slide ended above the start."""
    if value is None:
        return True
    if jnp.ndim(value) != 0:
        raise ValueError(f"`value` must be the scalar f(params), got shape {jnp.shape(value)}.")
    after_slide = ~state.probing & (state.step_size > 0) & (state.failures == 0)
    too_high = jnp.asarray(value).astype(state.ceiling.dtype) > state.ceiling
    return jnp.isfinite(value) & ~(after_slide & too_high)
