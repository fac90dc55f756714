"""Operators on singular values and eigenvalues."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from nesterov_optax._core.hyperparameters import NONNEGATIVE, numbers
from nesterov_optax._core.trees import (
    Scalar,
    Tree,
    epsilon,
)
from nesterov_optax._core.vectors import ratio
from nesterov_optax.prox.base import (
    Prox,
    fitted,
    joined,
    least,
    product,
    shared,
)

_ROUNDING = 4  # eps·√n of the largest singular value: what rounding may leave of one that is 0


def nuclear(strength: ArrayLike) -> Prox:
    """`strength` times the sum of the singular values of each leaf, which must be a matrix."""
    return Nuclear(numbers("strength", strength, NONNEGATIVE))


def positive_semidefinite() -> Prox:
    """The constraint that each leaf is a symmetric or Hermitian matrix with no negative eigenvalue.

    Examples:
        >>> print(nag.prox.positive_semidefinite().apply(jnp.array([[0, 4], [0, 0]]), 1).round(4))
        [[1. 1.]
         [1. 1.]]
    """
    return PositiveSemidefinite()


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
        return [_nuclear_norm(self._strength(x), x) for x in jax.tree.leaves(params)]

    def apply_scaled(self, u: Tree, step: jax.Array, scale: Tree) -> Tree:
        def of_leaf(x: jax.Array, d: Scalar) -> jax.Array:
            strength = self._strength(x) * shared(d, None)
            return _singular_value_threshold(x, step.astype(strength.dtype) * strength)

        return jax.tree.map(of_leaf, u, scale)

    def tie(self, scale: Tree) -> Tree:
        return jax.tree.map(least, scale)


class PositiveSemidefinite(Prox):
    def apply_scaled(self, u: Tree, step: jax.Array, scale: Tree) -> Tree:
        return jax.tree.map(lambda x: _positive_part(_hermitian(_square(x))), u)

    def tie(self, scale: Tree) -> Tree:
        return jax.tree.map(lambda d: _outer_scale(_square(d)), scale)


def _square(x: jax.Array) -> jax.Array:
    if x.ndim != 2 or x.shape[0] != x.shape[1]:
        raise ValueError(
            f"`prox.positive_semidefinite` needs square matrices, got a leaf of shape {x.shape}."
            " Use `prox.by_leaf` to choose the leaves."
        )
    return x


def _hermitian(x: jax.Array) -> jax.Array:
    return x / 2 + x.conj().T / 2


def _outer_scale(scale: jax.Array) -> jax.Array:
    """Powers of two sᵢ·sⱼ, which leave the cone as it is, just below `scale`."""
    exponents = jnp.frexp(jnp.minimum(scale, scale.T))[1] - 1
    diagonal = jnp.diagonal(exponents)
    spare = 2 * exponents - diagonal[:, None] - diagonal
    halves = (2 * diagonal + jnp.min(spare, 1, initial=0)) // 4
    return jnp.ldexp(jnp.ones_like(scale), halves[:, None] + halves)


@jax.custom_jvp
def _nuclear_norm(strength: jax.Array, matrix: jax.Array) -> jax.Array:
    return jnp.sum(strength * jnp.linalg.svdvals(matrix))


@_nuclear_norm.defjvp
def _nuclear_norm_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (strength, matrix), (strength_change, change) = primals, tangents
    norm = _nuclear_norm(jnp.ones_like(strength), matrix)
    slope = jnp.sum((_polar_factor(matrix).conj() * change).real)
    return _nuclear_norm(*primals), strength_change * norm + strength * slope


def _beyond_rounding(values: jax.Array) -> jax.Array:
    noise: float = _ROUNDING * len(values) ** 0.5 * epsilon(values.dtype)
    return values > noise * jnp.max(values, initial=0)


@jax.custom_jvp
def _polar_factor(matrix: jax.Array) -> jax.Array:
    """The nuclear norm's gradient among the matrices of the same rank."""
    left, values, right = jnp.linalg.svd(matrix, full_matrices=False)
    return product(left * _beyond_rounding(values).astype(left.dtype), right)


@_polar_factor.defjvp
def _polar_factor_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """It is the slope of the threshold between two levels below the least value that counts."""
    values = jnp.linalg.svdvals(jax.lax.stop_gradient(primals[0]))
    level = jnp.min(values, where=_beyond_rounding(values), initial=jnp.inf) / 3
    level = jnp.where(level < jnp.inf, level, 1)

    def slope(matrix: jax.Array) -> jax.Array:
        low, high = (_singular_value_threshold(matrix, k * level) for k in (1, 2))
        return (low - high) / level.astype(matrix.dtype)

    return _polar_factor(*primals), jax.jvp(slope, primals, tangents)[1]


@jax.custom_jvp
def _singular_value_threshold(matrix: jax.Array, threshold: jax.Array) -> jax.Array:
    left, values, right = jnp.linalg.svd(matrix, full_matrices=False)
    return product(left * jnp.maximum(values - threshold, 0).astype(left.dtype), right)


