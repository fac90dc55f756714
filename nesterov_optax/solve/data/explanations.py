"""Explains a failed trace, or a start that is not finite, by the arguments that caused it."""

import inspect
import re
import traceback
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import JAXSparse
from scipy.sparse import issparse  # type: ignore[import-untyped, unused-ignore]

from nesterov_optax._core.hyperparameters import is_traced
from nesterov_optax.solve.data.names import named_leaves
from nesterov_optax.solve.data.tables import is_pandas

Named = list[tuple[str, Any]]

_LISTED = 12  # arguments in a message
# JAX has no type of error for these, so its words must tell.
_SHAPES = re.compile(
    r"[Ii]ncompatible shapes|to have the same shape|Cannot concatenate arrays|inconsistent sizes"
    r"|Size of label|have different shapes|different leading axis sizes|[Ss]hape mismatch"
)


def is_about_shapes(error: Exception) -> bool:
    return bool(_SHAPES.search(str(error)))


def is_about_methods(error: Exception) -> bool:
    """Whether an array may have been asked for a method or a column of what it replaced."""
    return isinstance(error, AttributeError) or "indexing" in str(error)


def explanation(error: Exception, function: Callable[..., Any], named: Named) -> str:
    """What to add to the message of an error in tracing `function`, if anything."""
    if is_about_shapes(error):
        shapes = [f"{name} has shape {x.shape}" for name, x in named if getattr(x, "ndim", 0)]
        return f"The shapes do not fit: {', '.join(shapes[:_LISTED])}." if shapes else ""
    if "SparseMatrix" in str(error) and not is_about_methods(error):
        names = ", ".join(name for name, x in named if issparse(x) or is_pandas(x, ["DataFrame"]))
        return (
            f"Functions of `jax.numpy` take no sparse matrix, as in {names}. Write `x @ w` for"
            " `jnp.dot(x, w)`, or use the methods of `jax.experimental.sparse.BCOO`."
        )
    foreign = [name for name, x in named if issparse(x) or is_pandas(x)]
    if foreign and is_about_methods(error):
        return (
            f"The function got {', '.join(foreign[:_LISTED])} as JAX's arrays. Pick columns before"
            ' the call, or take each out with `.to_numpy()`, as in `table["age"].to_numpy()`.'
        )
    if _involves_foreign_data(error):
        names = "".join(f" `{name}`," for name in _closed_over(function))
        return (
            f"The function reads{names} a SciPy sparse matrix or a pandas object, which JAX cannot"
            " trace. Pass it through `*args`, as in `minimize(fun, params, x, y)`, or bind it with"
            " `functools.partial`, and it is converted."
        )
    return ""


def _involves_foreign_data(error: Exception) -> bool:
    if not isinstance(error, TypeError | ValueError):
        return False
    frames = traceback.walk_tb(error.__traceback__)
    modules = " ".join(frame.f_globals.get("__name__", "") for frame, _ in frames)
    return bool(re.search(r"\b(pandas|scipy\.sparse)\.", f"{modules} {error}"))


def _closed_over(function: Any) -> list[str]:
    function = inspect.unwrap(getattr(function, "func", function))
    if not inspect.isfunction(function):
        return []
    found = inspect.getclosurevars(function)
    read = {**found.globals, **found.nonlocals}
    return [name for name, value in read.items() if issparse(value) or is_pandas(value)]


def missing_values(fun: Any, args: tuple[Any, ...]) -> str:
    """A sentence that names the arguments with missing or infinite values, if there are any."""
    names = [name for name, leaf in named_leaves(fun, args) if _has_missing(leaf)]
    listed = ", ".join(names[:_LISTED])
    return f"There are missing or infinite values in {listed}." if names else ""


def _has_missing(leaf: Any) -> bool:
    if is_pandas(leaf, ["DataFrame"]):
        return any(_has_missing(column) for _, column in leaf.items())
    if is_pandas(leaf):
        return bool(leaf.isna().any()) or _has_missing(np.asarray(leaf))
    if issparse(leaf):
        leaf = leaf.tocoo().data
    elif isinstance(leaf, JAXSparse):
        leaf = leaf.data
    if isinstance(leaf, np.ndarray | np.generic | float | complex):
        return np.result_type(leaf).kind in "fc" and not np.isfinite(leaf).all()
    if is_traced(leaf) or not isinstance(leaf, jax.Array):
        return False
    with jax.ensure_compile_time_eval():
        return jnp.issubdtype(leaf.dtype, jnp.inexact) and not jnp.isfinite(leaf).all()
