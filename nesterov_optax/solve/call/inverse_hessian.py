"""The entry point for the inverse of a Hessian, from which standard errors come."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from nesterov_optax._core.linear_algebra import eigh
from nesterov_optax._core.trees import Tree, epsilon
from nesterov_optax.solve.call import checks, driver
from nesterov_optax.solve.core import krylov
from nesterov_optax.solve.core.krylov import Accuracy, flat_curvature
from nesterov_optax.solve.core.layout import Layout
from nesterov_optax.solve.core.problem import Problem
from nesterov_optax.solve.core.vector import Vector, each
from nesterov_optax.solve.diagnosis.callback import passes
from nesterov_optax.solve.diagnosis.failure import listed
from nesterov_optax.solve.job import Job

_LARGEST = 10_000  # entries, whose matrix takes 800 MB and a minute or more to factorize
_PASSES = 3  # one finds the directions, one their small curvatures, and one confirms those
_AGREEMENT = 0.01  # between two measurements of a curvature that is more than rounding
_ITERATIONS = 5  # of Newton's method within the rounding, and of each one's conjugate gradients
_UNSOLVED = 0.01  # of the slope: the rest is in directions where rounding does no harm
_NAMED = 1e-3  # of the largest share in a direction: smaller entries are not named


def inverse_hessian(
    fun: Callable[..., Any], params: Tree, *args: Any, has_aux: bool = False
) -> jax.Array:
    """The inverse of the Hessian of `fun(params, *args)`, computed in float64.

    At the minimum of a negative log-likelihood it is the covariance of the estimate, and the roots
    of its diagonal are the standard errors. The columns may be raw, or nearly collinear.

    Args:
        fun: As for `minimize`. For a covariance it must be the sum over the rows, not their mean.
        params: Any pytree of real numbers, with at most 10,000 entries. One in float32 stands for
            the lowest point that rounds to it, as the answer of `minimize` does.
        *args: Further arguments of `fun`, with the data that `minimize` takes.
        has_aux: As for `minimize`.

    Returns:
        A square matrix, in the order of `jax.flatten_util.ravel_pytree(params)`.

    Raises:
        ValueError: If the Hessian is not positive definite. It names the entries that are not
            identified. Under `jit` it is JAX's runtime error, with the same message.

    Examples:
        >>> deviations = jnp.array([2.0, 0.5])
        >>> fun = lambda x: jnp.sum((x / deviations) ** 2) / 2
        >>> print(jnp.diag(nag.inverse_hessian(fun, jnp.zeros(2))) ** 0.5)
        [2.  0.5]
    """
    params = checks.checked_start(params)
    job = checks.job_of(fun, params, args, has_aux=has_aux)
    layout = job.task.problem.layout
    if not layout.is_real:
        raise TypeError("`params` must be real. Give a complex number as its two parts.")
    if layout.size > _LARGEST:
        raise ValueError(f"`params` has {layout.size:,} entries, and the limit is {_LARGEST:,}.")
    roundings = None
    if not all(map(job.precision.holds, jax.tree.leaves(params))):
        roundings = jax.tree.map(lambda x: epsilon(x.dtype), params)
    inverse, blamed, faults = driver.evaluate(_inverse, job, (params, roundings))
    inverse = inverse.astype(jax.dtypes.canonicalize_dtype(job.reported.scalar))
    check = _Identified(layout, tuple(block.shape for block in blamed.blocks))
    return jnp.where(passes(check, faults, *blamed.blocks), inverse, 0)


@jax.jit
def _inverse(job: Job, given: tuple[Tree, Tree]) -> tuple[jax.Array, Vector, jax.Array]:
    """Also marks the entries that are not identified, and says if f is concave or the range short.

    A Hessian's entries cannot show a curvature below eps, as that between time stamps and an
    intercept is. A product with that very direction shows it, so each pass turns the basis.
    """
    job, (params, roundings) = job.precision.cast((job, given))
    problem, layout = job.task.problem, job.task.problem.layout
    x = layout.pack(params)
    if roundings is not None:
        ulps = abs(layout.pack(jax.tree.map(jnp.multiply, params, roundings)))
        x += _rounding_error(*jax.lax.stop_gradient((problem, x, ulps)))
    flat, unravel = ravel_pytree(layout.unpack(x))
    hessian, least = problem.hessian(x, x.filled(1)), flat_curvature(problem.eps)

    def product(v: jax.Array) -> Any:
        return ravel_pytree(layout.unpack(hessian(layout.pack(unravel(v)))))[0]

    def in_basis(basis: jax.Array) -> jax.Array:
        batch = min(problem.batch_limit, x.size)
        matrix = jax.lax.map(product, basis.T, batch_size=batch if batch > 1 else None) @ basis
        return (matrix + matrix.T) / 2  # type: ignore[no-any-return]

    def turn(carry: tuple[jax.Array, jax.Array], is_first: jax.Array) -> Any:
        basis, units = carry
        matrix = in_basis(basis)
        diagonal = jnp.abs(jnp.diagonal(jax.lax.stop_gradient(matrix)))
        units = jnp.where(is_first & (diagonal > 0), jax.lax.rsqrt(diagonal), units)
        floor = least * jnp.sum((basis / units[:, None]) ** 2, axis=0)
        scale = jax.lax.rsqrt(jnp.maximum(diagonal, floor))
        values, vectors = eigh(jax.lax.stop_gradient(matrix) * scale * scale[:, None])
        return (basis * scale @ vectors, units), (basis, matrix, values, floor)

    start = jnp.eye(x.size, dtype=x.dtype), jnp.ones_like(flat)
    (_, units), passed = jax.lax.scan(turn, start, np.arange(_PASSES) == 0)
    basis, matrix, _, floor = (field[-1] for field in passed)
    measured, predicted = jnp.diagonal(matrix), passed[2][-2]
    is_curved = (measured > floor) & (jnp.abs(measured - predicted) <= _AGREEMENT * predicted)

    shares = jnp.abs(basis / units[:, None])
    blamed = jnp.any(~is_curved & ~(shares < _NAMED * shares.max(axis=0)), axis=1)
    inverse = basis @ jnp.linalg.solve(matrix, basis.T)
    marks = layout.pack(unravel(blamed.astype(x.dtype))) > 0
    is_concave = jnp.any(measured < -floor) & jnp.all(measured < floor)
    underflows = jnp.any(jnp.diagonal(inverse) < np.finfo(job.reported.scalar).tiny)
    faults = jnp.stack([is_concave, underflows & ~blamed.any()])
    return ((inverse + inverse.T) / 2).astype(job.reported.scalar), marks, faults


def _rounding_error(problem: Problem, x: Vector, ulps: Vector) -> Vector:
    """The move of at most `ulps` that undoes the rounding of a minimizer, where that matters.

    Rounding the intercept of time stamps shifts every prediction. Only such steep directions need
    Newton's steps, and conjugate gradients find them first.
    """

    def step(_: int, shares: Vector) -> Vector:
        at = x + shares * ulps
        slope, hessian = problem.evaluate(at).gradient * ulps, problem.hessian(at, ulps)
        accuracy, eps = Accuracy(_UNSOLVED * slope.norm()), (problem.eps, problem.hessian_eps)
        shares -= krylov.solve(hessian, slope, accuracy, _ITERATIONS, eps).solution
        return each(jnp.clip, shares, -1, 1)

    shares: Vector = jax.lax.fori_loop(0, _ITERATIONS, step, x.filled(0))
    return shares * ulps


@dataclasses.dataclass(frozen=True)
class _Identified:
    layout: Layout
    shapes: tuple[tuple[int, ...], ...]

    def __call__(self, faults: Any, *blocks: Any) -> None:
        is_concave, underflows = faults.reshape(-1, 2).any(0)
        if is_concave:
            raise ValueError("The Hessian is negative. Pass the negative of a log-likelihood.")
        if underflows:
            raise ValueError(
                "A variance is too small for its dtype. Enable x64, or use other units."
            )
        pairs = zip(blocks, self.shapes, strict=True)
        in_any = Vector(tuple(x.reshape(-1, *shape).any(0) for x, shape in pairs))  # of a `vmap`
        if names := self.layout.marked_names(in_any):
            verb = "is" if len(names) == 1 else "are"
            raise ValueError(
                f"The Hessian has no inverse: {listed(names)} {verb} not identified. Drop a column"
                " that is constant or that the others determine, and check that `params` is a"
                " minimum and that the data are finite."
            )
