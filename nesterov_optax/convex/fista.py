"""FISTA: Nesterov's method of 1983 with a proximal step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.hyperparameters import NONNEGATIVE, number
from nesterov_optax._core.trees import Scalar, Tree, scalar_dtype
from nesterov_optax._core.vectors import chosen, combine, dot, normalized
from nesterov_optax.convex import method
from nesterov_optax.points.states import Request, Tolerance, known_by
from nesterov_optax.prox.base import HasProx, Prox


@known_by("fista_sequence")
class FistaState(NamedTuple):
    iterate: Tree
    fista_sequence: jax.Array  # t
    has_prox: HasProx | None

    @property
    def is_fresh(self) -> jax.Array:
        return self.fista_sequence == 1

    def tolerance(self) -> Tolerance:
        return Tolerance.NOTHING

    def layout(self) -> Tree:
        return self.iterate

    def locate(self, params: Tree, request: Request) -> Tree:
        return method.locate(self, params, request)


def fista(
    learning_rate: Scalar,
    *,
    prox: Prox | None = None,
    restart: bool = True,
    strong_convexity: Scalar | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Accelerated proximal gradient. `params` holds the look-ahead y, and `eval_params` gives x.

        x⁺ = prox_s(y − sg)        t⁺ = (1 + √(1 + 4t²))/2
        y⁺ = x⁺ + β(x⁺ − x)        β = (t − 1)/t⁺

    With s = 1/L and no restart, the gap after N steps is at most 2LR²/(N + 1)², where R is the
    distance from the start to a solution. The look-ahead may lie outside a constraint set.

    Args:
        learning_rate: s, a number no greater than 1/L, where L bounds the curvature of f.
        prox: The penalty or constraint h.
        restart: Whether to drop the momentum when it points uphill: ⟨y − x⁺, x⁺ − x⟩ > 0.
        strong_convexity: μ, a lower bound on the curvature of f. With it, β is the constant
            (1 − √(μs))/(1 + √(μs)), and the bound on the gap falls by 1 − √(μs) a step.

    Returns:
        A transformation whose `update` needs `params`, and whose state holds one vector.

    Examples:
        >>> opt = nag.fista(0.5, prox=nag.prox.l1(0.5))
        >>> params, state = 2.0, opt.init(2.0)
        >>> for _ in range(3):  # the gradient of x²/2 is x
        ...     updates, state = opt.update(params, state, params)
        ...     params = optax.apply_updates(params, updates)
        ...     print(nag.eval_params(state, params))
        0.75
        0.125
        0.0

    References:
        Beck and Teboulle, A fast iterative shrinkage-thresholding algorithm for linear inverse
        problems, 2009. O'Donoghue and Candès, Adaptive restart for accelerated gradient schemes,
        2015.
    """
    rate = method.checked_rate(learning_rate)
    convexity = None
    if strong_convexity is not None:
        convexity = number("strong_convexity", strong_convexity, NONNEGATIVE)
        # The slack admits μ = L with a rounded s = 1/L.
        if isinstance(rate * convexity, float) and rate * convexity > 1 + 1e-6:
            raise ValueError(
                f"`strong_convexity` times `learning_rate` is {rate * convexity:g}, but μ ≤ L and"
                " s ≤ 1/L make it at most 1. Lower one of them."
            )

    rule = method.Rule(_start, _step, fixed_rate=True, numbers=(rate, restart, convexity))
    return method.transformation(FistaState, prox, rule)


def _start(params: Tree, has_prox: HasProx | None) -> FistaState:
    return FistaState(params, jnp.ones((), scalar_dtype(params)), has_prox)


def _step(
    numbers: Any, proximal: method.Proximal, gradient: Tree, y: Tree, state: FistaState, value: Any
) -> tuple[Tree, FistaState]:
    rate, restart, convexity = numbers
    t = state.fista_sequence
    x = proximal(combine((1, y), (-rate, gradient)), rate)
    advance = optax.tree.sub(x, chosen(state.is_fresh, y, state.iterate))
    uphill = restart & (dot(optax.tree.sub(y, x), normalized(advance)[0]) > 0)
    t = jnp.where(uphill, 1, t)
    next_t = method.next_in_sequence(t)
    momentum = (t - 1) / next_t
    if convexity is not None:
        contraction = jnp.sqrt(jnp.asarray(convexity * rate, t.dtype))
        constant = jnp.where(uphill, 0, (1 - contraction) / (1 + contraction))
        # μ = 0 claims nothing, and the constant would be 1, which never settles.
        momentum = jnp.where(contraction > 0, constant, momentum)
    return combine((1, x), (momentum, advance)), FistaState(x, next_t, state.has_prox)
