"""Penalties and constraints h, as proximal operators on pytrees.

    prox.apply(x, s) = argmin_z  h(z) + ‖z − x‖²/(2s)

Strengths and bounds are scalars, or arrays that broadcast against each leaf. A traced one that is
out of range cannot raise, and gives NaN.
"""

from nesterov_optax.prox.base import Prox
from nesterov_optax.prox.checking import check
from nesterov_optax.prox.entrywise import box, elastic_net, l1, nonnegative, pinball
from nesterov_optax.prox.equations import affine
from nesterov_optax.prox.groups import group_l2, sparse_group
from nesterov_optax.prox.ordered import monotone, sorted_l1, total_variation
from nesterov_optax.prox.parts import by_leaf
from nesterov_optax.prox.sets import l1_ball, l2_ball, simplex
from nesterov_optax.prox.spectral import nuclear, positive_semidefinite
from nesterov_optax.prox.user_defined import custom

__all__ = [
    "Prox",
    "affine",
    "box",
    "by_leaf",
    "check",
    "custom",
    "elastic_net",
    "group_l2",
    "l1",
    "l1_ball",
    "l2_ball",
    "monotone",
    "nonnegative",
    "nuclear",
    "pinball",
    "positive_semidefinite",
    "simplex",
    "sorted_l1",
    "sparse_group",
    "total_variation",
]
