"""The product of a constant sparse matrix and an array, at about SciPy's speed.

XLA's scatter is slow on a CPU, and JAX's transpose of a gather is a scatter. So the matrix is kept
by rows and by columns, and the product's transpose is the same product with the two swapped.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

_WIDTH = 8  # narrower chunks leave more to scatter, and wider ones more padding


class Chunks(NamedTuple):
    """A matrix's rows, cut into padded chunks of one width, so that a dense row costs no more."""

    values: Any
    columns: Any
    rows: Any  # one for each chunk

    @classmethod
    def of(cls, csr: Any) -> "Chunks":
        lengths = np.diff(csr.indptr)
        padding = -lengths % _WIDTH
        ends = np.repeat(csr.indptr[1:], padding)
        stored = np.ones(csr.nnz + len(ends), bool)
        padded = ends + np.arange(len(ends))
        stored[padded] = False
        values, columns = np.zeros(len(stored), csr.dtype), np.empty(len(stored), np.int32)
        values[stored], columns[stored] = csr.data[: csr.nnz], csr.indices[: csr.nnz]
        # Padding repeats the row's last column, so that 0·∞ cannot spoil a row that is finite.
        columns[padded] = csr.indices[ends - 1]
        rows = np.repeat(np.arange(len(lengths), dtype=np.int32), (lengths + padding) // _WIDTH)
        return cls(values.reshape(-1, _WIDTH), columns.reshape(-1, _WIDTH), rows)


def product(by_row: Chunks, by_column: Chunks, height: int, operand: jax.Array) -> jax.Array:
    """Contracts the matrix's columns with the first axis of `operand`."""
    operand = operand.astype(jnp.result_type(by_row.values, operand))
    return _product_p.bind(operand, *by_row, *by_column, height=height)  # type: ignore[no-any-return]


def _multiply(operand: jax.Array, *chunks: jax.Array, height: int) -> jax.Array:
    values, columns, rows = chunks[:3]
    total = jnp.zeros((height, *operand.shape[1:]), operand.dtype)
    if not len(rows):
        return total
    # XLA would fuse the operand's computation into the gathers, and repeat it for each non-zero.
    # It does not fuse through a scatter, as it does through `optimization_barrier` on a CPU.
    operand = operand.at[columns[0, :1]].add(0)
    values = jnp.expand_dims(values.astype(operand.dtype), range(2, operand.ndim + 1))
    unchecked: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    # Written out, the sum fuses with its gathers. A reduction takes twice as long.
    terms = (values[:, k] * operand.at[columns[:, k]].get(**unchecked) for k in range(_WIDTH))
    return total.at[rows].add(sum(terms), indices_are_sorted=True, **unchecked)


def _shape(operand: Any, *chunks: Any, height: int) -> Any:
    return jax.core.ShapedArray((height, *operand.shape[1:]), operand.dtype)


def _tangent(tangent: Any, operand: Any, *chunks: Any, height: int) -> Any:
    return _product_p.bind(tangent, *chunks, height=height)


def _transpose(cotangent: Any, operand: Any, *chunks: Any, height: int) -> list[Any]:
    swapped = *chunks[3:], *chunks[:3]
    pulled = _product_p.bind(
        ad.instantiate_zeros(cotangent), *swapped, height=operand.aval.shape[0]
    )
    return [pulled, *[None] * len(chunks)]


def _batched(_: Any, arrays: Any, axes: Any, *, height: int) -> tuple[Any, int | None]:
    if all(axis is None for axis in axes):
        return _product_p.bind(*arrays, height=height), None
    if any(axis is not None for axis in axes[1:]):  # a `cond` under `vmap` batches all it reads
        return jax.vmap(functools.partial(_multiply, height=height), tuple(axes))(*arrays), 0
    operand = jnp.moveaxis(arrays[0], axes[0], -1)
    return _product_p.bind(operand, *arrays[1:], height=height), operand.ndim - 1


# `custom_vjp` has no forward derivative, and `custom_jvp` cannot choose its own transpose.
_product_p = core.Primitive("sparse_product")
_product_p.def_impl(jax.jit(_multiply, static_argnames="height"))
_product_p.def_abstract_eval(_shape)
ad.defjvp(_product_p, _tangent, *[None] * 6)
ad.primitive_transposes[_product_p] = _transpose
batching.fancy_primitive_batchers[_product_p] = _batched
mlir.register_lowering(_product_p, mlir.lower_fun(_multiply, multiple_results=False))
