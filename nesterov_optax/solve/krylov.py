"""Conjugate gradients that can pause, and that tell small curvature from none.

The operator is symmetric and scaled, so that its rows have about length 1.
"""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax._core.vectors import dots, first_that_holds, normalized, ratio
from nesterov_optax.solve.problem import Linear
from nesterov_optax.solve.vector import Vector, choose

# The first residuals are kept, to make each new one orthogonal to them again. Rounding otherwise
# delays an ill-conditioned solve severalfold. Large problems keep fewer, and sharded ones none.
_BASIS_VECTORS, _BASIS_NUMBERS = 256, 2**17
_BLOCK = 16  # vectors of the basis that are taken at once
_DOUBTFUL = 32  # eps: a smaller curvature may be the rounding of the product, so it is remeasured
_AGREEMENT = 0.4  # between two measurements of a real curvature


class Outcome(enum.IntEnum):
    RUNNING = 0
    SOLVED = 1
    FLAT = 2  # `direction` has no curvature that rounding could not explain
    NEGATIVE = 3  # `direction` has negative curvature
    BROKEN = 4  # a product was not finite


class Goal(NamedTuple):
    """Stop when ‖r‖ ≤ `enough`, or ‖r‖ ≤ `forcing` and ‖r‖ ≤ `min_curvature`·‖solution‖."""

    enough: Any
    forcing: Any = 0.0
    min_curvature: Any = 0.0


class Krylov(NamedTuple):
    """Vectors and squares are in the `unit` of the target, which keeps them in range."""

    unit: jax.Array
    solution: Vector
    residual: Vector
    direction: Vector
    best: Vector  # the solution with the least residual, since the last blows up if one is flat
    basis: jax.Array  # by rows
    squared: jax.Array  # ‖residual‖²
    least_squared: jax.Array
    energy: jax.Array  # ⟨solution, A solution⟩
    least_curvature: jax.Array  # the Rayleigh quotient of `solution`
    best_curvature: jax.Array
    curvature: jax.Array  # the Rayleigh quotient of the last direction that was tried
    remeasuring: jax.Array
    count: jax.Array  # type: ignore[assignment]
    outcome: jax.Array


def flat_curvature(eps: float) -> float:
    """Along a flat direction, what the direction's own rounding leaves stays below this."""
    return float(eps**1.5 / 100)


