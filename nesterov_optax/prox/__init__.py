"""Penalties and constraints h, as proximal operators on pytrees.

    prox.apply(x, s) = argmin_z  h(z) + ‖z − x‖²/(2s)

Strengths and bounds are scalars, or arrays that broadcast against each leaf. A traced one that is
out of range cannot raise, and gives NaN.
"""

from nesterov_optax.prox.base import Prox
from nesterov_optax.prox.entrywise import box, elastic_net, l1, nonnegative, pinball
from nesterov_optax.prox.groups import group_l2
from nesterov_optax.prox.parts import by_leaf
from nesterov_optax.prox.sets import l1_ball, l2_ball, simplex
from nesterov_optax.prox.spectral import nuclear
from nesterov_optax.prox.user_defined import custom

__all__ = [
    "Prox",
    "box",
    "by_leaf",
    "custom",
    "elastic_net",
    "group_l2",
    "l1",
    "l1_ball",
    "l2_ball",
    "nonnegative",
    "nuclear",
    "pinball",
    "simplex",
]
