"""When `auto_fista` gives up its momentum for proximal gradient steps with backtracking."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.trees import Tree, scalar_dtype

_FIRST_PATIENCE = 200  # steps without a record; long, since a safe phase loses the momentum
_MAX_PATIENCE = 2**29  # so that doubling it fits in an int32
_SAFE_SHARE = 20  # the patience over a safe phase's length, which keeps its cost near 5%
_MAX_GROWTH = 1e3  # of the fallback point over the record point; the proof needs some bound


class Safeguard(NamedTuple):
    """A record is a residual below half the last record. A safe phase has no momentum."""

    refuge: Tree  # the fallback: the last accepted point not far larger than the record point
    record_size: jax.Array  # the largest entry of the point that set the record
    record_residual: jax.Array
    waited: jax.Array  # steps since the last record or safe phase
    patience: jax.Array  # how many of those start a safe phase
    safe_steps: jax.Array  # how many remain

    @property
    def active(self) -> jax.Array:
        """Whether a safe phase is under way."""
        return self.safe_steps > 0


def start(params: Tree) -> Safeguard:
    dtype = scalar_dtype(params)
    return Safeguard(
        refuge=params,
        record_size=jnp.full((), jnp.inf, dtype),
        record_residual=jnp.full((), jnp.inf, dtype),
        waited=jnp.zeros((), jnp.int32),
        patience=jnp.full((), _FIRST_PATIENCE, jnp.int32),
        safe_steps=jnp.zeros((), jnp.int32),
    )


def observe(
    guard: Safeguard,
    point: Tree,
    size: jax.Array,
    residual: jax.Array,
    accepted: jax.Array,
    full_step: jax.Array,
) -> tuple[Safeguard, jax.Array]:
    """Returns the next state, and whether the method must return to the fallback point.

    Args:
        guard: The current state.
        point: Where the gradient was taken.
        size: Its largest entry.
        residual: A bound on the norm of a subgradient there, or infinity.
        accepted: Whether the method goes on from `point`.
        full_step: Whether the step was long enough to count towards a safe phase.
    """
    record = residual < guard.record_residual / 2
    record_size = jnp.where(record, size, guard.record_size)
    bounded = size <= _MAX_GROWTH * record_size
    waited = jnp.where(record | guard.active, 0, optax.safe_increment(guard.waited))
    expired = accepted & (waited >= guard.patience)
    remaining = jnp.maximum(guard.safe_steps - full_step.astype(jnp.int32), 0)
    return Safeguard(
        refuge=optax.tree.where(accepted & bounded, point, guard.refuge),
        record_size=record_size,
        record_residual=jnp.where(record, residual, guard.record_residual),
        waited=waited,
        patience=jnp.where(expired, jnp.minimum(2 * guard.patience, _MAX_PATIENCE), guard.patience),
        safe_steps=jnp.where(expired, guard.patience // _SAFE_SHARE, remaining),
    ), expired & ~bounded
