"""Makes a trace read NumPy arrays as they are now, and leave no conversion of them behind.

From jax 0.8 or so, an array's conversion is cached by the array's identity alone, for as long as
any jitted function holds it. A trace would get a float32 copy from before the array was changed,
even under x64, and would leave a float64 one that breaks the caller's next float32 call. The cache
cannot be cleared, so while we trace it is asked for a fresh view of each array instead.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax._src import dtypes


class _Seen(threading.local):
    """Both hold what their keys are the identities of, which therefore stay unique."""

    conversions: dict[tuple[int, Any], Any] | None = None
    sources: dict[int, Any]


_seen, _lock, _threads = _Seen(), threading.Lock(), set[int]()
_jax: Any = dtypes
_canonicalize = _jax.canonicalize_value


def _canonicalize_afresh(value: Any) -> Any:
    if type(value) is not np.ndarray or _seen.conversions is None:
        return _canonicalize(value)
    key = id(value), dtypes.canonicalize_dtype(value.dtype)
    if key not in _seen.conversions:  # JAX tells equal constants by their identity
        _seen.conversions[key] = converted = _canonicalize(value.view())
        _seen.sources[id(converted)] = value
    return _seen.conversions[key]


@contextlib.contextmanager
def afresh() -> Iterator[None]:
    """It changes nothing for other threads, and JAX is as it was once the last has left."""
    if _seen.conversions is not None:
        yield
        return
    _seen.conversions, _seen.sources = {}, {}
    with _lock:
        _threads.add(threading.get_ident())
        _jax.canonicalize_value = _canonicalize_afresh
    try:
        yield
    finally:
        _seen.conversions, _seen.sources = None, {}
        with _lock:
            _threads.remove(threading.get_ident())
            if not _threads:
                _jax.canonicalize_value = _canonicalize


def source(constant: Any) -> Any:
    """Within `afresh`, a view of the array that a trace's constant came from, with every digit."""
    return np.asarray(_seen.sources.get(id(constant), constant)).view()
