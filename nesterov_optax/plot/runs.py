"""How much of a trajectory is drawn, and in what style."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from nesterov_optax._core.trees import Tree
from nesterov_optax.diagnostics import Trajectory
from nesterov_optax.plot.canvas import (
    BLOW_UP,
    Floats,
)

_GROWTH = 5  # of the last steps over the first half's; momentum alone cannot reach it


def as_rows(tree: Tree) -> Floats:
    """A trajectory's field as a matrix with a row for each step."""
    return np.hstack(
        [np.reshape(np.asarray(leaf), (len(leaf), -1)) for leaf in jax.tree.leaves(tree)]
    )


def rows_before_divergence(run: Trajectory) -> int:
    """How many rows precede a blow-up: all of them unless the run diverged.

    It diverged if it stopped being finite, or ended far from its first value with steps that were
    still growing fast. The value alone cannot tell, because momentum may raise it for a time.
    """
    values = np.asarray(run.value, np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        strides = np.r_[np.abs(np.diff(as_rows(run.params), axis=0)).max(axis=1), 0]
        growing = strides[-3:].max() > _GROWTH * strides[: max(len(values) // 2, 1)].max()
        first_change = np.abs(values[:2] - values[0]).max()
        span = max(values[0] - np.nanmin(values, initial=values[0]), first_change)
        above = values > values[0] + BLOW_UP * span
        below = values < values[0] - BLOW_UP * max(abs(values[0]), first_change)
    blown_up = ~np.isfinite(values) | (below if below[-1] else above)
    diverged = not np.isfinite(values[-1]) or (blown_up[-1] and growing)
    return max(int(np.argmax(blown_up)), 1) if diverged else len(values)


def styled_run(label: str, run: Trajectory, style: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    """The number of rows to draw, and their line's style."""
    rows = rows_before_divergence(run)
    if rows < len(run.value):
        return rows, style | {"label": f"{label} (diverged)", "linestyle": "--"}
    return rows, style | {"label": label}


def check_labelled(runs: Any) -> None:
    if not isinstance(runs, Mapping) or not runs:
        raise TypeError('`runs` must map labels to trajectories, as in {"Nesterov": run}.')
