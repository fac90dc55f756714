"""Finds the blocks of neighbours that a weighted fit along a chain fuses.

    minimize  Σ mass·(x − y)²/2 + Σ slope·x + Σ rise·max(Δx, 0) + Σ fall·max(−Δx, 0)

Which entries of the answer exceed a level is a minimum cut, and on a chain two scans find it
(Hochbaum, 2001; Chambolle and Darbon, 2009). Each round cuts every block at its own mean, until
none comes apart. That takes about log₂ n rounds. Unlike the taut string, it never subtracts one
mass from another, so masses may differ by any factor. It keeps no stack, which `vmap` would copy.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax._core.trees import epsilon

# What lies between an entry and the next.
FUSED, RISE, FALL, END = 0, 1, -1, 2

_MARGIN = 4  # eps of a mean's terms, which is more than its rounding


class Chain(NamedTuple):
    """Vectors of one length. `rise` and `fall` belong to the link from an entry to the next."""

    y: jax.Array
    mass: jax.Array
    slope: jax.Array
    rise: jax.Array
    fall: jax.Array

    def pushes(self, links: jax.Array) -> jax.Array:
        """The force on each entry from those of its two links that are cut."""
        flow = jnp.where(links == RISE, self.rise, jnp.where(links == FALL, -self.fall, 0))
        return flow - jnp.roll(flow, 1)


def starts_of(links: jax.Array) -> jax.Array:
    return jnp.roll(links != FUSED, 1)


def _spread(values: jax.Array, starts: jax.Array) -> jax.Array:
    """Copies the value at each block's start to the whole block."""

    def carry_on(last: jax.Array, entry: tuple[jax.Array, jax.Array]) -> tuple[Any, Any]:
        return (jnp.where(*entry, last),) * 2

    spread: jax.Array = jax.lax.scan(carry_on, values[0], (starts, values))[1]
    return spread


def block_ids(links: jax.Array) -> jax.Array:
    """The index at which each entry's block starts."""
    return _spread(jnp.arange(len(links), dtype=jnp.int32), starts_of(links))


def _levels(chain: Chain, links: jax.Array, side: Any) -> jax.Array:
    """Each block's best value, moved beyond its rounding towards `side`. The sums are Kahan's."""

    def add(carry: tuple[Any, Any], entry: tuple[Any, Any]) -> tuple[Any, Any]:
        is_last, terms = entry
        total, lost = (jnp.where(is_last, 0, x) for x in carry)
        terms = terms - lost
        mass, moment, size, push = sums = total + terms
        margin = _MARGIN * epsilon(terms.dtype) * (size + jnp.abs(push))
        return (sums, (sums - total) - terms), (moment + push + side * margin) / mass

    moment = chain.mass * chain.y
    sizes = jnp.abs(moment) + jnp.abs(chain.slope)
    # Pushes have a sum of their own, so that two that cancel do not round the moments away.
    terms = jnp.stack([chain.mass, moment - chain.slope, sizes, chain.pushes(links)], -1)
    zeros = jnp.zeros_like(terms[0])
    levels = jax.lax.scan(add, (zeros, zeros), (links != FUSED, terms), reverse=True)[1]
    return _spread(levels, starts_of(links))


def _cut(chain: Chain, links: jax.Array, level: jax.Array) -> jax.Array:
    """Cuts the links between the entries that the answer puts above `level` and the others."""
    before = jnp.roll(links, 1)
    # A free end is a rise whose force is taken back.
    ends = jnp.where(links == END, chain.rise, 0) - jnp.where(before == END, chain.rise, 0)
    costs = chain.mass * (level - chain.y) + chain.slope + ends

    def forward(carry: tuple[Any, Any], entry: tuple[Any, ...]) -> tuple[Any, Any]:
        """What it costs to put an entry above, if the next is above, and if the next is not."""
        cost, before, width = entry
        under_high = jnp.where(before == FALL, -width, jnp.clip(carry[0], -width, 0))
        under_low = jnp.where(before == FALL, 0, jnp.clip(carry[1], 0, width))
        under_high = cost + jnp.where(before > FUSED, 0, under_high)
        under_low = cost + jnp.where(before > FUSED, width, under_low)
        return (under_high, under_low), (under_high < 0, under_low < 0)

    def backward(next_is_above: jax.Array, entry: tuple[Any, ...]) -> tuple[Any, Any]:
        link, if_high, if_low = entry
        above = jnp.where(jnp.where(link == FUSED, next_is_above, link != FALL), if_high, if_low)
        is_cut = (link == FUSED) & (above != next_is_above)
        return above, jnp.where(is_cut, jnp.where(above, FALL, RISE).astype(link.dtype), link)

    choices = jax.lax.scan(forward, (costs[0],) * 2, (costs, before, chain.rise + chain.fall))[1]
    return jax.lax.scan(backward, choices[0][0], (links, *choices), reverse=True)[1]  # type: ignore[no-any-return]


Arrange = Callable[[Chain, jax.Array, jax.Array, jax.Array], jax.Array]


def fuse(
    chain: Chain, links: jax.Array, floor: float = -jnp.inf, arrange: Arrange | None = None
) -> tuple[jax.Array, jax.Array]:
    """Cuts `links`, whose last is an `END`, as the answer does. Returns them and the chain's order.

    Args:
        chain: The problem.
        links: The cuts that are known.
        floor: Entries below it may be left in one block.
        arrange: For a chain whose entries may trade places within a block, leaving their `slope`
            behind. From the chain, its order, the links and the level, it gives the next order.
    """
    chain = jax.lax.stop_gradient(chain)

    def in_order(order: jax.Array) -> Chain:
        return chain._replace(y=chain.y[order], mass=chain.mass[order]) if arrange else chain

    def split(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        links, order, side, idle = carry
        level = jnp.maximum(_levels(in_order(order), links, side), floor)
        if arrange:
            order = arrange(in_order(order), order, links, level)
        cut = _cut(in_order(order), links, level)
        return cut, order, -side, jnp.where(jnp.any(cut != links), 0, idle + 1)

    # A block is whole once it has held both just above its mean and just below.
    order, side = jnp.arange(len(links), dtype=jnp.int32), jnp.ones((), chain.y.dtype)
    start = (links, order, side, jnp.zeros((), jnp.int32))
    links, order, *_ = jax.lax.while_loop(lambda carry: carry[-1] < 2, split, start)
    return links, order


def block_values(chain: Chain, links: jax.Array) -> jax.Array:
    """The answer, given its blocks. Entries of a block are equal to the last bit."""
    level, ids = _levels(jax.lax.stop_gradient(chain), links, 0), block_ids(links)

    def total(terms: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(terms, ids, len(ids), indices_are_sorted=True)

    # Each change is 0, and is there for its derivative. The masses are constants.
    y, slope, pushes = (
        x - jax.lax.stop_gradient(x) for x in (chain.y, chain.slope, chain.pushes(links))
    )
    mass = jax.lax.stop_gradient(chain.mass)
    return level + (total(mass * y - slope) + total(pushes))[ids] / total(mass)[ids]
