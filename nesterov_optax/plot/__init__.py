"""Pictures of the methods, on matplotlib. Each draws on `ax`, or on a new figure, and returns it.

Runs are given as a mapping from a label to a `Trajectory`.
"""

from nesterov_optax.plot.canvas import COLOURS as COLOURS
from nesterov_optax.plot.coefficients import path
from nesterov_optax.plot.contours import paths, step
from nesterov_optax.plot.gaps import convergence
from nesterov_optax.plot.iterates import points, values
from nesterov_optax.plot.losses import learning_curves
from nesterov_optax.plot.regions import stability

__all__ = [
    "convergence",
    "learning_curves",
    "path",
    "paths",
    "points",
    "stability",
    "step",
    "values",
]
