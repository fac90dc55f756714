"""The residual entry by entry: a backward error that the scale of each parameter cannot fool.

For each entry of the gradient mapping, it asks by what fraction the parameters would have to be
wrong to explain it. A few small random changes of the parameters show how much that entry responds.
"""

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.trees import Tree, precision
from nesterov_optax._core.vectors import combine, largest, ratio
proximal = lambda prox, x, t: x if prox is None else prox.apply(x, t)  # noqa
from nesterov_optax.prox import Prox
from nesterov_optax.solve.objective import ValueAndGradient

EVALUATIONS = 3
_NUDGE = 1e-3  # relative to each parameter
_NOISE_MARGIN = 10
_CANCELLATION = 4  # random signs understate a response


def residual(
    evaluate: ValueAndGradient,
    prox: Prox | None,
    x: Tree,
    gradient: Tree,
    step: jax.Array,
    scale: jax.Array,
    bends: Tree,
    rounding: jax.Array,
) -> jax.Array:
    """Returns the worst entry's backward error.

    Args:
        evaluate: f and its gradient.
        prox: h.
        x: The point.
        gradient: That of f there.
        step: A proximal step whose move stands clear of rounding.
        scale: The size of `x` as a whole.
        bends: A sample of the rounding noise in each entry of the gradient.
        rounding: The rounding error that the prox may add to any entry.
    """

    def mapping(point: Tree) -> Tree:
        if prox is None:
            return gradient
        moved = prox.apply(combine((1, point), (-step, gradient)), step)
        return combine((1 / step, optax.tree.sub(point, moved)))

    def nudged(leaf: jax.Array, draw: jax.Array) -> jax.Array:
        # An entry on its way to 0 has no size of its own to be measured by.
        vanishing = (leaf != 0) & (
            jnp.abs(leaf) <= (16 * precision(x) * scale).astype(leaf.real.dtype)
        )
        size = jnp.where(vanishing, scale.astype(leaf.dtype), leaf)
        return size * jnp.sign(draw.real).astype(leaf.dtype)

    here = mapping(x)

    def probe(index: jax.Array, strongest: Tree) -> Tree:
        # The second nudge undoes the first, in case f is flat on one side.
        signs = optax.tree.random_like(jax.random.key(index // 2), x)
        nudge = jnp.where(index % 2 == 0, _NUDGE, -_NUDGE)
        point = proximal(prox, combine((1, x), (nudge, jax.tree.map(nudged, x, signs))), 0.0)
        changes = optax.tree.sub(evaluate(point)[1], gradient), optax.tree.sub(mapping(point), here)
        responses = jax.tree.map(lambda of_f, of_h: jnp.abs(of_f) + jnp.abs(of_h), *changes)
        return jax.tree.map(
            lambda old, new: jnp.maximum(old, jnp.nan_to_num(new, nan=jnp.inf)),
            strongest,
            responses,
        )

    responses = jax.lax.fori_loop(0, EVALUATIONS, probe, optax.tree.zeros_like(optax.tree.real(x)))
    floor = _geometric_mean(bends, scale) + rounding

    def error(entry: jax.Array, bend: jax.Array, response: jax.Array) -> jax.Array:
        noise = jnp.maximum(jnp.abs(bend), floor.astype(response.dtype))
        excess = jnp.abs(entry) - _NOISE_MARGIN * noise
        return jnp.where(excess > 0, ratio(excess, response, jnp.inf), 0)

    return largest(jax.tree.map(error, here, bends, responses)) * (_NUDGE / _CANCELLATION)


def _geometric_mean(tree: Tree, like: jax.Array) -> jax.Array:
    """Of the entries that are not 0. It is the typical noise, however stiff a few entries are."""
    sizes = [jnp.abs(leaf).astype(like.dtype) for leaf in jax.tree.leaves(tree)]
    total = optax.tree.sum([jnp.log(jnp.where(size > 0, size, 1)) for size in sizes])
    count = optax.tree.sum([(size > 0).astype(like.dtype) for size in sizes])
    return jnp.exp(ratio(total, count, -jnp.inf))
