"""The projection onto the solutions of linear equations."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from nesterov_optax._core.hyperparameters import Range, is_traced, numbers
from nesterov_optax._core.linear_algebra import pivoted_qr
from nesterov_optax._core.tracing import enable_x64
from nesterov_optax._core.trees import Tree, epsilon, working_dtype
from nesterov_optax.prox.base import Prox, joined, product, refuse_complex

_FINITE = Range(lambda x: abs(x) < np.inf, "finite")
_DEPENDENT = 16  # eps of a row's length: with less left beside the others, it is their combination
_CONSISTENT = 2 / 3  # the power of eps to which a redundant target agrees, as it may be a long sum


def affine(matrix: ArrayLike, target: ArrayLike) -> Prox:
    """The constraint `matrix` @ x = `target`, where x is all leaves, flattened and joined.

    Rows may be redundant, and each may have a unit of its own. Equations that contradict each other
    raise, or give NaN if they are traced.

    Args:
        matrix: A row for each equation. A vector is one row.
        target: A number for each row, or one for all.

    Examples:
        >>> print(nag.prox.affine([[1.0, 1.0]], [1.0]).apply(jnp.array([2.0, 0.0]), 1.0).round(4))
        [ 1.5 -0.5]
    """
    rows, wanted = numbers("matrix", matrix, _FINITE), numbers("target", target, _FINITE)
    rows = rows[None] if np.ndim(rows) == 1 else rows
    if np.ndim(rows) != 2 or not np.size(rows) or np.shape(wanted) not in ((), (len(rows),)):
        raise ValueError(
            "`matrix` must have a row for each equation, and `target` a number for each row. Got"
            f" shapes {np.shape(matrix)} and {np.shape(target)}."
        )
    wanted = np.full(len(rows), wanted) if isinstance(wanted, float) else wanted
    eps = max(epsilon(working_dtype(jnp.result_type(x))) for x in (rows, wanted))

    if is_traced(rows):
        kept, factors = _independent(jax.lax.stop_gradient(rows), eps), None
    else:
        kept = _on_host(_independent, rows, eps)
        factors = _on_host(_factorized, rows, kept)
    if is_traced(rows) or is_traced(wanted):
        unmet = _unmet(*jax.lax.stop_gradient((rows, wanted, kept)), eps)
        return Affine(rows, jnp.where(unmet.any(), jnp.nan, wanted), kept, factors)
    if (unmet := np.flatnonzero(_on_host(_unmet, rows, wanted, kept, eps))).size:
        raise ValueError(
            f"The equations of `prox.affine` are inconsistent: to within rounding, row {unmet[0]}"
            " of `matrix` is a combination of other rows, but its target is not that of theirs."
        )
    return Affine(rows, wanted, kept, factors)


def _on_host(function: Any, *arrays: Any) -> Any:
    """Computes now and in float64, whatever is being traced and in whichever precision."""
    with enable_x64(), jax.ensure_compile_time_eval():
        return jax.device_get(function(*(np.asarray(x, np.float64) for x in arrays)))


class _Factors(NamedTuple):
    """The equations say basisᵀ·x = triangle⁻ᵀ·selector·target."""

    basis: jax.Array
    triangle: jax.Array
    selector: jax.Array

    def coordinates(self, target: jax.Array) -> jax.Array:
        return solve_triangular(self.triangle, product(self.selector, target), trans="T")


class Affine(Prox):
    matrix: Any
    target: Any
    kept: Any  # 1 for each row of an independent set, and 0 for the others
    factors: _Factors | None  # of a concrete matrix, so that `apply` need not factorize it

    def apply_scaled(self, u: Tree, step: jax.Array, scale: Tree) -> Tree:
        refuse_complex(u, "`prox.affine`")
        x, split = joined(u)
        if np.shape(self.matrix)[-1] != x.size:
            raise ValueError(
                f"`matrix` has {np.shape(self.matrix)[-1]} columns, but the parameters have"
                f" {x.size} entries in all. Use `prox.by_leaf` to choose the leaves."
            )
        matrix, target, kept, factors = jax.tree.map(
            lambda a: jnp.asarray(a, x.dtype), (self.matrix, self.target, self.kept, self.factors)
        )
        if not all(isinstance(d, float) for d in jax.tree.leaves(scale)):
            factors = _factorized(matrix * joined(scale)[0], kept)
        else:
            factors = (
                _factorized(matrix, kept) if factors is None else _known(matrix, kept, factors)
            )
        # Where the equations leave one point, rounding must not pass for a free direction.
        x = jnp.where(jnp.sum(kept) == x.size, 0 * x, x)
        excess = product(x, factors.basis) - factors.coordinates(target)
        return split(x - product(factors.basis, excess))

    def is_polyhedral(self) -> bool:
        return True


def _sizes(matrix: jax.Array, axis: int) -> jax.Array:
    largest = jnp.max(jnp.abs(jax.lax.stop_gradient(matrix)), axis, keepdims=True)
    return jnp.where(largest > 0, largest, 1)


@jax.jit
def _factorized(matrix: jax.Array, kept: jax.Array) -> _Factors:
    """QR with pivots and sorted rows, which bears columns of any size (Cox and Higham, 1998)."""
    kept = jax.lax.stop_gradient(kept)
    weights = kept[:, None] / _sizes(matrix, 1)
    # Each redundant row makes way for an equation in an extra unknown, so the rank is full.
    tall = jnp.concatenate([(weights * matrix).T, jnp.diag(1 - kept)])
    order = jnp.argsort(-jnp.max(jnp.abs(tall), 1))
    basis, triangle, pivots = pivoted_qr(tall[order])
    basis = jnp.zeros_like(basis).at[order].set(basis, unique_indices=True)
    return _Factors(
        basis[: matrix.shape[1]] * kept[pivots], triangle, jnp.diagflat(weights)[pivots]
    )


@jax.custom_jvp
def _known(matrix: jax.Array, kept: jax.Array, factors: _Factors) -> _Factors:
    """Returns `factors`, as a function of `matrix`."""
    return factors


@_known.defjvp
def _known_jvp(primals: Any, tangents: Any) -> Any:
    return jax.jvp(_factorized, primals[:2], tangents[:2])


def _balanced(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The matrix without the units of its rows and columns, and those of its rows."""
    matrix = matrix.astype(working_dtype(matrix.dtype))
    matrix = matrix / _sizes(matrix / _sizes(matrix, 1), 0)
    units = _sizes(matrix, 1)
    units *= jnp.maximum(jnp.linalg.norm(matrix / units, axis=1, keepdims=True), 1)
    return matrix / units, units[:, 0]


@jax.jit
def _independent(matrix: jax.Array, eps: float) -> jax.Array:
    matrix, _ = _balanced(matrix)
    _, triangle, pivots = pivoted_qr(matrix.T)
    left = jnp.abs(jnp.diagonal(triangle))
    kept = (left > _DEPENDENT * eps * len(matrix) ** 0.5).astype(matrix.dtype)
    return jnp.zeros(len(matrix), matrix.dtype).at[pivots[: len(left)]].set(kept)


@jax.jit
def _unmet(matrix: jax.Array, target: jax.Array, kept: jax.Array, eps: float) -> jax.Array:
    """The redundant equations that a solution of the others misses."""
    matrix, units = _balanced(matrix)
    target = target.astype(matrix.dtype) / units
    factors = _factorized(matrix, kept.astype(matrix.dtype))
    x = product(factors.basis, factors.coordinates(target))
    terms = product(jnp.abs(matrix), jnp.abs(x)) + jnp.abs(target)
    allowed: jax.Array = eps**_CONSISTENT * terms + _DEPENDENT * eps * jnp.max(jnp.abs(x))
    return (kept == 0) & (jnp.abs(product(matrix, x) - target) > allowed)
