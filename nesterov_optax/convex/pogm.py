"""POGM: the optimized gradient method with a proximal step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.hyperparameters import is_traced, whole_number
from nesterov_optax._core.trees import Scalar, Tree, cast, copied, scalar_dtype, zeros
from nesterov_optax._core.vectors import chosen, combine, dot, normalized
from nesterov_optax.convex import method
from nesterov_optax.points.states import Request, Tolerance, known_by
from nesterov_optax.prox.base import HasProx, Prox


@known_by("pogm_sequence")
class PogmState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    iterate: Tree
    descended: Tree  # u
    subgradient: Tree  # (z − y)/ζ, a subgradient of h at y
    pogm_sequence: jax.Array  # t
    has_prox: HasProx | None

    @property
    def is_fresh(self) -> jax.Array:
        return self.count == 0

    def tolerance(self) -> Tolerance:
        return Tolerance.NOTHING

    def layout(self) -> Tree:
        return self.iterate

    def locate(self, params: Tree, request: Request) -> Tree:
        return method.locate(self, params, request)


def pogm(
    learning_rate: Scalar,
    *,
    prox: Prox | None = None,
    restart: bool = True,
    num_steps: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """The proximal optimized gradient method, whose worst case is half of FISTA's.

        u⁺ = y − sg                                          β = (t − 1)/t⁺
        z⁺ = u⁺ + β(u⁺ − u) + γ(u⁺ − y) + βs(z − y)/ζ        γ = t/t⁺
        y⁺ = prox_ζ⁺(z⁺)                                     ζ⁺ = s(1 + β + γ)

    `params` holds y to rounding, and `eval_params` gives it exactly. Without a prox or a restart,
    and with s = 1/L and `num_steps=N`, the final gap is at most LR²/(2t_N²).

    Args:
        learning_rate: s, a number no greater than 1/L, where L bounds the curvature of f.
        prox: The penalty or constraint h.
        restart: Whether to set t = 1 when the gradient mapping no longer points against the motion.
        num_steps: The length of the run, if it is known. The last step then has 8 for 4 in t⁺.

    Returns:
        A transformation whose `update` needs `params`, and whose state holds three vectors.

    References:
        Kim and Fessler, Adaptive restart of the optimized gradient method for convex
        optimization, 2018.
    """
    rate = method.checked_rate(learning_rate)
    if num_steps is not None and not is_traced(num_steps):
        num_steps = whole_number("num_steps", num_steps, 1)

    rule = method.Rule(_start, _step, fixed_rate=True, numbers=(rate, restart, num_steps))
    return method.transformation(PogmState, prox, rule)


def _start(params: Tree, has_prox: HasProx | None) -> PogmState:
    subgradient = jax.tree.map(lambda leaf: zeros(leaf, leaf.dtype), params)
    count, t = jnp.zeros((), jnp.int32), jnp.ones((), scalar_dtype(params))
    return PogmState(count, params, copied(params), subgradient, t, has_prox)


def _step(
    numbers: Any, proximal: method.Proximal, gradient: Tree, y: Tree, state: PogmState, value: Any
) -> tuple[Tree, PogmState]:
    rate, restart, num_steps = numbers
    count, t = optax.safe_increment(state.count), state.pogm_sequence
    is_last = False if num_steps is None else count == num_steps
    next_t = method.next_in_sequence(t, jnp.where(is_last, 8.0, 4.0))
    s, beta, gamma = cast(rate, t.dtype), (t - 1) / next_t, t / next_t

    u = combine((1, y), (-s, gradient))
    advance = optax.tree.sub(u, chosen(state.is_fresh, y, state.descended))
    z = combine((1, u), (beta, advance), (-gamma * s, gradient), (beta * s, state.subgradient))
    zeta = s * (1 + beta + gamma)
    next_y = proximal(z, zeta)
    subgradient = combine((1 / zeta, optax.tree.sub(z, next_y)))

    # The test is on the points u − s·subgradient, which do not oscillate as y does.
    motion = combine((1, advance), (-s, optax.tree.sub(subgradient, state.subgradient)))
    uphill = dot(optax.tree.add(gradient, subgradient), normalized(motion)[0]) >= 0
    next_t = jnp.where(restart & uphill, 1, next_t)
    return next_y, PogmState(count, next_y, u, subgradient, next_t, state.has_prox)
