"""Factorizations that are safe under `vmap`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def in_turn(function: Callable[..., Any]) -> Callable[..., Any]:
    """Takes a batch one matrix at a time on a CPU.

    There, jaxlib's batched LAPACK calls wait for each other's threads, and can hang for ever.
    """

    @functools.wraps(function)
    def safe(*arrays: jax.Array) -> Any:
        single = jax.custom_batching.sequential_vmap(function)
        return jax.lax.platform_dependent(*arrays, cpu=single, default=function)

    return safe


@in_turn
def eigh(matrix: jax.Array) -> Any:
    return tuple(jnp.linalg.eigh(matrix, symmetrize_input=False))


@in_turn
def cholesky(matrix: jax.Array) -> jax.Array:
    """The upper factor, which is LAPACK's lower one as it lies, or NaN if there is none."""
    return jax.lax.linalg.cholesky(matrix.T, symmetrize_input=False).T


@in_turn
def cholesky_solve(factor: jax.Array, targets: jax.Array) -> jax.Array:
    return jax.scipy.linalg.cho_solve((factor.T, True), targets)
