"""Shardings for arrays that are computed from the parameters, but have other shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from nesterov_optax._core.hyperparameters import is_traced
from nesterov_optax._core.trees import Tree, zeros


def spread_zeros(shape: tuple[int, ...], dtype: DTypeLike, leaves: Sequence[Any]) -> jax.Array:
    """Zeros on which each mesh axis that divides `leaves` divides the first axis that it fits."""
    shardings = [_traced_sharding(leaf) if is_traced(leaf) else leaf.sharding for leaf in leaves]
    named = [each for each in shardings if isinstance(each, NamedSharding) and not each.mesh.empty]
    if not named:
        return jnp.zeros(shape, dtype)
    mesh, used = named[0].mesh, jax.tree.leaves([tuple(each.spec) for each in named])
    lengths = list(shape)
    spec: list[tuple[str, ...]] = [()] * len(shape)
    for name, size in mesh.shape.items():
        fitting = [axis for axis, length in enumerate(lengths) if length % size == 0]
        if name in used and fitting:
            lengths[fitting[0]] //= size
            spec[fitting[0]] += (name,)
    sharding = NamedSharding(mesh, PartitionSpec(*spec))
    if not any(map(is_traced, leaves)):
        return jnp.zeros(shape, dtype, device=sharding)
    # Under `shard_map`, they must vary among the replicas as the leaves do.
    varying = jnp.broadcast_to(zeros(leaves[0].real.sum(), dtype), shape)
    place: Any = jax.sharding.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
    spread: jax.Array = place(varying, sharding) if used else varying
    return spread


def _traced_sharding(leaf: jax.Array) -> NamedSharding:
    """A tracer does not say which Auto axes divide it, so all are taken to."""
    sharding: NamedSharding = jax.typeof(leaf).sharding
    if sharding.mesh.explicit_axes:
        return sharding
    return NamedSharding(sharding.mesh, PartitionSpec(sharding.mesh.auto_axes))


def replicated(array: jax.Array) -> jax.Array:
    """`array` on every device, which keeps XLA from handing a sharding through it."""
    mesh = jax.typeof(array).sharding.mesh
    if mesh.auto_axes:
        array = jax.lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec()))
    return array


def keeping_shardings(function: Callable[..., Tree], kept: tuple[Tree, ...], *rest: Tree) -> Tree:
    """`function(*kept, *rest)`, sharded as `kept` is. XLA chooses the shardings in between."""
    shardings = jax.tree.map(lambda leaf: jax.typeof(leaf).sharding, kept)
    meshes = [each.mesh for each in jax.tree.leaves(shardings) if not each.mesh.empty]
    if not meshes:
        return function(*kept, *rest)
    if axes := meshes[0].explicit_axes:
        wanted = jax.tree.map(lambda each: NamedSharding(meshes[0], each.spec), shardings)
        return jax.sharding.auto_axes(function, axes=axes, out_sharding=wanted)(*kept, *rest)
    return jax.tree.map(lambda old, new: jnp.where(False, old, new), kept, function(*kept, *rest))
