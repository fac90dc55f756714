"""Checks the arguments that the entry points share, and traces their functions into a job."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from nesterov_optax._core.hyperparameters import NONNEGATIVE, is_traced, number, whole_number
from nesterov_optax._core.precision import reading
from nesterov_optax._core.precision.choice import Precision
from nesterov_optax._core.programs import Program
from nesterov_optax._core.trees import Tree, leaf_name, scalar_dtype, working_dtype
from nesterov_optax.convex.auto_fista import auto_fista
from nesterov_optax.convex.method import ConvexMethod, Rule
from nesterov_optax.prox.base import Prox, checked
from nesterov_optax.solve.core.dense import working_set
from nesterov_optax.solve.core.layout import Layout, is_sharded
from nesterov_optax.solve.core.problem import Problem
from nesterov_optax.solve.core.state import Algebra, Task
from nesterov_optax.solve.diagnosis import resolution
from nesterov_optax.solve.job import Job
from nesterov_optax.solve.objective import traced_objective
from nesterov_optax.solve.reported import Reported
from nesterov_optax.solve.result import Result
from nesterov_optax.solve.terms.term import traced_terms

_BUDGET = 10_000
_BUDGET_WITH_TERMS = 500_000  # a few dozen outer iterations, of which the last are ill-conditioned
_LARGEST_BUDGET = 2**28  # which leaves room in an int32 for the count of evaluations
_DENSE = 128  # entries: up to here, the whole Hessian costs less than conjugate gradients would
_DENSE_WITH_TERMS = 512  # whose subproblems are far worse conditioned
# Numbers of data for each entry, from which a working set pays. A path reuses its Hessian.
_DENSE_DATA, _PATH_DATA = 32, 16
_METHOD_HELP = (
    "`method` must be `auto_fista`, `fista` or `pogm`, waiting to be called with `prox=`, as in"
    " `method=functools.partial(nag.fista, 0.1)`."
)


def checked_start(params: Tree) -> Tree:
    """Returns `params` as arrays. NumPy's and Python's numbers stay on the host, and exact."""
    if isinstance(params, Result):
        raise TypeError("`params` is a whole `Result`. Pass its field `params`.")

    def convert(path: tuple[Any, ...], leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return leaf
        array = np.asarray(leaf)
        if array.dtype.kind != "b" and not jnp.issubdtype(array.dtype, jnp.number):
            raise TypeError(f"{leaf_name('params', path)} must be numeric, got {leaf!r}.")
        return array if jnp.issubdtype(array.dtype, jnp.inexact) else array.astype(float)

    params = jax.tree.map_with_path(convert, params)
    if optax.tree.size(params) == 0:
        raise ValueError("`params` holds no numbers to optimize.")
    return params


def _type_of(leaf: Any) -> Any:
    """That of a parameter for its caller: floats of at least single precision."""
    dtype = leaf.dtype if jnp.issubdtype(leaf.dtype, jnp.inexact) else np.dtype(float)
    dtype = jax.dtypes.canonicalize_dtype(working_dtype(dtype))
    return jax.typeof(leaf).update(dtype=dtype, weak_type=False)


def job_of(
    fun: Callable[..., Any] | None,
    params: Tree,
    args: tuple[Any, ...],
    *,
    prox: Prox | None = None,
    terms: Any = (),
    method: Any = auto_fista,
    tol: Any = None,
    max_steps: Any = None,
    has_aux: bool = False,
    throw: bool = True,
    dtype: Any = None,
    is_path: bool = False,
) -> Job:
    if fun is None and not terms:
        raise TypeError("`fun` is None, so the objective must be in `terms`, but there are none.")
    if fun is not None and not callable(fun):
        raise TypeError(f"`fun` must be a function of the parameters, got a {type(fun).__name__}.")
    rule = _rule_of(method, checked(prox))
    if terms and rule.fixed_rate:
        raise ValueError(
            "A `method` with a fixed step size cannot solve `terms`, whose curvature grows with"
            " each outer iteration. Leave `method` out."
        )
    if tol is not None:
        tol = number("tol", tol, NONNEGATIVE)
    if max_steps is None:
        max_steps = _BUDGET_WITH_TERMS if terms else _BUDGET
    elif not is_traced(max_steps):
        max_steps = min(whole_number("max_steps", max_steps, 0), _LARGEST_BUDGET)

    prox = None if prox is None else prox.chosen(params)

    def trace(params: Tree, adapt: reading.Adapt | None) -> tuple[Any, ...]:
        operator = None if prox is None else prox.resolved(params)
        function, data = (_nothing, ()) if fun is None else (fun, args)
        objective = traced_objective(function, params, data, has_aux, adapt)
        return objective, operator, traced_terms(terms, params, args, adapt)

    types = jax.tree.map(_type_of, params)
    precision, traced, original = reading.read(Precision.of(dtype), trace, types)
    objective, operator, own_terms = traced
    problem = Problem(Layout.of(reading.typed(precision, types), params), objective, operator)
    algebras = _algebras(problem, params, bool(own_terms), method is auto_fista, is_path)
    has_stages = method is not auto_fista or algebras[-1].capacity == 0
    data = [
        x for program in (objective, *(t.function for t in own_terms)) for x in program.captured
    ]
    return Job(
        task=Task(problem, rule if has_stages else None, tol, max_steps, algebras[0]),
        terms=own_terms,
        precision=precision,
        reported=Reported.of(types, original[0], original[2]),
        algebras=algebras,
        rounded=_is_rounded(objective),
        blurred=precision.single is not None and any(map(resolution.is_blurred, data)),
        throw=throw and bool(terms),
    )


def _algebras(
    problem: Problem, params: Tree, has_terms: bool, is_default: bool, is_path: bool
) -> tuple[Algebra, ...]:
    """The ways to solve Newton's system that suit the problem's size, in the order of their use."""
    size, operator, iterative = problem.layout.size, problem.operator, Algebra(0, krylov=True)
    if any(map(is_sharded, jax.tree.leaves(params))):
        return (iterative,)
    if size <= (_DENSE_WITH_TERMS if has_terms else _DENSE):
        return Algebra(size, krylov=False), Algebra(size, krylov=True)
    if has_terms or not is_default or not problem.layout.is_real:
        return (iterative,)
    if operator is None or not operator.holds_entries():
        return (iterative,)
    if size <= (capacity := working_set.CAPACITY):
        return Algebra(size, krylov=False), Algebra(size, krylov=True)
    if problem.objective.footprint().data < (_PATH_DATA if is_path else _DENSE_DATA) * size:
        return (iterative,)
    return Algebra(capacity, krylov=False), Algebra(capacity, krylov=True), iterative


def _is_rounded(objective: Program) -> bool:
    """Whether the matrices that it reads or, lacking those, the vectors are all in float32."""
    arrays = [x for x in objective.captured if np.ndim(x) and x.dtype != bool]
    columns = [x for x in arrays if x.ndim > 1] or arrays
    return bool(columns) and all(x.dtype in (np.float32, np.complex64) for x in columns)


def _nothing(params: Tree) -> jax.Array:
    return jnp.zeros((), scalar_dtype(params))


def _rule_of(method: Any, prox: Prox | None) -> Rule:
    if isinstance(method, functools.partial) and "prox" in method.keywords:
        raise TypeError("Pass `prox` to `minimize`, which hands it on to `method`.")
    try:
        built = method(prox=prox)
    except TypeError as error:
        raise TypeError(f"{_METHOD_HELP} Calling it failed: {error}") from error
    if not isinstance(built, ConvexMethod):
        raise TypeError(_METHOD_HELP)
    return built.rule
