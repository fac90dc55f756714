"""The entry point: checks a call, compiles it once, and reports its outcome."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.hyperparameters import NONNEGATIVE, is_traced, number, whole_number
from nesterov_optax._core.trees import Scalar, Tree, inexact_arrays, widened
from nesterov_optax.convex.auto_fista import auto_fista
from nesterov_optax.prox import Prox, checked
from nesterov_optax.solve import arguments, implicit, loop
from nesterov_optax.solve.objective import checked_objective
from nesterov_optax.solve.progress import ProgressBar
from nesterov_optax.solve.result import Result, Status, raising

_LARGEST_BUDGET = 2**30  # which leaves room in an int32 for the count of evaluations
_METHOD_HELP = (
    "`method` must be `auto_fista`, `fista` or `pogm`, waiting to be called with `prox=`, as in"
    " `method=functools.partial(nag.fista, 0.1)`."
)


def minimize(
    fun: Callable[..., Any],
    params: Tree,
    *args: Any,
    prox: Prox | None = None,
    method: Callable[..., optax.GradientTransformation] = auto_fista,
    tol: Scalar | None = None,
    max_steps: int = 10_000,
    has_aux: bool = False,
    throw: bool = True,
    progress: bool = False,
) -> Result:
    """Minimizes `fun(params, *args)` plus the penalty or constraint `prox`, in one compiled loop.

    It works under `jit`, `vmap` and `grad`. Derivatives with respect to `args`, closed-over arrays
    and the prox's numbers come from the solution's fixed point, and take no memory per step.

    Args:
        fun: f, smooth and with a real scalar value. As under `jax.jit`, it is traced once for each
            shape of its arguments, so pass whatever changes between calls in `args`.
        params: The start, any pytree. It is projected onto the constraint, and integers and
            half precision are taken as floats of at least single precision.
        *args: Further arguments of `fun`. Python integers and strings are compiled in.
        prox: h, an operator from `nesterov_optax.prox`.
        method: A convex method, which is called with `prox=`, such as
            `functools.partial(fista, 0.1)`.
        tol: The largest residual that counts as converged. By default it is 4 eps, and
            4 eps^(2/3) once rounding has stopped all progress.
        max_steps: The budget of steps.
        has_aux: Whether `fun` returns a pair of the value and anything else.
        throw: If false, a failure is reported in `status` alone, with no host callback.
        progress: Whether to show a tqdm bar.

    Returns:
        The solution and how it was reached.

    Raises:
        ConvergenceError: If the solve fails and `throw` is true. Under `jit` or `vmap` it is JAX's
            runtime error, with the same message.

    Examples:
        >>> target = jnp.array([3.0, -0.5])
        >>> fun = lambda x: jnp.sum((x - target) ** 2) / 2
        >>> print(nag.minimize(fun, jnp.zeros(2), prox=nag.prox.l1(1.0)).params.round(4))
        [2. 0.]
    """
    if not callable(fun):
        raise TypeError(f"`fun` must be a function of the parameters, got a {type(fun).__name__}.")
    params = widened(inexact_arrays(params, "params"))
    if optax.tree.size(params) == 0:
        raise ValueError("`params` holds no numbers to optimize.")
    _check_method(method, checked(prox))
    if tol is not None:
        tol = number("tol", tol, NONNEGATIVE)
    if not is_traced(max_steps):
        max_steps = min(whole_number("max_steps", max_steps, 0), _LARGEST_BUDGET)

    problem = (arguments.transparent(fun), args, prox, arguments.transparent(method))
    template, arrays = arguments.separate(problem)
    result = _compiled(template, has_aux, progress)(params, arrays, tol, max_steps)
    return raising(result) if throw else result


def _check_method(method: Any, prox: Prox | None) -> None:
    """Builds the method while its numbers are concrete, so that its own checks run."""
    if isinstance(method, functools.partial) and "prox" in method.keywords:
        raise TypeError("Pass `prox` to `minimize`, which hands it on to `method`.")
    try:
        method(prox=prox)
    except TypeError as error:
        raise TypeError(f"{_METHOD_HELP} Calling it failed: {error}") from error


@functools.lru_cache(maxsize=arguments.CACHED_PROGRAMS)
def _compiled(template: arguments.Template, has_aux: bool, progress: bool) -> Callable[..., Result]:
    bar = ProgressBar() if progress else None

    def solve(params: Tree, arrays: list[Any], tol: Any, max_steps: Any) -> Result:
        fun, args, prox, method = template.filled(jax.lax.stop_gradient(arrays))
        value_and_gradient = jax.value_and_grad(checked_objective(fun, args, has_aux), has_aux=True)

        def evaluate(x: Tree) -> tuple[jax.Array, Tree]:
            (value, _), gradient = value_and_gradient(x)
            return value, optax.tree.conj(gradient)

        optimizer = method(prox=prox)
        if not hasattr(jax.eval_shape(optimizer.init, params), "has_prox"):
            raise TypeError(_METHOD_HELP)
        start, tol = jax.lax.stop_gradient((params, tol))
        max_steps = jnp.asarray(max_steps, jnp.int32)
        report = None if bar is None else functools.partial(bar.report, max_steps)
        run = jax.lax.stop_gradient(
            loop.run(evaluate, optimizer, prox, start, tol, max_steps, report)
        )

        fun, args, prox, _ = template.filled(arrays)
        objective = checked_objective(fun, args, has_aux)
        solution, pushed = implicit.differentiable(lambda x: objective(x)[0], prox, run.best)
        value, aux = objective(pushed)[0], objective(solution)[1] if has_aux else None
        return Result(
            params=solution,
            value=value if prox is None else value + prox.value(pushed).astype(value.dtype),
            aux=aux,
            residual=run.best_reading.residual,
            steps=run.steps,
            evaluations=run.evaluations + (2 if has_aux else 1),
            status=run.status,
            converged=run.status == int(Status.CONVERGED),
        )

    return jax.jit(solve)
