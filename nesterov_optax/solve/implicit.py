"""Derivatives of a solution from its fixed point x = prox_t(x − t∇f(x)), not from the loop."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._tracing import opened
from nesterov_optax._trees import Tree, is_complex, scalar_dtype
from nesterov_optax._vectors import combine, dot, norm, normalized, ratio
from nesterov_optax.convex._common import proximal
from nesterov_optax.prox import Prox
from nesterov_optax.solve.residual import precision

Linear: TypeAlias = Callable[[Tree], Tree]
Opened: TypeAlias = Callable[..., Any]  # its last argument holds the arrays that it closed over

_MAX_ITERATIONS = 20_000
_UNSOLVED = 0.03  # a relative residual that rounding cannot explain


def differentiable(
    objective: Callable[[Tree], jax.Array], prox: Prox | None, solution: Tree
) -> Tree:
    """Returns `solution`, with derivatives in whatever `objective` and `prox` close over."""

    def join(parts: Tree) -> Tree:
        return jax.tree.map(
            lambda x, p: jax.lax.complex(*p) if is_complex(x.dtype) else p, solution, parts
        )

    # In real coordinates, because neither the gradient nor a prox is holomorphic.
    def split(point: Tree) -> Tree:
        return jax.tree.map(lambda x: (x.real, x.imag) if is_complex(x.dtype) else x, point)

    point, step = split(jax.lax.stop_gradient(solution)), jnp.ones((), scalar_dtype(solution))
    fun, fun_arrays = opened(lambda x: objective(join(x)), point)
    apply, prox_arrays = opened(lambda x, t: split(proximal(prox, join(x), t)), point, step)
    return join(_fixed_point(fun, apply, point, fun_arrays, prox_arrays))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _fixed_point(fun: Opened, apply: Opened, x: Tree, fun_arrays: Any, prox_arrays: Any) -> Tree:
    return x


@_fixed_point.defjvp
def _fixed_point_jvp(fun: Opened, apply: Opened, primals: Any, tangents: Any) -> tuple[Tree, Tree]:
    """Solves (I − DM)dx = r, with D the prox's Jacobian and M = I − t∇²f.

    Writing dx = r + Dw gives (D − DMD)w = DMr. That matrix is symmetric and positive semidefinite,
    so conjugate gradients solve it in constant memory.
    """
    (_, fun_arrays, prox_arrays), (_, fun_changes, prox_changes) = primals, tangents
    x = _fixed_point(fun, apply, *primals)  # so that higher derivatives see x move
    gradient_of = jax.grad(fun)
    gradient, hessian = jax.linearize(lambda x: gradient_of(x, fun_arrays), x)
    t = jax.lax.stop_gradient(_natural_step(hessian, x))

    def stepped(fun_arrays: Any, prox_arrays: Any) -> Tree:
        return apply(combine((1, x), (-t, gradient_of(x, fun_arrays))), t, prox_arrays)

    _, push = jax.jvp(stepped, (fun_arrays, prox_arrays), (fun_changes, prox_changes))
    _, free = jax.linearize(lambda z: apply(z, t, prox_arrays), combine((1, x), (-t, gradient)))

    def system(w: Tree) -> Tree:
        kept = free(w)
        return free(combine((1, optax.tree.sub(w, kept)), (t, hessian(kept))))

    target = free(combine((1, push), (-t, hessian(push))))
    w = jax.lax.custom_linear_solve(system, target, _conjugate_gradients, symmetric=True)
    return x, optax.tree.add(push, free(w))


def _natural_step(hessian: Linear, x: Tree) -> jax.Array:
    """About 1/L. Every t > 0 gives the same derivative, but this one rounds least."""
    probe = optax.tree.ones_like(x)
    for _ in range(2):
        probe, _ = normalized(probe)
        length = norm(probe)
        probe = hessian(probe)
    return ratio(length, norm(probe), 1.0)


def _conjugate_gradients(system: Linear, target: Tree) -> Tree:
    """Solves a semidefinite system, or gives NaN if it has no solution.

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
    return combine((jnp.where(least <= _UNSOLVED**2 * initial, unit, jnp.nan), best))
