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
from nesterov_optax._core.vectors import root
from nesterov_optax.prox.base import (
    Axis,
    Prox,
    Sequences,
    fitted,
    least,
    sequences,
    shared,
    shrink,
    squared,
    static,
)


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
            strength = self._strength(x) * shared(d, self.axis)
            return shrink(x, _norms(x, self.axis), step.astype(strength.dtype) * strength)

        return jax.tree.map(of_leaf, u, scale)

    def tie(self, scale: Tree) -> Tree:
        return jax.tree.map(lambda d: least(d, self.axis), scale)
