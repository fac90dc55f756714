"""Derivatives of a solution from its fixed point x = prox_t(x − t∇f(x)), not from the loop."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.tracing import opened
from nesterov_optax._core.trees import Tree, from_real_parts, precision, real_parts, scalar_dtype
from nesterov_optax._core.vectors import combine, dot, norm, normalized, ratio
proximal = lambda prox, x, t: x if prox is None else prox.apply(x, t)  # noqa
from nesterov_optax.prox import Prox

Linear: TypeAlias = Callable[[Tree], Tree]
Opened: TypeAlias = Callable[..., Any]  # its last argument holds the arrays that it closed over

_MAX_ITERATIONS = 20_000
_UNSOLVED = 0.03  # a relative residual that rounding cannot explain


def differentiable(
    objective: Callable[[Tree], jax.Array], prox: Prox | None, solution: Tree
) -> tuple[Tree, Tree]:
    """Returns `solution` twice, with derivatives in whatever `objective` and `prox` close over.

    The second moves only as the prox's numbers push it. By the envelope theorem that is enough for
    the minimum's value, whose derivative exists even where the solution's does not.
    """
    # In real coordinates, because neither the gradient nor a prox is holomorphic.
    split, join = real_parts, functools.partial(from_real_parts, like=solution)
    point, step = split(jax.lax.stop_gradient(solution)), jnp.ones((), scalar_dtype(solution))
    fun, fun_arrays = opened(lambda x: objective(join(x)), point)
    apply, prox_arrays = opened(lambda x, t: split(proximal(prox, join(x), t)), point, step)
    moving, pushed = (
        _fixed_point(fun, apply, settles, point, fun_arrays, prox_arrays)
        for settles in (True, False)
    )
    return join(moving), join(pushed)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _fixed_point(
    fun: Opened, apply: Opened, settles: bool, x: Tree, fun_arrays: Any, prox_arrays: Any
) -> Tree:
    return x


@_fixed_point.defjvp
def _fixed_point_jvp(
    fun: Opened, apply: Opened, settles: bool, primals: Any, tangents: Any
) -> tuple[Tree, Tree]:
    (_, fun_arrays, prox_arrays), (_, fun_changes, prox_changes) = primals, tangents
    x = _fixed_point(fun, apply, True, *primals)  # so that higher derivatives see x move
    gradient_of = jax.grad(fun)
    gradient, hessian = jax.linearize(lambda x: gradient_of(x, fun_arrays), x)
    t = jax.lax.stop_gradient(_natural_step(hessian, x))
    z = combine((1, x), (-t, gradient))
    if not settles:
        return x, jax.jvp(functools.partial(apply, z, t), (prox_arrays,), (prox_changes,))[1]

    def stepped(fun_arrays: Any, prox_arrays: Any) -> Tree:
        return apply(combine((1, x), (-t, gradient_of(x, fun_arrays))), t, prox_arrays)

    _, push = jax.jvp(stepped, (fun_arrays, prox_arrays), (fun_changes, prox_changes))
    _, free = jax.linearize(lambda z: apply(z, t, prox_arrays), z)
    return x, _settled(push, free, lambda v: combine((t, hessian(v))))


def _settled(push: Tree, free: Linear, curve: Linear) -> Tree:
    """Solves (I − DM)dx = r, with r the push, D the prox's Jacobian and M = I − t∇²f.

    Writing dx = r + Dw gives (D − DMD)w = DMr. That matrix is symmetric and positive semidefinite,
    so conjugate gradients solve it in constant memory. The transpose leads to the same one.
    """

    def descend(v: Tree) -> Tree:
        return optax.tree.sub(v, curve(v))

    def system(w: Tree) -> Tree:
        kept = free(w)
        return free(optax.tree.add(optax.tree.sub(w, kept), curve(kept)))

    def correction(v: Tree) -> Tree:
        return free(_conjugate_gradients(system, free(v), noise=100 * precision(v) * norm(v)))

    return jax.lax.custom_linear_solve(
        lambda v: optax.tree.sub(v, free(descend(v))),
        push,
        solve=lambda _, r: optax.tree.add(r, correction(descend(r))),
        transpose_solve=lambda _, r: optax.tree.add(r, descend(correction(r))),
    )


def _natural_step(hessian: Linear, x: Tree) -> jax.Array:
    """About 1/L. Every t > 0 gives the same derivative, but this one rounds least."""
    probe = optax.tree.ones_like(x)
    for _ in range(2):
        probe, _ = normalized(probe)
        length = norm(probe)
        probe = hessian(probe)
    return ratio(length, norm(probe), 1.0)


def _conjugate_gradients(system: Linear, target: Tree, noise: jax.Array) -> Tree:
    """Solves a semidefinite system, or gives NaN if more than `noise` of it has no solution.

    `jax.scipy.sparse.linalg.cg` returns its last iterate, which blows up once only the rounding
    error in the null space is left. This keeps the best.
    """
    target, unit = normalized(target)
    initial = dot(target, target)

    def going(carry: tuple[Any, ...]) -> jax.Array:
        *_, squared, least, count = carry
        unsolved = least > precision(target) ** 2 * initial
        return jnp.asarray(
            unsolved & (squared * precision(target) < least) & (count < _MAX_ITERATIONS)
        )

    def iterate(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        best, solution, residual, direction, squared, least, count = carry
        image = system(direction)
        length = squared / dot(direction, image)
        solution = combine((1, solution), (length, direction))
        residual = combine((1, residual), (-length, image))
        new = dot(residual, residual)
        direction = combine((1, residual), (new / squared, direction))
        best = optax.tree.where(new < least, solution, best)
        return best, solution, residual, direction, new, jnp.fmin(new, least), count + 1

    zero = optax.tree.zeros_like(target)
    start = (zero, zero, target, target, initial, initial, 0)
    best, *_, least, _ = jax.lax.while_loop(going, iterate, start)
    solved = (least <= _UNSOLVED**2 * initial) | (unit * jnp.sqrt(least) <= noise)
    return combine((jnp.where(solved, unit, jnp.nan), best))
