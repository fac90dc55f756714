"""Replicas that train apart: laying them on a mesh, and keeping their periods together."""

import functools
import traceback
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, PartitionSpec

from nesterov_optax._core.tracing import run_if
from nesterov_optax._core.trees import Tree


def per_replica(
    function: Callable[..., Any], mesh: Mesh, axis_name: str = "replica"
) -> Callable[..., Any]:
    """Runs `function` once for each replica, on the devices along one axis of `mesh`.

    Every array that goes in or comes out has a leading axis with an entry for each replica.
    `function` sees one entry, and may use `axis_name` in collectives. The other axes of `mesh` can
    shard each replica as usual. Put `jax.jit` around the result.
    """
    if axis_name not in mesh.axis_names:
        raise ValueError(f"`mesh` has the axes {mesh.axis_names}, and none is {axis_name!r}.")
    count, spec = mesh.shape[axis_name], PartitionSpec(axis_name)

    def local(*arguments: Any) -> Any:
        results = function(*jax.tree.map(lambda x: x[0], arguments))
        return jax.tree.map(lambda x: jnp.asarray(x)[None], results)

    mapped = jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec, axis_names={axis_name})

    def checked(*arguments: Any) -> Any:
        for path, leaf in jax.tree.leaves_with_path(arguments):
            if jnp.shape(leaf)[:1] != (count,):
                raise ValueError(
                    f"arguments{jax.tree_util.keystr(path)} has shape {jnp.shape(leaf)}, but needs"
                    f" a leading axis of length {count}, with an entry for each replica."
                )
        return mapped(*arguments)

    return checked


def _names(axis_name: Hashable) -> tuple[Hashable, ...]:
    return axis_name if isinstance(axis_name, tuple) else (axis_name,)


def are_separate(axis_name: Hashable) -> bool:
    """Whether each replica runs its own program, as under `shard_map` and not under `vmap`."""
    return any(name in jax.sharding.get_abstract_mesh().manual_axes for name in _names(axis_name))


def _caller(update: Any) -> FrameType | None:
    """The frame of a wrapper's `update`, if that has called us. It can only cause a refusal."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return next((frame for frame in frames if frame.f_code is update.__code__), None)


def refuse_outer_skipping(axis_name: Hashable) -> None:
    """Such a wrapper leaves no trace in our arguments, and would make the run hang or slip."""
    if _caller(optax.apply_if_finite(optax.identity(), 0).update) and are_separate(axis_name):
        raise ValueError(
            "`optax.apply_if_finite` is around an `accelerate` with `axis_name`, so a replica that"
            " skips a step would leave the others waiting at the period's end. Remove it, since"
            " `accelerate` skips such steps itself, or move it inside:"
            " `accelerate(optax.apply_if_finite(inner, n), ...)`."
        )
    accumulating = _caller(optax.MultiSteps.update)
    if accumulating and jax.tree.leaves(accumulating.f_locals["state"].skip_state):
        raise ValueError(
            "An `optax.MultiSteps` that skips steps is around an `accelerate` with `axis_name`, so"
            " the replicas' periods would slip. Move it inside, and multiply `period` by its k:"
            " `accelerate(optax.MultiSteps(inner, k), ...)`."
        )


def skips_by_itself(inner_state: Any) -> bool:
    """Whether an `apply_if_finite` guards all the leaves."""
    stops = optax.ApplyIfFiniteState, optax.PartitionState, optax.MaskedState
    nodes = jax.tree.leaves(inner_state, is_leaf=lambda node: isinstance(node, stops))
    return any(isinstance(node, optax.ApplyIfFiniteState) for node in nodes)


def is_finite(gradients: Tree, axis_name: Hashable) -> jax.Array:
    """One answer for a replica, even where other axes of a `shard_map` divide it."""
    checks = (jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    finite = functools.reduce(jnp.logical_and, checks, jnp.ones((), bool))
    manual = jax.sharding.get_abstract_mesh().manual_axes
    within = tuple(name for name in manual if name not in _names(axis_name))
    return jax.lax.pmin(finite.astype(jnp.int32), within) > 0 if within else finite


def agreed(meet: jax.Array, tree: Tree, axis_name: Hashable) -> Tree:
    """The replicas' mean if they `meet`, and otherwise `tree`, with no communication."""

    def mean(own: jax.Array) -> jax.Array:
        return jnp.where(meet, jax.lax.pmean(own, axis_name), own)  # which keeps its type

    return run_if(meet, functools.partial(jax.tree.map, mean), tree)[0]


def caught_up(
    periods: jax.Array, steps: jax.Array, shared: Tree, axis_name: Hashable
) -> tuple[jax.Array, jax.Array, Tree]:
    """The counts of the replica that is furthest on, and `shared` as that replica has it.

    `shared` changes only at a period's end, so it is sent only when a replica has missed one.
    """
    most, negated_least = jax.lax.pmax(jnp.stack([periods, -periods]), axis_name)
    missed = periods < most
    steps = jnp.where(missed, 0, steps)

    def adopt(own: jax.Array) -> jax.Array:
        total = jax.lax.psum(jnp.where(missed, 0, own), axis_name)
        return jnp.where(missed, total / jax.lax.psum((~missed).astype(own.dtype), axis_name), own)

    shared, _ = run_if(most > -negated_least, functools.partial(jax.tree.map, adopt), shared)
    # Under `shard_map`, the maximum with its own count keeps a count's type.
    return jnp.maximum(periods, most), jnp.maximum(steps, jax.lax.pmax(steps, axis_name)), shared
