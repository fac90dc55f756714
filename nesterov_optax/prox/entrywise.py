"""Operators that treat each entry alone."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from nesterov_optax._core.hyperparameters import NONNEGATIVE, Range, numbers
from nesterov_optax._core.trees import (
    Scalar,
    Tree,
)
from nesterov_optax.prox.base import (
    Prox,
    Separable,
    Sequences,
    fitted,
    refuse_complex,
    sequences,
    shrink,
    squared,
    static,
)


def l1(strength: ArrayLike) -> Prox:
    """The lasso penalty `strength`·‖x‖₁. A complex entry counts by its modulus.

    Examples:
        >>> print(nag.prox.l1(1.0).apply(jnp.array([3.0, -0.25]), 0.5))
        [2.5 0. ]
    """
    return L1(numbers("strength", strength, NONNEGATIVE), sequences(strength=strength))


def elastic_net(l1: ArrayLike, l2: ArrayLike) -> Prox:
    """The penalty `l1`·‖x‖₁ + `l2`·‖x‖²/2."""
    return ElasticNet(
        numbers("l1", l1, NONNEGATIVE), numbers("l2", l2, NONNEGATIVE), sequences(l1=l1, l2=l2)
    )


def nonnegative() -> Prox:
    """The constraint x ≥ 0."""
    return box(0.0, np.inf)


def box(lower: ArrayLike, upper: ArrayLike) -> Prox:
    """The constraint `lower` ≤ x ≤ `upper`. Use `jnp.inf` for an open side."""
    noted = sequences(lower=lower, upper=upper)
    lower = numbers("lower", lower, Range(lambda x: x < np.inf, "finite or -inf"))
    upper = numbers("upper", upper, Range(lambda x: x > -np.inf, "finite or inf"))
    try:
        np.broadcast_shapes(np.shape(lower), np.shape(upper))
    except ValueError as error:
        raise ValueError(f"`lower` and `upper` must broadcast together: {error}") from None
    if not any(isinstance(bound, jax.core.Tracer) for bound in (lower, upper)) and np.any(
        np.asarray(lower) > np.asarray(upper)
    ):
        raise ValueError(f"`lower` must not exceed `upper`, got lower={lower} and upper={upper}.")
    return Box(lower, upper, noted)


def apply_separable(h: Separable, u: jax.Array, step: jax.Array, scale: Scalar) -> jax.Array:
    """The prox of u ↦ h(scale·u). No product holds scale² alone, which could underflow."""
    step = step.astype(u.real.dtype)
    if h.l1 is not None:
        u = _soft_threshold(u, step * (scale * h.l1))
    if h.l2 is not None:
        u = u / (1 + step * (scale * (scale * h.l2))).astype(u.dtype)
    if h.lower is not None:
        u = _clip(u, h.lower / scale, h.upper / scale)
    return u


def separable_terms(h: Separable, x: jax.Array) -> list[jax.Array]:
    """Arrays whose entries add up to h."""
    lasso = [] if h.l1 is None else [h.l1 * jnp.abs(x)]
    return lasso + ([] if h.l2 is None else [h.l2 * squared(x) / 2])


def _soft_threshold(x: jax.Array, threshold: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(x):
        return shrink(x, jnp.abs(x), threshold)
    return jnp.where(jnp.abs(x) < threshold, 0, x - jnp.sign(x) * threshold)


def _clip(x: jax.Array, lower: jax.Array, upper: jax.Array) -> jax.Array:
    clipped = jnp.where(x < lower, lower, jnp.where(x > upper, upper, x))
    return jnp.where(lower <= upper, clipped, jnp.nan)


class _Entrywise(Prox):
    def _form(self, fit: Callable[[str, Any], Any]) -> Separable:
        """h, with `fit` applied to each argument's name and numbers."""
        raise NotImplementedError

    def _fitted_to(self, x: jax.Array) -> Separable:
        return self._form(lambda name, value: fitted(name, value, x))

    def _terms(self, params: Tree) -> list[jax.Array]:
        return [t for x in jax.tree.leaves(params) for t in separable_terms(self._fitted_to(x), x)]

    def apply_scaled(self, u: Tree, step: jax.Array, scale: Tree) -> Tree:
        return jax.tree.map(lambda x, d: apply_separable(self._fitted_to(x), x, step, d), u, scale)

    def separable(self, params: Tree) -> list[Separable]:
        return [self._form(lambda _, value: value)] * len(jax.tree.leaves(params))

    def is_polyhedral(self) -> bool:
        return self._form(lambda _, value: value).l2 is None


class L1(_Entrywise):
    strength: Any
    sequences: Sequences = static(default=())

    def _form(self, fit: Callable[[str, Any], Any]) -> Separable:
        return Separable(l1=fit("strength", self.strength))


class ElasticNet(_Entrywise):
    l1: Any
    l2: Any
    sequences: Sequences = static(default=())

    def _form(self, fit: Callable[[str, Any], Any]) -> Separable:
        return Separable(l1=fit("l1", self.l1), l2=fit("l2", self.l2))


class Box(_Entrywise):
    lower: Any
    upper: Any
    sequences: Sequences = static(default=())

    def _form(self, fit: Callable[[str, Any], Any]) -> Separable:
        return Separable(lower=fit("lower", self.lower), upper=fit("upper", self.upper))

    def apply_scaled(self, u: Tree, step: jax.Array, scale: Tree) -> Tree:
        refuse_complex(u, "A bound")
        return super().apply_scaled(u, step, scale)