def start(target: Vector, basis: jax.Array | None = None) -> Krylov:
    """`basis` is that of an earlier solve, whose memory is used again."""
    target, unit = normalized(target)
    if basis is None:
        rows = min(_BASIS_VECTORS, target.size + _BLOCK - 1, _BASIS_NUMBERS // target.size)
        is_whole = len(target.blocks) == 1 and not any(jax.typeof(target.blocks[0]).sharding.spec)
        basis = jnp.zeros((rows - rows % _BLOCK if is_whole else 0, target.size), unit.dtype)
    squared, zero, count = target @ target, target.filled(0), jnp.zeros((), jnp.int32)
    unknown = jnp.full_like(squared, jnp.inf)
    return Krylov(
        unit=unit,
        solution=zero,
        residual=target,
        direction=target,
        best=zero,
        basis=basis,
        squared=squared,
        least_squared=squared,
        energy=jnp.zeros_like(squared),
        least_curvature=unknown,
        best_curvature=unknown,
        curvature=unknown,
        remeasuring=jnp.zeros((), bool),
        count=count,
        outcome=count + int(Outcome.RUNNING),
    )


def advance(
    state: Krylov, apply: Linear, goal: Goal, limit: Any, eps: float, product_eps: float
) -> Krylov:
    """Iterates until there is an outcome, or `count` reaches `limit`."""
    enough, forcing = (goal.enough / state.unit) ** 2, (goal.forcing / state.unit) ** 2

    def iterate(k: Krylov) -> Krylov:
        image = apply(k.direction)
        quadratic_form, length, overlap = dots(
            (k.direction, image), (k.direction, k.direction), (k.direction, k.residual)
        )
        curvature = quadratic_form / length
        flat = jnp.abs(curvature) <= flat_curvature(eps)
        flat |= k.remeasuring & (jnp.abs(curvature - k.curvature) > _AGREEMENT * jnp.abs(curvature))
        doubtful = ~flat & ~k.remeasuring & (jnp.abs(curvature) < _DOUBTFUL * product_eps)
        moving = ~flat & ~doubtful & (curvature > 0) & (curvature < jnp.inf)

        step = jnp.where(moving, overlap / quadratic_form, 0)
        solution = k.solution + k.direction * step
        # A direction's length does not matter, so a doubtful one is tried again at another.
        residual, basis = _orthogonalized(k, choose(moving, k.residual - image * step, k.residual))
        residual = choose(moving, residual, k.residual)
        squared, size = dots((residual, residual), (solution, solution))
        kept = jnp.where(moving, squared / overlap, 0.7)
        direction = k.direction * kept + choose(moving, residual, residual.filled(0))

        energy = k.energy + step * overlap
        least_curvature, better = ratio(energy, size, jnp.inf), squared < k.least_squared
        solved = (squared <= enough) | (
            squared <= jnp.minimum(forcing, goal.min_curvature**2 * size)
        )
        outcome = first_that_holds(
            (~jnp.isfinite(curvature), int(Outcome.BROKEN)),
            (flat, int(Outcome.FLAT)),
            (~doubtful & (curvature < 0), int(Outcome.NEGATIVE)),
            (moving & solved, int(Outcome.SOLVED)),
            otherwise=k.outcome,
        )
        return Krylov(
            unit=k.unit,
            solution=solution,
            residual=residual,
            direction=direction,
            best=choose(better, solution, k.best),
            basis=basis,
            squared=squared,
            least_squared=jnp.where(better, squared, k.least_squared),
            energy=energy,
            least_curvature=least_curvature,
            best_curvature=jnp.where(better, least_curvature, k.best_curvature),
            curvature=curvature,
            remeasuring=doubtful,
            count=k.count + 1,
            outcome=outcome,
        )

    # Any other target gets an iteration, which checks the curvature that the goal assumed.
    solved = (state.outcome == int(Outcome.RUNNING)) & (state.squared == 0)
    state = state._replace(outcome=jnp.where(solved, int(Outcome.SOLVED), state.outcome))
    return jax.lax.while_loop(
        lambda k: (k.outcome == int(Outcome.RUNNING)) & (k.count < limit), iterate, state
    )


def _orthogonalized(k: Krylov, residual: Vector) -> tuple[Vector, jax.Array]:
    """Returns `residual` without its parts along the earlier ones, and the basis of those."""
    if not len(k.basis):
        return residual, k.basis
    # A remeasured direction leaves a zero row. Rows past the count are an earlier solve's.
    weight = jnp.where(k.remeasuring, 0, jax.lax.rsqrt(k.squared))
    newest = k.residual.blocks[0].ravel() * weight
    basis = jax.lax.dynamic_update_index_in_dim(k.basis, newest, k.count, 0)

    def remove(index: jax.Array, residual: jax.Array) -> jax.Array:
        block = jax.lax.dynamic_slice_in_dim(basis, index * _BLOCK, _BLOCK)
        filled = index * _BLOCK + jnp.arange(_BLOCK, dtype=jnp.int32) <= k.count
        return residual - jnp.where(filled, block @ residual, 0) @ block

    # Once the basis is incomplete it is dropped, since it would then spoil the recurrence.
    blocks = jnp.where(k.count < min(basis.shape), k.count // _BLOCK + 1, 0)
    whole = jax.lax.fori_loop(0 * blocks, blocks, remove, residual.blocks[0].ravel())
    return Vector((whole.reshape(residual.blocks[0].shape),)), basis