@_singular_value_threshold.defjvp
def _singular_value_threshold_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """By divided differences. The SVD's own derivative is NaN where singular values repeat."""
    (matrix, threshold), (change, threshold_change) = jax.lax.stop_gradient(primals), tangents
    left, values, right = jnp.linalg.svd(matrix, full_matrices=False)
    kept = (values >= threshold).astype(values.dtype)
    shrunk = jnp.maximum(values - threshold, 0)

    def slope(rise: jax.Array, run: jax.Array, fallback: jax.Array) -> jax.Array:
        return jnp.where(run == 0, fallback, rise / jnp.where(run == 0, 1, run)).astype(
            matrix.dtype
        )

    # Two kept values differ by as much after the shift as before it, whatever the rounding.
    gaps = jnp.where(kept[:, None] == kept, 0, values[:, None] - values)
    stretch = slope(shrunk[:, None] - shrunk, gaps, kept)
    rotation = slope(shrunk[:, None] + shrunk, values[:, None] + values, kept)
    outward = slope(shrunk, values, kept)

    by_left, by_right = product(left.conj().T, change), product(change, right.conj().T)
    core = product(by_left, right.conj().T)
    inside = (stretch * (core + core.conj().T) + rotation * (core - core.conj().T)) / 2
    inside -= jnp.diag(kept * threshold_change).astype(matrix.dtype)
    tangent = (
        product(left, product(inside, right))
        + product((by_right - product(left, core)) * outward, right)
        + product(left * outward, by_left - product(core, right))
    )
    tangent = _differentiable(tangent, _threshold_by_dilation, primals, tangents)
    return _singular_value_threshold(*primals), tangent


@jax.custom_jvp
def _positive_part(matrix: jax.Array) -> jax.Array:
    values, vectors = jnp.linalg.eigh(matrix)
    kept = jnp.maximum(values, 0).astype(matrix.dtype)
    return _hermitian(product(vectors * kept, vectors.conj().T))


@_positive_part.defjvp
def _positive_part_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """By divided differences (Daleckii and Krein), which bear repeated eigenvalues."""
    values, vectors = jnp.linalg.eigh(jax.lax.stop_gradient(primals[0]))
    kept, sizes = jnp.maximum(values, 0), jnp.abs(values)
    slopes = ratio(kept[:, None] + kept, sizes[:, None] + sizes, 1.0)
    tangent = _hermitian(_weighted_in(vectors, slopes, tangents[0]))
    tangent = _differentiable(tangent, _positive_part_by_sylvester, primals, tangents)
    return _positive_part(*primals), tangent


def _weighted_in(basis: jax.Array, weights: jax.Array, matrix: jax.Array) -> jax.Array:
    """Multiplies the entries that `matrix` has in `basis` by `weights`."""
    core = product(product(basis.conj().T, matrix), basis) * weights.astype(matrix.dtype)
    return product(product(basis, core), basis.conj().T)


# Eigenvectors have no derivative where eigenvalues repeat, so the rules above hold them still. The
# higher derivatives come from an equation that has none in it, but is slower and less accurate.


def _differentiable(
    tangent: jax.Array, function: Callable[..., jax.Array], primals: Any, tangents: Any
) -> jax.Array:
    """Gives `tangent` the derivatives in `primals` that the tangent of `function` has.

    It solves a system whose matrix is the identity in value, so it costs nothing until that matrix
    is differentiated. A nested `custom_jvp` would be dropped in reverse mode.
    """
    known, split = joined((tangent, tangents))

    def system(unknowns: jax.Array) -> jax.Array:
        result, changes = split(unknowns)
        moving, still = (
            jax.jvp(function, at, changes)[1] for at in (primals, jax.lax.stop_gradient(primals))
        )
        return joined((result - (moving - still), changes))[0]

    def solve(_: Any, right_side: jax.Array) -> jax.Array:
        return right_side

    # One vector, because JAX cannot transpose a system with a part that is known to be 0.
    solution = jax.lax.custom_linear_solve(system, known, solve, solve)
    result: jax.Array = split(solution)[0]
    return result


@jax.custom_jvp
def _positive_part_by_sylvester(matrix: jax.Array) -> jax.Array:
    return _positive_part.fun(matrix)


@_positive_part_by_sylvester.defjvp
def _sylvester_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """With P the positive part of A, P(P − A) = 0 gives |A|·dP + dP·|A| = P·dA + dA·P."""
    (matrix,), (change,) = primals, tangents
    positive = _positive_part_by_sylvester(matrix)
    values, vectors = jnp.linalg.eigh(jax.lax.stop_gradient(matrix))
    inverses = ratio(1.0, jnp.abs(values)[:, None] + jnp.abs(values), 0.0)

    def both_sides(a: jax.Array, x: jax.Array) -> jax.Array:
        return product(a, x) + product(x, a)

    return positive, jax.lax.custom_linear_solve(
        lambda x: both_sides(2 * positive - matrix, x),
        both_sides(positive, change),
        solve=lambda _, b: _weighted_in(vectors, inverses, b),
        transpose_solve=lambda _, b: _weighted_in(vectors.conj(), inverses, b),
    )


def _threshold_by_dilation(matrix: jax.Array, threshold: jax.Array) -> jax.Array:
    """[[0, M], [Mᴴ, 0]] has the singular values of M, and their negatives, for eigenvalues."""
    rows, columns = matrix.shape
    upper = jnp.pad(matrix, ((0, columns), (rows, 0)))
    shift = jnp.diag(jnp.full(rows + columns, threshold)).astype(matrix.dtype)
    return 2 * _positive_part_by_sylvester(upper + upper.conj().T - shift)[:rows, rows:]
