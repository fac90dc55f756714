"""Control over what JAX traces and XLA schedules."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.experimental
import jax.numpy as jnp
from jax.extend import core

from nesterov_optax._core.hyperparameters import is_traced
from nesterov_optax._core.jaxprs import bare
from nesterov_optax._core.trees import Tree

# It left `jax.experimental` in jax 0.8.
enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64

_CACHED_SIZE = 2**17  # from this many entries on, a tree's leaves soon overflow a CPU's cache
_COPIED_SIZE = 2**12  # from this many on, a copy of a leaf costs more than a loop of one turn


def opened(function: Callable[..., Any], *examples: Any) -> tuple[Callable[..., Any], list[Any]]:
    """Returns `function` with a last argument for the arrays that it closed over, and those arrays.

    `jax.closure_convert` would leave out the integers, which a custom derivative then leaks.
    """
    traced, shape = jax.make_jaxpr(function, return_shape=True)(*examples)
    closed, structure = bare(traced), jax.tree.structure(shape)
    # A new one, since from jax 0.12 a jaxpr keeps its constants, and those are tracers.
    inputs, names = [*closed.constvars, *closed.invars], closed.debug_info.with_unknown_names()
    program = core.Jaxpr([], inputs, closed.outvars, closed.eqns, closed.effects, names)

    def explicit(*arguments: Any) -> Any:
        outputs = jax.core.eval_jaxpr(program, [], *arguments[-1], *jax.tree.leaves(arguments[:-1]))
        return jax.tree.unflatten(structure, outputs)

    return explicit, list(traced.consts)


def run_if(
    condition: jax.Array, change: Callable[[Tree], Tree], tree: Tree
) -> tuple[Tree, jax.Array]:
    """Returns `change(tree)` if `condition` holds, or else `tree`, and a token for `after`.

    Unlike `lax.cond`, it copies nothing when the condition is false.
    """
    if not is_traced(condition):
        return change(tree) if condition else tree, jnp.ones((), bool)
    explicit, arrays = opened(change, tree)
    return _run_if(explicit, condition, tree, arrays)


def after(token: jax.Array, tree: Tree) -> Tree:
    """Delays all work on `tree` until `run_if` is done with the buffers that it would overwrite."""
    return jax.tree.map(lambda leaf: jnp.where(token, leaf, 0), tree)


def behind(result: jax.Array, value: Any) -> Any:
    """`value`, once `result` is done. XLA would copy a buffer that one reads and one overwrites."""
    return after(_done(result), value) if _can_order(result, _COPIED_SIZE) else value


class InTurn:
    """Makes a CPU finish its loops over one large leaf before it begins the next leaf's.

    XLA's CPU back end makes a loop for each output, and runs the first loops of all leaves before
    the second ones, which then find nothing in the cache.
    """

    def __init__(self) -> None:
        self._token: jax.Array | None = None

    def wait(self, number: jax.Array, leaf: jax.Array) -> jax.Array:
        """`number`, for the first loop over `leaf`."""
        if self._token is None or not _can_order(leaf, _CACHED_SIZE):
            return number
        return jnp.where(self._token, number, 0)

    def finish(self, result: jax.Array) -> None:
        if _can_order(result, _CACHED_SIZE):
            self._token = _done(result)


def _done(result: jax.Array) -> jax.Array:
    """True, but XLA must read an entry of `result` to know it."""
    return ~(result[(0,) * result.ndim].real > jnp.inf)


def _can_order(leaf: jax.Array, least_size: int) -> bool:
    """On one CPU device. Reading an entry of a sharded leaf would need communication."""
    is_alone = [device.platform for device in jax.devices()] == ["cpu"]
    return is_alone and leaf.size >= least_size and jax.typeof(leaf).sharding.mesh.empty


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run_if(
    change: Callable[..., Tree], condition: jax.Array, tree: Tree, arrays: list[Any]
) -> tuple[Tree, jax.Array]:
    def turn(carry: tuple[jax.Array, Tree]) -> tuple[jax.Array, Tree]:
        pending, tree = carry
        return ~pending, change(tree, [_pinned(array, pending) for array in arrays])

    pending, tree = jax.lax.while_loop(lambda carry: carry[0], turn, (condition, tree))
    return tree, ~pending


def _pinned(array: jax.Array, pending: jax.Array) -> jax.Array:
    """Keeps XLA from hoisting work on `array` out of a loop that seldom turns."""
    pinned: jax.Array = jax.lax.optimization_barrier((array, pending))[0]
    # Under `shard_map`, the barrier would turn a value that replicas share into one that varies.
    return pinned if jax.typeof(pinned) == jax.typeof(array) else array


@_run_if.defjvp
def _run_if_jvp(change: Callable[..., Tree], primals: Any, tangents: Any) -> Any:
    """Through `lax.cond`, because a while loop has no reverse mode."""

    def branch(condition: jax.Array, tree: Tree, arrays: list[Any]) -> tuple[Tree, jax.Array]:
        changed = jax.lax.cond(condition, change, lambda tree, _: tree, tree, arrays)
        return changed, condition | True

    return jax.jvp(branch, primals, tangents)
