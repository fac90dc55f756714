"""When `auto_fista` must give up its momentum for steps that are proven to descend."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.trees import Tree, scalar_dtype

_FIRST_PATIENCE = 200  # steps without a record before the first safe run
_SAFE_SHARE = 20  # a safe run lasts this fraction of the patience
_LEASH = 1e3  # how much larger than the record point a safe run's start may be
_MAX_PATIENCE = 2**29


class Safeguard(NamedTuple):
    """A record is a residual of at most half the last record."""

    refuge: Tree  # the last accepted point within the leash
    record_size: jax.Array  # the largest entry of the point that set the record
    record_residual: jax.Array
    waited: jax.Array  # steps since the last record or safe run
    patience: jax.Array
    safe_steps: jax.Array  # how many remain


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
    """Returns the next state, and whether the method must go back to the refuge.

    Args:
        guard: The current state.
        point: Where the gradient was taken.
        size: Its largest entry.
        residual: A bound on the norm of a subgradient there, or infinity.
        accepted: Whether the method goes on from `point`.
        full_step: Whether the step was long enough to count towards a safe run.
    """
    record = residual < guard.record_residual / 2
    record_size = jnp.where(record, size, guard.record_size)
    leashed = size <= _LEASH * record_size
    waited = jnp.where(record | (guard.safe_steps > 0), 0, optax.safe_increment(guard.waited))
    expired = accepted & (waited >= guard.patience)
    remaining = jnp.maximum(guard.safe_steps - full_step.astype(jnp.int32), 0)
    return Safeguard(
        refuge=optax.tree.where(accepted & leashed, point, guard.refuge),
        record_size=record_size,
        record_residual=jnp.where(record, residual, guard.record_residual),
        waited=waited,
        patience=jnp.where(expired, jnp.minimum(2 * guard.patience, _MAX_PATIENCE), guard.patience),
        safe_steps=jnp.where(expired, guard.patience // _SAFE_SHARE, remaining),
    ), expired & ~leashed
