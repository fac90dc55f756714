"""Penalties on singular values."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from nesterov_optax._core.hyperparameters import NONNEGATIVE, numbers
from nesterov_optax._core.trees import (
    Scalar,
    Tree,
)
from nesterov_optax.prox.base import (
    Prox,
    fitted,
    least,
    shared,
)


def nuclear(strength: ArrayLike) -> Prox:
    """`strength` times the sum of the singular values of each leaf, which must be a matrix."""
    return Nuclear(numbers("strength", strength, NONNEGATIVE))


class Nuclear(Prox):
    strength: Any

    def _strength(self, x: jax.Array) -> jax.Array:
        if x.ndim != 2:
            raise ValueError(
                f"`prox.nuclear` needs matrices, got a leaf of shape {x.shape}. Use `prox.by_leaf`"
                " to choose the leaves."
            )
        return fitted("strength", self.strength, x, axis=None).reshape(())

    def _terms(self, params: Tree) -> list[jax.Array]:
        return [self._strength(x) * jnp.linalg.svdvals(x) for x in jax.tree.leaves(params)]

    def apply_scaled(self, u: Tree, step: jax.Array, scale: Tree) -> Tree:
        def of_leaf(x: jax.Array, d: Scalar) -> jax.Array:
            strength = self._strength(x) * shared(d, None)
            return _singular_value_threshold(x, step.astype(strength.dtype) * strength)

        return jax.tree.map(of_leaf, u, scale)

    def tie(self, scale: Tree) -> Tree:
        return jax.tree.map(least, scale)


@jax.custom_jvp
def _singular_value_threshold(matrix: jax.Array, threshold: jax.Array) -> jax.Array:
    left, values, right = jnp.linalg.svd(matrix, full_matrices=False)
    return _product(left * jnp.maximum(values - threshold, 0).astype(left.dtype), right)


@_singular_value_threshold.defjvp
def _singular_value_threshold_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """By divided differences. The SVD's own derivative is NaN where singular values repeat."""
    (matrix, threshold), (change, threshold_change) = primals, tangents
    left, values, right = jnp.linalg.svd(matrix, full_matrices=False)
    kept = (values >= threshold).astype(values.dtype)
    shrunk = jnp.maximum(values - threshold, 0)

    def slope(rise: jax.Array, run: jax.Array, fallback: jax.Array) -> jax.Array:
        ratio = jnp.where(run == 0, fallback, rise / jnp.where(run == 0, 1, run))
        return ratio.astype(matrix.dtype)

    # Two kept values differ by as much after the shift as before it, whatever the rounding.
    gaps = jnp.where(kept[:, None] == kept, 0, values[:, None] - values)
    stretch = slope(shrunk[:, None] - shrunk, gaps, kept)
    rotation = slope(shrunk[:, None] + shrunk, values[:, None] + values, kept)
    outward = slope(shrunk, values, kept)

    by_left, by_right = _product(left.conj().T, change), _product(change, right.conj().T)
    core = _product(by_left, right.conj().T)
    inside = (stretch * (core + core.conj().T) + rotation * (core - core.conj().T)) / 2
    inside -= jnp.diag(kept * threshold_change).astype(matrix.dtype)
    tangent = (
        _product(left, _product(inside, right))
        + _product((by_right - _product(left, core)) * outward, right)
        + _product(left * outward, by_left - _product(core, right))
    )
    return _singular_value_threshold(matrix, threshold), tangent


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    # An accelerator's default precision would leave a projection 10⁻³ off.
    return jnp.matmul(a, b, precision="highest")
