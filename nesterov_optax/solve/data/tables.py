"""Turns pandas' frames, series and indexes into arrays of finite numbers, or says why not."""

import itertools
import numbers
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse  # type: ignore[import-untyped, unused-ignore]

from nesterov_optax.solve.data.names import DataError

_ENCODE = "Drop it, or encode it as numbers, as `pandas.get_dummies(..., drop_first=True)` does."
_DATES = "holds dates or durations. Convert them to numbers, such as the days since the first."


def is_pandas(value: Any, kinds: Iterable[str] = ("DataFrame", "Series", "Index")) -> bool:
    pandas = sys.modules.get("pandas")  # whoever holds its objects has imported it
    return pandas is not None and isinstance(value, tuple(getattr(pandas, k) for k in kinds))


def is_sparse_frame(value: Any) -> bool:
    return is_pandas(value, ["DataFrame"]) and any(map(_is_sparse, value.dtypes))


def _is_sparse(dtype: Any) -> bool:
    return is_pandas(dtype, ["SparseDtype"])


def from_pandas(table: Any, name: str) -> Any:
    """A frame gives floats, sparse if any column is. A series keeps its integers or booleans."""
    if table.ndim == 1:
        values = _column(table, name if table.name is None else f"Column {table.name!r} of {name}")
        # Small types would wrap around in arithmetic, as 2y − 1 does in uint8.
        fits = values.dtype.kind in "iu" and int(values.max(initial=0)) < 2**63
        return values.astype(int) if fits else values
    if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in table.dtypes):
        values = table.to_numpy(np.float32 if set(table.dtypes) == {np.dtype("f")} else float)
        if np.isfinite(values).all():
            return np.ascontiguousarray(values)
    columns = ((column, f"Column {label!r} of {name}") for label, column in table.items())
    if not is_sparse_frame(table):
        return np.stack([_column(*column) for column in columns], axis=1) * 1.0
    entries, rows = zip(*itertools.starmap(_stored, columns), strict=True)
    starts = np.cumsum([0, *map(len, rows)])
    return sparse.csc_array((np.concatenate(entries), np.concatenate(rows), starts), table.shape)


def _column(column: Any, name: str) -> NDArray[Any]:
    if column.dtype.name == "category":
        raise DataError(f"{name} is categorical. {_ENCODE} For labels, pass its `.cat.codes`.")
    if column.dtype.kind in "mM":
        raise DataError(f"{name} {_DATES}")
    values = as_numbers(np.asarray(column.dropna()), name)
    if len(values) < len(column) or not np.isfinite(values).all():
        unusable = np.array(column.isna())
        unusable[~unusable] = ~np.isfinite(values)
        labels = getattr(column, "index", range(len(column)))
        raise DataError(
            f"{name} has missing or infinite values: {unusable.sum():,} of {len(column):,}, the"
            f" first in row {labels[int(unusable.argmax())]}. Fill them in, or drop those rows from"
            " every argument."
        )
    return values


def _stored(column: Any, name: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """The non-zeros of a column and their rows."""
    if _is_sparse(column.dtype):
        array = column.array
        if array.sp_index.npoints < len(array) and sys.modules["pandas"].isna(array.fill_value):
            raise DataError(
                f"{name} is sparse, and the entries that it leaves out are missing values. If they"
                " are zeros, pass the frame's `.fillna(0)`, which stays sparse."
            )
        values = as_numbers(array.sp_values, name)
        if not np.any(array.fill_value) and np.isfinite(values).all():
            return values, array.sp_index.to_int_index().indices
    values = _column(column, name)
    return values[values != 0], np.flatnonzero(values)


def as_numbers(values: NDArray[Any], name: str) -> NDArray[Any]:
    """Unpacks an array of objects that are all numbers, and refuses text and dates."""
    if values.dtype.kind in "biufc":
        return values
    if values.dtype.kind in "mM":
        raise DataError(f"{name} {_DATES}")
    entries = values.ravel().tolist()
    others = {kind for kind in set(map(type, entries)) if not issubclass(kind, numbers.Number)}
    if others := others - {np.bool_}:
        example = next(entry for entry in entries if type(entry) in others)
        what = "text" if isinstance(example, str | bytes) else "things other than numbers"
        raise DataError(f"{name} holds {what}, such as {example!r}. {_ENCODE}")
    unpacked = np.array(entries).reshape(values.shape)
    return unpacked.astype(float) if unpacked.dtype == object else unpacked


def check_aligned(named: Iterable[tuple[str, Any]]) -> None:
    """Refuses rows that pandas would match by label, and arrays would match otherwise."""
    tables = [(name, x.index) for name, x in named if is_pandas(x, ["DataFrame", "Series"])]
    for (first, a), (second, b) in itertools.combinations(tables, 2):
        alike = len(a) == len(b) and a.nlevels == b.nlevels
        if alike and not a.equals(b) and a.isin(b).all() and b.isin(a).all():
            raise DataError(
                f"{first} and {second} have the same row labels in different orders, but rows are"
                " matched by position. Align them, as in `y.loc[x.index]`, or if the order is"
                " meant, pass `y.to_numpy()`."
            )
