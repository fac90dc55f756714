"""Which arguments JAX cannot take as they are, and what it takes in their place."""

from typing import Any

import jax
import numpy as np
from scipy.sparse import issparse  # type: ignore[import-untyped, unused-ignore]

from nesterov_optax.solve.data import tables
from nesterov_optax.solve.data.names import DataError
from nesterov_optax.solve.data.sparse import from_scipy


def is_sparse(leaf: Any) -> bool:
    return issparse(leaf) or tables.is_sparse_frame(leaf)


def is_table(leaf: Any) -> bool:
    """Whether it is dense and may hold more than numbers, so that a function may want it as is."""
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind in "OSUTmM"
    return tables.is_pandas(leaf) and not tables.is_sparse_frame(leaf)


def converted(leaf: Any, name: str) -> Any:
    """An array or a sparse array for data, and anything else as it is."""
    if tables.is_pandas(leaf):
        leaf = tables.from_pandas(leaf, name)
    if issparse(leaf):
        return from_scipy(leaf)
    if not isinstance(leaf, np.ndarray):
        return leaf
    if np.ma.is_masked(leaf):
        raise DataError(
            f"{name} has masked entries: {np.ma.getmaskarray(leaf).sum():,} of {leaf.size:,}."
            " Drop those rows from every argument, or pass its `.filled(0)` and its mask apart."
        )
    if is_table(leaf):
        leaf = tables.as_numbers(leaf, name)
    if isinstance(leaf, np.ma.MaskedArray):
        leaf = leaf.data
    return leaf.astype(float) if _would_wrap(leaf) else leaf


def _would_wrap(array: Any) -> bool:
    narrowed = jax.dtypes.canonicalize_dtype(array.dtype)
    if array.dtype.kind not in "iu" or narrowed == array.dtype:
        return False
    limits = np.iinfo(narrowed)
    return bool(array.min(initial=0) < limits.min or array.max(initial=0) > limits.max)
