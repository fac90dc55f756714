"""The iterate and the look-ahead, step by step."""

from nesterov_optax.diagnostics import Trajectory
from nesterov_optax.plot.canvas import COLOURS, Axes, add_legend, axes_or_new, mark_divergence
from nesterov_optax.plot.runs import as_rows, rows_before_divergence


def points(run: Trajectory, *, ax: Axes | None = None) -> Axes:
    """Draws the iterate and the look-ahead of a run with one parameter, against the step."""
    if not isinstance(run, Trajectory):
        raise TypeError(f"`run` must be one trajectory, got a {type(run).__name__}.")
    iterate, lookahead = as_rows(run.params).ravel(), as_rows(run.lookahead).ravel()
    if len(iterate) != len(run.value):
        raise ValueError("`plot.points` needs one parameter. `plot.paths` takes two.")
    ax, rows = axes_or_new(ax), rows_before_divergence(run)
    diverged = rows < len(iterate)
    label = "iterate θ (diverged)" if diverged else "iterate θ"
    ax.plot(iterate[:rows], "o-", color=COLOURS[0], markersize=4, label=label)
    ax.plot(lookahead[:rows], "D--", color="0.35", markersize=4, label="look-ahead")
    if diverged:
        mark_divergence(ax, rows - 1, float(iterate[rows - 1]), COLOURS[0])
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="step", ylabel="parameter")
    add_legend(ax)
    return ax
