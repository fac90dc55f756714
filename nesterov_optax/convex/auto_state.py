"""The state of `auto_fista`. Its field names are the checkpoint format."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax._core.trees import Tree, copied, scalar_dtype, zeros
from nesterov_optax.convex import method, safeguard
from nesterov_optax.convex.safeguard import Safeguard
from nesterov_optax.points.states import Request, Tolerance, known_by
from nesterov_optax.prox.base import HasProx


@known_by("move_inertia")
class AutoFistaState(NamedTuple):
    iterate: Tree
    anchor: Tree  # where the move to `params` began
    anchor_gradient: Tree
    anchor_value: jax.Array  # f there, if values are given
    ceiling: jax.Array  # the f at which f + h would be back where it started
    anchor_is_measured: jax.Array  # false if its gradient is interpolated
    probing: jax.Array  # whether `params` ends a move; otherwise it is to become the anchor
    retries: jax.Array  # moves in a row that were tried again at another length
    failures: jax.Array  # would-be anchors in a row that were not usable
    step_size: jax.Array  # s, or 0 before the first gradient
    move_length: jax.Array  # ‖d‖, the unit of all inner products, which keeps them in range
    move_descent: jax.Array  # −s/‖d‖² times the slope of f + h along d, at the anchor
    move_inertia: jax.Array  # the length of the move's momentum term, over ‖d‖
    safeguard: Safeguard
    has_prox: HasProx | None

    @property
    def is_fresh(self) -> jax.Array:
        return (self.step_size == 0) & (self.failures == 0)

    def tolerance(self) -> Tolerance:
        return Tolerance.NOTHING

    def layout(self) -> Tree:
        return self.iterate

    def locate(self, params: Tree, request: Request) -> Tree:
        return method.locate(self, params, request)


def start(params: Tree, has_prox: HasProx | None) -> AutoFistaState:
    dtype = scalar_dtype(params)
    return AutoFistaState(
        iterate=params,
        anchor=copied(params),
        anchor_gradient=jax.tree.map(lambda leaf: zeros(leaf, leaf.dtype), params),
        anchor_value=jnp.zeros((), dtype),
        ceiling=jnp.zeros((), dtype),
        anchor_is_measured=jnp.zeros((), bool),
        probing=jnp.zeros((), bool),
        retries=jnp.zeros((), jnp.int32),
        failures=jnp.zeros((), jnp.int32),
        step_size=jnp.zeros((), dtype),
        move_length=jnp.ones((), dtype),
        move_descent=jnp.zeros((), dtype),
        move_inertia=jnp.zeros((), dtype),
        safeguard=safeguard.start(copied(params)),
        has_prox=has_prox,
    )
