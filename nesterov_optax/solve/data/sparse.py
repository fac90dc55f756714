"""What a function sees in the place of a SciPy sparse matrix."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO

from nesterov_optax.solve.data.product import Chunks, product

_general: Any = BCOO  # JAX attaches its operators later, where type checkers cannot see them


def from_scipy(matrix: Any) -> BCOO:
    """A copy in floats, without duplicates. It is on the host, where it keeps its digits."""
    dtype = matrix.dtype if matrix.dtype.kind in "fc" else np.dtype(float)
    if matrix.ndim != 2:
        entries = matrix.tocoo(copy=True)
        entries.sum_duplicates()
        indices = np.stack(entries.coords, axis=1, dtype=np.int32)
        parts = entries.data.astype(dtype), indices
        like: Any = jax.eval_shape(lambda parts: BCOO(parts, shape=matrix.shape), parts)
        return jax.tree.unflatten(jax.tree.structure(like), parts)  # type: ignore[no-any-return]
    csr = matrix.tocsr(copy=True)
    csr.sum_duplicates()
    csr.data = csr.data.astype(dtype, copy=False)
    rows = np.repeat(np.arange(csr.shape[0], dtype=np.int32), np.diff(csr.indptr))
    stored = csr.data, rows, csr.indices.astype(np.int32, copy=False)
    return SparseMatrix(csr.shape, stored, Chunks.of(csr), Chunks.of(csr.tocsc().T))


@jax.tree_util.register_pytree_node_class
class SparseMatrix(BCOO):
    """A `BCOO` whose products are fast, also after a transpose or a change of scale."""

    __array_ufunc__ = None  # so that NumPy's operators defer to ours
    indices_sorted, unique_indices = False, True

    def __init__(
        self,
        shape: tuple[int, ...],
        entries: tuple[Any, Any, Any],  # values, rows and columns
        by_row: Chunks,
        by_column: Chunks,
        factors: tuple[Any, ...] = (),
    ) -> None:
        self.shape, self._entries, self._factors = shape, entries, factors
        self._by_row, self._by_column = by_row, by_column

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self._entries, self._by_row, self._by_column, self._factors), self.shape

    @classmethod
    def tree_unflatten(cls, aux_data: Any, children: Any) -> "SparseMatrix":
        return cls(aux_data, *children)

    @property
    def data(self) -> jax.Array:  # type: ignore[override]
        return self._scaled(self._entries[0])

    @property
    def indices(self) -> jax.Array:  # type: ignore[override]
        return jnp.stack(self._entries[1:], axis=1)

    def _scaled(self, array: jax.Array) -> jax.Array:
        return math.prod(self._factors, start=array)

    def transpose(self, axes: Sequence[int] | None = None) -> BCOO:
        if axes is not None:
            return super().transpose(axes)
        values, rows, columns = self._entries
        entries = values, columns, rows
        return SparseMatrix(self.shape[::-1], entries, self._by_column, self._by_row, self._factors)

    def __matmul__(self, other: Any) -> Any:
        if not _is_dense(other, 1, 2):
            return _general.__matmul__(self, other)
        if len(other) != self.shape[1]:
            raise TypeError(f"A product got incompatible shapes {self.shape} and {other.shape}.")
        operand = jnp.asarray(other)
        return self._scaled(product(self._by_row, self._by_column, self.shape[0], operand))

    dot = __matmul__

    def __rmatmul__(self, other: Any) -> Any:
        return (self.T @ other.T).T if _is_dense(other, 1, 2) else _general.__rmatmul__(self, other)

    def __mul__(self, other: Any) -> Any:
        if not _is_dense(other, 0):
            return _general.__mul__(self, other)
        factors = (*self._factors, other)
        return SparseMatrix(self.shape, self._entries, self._by_row, self._by_column, factors)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return self * (1 / other) if _is_dense(other, 0) else _general.__truediv__(self, other)

    def __neg__(self) -> Any:
        return self * -1

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        """Without this, NumPy would read the matrix one entry at a time."""
        raise TypeError("A SparseMatrix is not a dense array.")


def _is_dense(value: Any, *ranks: int) -> bool:
    dense = jax.Array | np.ndarray | np.generic | int | float
    return isinstance(value, dense) and jnp.ndim(value) in ranks
