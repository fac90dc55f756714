"""Makes a trace read NumPy arrays as they are now, and leave no conversion of them behind.

From jax 0.8 or so, an array's conversion is cached by the array's identity alone, for as long as
any jitted function holds it. A trace would get a float32 copy from before the array was changed,
even under x64, and would leave a float64 one that breaks the caller's next float32 call. The cache
cannot be cleared, so while we trace it is asked for a fresh view of each array instead.

Without x64, JAX also rounds each number that is written into a function. Beside float64 data, whose
digits we keep, `t - 1700000050` needs all of its own, so that rounding is left to the program.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax._src import dtypes
from jax._src.interpreters.partial_eval import const_fold_rules


class _Seen(threading.local):
    """Both hold what their keys are the identities of, which therefore stay unique."""

    conversions: dict[tuple[int, Any], Any] | None = None
    sources: dict[int, Any]
    has_double = False  # whether the trace has met float64 data


_seen, _lock, _threads = _Seen(), threading.Lock(), set[int]()
_jax: Any = dtypes
_canonicalize = _jax.canonicalize_value
_convert = jax.lax.convert_element_type_p
_fold: Any = const_fold_rules[_convert]


def _canonicalize_afresh(value: Any) -> Any:
    if type(value) is np.float64 and _is_rounded(value):
        return _canonicalize(float(value))  # as which it keeps its digits
    if type(value) is not np.ndarray or _seen.conversions is None:
        return _canonicalize(value)
    meet([value])
    key = id(value), dtypes.canonicalize_dtype(value.dtype)
    if key not in _seen.conversions:  # JAX tells equal constants by their identity
        _seen.conversions[key] = converted = _canonicalize(value.view())
        _seen.sources[id(converted)] = value
    return _seen.conversions[key]


def _fold_if_exact(constants: Any, *rest: Any) -> Any:
    return None if _is_rounded(constants[0]) else _fold(constants, *rest)


def _is_rounded(number: Any) -> bool:
    is_kept = _seen.has_double and not jax.config.read("jax_enable_x64")
    if not is_kept or np.ndim(number) or np.asarray(number).dtype.kind not in "fi":
        return False
    with np.errstate(over="ignore"):
        return float(np.float32(number)) != float(number)


def meet(data: list[Any]) -> None:
    """Within `afresh`, tells it of data that the trace reads."""
    _seen.has_double |= any(np.ndim(x) and getattr(x, "dtype", None) == np.float64 for x in data)


@contextlib.contextmanager
def afresh() -> Iterator[None]:
    """It changes nothing for other threads, and JAX is as it was once the last has left."""
    if _seen.conversions is not None:
        yield
        return
    _seen.conversions, _seen.sources = {}, {}
    with _lock:
        _threads.add(threading.get_ident())
        _jax.canonicalize_value, const_fold_rules[_convert] = _canonicalize_afresh, _fold_if_exact
    try:
        yield
    finally:
        _seen.conversions, _seen.sources, _seen.has_double = None, {}, False
        with _lock:
            _threads.remove(threading.get_ident())
            if not _threads:
                _jax.canonicalize_value, const_fold_rules[_convert] = _canonicalize, _fold


def source(constant: Any) -> Any:
    """Within `afresh`, a view of the array that a trace's constant came from, with every digit."""
    return np.asarray(_seen.sources.get(id(constant), constant)).view()
