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
    scalar_dtype,
)
from nesterov_optax._core.vectors import squared
from nesterov_optax.prox.base import (
    Prox,
    Separable,
    Sequences,
    check_broadcast,
    fitted,
    refuse_complex,
    sequences,
    shrink,
    static,
)

_QUANTILE = Range(lambda x: (x >= 0) & (x <= 1), "in [0, 1], such as 0.5 for the median")


def l1(strength: ArrayLike, *, nonnegative: bool = False) -> Prox:
    """The lasso penalty `strength`·‖x‖₁. A complex entry counts by its modulus.

    With `nonnegative`, it also constrains x ≥ 0.

    Examples:
        >>> print(nag.prox.l1(1.0).apply(jnp.array([3.0, -0.25]), 0.5))
        [2.5 0. ]
    """
    kind = NonnegativeL1 if nonnegative else L1
    return kind(numbers("strength", strength, NONNEGATIVE), sequences(strength=strength))


def pinball(quantile: ArrayLike, weight: ArrayLike = 1.0) -> Prox:
    """The loss of quantile regression, Σ `weight`·max(qx, (q − 1)x). At q = 1 it is the hinge.

    Examples:
        >>> print(nag.prox.pinball(0.75).apply(jnp.array([2.0, 0.5, -2.0]), 1.0))
        [ 1.25  0.   -1.75]
    """
    noted = sequences(quantile=quantile, weight=weight)
    quantile = numbers("quantile", quantile, _QUANTILE)
    weight = numbers("weight", weight, NONNEGATIVE)
    check_broadcast(quantile=quantile, weight=weight)
    return Pinball(quantile, weight, noted)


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
    check_broadcast(lower=lower, upper=upper)
    if not any(isinstance(bound, jax.core.Tracer) for bound in (lower, upper)) and np.any(
        np.asarray(lower) > np.asarray(upper)
    ):
        raise ValueError(f"`lower` must not exceed `upper`, got lower={lower} and upper={upper}.")
    return Box(lower, upper, noted)


def apply_separable(h: Separable, u: jax.Array, step: jax.Array, scale: Scalar) -> jax.Array:
    """The prox of u ↦ h(scale·u). No product holds scale² alone, which could underflow."""
    step = step.astype(u.real.dtype)
    if h.l1_below is not None:
        u = _uneven_threshold(u, step * (scale * h.l1_below), step * (scale * h.l1))
    elif h.l1 is not None:
        u = _soft_threshold(u, step * (scale * h.l1))
    if h.l2 is not None:
        u = u / (1 + step * (scale * (scale * h.l2))).astype(u.dtype)
    if h.lower is not None:
        u = _clip(u, h.lower / scale, h.upper / scale)
    return u


def separable_terms(h: Separable, x: jax.Array) -> list[jax.Array]:
    """Arrays whose entries add up to h."""
    slope = h.l1 if h.l1_below is None else jnp.where(x < 0, h.l1_below, h.l1)
    lasso = [] if slope is None else [slope * jnp.abs(x)]
    return lasso + ([] if h.l2 is None else [h.l2 * squared(x) / 2])


def _soft_threshold(x: jax.Array, threshold: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(x):
        return shrink(x, jnp.abs(x), threshold)
    return jnp.where(jnp.abs(x) < threshold, 0, x - jnp.sign(x) * threshold)


def _uneven_threshold(x: jax.Array, below: jax.Array, above: jax.Array) -> jax.Array:
    return jnp.where(x >= above, x - above, jnp.where(x > -below, 0, x + below))


def _clip(x: jax.Array, lower: jax.Array, upper: jax.Array) -> jax.Array:
    clipped = jnp.where(x < lower, lower, jnp.where(x > upper, upper, x))
    return jnp.where(lower <= upper, clipped, jnp.nan)


class _Entrywise(Prox):
    def _needs_order(self) -> str | None:
        """What a message calls h, if it makes no sense on complex numbers."""
        return None

    def _form(self, fit: Callable[[str, Any], Any]) -> Separable:
        """h, with `fit` applied to each argument's name and numbers."""
        raise NotImplementedError

    def _fitted_to(self, x: jax.Array) -> Separable:
        return self._form(lambda name, value: fitted(name, value, x))

    def _terms(self, params: Tree) -> list[jax.Array]:
        return [t for x in jax.tree.leaves(params) for t in separable_terms(self._fitted_to(x), x)]

    def apply_scaled(self, u: Tree, step: jax.Array, scale: Tree) -> Tree:
        if name := self._needs_order():
            refuse_complex(u, name)
        return jax.tree.map(lambda x, d: apply_separable(self._fitted_to(x), x, step, d), u, scale)

    def separable(self, params: Tree) -> list[Separable]:
        dtype = scalar_dtype(params)
        form = self._form(lambda _, x: x if isinstance(x, float) else jnp.asarray(x, dtype))
        return [form] * len(jax.tree.leaves(params))

    def is_polyhedral(self) -> bool:
        return self._form(lambda name, value: 0.0).l2 is None

    def holds_entries(self) -> bool:
        return True


class L1(_Entrywise):
    strength: Any
    sequences: Sequences = static(default=())

    def _form(self, fit: Callable[[str, Any], Any]) -> Separable:
        return Separable(l1=fit("strength", self.strength))


class NonnegativeL1(L1):
    def _form(self, fit: Callable[[str, Any], Any]) -> Separable:
        return super()._form(fit)._replace(lower=0.0, upper=np.inf)

    def _needs_order(self) -> str:
        return "`nonnegative=True`"


class Pinball(_Entrywise):
    quantile: Any
    weight: Any
    sequences: Sequences = static(default=())

    def _form(self, fit: Callable[[str, Any], Any]) -> Separable:
        quantile, weight = fit("quantile", self.quantile), fit("weight", self.weight)
        return Separable(l1=weight * quantile, l1_below=weight * (1 - quantile))

    def _needs_order(self) -> str:
        return "`prox.pinball`"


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

    def _needs_order(self) -> str:
        return "A bound"
