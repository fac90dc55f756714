"""Which arguments JAX cannot take as they are, and what it takes in their place."""

from typing import Any

import numpy as np
from scipy.sparse import issparse  # type: ignore[import-untyped, unused-ignore]

from nesterov_optax._core.precision.choice import x64_is_on
from nesterov_optax.solve.data import tables
from nesterov_optax.solve.data.names import DataError
from nesterov_optax.solve.data.sparse import from_scipy

_LARGEST_LABEL = 2**24


def is_foreign(leaf: Any) -> bool:
    """Whether it has methods that what replaces it lacks."""
    return issparse(leaf) or tables.is_pandas(leaf) or is_table(leaf)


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
    return leaf


def unwrappable(leaf: Any) -> Any:
    """Floats for integers too large to be labels, such as time stamps, whose powers would wrap.

    Under x64, those that float64 would round stay as they are.
    """
    if not isinstance(leaf, np.ndarray) or leaf.dtype not in (np.int64, np.uint64):
        return leaf
    largest = max(-int(leaf.min(initial=0)), int(leaf.max(initial=0)))
    if largest <= _LARGEST_LABEL:
        return leaf
    floats = leaf.astype(float)
    with np.errstate(invalid="ignore"):
        is_rounded = largest > 2**53 and (floats.astype(leaf.dtype) != leaf).any()
    return leaf if is_rounded and x64_is_on() else floats
