"""The entries whose Hessian is held: all of them, or those that h does not hold still."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax.solve.core.problem import Point, Problem
from nesterov_optax.solve.core.scaling import Scale
from nesterov_optax.solve.core.state import Model
from nesterov_optax.solve.core.vector import Vector

CAPACITY = 256  # a factorization of this size costs about as much as a few gradients
BATCH = 32  # products at once, which then cost a quarter of as many single ones


@dataclasses.dataclass(frozen=True)
class Part:
    """Moves between whole vectors and their entries in the slots. A slot not in use holds 0."""

    like: Vector
    slots: jax.Array

    @property
    def is_whole(self) -> bool:
        return len(self.slots) == self.like.size

    def of(self, v: Vector, unused: Any = 0) -> Vector:
        if self.is_whole:
            return v
        return Vector((v.flat.at[self.slots].get(mode="fill", fill_value=unused),))

    def into(self, whole: Vector, v: Vector) -> Vector:
        if self.is_whole:
            return v
        return whole.from_flat(whole.flat.at[self.slots].set(v.flat, mode="drop"))

    def scale(self, whole: Scale) -> Scale:
        shared = whole.shared and self.of(whole.shared, 1)
        return Scale(
            self.of(whole.own, 1), shared, self.of(whole.uncurved, True), self.of(whole.least)
        )

    def into_scale(self, whole: Scale, scale: Scale) -> Scale:
        """No operator that holds entries ties their scales."""
        if self.is_whole:
            return scale
        own, uncurved = self.into(whole.own, scale.own), self.into(whole.uncurved, scale.uncurved)
        return Scale(own, whole.shared and own, uncurved, self.into(whole.least, scale.least))

    def point(self, point: Point) -> Point:
        return point._replace(x=self.of(point.x), gradient=self.of(point.gradient))

    def problem(self, problem: Problem) -> Problem:
        return problem if self.is_whole else problem.restricted(self.like, self.slots)


class Members(NamedTuple):
    wanted: jax.Array  # the entries that are free, or about to be
    pull: jax.Array  # how hard the gradient pulls on each
    is_lacking: jax.Array  # whether one that is wanted has no slot


def _wanted(problem: Problem, x: Vector, z: Vector) -> Any:
    """Whether h holds an entry does not depend on the scale, which is unknown outside the set."""
    ones = x.filled(1)
    moved, free = jax.jvp(lambda z: problem.prox(z, 1.0, ones), (z,), (ones,))
    return (free.flat != 0) | (moved.flat != x.flat)


def review(problem: Problem, point: Point, model: Model) -> Members | None:
    x, z = point.x, point.x - point.gradient
    if len(model.slots) == x.size:
        return None
    wanted, pull = _wanted(problem, x, z), abs(problem.prox(z, 0.0, x.filled(1)) - x).flat
    return Members(wanted, pull, wanted.at[model.slots].set(False, mode="drop").any())


def is_complete(problem: Problem, point: Point, model: Model) -> Any:
    members = review(problem, point, model)
    return True if members is None else ~members.is_lacking


def is_full(problem: Problem, point: Point, model: Model) -> Any:
    """Whether dropping the entries that are held would not make room for those that are wanted."""
    members = review(problem, point, model)
    if members is None:
        return False
    kept = members.wanted.at[model.slots].get(mode="fill", fill_value=False).sum()
    return members.is_lacking & (kept > len(model.slots) - BATCH // 2)


def is_crowded(problem: Problem, point: Point, model: Model | None) -> Any:
    """Whether the start has more entries clear of any kink than the set could hold."""
    if model is None or len(model.slots) == point.x.size:
        return jnp.zeros((), bool)
    nudge = abs(point.x) * (4 * problem.eps) + problem.eps**4
    up, down = (_wanted(problem, point.x, point.x + v) for v in (nudge, -nudge))
    return (up & down).sum() > len(model.slots)


def renewed(members: Members | None, model: Model) -> tuple[jax.Array, jax.Array, Any, Any]:
    """The next slots, their Hessian, the number of slots that it covers, and the number in use."""
    capacity, zero = len(model.slots), jnp.zeros((), jnp.int32)
    if members is None:
        return model.slots, model.hessian, zero, zero + capacity
    size, used = len(members.wanted), model.slots < len(members.wanted)
    # Held entries stay for as long as their Hessian does, since they may be freed again.
    afresh = model.stale | used[-1]
    kept = used & (members.wanted.at[model.slots].get(mode="clip") | ~afresh)
    count = kept.sum(dtype=jnp.int32)
    outside = members.wanted.at[model.slots].set(False, mode="drop").sum(dtype=jnp.int32)
    # The set at most doubles. The rest of a batch goes to the entries that are nearest to free.
    total = count + jnp.minimum(outside, jnp.maximum(count, BATCH))
    total = jnp.minimum((total + BATCH - 1) // BATCH * BATCH, capacity)

    # A top of float32 is ten times as quick. Logarithms keep any units within its range.
    octaves = jnp.clip(jnp.log2(members.pull), -1000, 1000)
    scores = jnp.where(members.wanted, octaves + 2000, octaves).astype(jnp.float32)
    places = 4000 + capacity - jnp.arange(capacity, dtype=jnp.float32)
    scores = scores.at[jnp.where(kept, model.slots, size)].set(places, mode="drop")
    slots = jax.lax.top_k(scores, capacity)[1].astype(jnp.int32)
    slots = jnp.where(jnp.arange(capacity, dtype=jnp.int32) < total, slots, size)
    order = jnp.argsort(~kept)
    return slots, model.hessian[order][:, order], jnp.where(model.stale, 0, count), total
