"""Penalties on groups of entries."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from nesterov_optax._core.hyperparameters import NONNEGATIVE, numbers
from nesterov_optax._core.trees import (
    Scalar,
    Tree,
)
from nesterov_optax._core.vectors import ratio, root
from nesterov_optax.prox.base import (
    Axis,
    Prox,
    Sequences,
    fitted,
    sequences,
    shared,
    shrink,
    squared,
    static,
)
from nesterov_optax.prox.secular import secular_root


def group_l2(strength: ArrayLike, axis: Axis = -1) -> Prox:
    """The group lasso: `strength` times the sum of the Euclidean norms taken along `axis`.

    With `axis=None`, each leaf is one group. An array of strengths has length 1 along `axis`.
    """
    return GroupL2(numbers("strength", strength, NONNEGATIVE), axis, sequences(strength=strength))


def _norms(x: jax.Array, axis: Axis) -> jax.Array:
    return root(jnp.sum(squared(x), axis, keepdims=True))


class GroupL2(Prox):
    strength: Any
    axis: Axis = static()
    sequences: Sequences = static(default=())

    def _strength(self, x: jax.Array) -> jax.Array:
        return fitted("strength", self.strength, x, self.axis)

    def _terms(self, params: Tree) -> list[jax.Array]:
        return [self._strength(x) * _norms(x, self.axis) for x in jax.tree.leaves(params)]

    def apply_scaled(self, u: Tree, step: jax.Array, scale: Tree) -> Tree:
        def of_leaf(x: jax.Array, d: Scalar) -> jax.Array:
            threshold = step.astype(x.real.dtype) * self._strength(x)
            if isinstance(d, float):
                return shrink(x, _norms(x, self.axis), threshold)
            # The answer is x·ρ/(ρ + threshold·d²), where ρ is its norm in the user's units.
            unit = shared(d, self.axis)
            poles = threshold * unit * (d / unit) ** 2
            length = secular_root(d / unit * jnp.abs(x), poles, self.axis)
            return x * ratio(length, length + poles, jnp.where(poles > 0, 0, 1)).astype(x.dtype)

        return jax.tree.map(of_leaf, u, scale)
