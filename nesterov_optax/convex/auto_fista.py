"""Accelerated proximal gradient that measures its own step size and momentum.

docs/auto-fista.md derives the step, and proves what the safeguard guarantees.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.trees import Tree
from nesterov_optax._core.vectors import combine, dot, dots, ratio, root, safe_range
from nesterov_optax.convex import line_search, method, safeguard, step_size
from nesterov_optax.convex.auto_state import AutoFistaState, start
from nesterov_optax.convex.line_search import Decision, Parabola, Secant, Trial
from nesterov_optax.prox import Prox

_MAX_FAILURES = 3  # the anchor, then the fallback twice: no other point is left to try


def auto_fista(*, prox: Prox | None = None) -> optax.GradientTransformationExtraArgs:
    """Accelerated proximal gradient with no learning rate, and one gradient a step.

    From an anchor a with gradient ĝ it moved by d to y, where it is given g. With Δg = g − ĝ:

        1. line search    τ: the minimum along d, by the secant
        2. acceptance     accept the move, retry it at another length, or restart
        3. step size      s grows if τ is large, and shrinks if it is small
        4. anchor         a⁺ = a + τd,  ĝ⁺ = ĝ + τΔg
        5. plain step     x⁺ = prox_s(a⁺ − sĝ⁺)
        6. momentum       β = max(0, ⟨a⁺ − x⁺, Δg⟩/⟨d, Δg⟩)
        7. move           y⁺ = prox_s(a⁺ − sĝ⁺ + βd)

    `params` holds y, and `eval_params` gives x. Without a prox β is Hestenes and Stiefel's, and on
    a quadratic this is their conjugate gradient method. Gradients are asked for only inside a
    constraint set, to rounding. When progress stops, a safeguard takes plain steps with
    backtracking, which are proven to descend.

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

    References:
        Hestenes and Stiefel, Methods of conjugate gradients for solving linear systems, 1952.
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
    """The steps of `auto_fista`'s docstring. Each replaces the fields that it decides."""
    # 1. Line search
    trial = line_search.checked_trial(y, gradient, value, state)
    secant = line_search.secant_of(trial, state)
    parabola = line_search.fit_parabola(trial, secant, state)
    # 2. Acceptance
    decision = line_search.judge(trial, secant, parabola, state)
    # 3. Step size
    growth = step_size.growth(trial, secant, parabola, decision, state)
    state = step_size.adapt(state, trial, growth)
    # 4. Anchor
    state, may_accelerate, strayed = _consult_safeguard(state, trial, secant, decision)
    accelerated = may_accelerate & ~parabola.misfit
    state = _advance_anchor(state, trial, secant, parabola, decision, accelerated)
    state = _recover(state, trial, decision, accelerated, strayed)
    # 5. Plain step
    plain = _plain_step(proximal, state)
    # A longer retry is a guess, and no better an answer until it has been tried.
    untried = decision.retried & (growth > 1)
    state = state._replace(iterate=optax.tree.where(untried, state.iterate, plain.point))
    # 6. Momentum
    momentum = jnp.where(accelerated, _hestenes_stiefel(plain, secant, state.move_length), 0)
    inertia = _momentum_term(momentum, growth, plain, secant, decision, state.move_length)
    # 7. Move
    return _nan_if_failed(*_move(proximal, plain, inertia, state))


def _consult_safeguard(
    state: AutoFistaState, trial: Trial, secant: Secant, decision: Decision
) -> tuple[AutoFistaState, jax.Array, jax.Array]:
    """Also returns whether τ and the momentum may be used, and whether to fall back."""
    kept_move = decision.accepted & state.probing & secant.moved
    full_step = kept_move & (secant.line_minimum <= line_search.TOO_SHORT)
    residual = jnp.where(kept_move, secant.residual, jnp.inf)
    guard, strayed = safeguard.observe(
        state.safeguard, trial.point, trial.size, residual, decision.accepted, full_step
    )
    may_accelerate = full_step & ~state.safeguard.active & ~guard.active
    return state._replace(safeguard=guard), may_accelerate, strayed


