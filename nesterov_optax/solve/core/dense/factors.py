"""Cholesky's factorization of a matrix of which, as a rule, only a small part is in use."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from nesterov_optax._core.linear_algebra import cholesky, cholesky_solve
from nesterov_optax._core.tracing import run_if
from nesterov_optax._core.trees import DType

# Rows: so few take a tenth of the time of 256, and leave the threads of OpenBLAS asleep.
SMALL = 120

Pick: TypeAlias = Callable[[jax.Array, int], jax.Array]  # takes some entries along an axis


class Factor(NamedTuple):
    """Of the rows in use if they are few, and otherwise of all."""

    few: jax.Array
    rows: jax.Array  # which those are
    all: jax.Array
    is_small: jax.Array
    is_definite: jax.Array


def none(size: int, dtype: DType) -> Factor:
    few, no = SMALL * (size > SMALL), jnp.zeros((), bool)
    zeros = jnp.zeros((size, size), dtype)
    return Factor(zeros[:few, :few], jnp.zeros(few, jnp.int32), zeros, ~no, no)


def of(
    block: Callable[[Pick], jax.Array], used: jax.Array, old: Factor, wanted: jax.Array
) -> Factor:
    """`old`, unless a new one is `wanted`. `block` gives the matrix on the rows that it picks."""
    if len(used) <= SMALL:
        whole = cholesky(block(lambda x, _: x))
        return old._replace(all=whole, is_definite=~jnp.isnan(whole[-1, -1]))
    rows, is_small = jnp.argsort(~used)[:SMALL].astype(jnp.int32), used.sum() <= SMALL
    few, _ = run_if(
        wanted & is_small,
        lambda _: cholesky(block(lambda x, axis: x.take(rows, axis, mode="clip"))),
        old.few,
    )
    whole, _ = run_if(wanted & ~is_small, lambda _: cholesky(block(lambda x, _: x)), old.all)
    last = jnp.where(is_small, few[-1, -1], whole[-1, -1])
    return Factor(few, rows, whole, is_small, is_definite=~jnp.isnan(last))


def solve(factor: Factor, targets: jax.Array) -> Any:
    def on_few() -> jax.Array:
        solved = cholesky_solve(factor.few, targets[factor.rows])
        return jnp.zeros_like(targets).at[factor.rows].set(solved)

    def on_all() -> Any:
        return cholesky_solve(factor.all, targets)

    return on_all() if len(targets) <= SMALL else jax.lax.cond(factor.is_small, on_few, on_all)
