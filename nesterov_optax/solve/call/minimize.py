"""The entry point for one solve."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import optax
from jax.typing import DTypeLike

from nesterov_optax._core.trees import Scalar, Tree
from nesterov_optax.convex.auto_fista import auto_fista
from nesterov_optax.prox.base import Prox
from nesterov_optax.solve.call import checks, driver
from nesterov_optax.solve.call.history import trimmed
from nesterov_optax.solve.call.single import Single
from nesterov_optax.solve.diagnosis.failure import raising
from nesterov_optax.solve.objective import missing_values
from nesterov_optax.solve.result import Result


def minimize(
    fun: Callable[..., Any] | None,
    params: Tree,
    *args: Any,
    prox: Prox | None = None,
    terms: Sequence[tuple[Callable[..., Tree], Prox]] = (),
    method: Callable[..., optax.GradientTransformation] = auto_fista,
    tol: Scalar | None = None,
    max_steps: int | None = None,
    has_aux: bool = False,
    throw: bool = True,
    progress: bool = False,
    history: bool = False,
    dtype: DTypeLike | None = None,
) -> Result:
    """Minimizes `fun(params, *args)` plus the penalty or constraint `prox`.

    The parameters may be in any units: it scales them, and finishes by Newton's method. It works
    under `jit`, `vmap` and `grad`. Derivatives with respect to `args`, closed-over arrays and the
    prox's numbers come from the solution's fixed point, and take no memory per step.

    Args:
        fun: f, smooth and with a real scalar value. It is traced at every call, so what it
            closes over is read anew, and compiled once for each thing that it does. With
            `terms` it may be None.
        params: The start, any pytree. It is projected onto the constraint, and integers and
            half precision are taken as floats of at least single precision.
        *args: Further arguments of `fun`. They may be SciPy sparse matrices and pandas tables.
            Python integers and strings are compiled in.
        prox: h, an operator from `nesterov_optax.prox`.
        terms: Pairs of an affine function and an operator, each of which adds the operator's h of
            the function's output. A function with more than one required argument gets `*args`.
        method: A convex method, which is called with `prox=`, such as
            `functools.partial(fista, 0.1)`. The default runs only on large problems.
        tol: The largest relative distance to the answer that counts as converged. By default it is
            2·10⁻¹², and 10⁻⁵ once rounding has stopped progress. With `terms` it bounds the
            relative errors of the objective and the constraints, by default to 10⁻⁷.
        max_steps: The budget, of the method's steps and Newton's, or their iterations of
            conjugate gradients. By default it is 10,000, or 500,000 with `terms`.
        has_aux: Whether `fun` returns a pair of the value and anything else.
        throw: If false, a failure is reported in `status` alone, with no host callback.
        progress: Whether to show a tqdm bar.
        history: Whether to keep the value and residual at each check.
        dtype: The precision of the solve, and not of its results. By default it is float64, with
            or without JAX's x64 flag, but float32 on a TPU. `jnp.float32` is quicker on a large
            problem, and fails on one that it cannot resolve.

    Returns:
        The solution and how it was reached.

    Raises:
        ConvergenceError: If the solve fails and `throw` is true. Under `jit` or `vmap` it is JAX's
            runtime error, with the same message.
        BadStartError: A `ConvergenceError` for an objective that is not finite at the start.

    Examples:
        >>> target = jnp.array([3.0, -0.5])
        >>> fun = lambda x: jnp.sum((x - target) ** 2) / 2
        >>> print(nag.minimize(fun, jnp.zeros(2), prox=nag.prox.l1(1.0)).params.round(4))
        [2. 0.]
    """
    params = checks.checked_start(params)
    settings: Any = {"method": method, "tol": tol, "max_steps": max_steps, "dtype": dtype}
    job = checks.job_of(
        fun, params, args, prox=prox, terms=terms, has_aux=has_aux, throw=throw, **settings
    )
    result, blamed = driver.solve(Single, job.replace(history=bool(history)), params, progress)
    if result.history is not None:
        result = result._replace(history=trimmed(result.history))
    missing = functools.partial(missing_values, fun, args)
    return cast(Result, raising(result, blamed, job, missing) if throw else result)