def _advance_anchor(
    state: AutoFistaState,
    trial: Trial,
    secant: Secant,
    parabola: Parabola,
    decision: Decision,
    accelerated: jax.Array,
) -> AutoFistaState:
    """After an accepted move, a⁺ = a + τd and ĝ⁺ = ĝ + τΔg. Unless `accelerated`, a⁺ = y."""
    past_y = jnp.where(accelerated, secant.line_minimum - 1, 0)
    value = parabola.value_at(past_y)
    ceiling = jnp.where(trial.is_first, parabola.value, state.ceiling)
    ceiling -= (1 + past_y) * parabola.penalty_rise
    advanced = {
        "anchor": combine((1, trial.point), (past_y, secant.move)),
        "anchor_gradient": combine((1, trial.gradient), (past_y, secant.change)),
        "anchor_value": value,
        # The rise of h is only a bound, and must not put an accepted point above the ceiling.
        "ceiling": jnp.maximum(ceiling, jnp.minimum(parabola.value, value)),
    }
    unchanged = {name: getattr(state, name) for name in advanced}
    return state._replace(**optax.tree.where(decision.accepted, advanced, unchanged))


def _recover(
    state: AutoFistaState,
    trial: Trial,
    decision: Decision,
    accelerated: jax.Array,
    strayed: jax.Array,
) -> AutoFistaState:
    """After a rejected move, evaluates an interpolated anchor. If that fails, falls back."""
    failed = ~trial.usable & ~state.probing
    to_fallback = failed | strayed
    probing = ~to_fallback & (decision.accepted | decision.retried | state.anchor_is_measured)
    measured = jnp.where(decision.accepted, ~accelerated, state.anchor_is_measured)
    return state._replace(
        anchor=optax.tree.where(to_fallback, state.safeguard.refuge, state.anchor),
        anchor_is_measured=probing & measured,
        probing=probing,
        retries=jnp.where(decision.accepted, 0, state.retries + decision.retried.astype(jnp.int32)),
        failures=jnp.where(failed, state.failures + 1, 0),
    )


class _PlainStep(NamedTuple):
    step_size: jax.Array  # s, or 0 to stay at an anchor whose gradient is to be measured
    forward: Tree  # a − sĝ
    point: Tree  # x
    move: Tree  # x − a, in units of the last move's length


def _plain_step(proximal: method.Proximal, state: AutoFistaState) -> _PlainStep:
    """x = prox_s(a − sĝ)."""
    s = jnp.where(state.probing, state.step_size, 0)
    forward = combine((1, state.anchor), (-s, state.anchor_gradient))
    x = proximal(forward, s)
    move = combine((1 / state.move_length, optax.tree.sub(x, state.anchor)))
    return _PlainStep(s, forward, x, move)


def _hestenes_stiefel(plain: _PlainStep, secant: Secant, unit: jax.Array) -> jax.Array:
    """β = max(0, ⟨a − x, Δg⟩/⟨d, Δg⟩). With a − x in place of sĝ, it ignores the active set."""
    response = combine((secant.step_size / unit, secant.change))
    return jnp.maximum(ratio(-dot(plain.move, response), secant.curvature, 0.0), 0)


def _momentum_term(
    momentum: jax.Array,
    growth: jax.Array,
    plain: _PlainStep,
    secant: Secant,
    decision: Decision,
    unit: jax.Array,
) -> Tree:
    """βd. A retry only rescales d by `growth`, so its term takes the plain step back out."""
    return combine(
        (jnp.where(decision.retried, growth, momentum), secant.move),
        (jnp.where(decision.retried, -unit, 0), plain.move),
    )


def _move(
    proximal: method.Proximal, plain: _PlainStep, inertia: Tree, state: AutoFistaState
) -> tuple[Tree, AutoFistaState]:
    """y = prox_s(a − sĝ + βd). If y − a does not point downhill, the momentum restarts: y = x."""
    unit = state.move_length
    y = proximal(optax.tree.add(plain.forward, inertia), plain.step_size)
    move, term = combine((1 / unit, optax.tree.sub(y, state.anchor))), combine((1 / unit, inertia))
    squared, overlap, squared_term, squared_plain = dots(
        (move, move), (term, move), (term, term), (plain.move, plain.move)
    )
    descent = squared - overlap  # −s⟨ĝ + the prox's subgradient, y − a⟩
    downhill = descent > 0
    length = root(jnp.where(downhill, squared, squared_plain))
    return optax.tree.where(downhill, y, plain.point), state._replace(
        move_length=jnp.clip(unit * jnp.where(length > 0, length, 1), *safe_range(y)),
        move_descent=jnp.where(downhill, ratio(descent, squared, 1.0), 1),
        move_inertia=jnp.where(downhill, ratio(root(squared_term), length, 0.0), 0),
    )


def _nan_if_failed(y: Tree, state: AutoFistaState) -> tuple[Tree, AutoFistaState]:
    """With no finite point to return to, standing still would look like convergence."""
    factor = jnp.where(state.failures >= _MAX_FAILURES, jnp.nan, 1.0)
    return combine((factor, y)), state._replace(iterate=combine((factor, state.iterate)))
