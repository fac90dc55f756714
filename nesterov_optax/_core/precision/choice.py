"""The precision of a computation, and the settings of JAX under which it is traced."""

import contextlib
import dataclasses
import enum
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nesterov_optax._core import numpy_views
from nesterov_optax._core.tracing import enable_x64
from nesterov_optax._core.trees import DType, Tree, is_complex


class Single(enum.Enum):
    """Why a computation is in float32."""

    ASKED = enum.auto()
    DEVICE = enum.auto()  # has no float64
    CALLBACK = enum.auto()  # returns float32


@dataclasses.dataclass(frozen=True)
class Precision:
    single: Single | None = None
    x64: bool = True  # JAX's flag

    @staticmethod
    def of(dtype: Any) -> "Precision":
        """For a user's `dtype`."""
        if dtype is not None and not _is_float32_or_64(dtype):
            raise ValueError(f"`dtype` must be None, `jnp.float32` or `jnp.float64`, got {dtype}.")
        has_double = jax.default_backend() in ("cpu", "gpu")
        if has_double if dtype is None else np.dtype(dtype) == np.float64:
            return Precision()
        return Precision(Single.ASKED if has_double else Single.DEVICE, x64=False)

    def dtype_for(self, dtype: Any) -> Any:
        """That in which numbers of `dtype` are held. Half precision only ever becomes double."""
        if not jnp.issubdtype(dtype, jnp.inexact):
            return dtype
        double: DType = np.dtype(np.complex128 if is_complex(dtype) else np.float64)
        single = np.dtype(np.complex64 if is_complex(dtype) else np.float32)
        return double if self.single is None else single if dtype == double else dtype

    def holds(self, leaf: Any) -> bool:
        return not hasattr(leaf, "dtype") or self.dtype_for(leaf.dtype) == leaf.dtype

    def cast(self, tree: Tree) -> Tree:
        return jax.tree.map(
            lambda x: x if self.holds(x) else x.astype(self.dtype_for(x.dtype)), tree
        )

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """For this thread alone. Products are at full precision, whatever the device's default."""
        with enable_x64(self.x64), jax.default_matmul_precision("highest"), numpy_views.afresh():
            yield


def _is_float32_or_64(dtype: Any) -> bool:
    try:
        return np.dtype(dtype) in (np.float32, np.float64)
    except TypeError:
        return False


def x64_is_on() -> bool:
    return bool(jax.dtypes.canonicalize_dtype(float) == np.float64)
