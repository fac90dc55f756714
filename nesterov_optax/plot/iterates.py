"""The iterate, the look-ahead and the objective, step by step."""

from collections.abc import Callable, Mapping

import numpy as np

from nesterov_optax.diagnostics import Trajectory
from nesterov_optax.plot.canvas import (
    COLOURS,
    Axes,
    Floats,
    add_legend,
    axes_or_new,
    colours,
    mark_divergence,
    styles,
)
from nesterov_optax.plot.runs import as_rows, check_labelled, rows_before_divergence, styled_run

_DECADES = 100  # positive values that span more than this factor get a logarithmic axis


def points(run: Trajectory | Mapping[str, Trajectory], *, ax: Axes | None = None) -> Axes:
    """Draws the iterate and the look-ahead of a run with one parameter, against the step.

    Of several runs, by label, it draws the iterates.
    """
    if isinstance(run, Mapping):
        return _finished(_lines(run, _iterates, ax), "parameter")
    if not isinstance(run, Trajectory):
        raise TypeError(f"`run` must be one trajectory, got a {type(run).__name__}.")
    iterate, lookahead = _iterates(run), as_rows(run.lookahead).ravel()
    ax, rows = axes_or_new(ax), rows_before_divergence(run)
    diverged = rows < len(iterate)
    label = "iterate θ (diverged)" if diverged else "iterate θ"
    ax.plot(iterate[:rows], "o-", color=COLOURS[0], markersize=4, label=label)
    ax.plot(lookahead[:rows], "D--", color="0.35", markersize=4, label="look-ahead")
    if diverged:
        mark_divergence(ax, rows - 1, float(iterate[rows - 1]), COLOURS[0])
    return _finished(ax, "parameter")


def values(runs: Mapping[str, Trajectory], *, ax: Axes | None = None) -> Axes:
    """Draws each run's objective J against the step. Unlike `convergence`, it needs no optimum."""
    ax = _lines(runs, lambda run: np.asarray(run.value, np.float64), ax)
    low, high = ax.dataLim.intervaly
    ax.set_yscale("log" if 0 < low < high / _DECADES else "linear")
    return _finished(ax, "J(θ)")


def _iterates(run: Trajectory) -> Floats:
    iterates = as_rows(run.params).ravel()
    if len(iterates) != len(run.value):
        raise ValueError("`plot.points` needs one parameter. `plot.paths` takes two.")
    return iterates


def _lines(
    runs: Mapping[str, Trajectory], heights: Callable[[Trajectory], Floats], ax: Axes | None
) -> Axes:
    check_labelled(runs)
    ax = axes_or_new(ax)
    for (label, run), look in zip(runs.items(), styles(colours(runs)), strict=True):
        (rows, style), line = styled_run(label, run, look), heights(run)
        ax.plot(line[:rows], **style)
        if rows < len(line):
            mark_divergence(ax, rows - 1, float(line[rows - 1]), style["color"])
    return ax


def _finished(ax: Axes, label: str) -> Axes:
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="step", ylabel=label)
    add_legend(ax)
    return ax
