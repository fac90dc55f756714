"""The entry point for a regularization path."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from nesterov_optax._core.hyperparameters import NONNEGATIVE, numbers, whole_number
from nesterov_optax._core.trees import Scalar, Tree
from nesterov_optax.convex.auto_fista import auto_fista
from nesterov_optax.prox.base import Prox
from nesterov_optax.solve.call import checks, driver
from nesterov_optax.solve.call.sweep import Plan, Sweep
from nesterov_optax.solve.diagnosis.failure import raising
from nesterov_optax.solve.objective import missing_values
from nesterov_optax.solve.result import Path

_SPAN = 1e-3  # of the largest strength: the least


def path(
    fun: Callable[..., Any] | None,
    params: Tree,
    *args: Any,
    prox: Prox,
    strengths: int | ArrayLike | Sequence[float] = 100,
    terms: Sequence[tuple[Callable[..., Tree], Prox]] = (),
    method: Callable[..., optax.GradientTransformation] = auto_fista,
    tol: Scalar | None = None,
    max_steps: int | None = None,
    has_aux: bool = False,
    throw: bool = True,
    progress: bool = False,
    dtype: DTypeLike | None = None,
) -> Path:
    """Minimizes f + λh for each strength λ, largest first and each from the last answer.

    It is one compiled loop. Each answer is checked as that of `minimize` is, and has the same
    derivatives. Strengths that it finds itself count as constants in those.

    Args:
        fun: f, as for `minimize`.
        params: The start.
        *args: Further arguments of `fun`.
        prox: h, at strength 1. Constraints in it hold at every strength.
        strengths: An array, whose order the results keep. Or a count, for that many values
            log-spaced from the smallest λ at which h is 0 (λ_max) down to λ_max/1000.
        terms: As for `minimize`. They are not multiplied by λ.
        method: As for `minimize`.
        tol: As for `minimize`.
        max_steps: The budget for each strength.
        has_aux: Whether `fun` returns a pair of the value and anything else.
        throw: If false, a failure is reported in `status` alone.
        progress: Whether to show a tqdm bar.
        dtype: As for `minimize`.

    Returns:
        The strengths, and the fields of `Result` with a leading axis.

    Raises:
        ConvergenceError: If a solve fails and `throw` is true. It names the strengths that failed,
            and its `result` is the whole path.

    Examples:
        >>> target = jnp.array([3.0, -0.5])
        >>> fun = lambda x: jnp.sum((x - target) ** 2) / 2
        >>> found = nag.path(fun, jnp.zeros(2), prox=nag.prox.l1(1.0), strengths=4)
        >>> print(*(f"{s:.3g}" for s in found.strengths), (found.params != 0).sum(axis=1))
        3 0.3 0.03 0.003 [0 2 2 2]
    """
    if prox is None:
        raise TypeError("`path` needs a penalty at strength 1, such as `prox=nag.prox.l1(1.0)`.")
    params, grid = checks.checked_start(params), _grid(strengths)
    settings: Any = {"method": method, "tol": tol, "max_steps": max_steps, "dtype": dtype}
    settings["is_path"] = True
    job = checks.job_of(
        fun, params, args, prox=prox, terms=terms, has_aux=has_aux, throw=throw, **settings
    )
    found, blamed = driver.solve(Sweep, Plan(job, *grid), params, progress)
    missing = functools.partial(missing_values, fun, args)
    return cast(Path, raising(found, blamed, job, missing) if throw else found)


def _grid(strengths: Any) -> tuple[Any, Any]:
    """The strengths if they are given, and otherwise their shares of the largest."""
    if isinstance(strengths, int | np.integer):
        return None, np.geomspace(1, _SPAN, whole_number("strengths", strengths, 1))
    strengths = numbers("strengths", strengths, NONNEGATIVE)
    if np.ndim(strengths) != 1 or not len(strengths):
        raise ValueError(
            "`strengths` must be a count, or an array of one dimension that is not empty, got"
            f" shape {np.shape(strengths)}. For one strength, use `minimize`."
        )
    return strengths, None
