"""Factorizations that are safe under `vmap`, and on every platform."""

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


@jax.custom_jvp
def pivoted_qr(matrix: jax.Array) -> Any:
    """Q, R and the order of the columns. JAX's own runs on the host for a GPU, and not on a TPU."""
    own = functools.partial(jax.scipy.linalg.qr, mode="economic", pivoting=True)
    return jax.lax.platform_dependent(matrix, cpu=own, default=ordered_qr)


@pivoted_qr.defjvp
def _pivoted_qr_jvp(primals: Any, tangents: Any) -> Any:
    with jax.default_matmul_precision("highest"):  # JAX's rule takes the device's default
        return jax.jvp(pivoted_qr.fun, primals, tangents)


def ordered_qr(matrix: jax.Array) -> Any:
    """Gram-Schmidt finds the order, largest remainder first, and a plain QR does the rest."""

    def take(turn: jax.Array, carry: Any) -> Any:
        rest, turns = carry
        largest = jnp.max(jnp.abs(rest))
        rest /= jnp.where(largest > 0, largest, 1)  # or the squares could underflow
        squares = jnp.sum(rest**2, 0)
        pivot = jnp.argmax(jnp.where(turns == last, squares, -1))
        column = rest[:, pivot, None]
        shares = jnp.sum(column * rest, 0) / jnp.where(largest > 0, squares[pivot], 1)
        return (rest - column * shares).at[:, pivot].set(0), turns.at[pivot].set(turn)

    last = min(matrix.shape)
    start = jax.lax.stop_gradient(matrix), jnp.full(matrix.shape[1], last)
    order = jnp.argsort(jax.lax.fori_loop(0, last, take, start)[1]).astype(jnp.int32)
    return *jnp.linalg.qr(matrix[:, order]), order
