"""The convergence of trajectories and of solves."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nesterov_optax._core.hyperparameters import POSITIVE, number
from nesterov_optax.diagnostics import Trajectory
from nesterov_optax.plot.canvas import (
    Axes,
    Floats,
    add_legend,
    axes_or_new,
    colours,
    mark_divergence,
    scale_for,
    styles,
)
from nesterov_optax.plot.runs import check_labelled, styled_run
from nesterov_optax.solve.result import Result, Status

_ROUNDING = 1e-3  # the share of the largest gap by which a value may undercut the optimum


def convergence(
    runs: Mapping[str, Trajectory | Result] | Result,
    *,
    optimum: float | None = None,
    smoothness: float | None = None,
    distance: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws each run's gap to the optimum against the step, on logarithmic axes.

    A result of `minimize(history=True)` has a point for each check, and its residual is dotted.

    Args:
        runs: Trajectories or results, by label, or one result.
        optimum: The objective's least value. By default it is 0 for trajectories, and for results
            the least value in any of their histories.
        smoothness: L. With `distance`, it adds the bound 2LR²/(k + 1)² of `fista` at the rate 1/L.
        distance: R, from the start to a solution.
        ax: Where to draw.
    """
    if (smoothness is None) != (distance is None):
        raise ValueError("The bound needs both `smoothness` and `distance`.")
    runs = {"minimize": runs} if isinstance(runs, Result) else runs
    check_labelled(runs)
    checks = {label: _checks(label, run) for label, run in runs.items() if isinstance(run, Result)}
    least = min((np.nanmin(values, initial=np.inf) for _, values, _ in checks.values()), default=0)
    ax, last = axes_or_new(ax), 1.0
    for (label, run), style in zip(runs.items(), styles(colours(runs)), strict=True):
        if isinstance(run, Result):
            steps, values, residuals = checks[label]
            ending = "" if run.converged else f" ({Status(int(run.status)).name})"
            gaps = values - (least if optimum is None else optimum)
            # Only the end counts, since points that violate a term may lie below the optimum.
            if len(gaps):
                _check_optimum(gaps[-1], np.nanmax(abs(gaps), initial=0), optimum)
            ax.plot(steps + 1, _positive(gaps), **style, label=f"{label}{ending}")
            dotted: dict[str, Any] = style | {
                "linestyle": ":",
                "markerfacecolor": "white",
                "markersize": 5,
            }
            ax.plot(steps + 1, _positive(residuals), **dotted, label=f"{label}, residual")
            last = max(last, steps.max(initial=0) + 1)
        else:
            _draw_trajectory(ax, label, run, style, 0.0 if optimum is None else optimum)
            last = max(last, len(run.value))
    if smoothness is not None:
        radius = number("distance", distance, POSITIVE)
        factor = 2 * number("smoothness", smoothness, POSITIVE) * radius**2
        counts = np.array([1.0, last])
        ax.plot(counts, factor / counts**2, ":", color="black", label="bound 2LR²/(k + 1)²")
    drawn = np.concatenate([np.asarray(line.get_ydata()) for line in ax.lines])
    ax.set(
        xscale="log",
        yscale=scale_for(drawn),
        xlabel="k + 1, after k steps",
        ylabel="gap to the optimum, and residual" if checks else "gap to the optimum",
    )
    add_legend(ax)
    return ax


def _draw_trajectory(
    ax: Axes, label: str, run: Trajectory, style: dict[str, Any], optimum: float
) -> None:
    rows, style = styled_run(label, run, style)
    gaps, diverged = np.asarray(run.value, np.float64)[:rows] - optimum, rows < len(run.value)
    _check_optimum(gaps[0] if diverged else gaps.min(), gaps[0], optimum)
    marked = np.unique(np.geomspace(1, rows, 12).round().astype(int) - 1).tolist()
    ax.plot(np.arange(1, rows + 1), _positive(gaps), markevery=marked, **style)
    if diverged and gaps[-1] > 0:
        mark_divergence(ax, rows, gaps[-1], style["color"])


def _checks(label: str, result: Result) -> tuple[Floats, Floats, Floats]:
    """The steps, values and residuals of a history, without its padding."""
    history = result.history
    if history is None:
        raise ValueError(f"The result {label!r} has no history. Pass `history=True` to `minimize`.")
    if np.ndim(history.steps) != 1:
        raise ValueError(
            f"The result {label!r} holds several solves. Pick one, as in"
            " `jax.tree.map(lambda x: x[0], result)`."
        )
    fields = np.array([history.steps, history.value, history.residual], np.float64)
    steps, values, residuals = np.where(np.isfinite(fields), fields, np.nan)[:, fields[0] >= 0]
    return steps, values, residuals


def _check_optimum(least_gap: float, scale: float, optimum: float | None) -> None:
    if least_gap < -_ROUNDING * scale:
        raise ValueError(f"`optimum`={optimum} is above a run's values. Pass the least value.")


def _positive(values: Floats) -> Floats:
    """A gap that has rounded to zero has no place on a logarithmic axis."""
    return np.where(values > 0, values, np.nan)
