"""Pictures of the methods, on matplotlib. Each draws on `ax`, or on a new figure, and returns it.

Runs are given as a mapping from a label to a `Trajectory`.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from numpy.typing import NDArray

from nesterov_optax._core.hyperparameters import POSITIVE, number
from nesterov_optax._core.trees import Tree, check_alike, inexact_arrays
from nesterov_optax.diagnostics import Trajectory, max_stable_learning_rate
from nesterov_optax.momentum import heavy_ball
from nesterov_optax.points import lookahead_params

try:
    from matplotlib.axes import Axes
except ModuleNotFoundError as error:
    _MEND = 'Plots need matplotlib: in a clone of the project, run pip install ".[plot]"'
    raise ModuleNotFoundError(_MEND, name=error.name) from error

__all__ = ["convergence", "learning_curves", "paths", "points", "stability", "step"]

Floats: TypeAlias = NDArray[np.float64]

# Okabe and Ito's palette, which colour-blind readers can tell apart. Markers differ as well.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#000000")
_MARKERS = "os^DvP"
_BLOW_UP = 10
_GROWTH = 5  # of the last steps over the first half's; momentum alone cannot reach it


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def _legend(ax: Axes) -> None:
    """Above the axes, where it can cover no data."""
    labels = ax.get_legend_handles_labels()[1]
    columns = 3 if len(labels) == 3 and len("".join(labels)) < 36 else 2
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=columns, frameon=False)


def _rows(tree: Tree) -> Floats:
    """A trajectory's field as a matrix with a row for each step."""
    return np.hstack(
        [np.reshape(np.asarray(leaf), (len(leaf), -1)) for leaf in jax.tree.leaves(tree)]
    )


def _tame_rows(run: Trajectory) -> int:
    """How many rows precede a blow-up: all of them unless the run diverged.

    It diverged if it stopped being finite, or ended far from its first value with steps that were
    still growing fast. The value alone cannot tell, because it leaves out any penalty.
    """
    values = np.asarray(run.value, np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        strides = np.r_[np.abs(np.diff(_rows(run.params), axis=0)).max(axis=1), 0]
        growing = strides[-3:].max() > _GROWTH * strides[: max(len(values) // 2, 1)].max()
        first_change = np.abs(values[:2] - values[0]).max()
        span = max(values[0] - np.nanmin(values, initial=values[0]), first_change)
        above = values > values[0] + _BLOW_UP * span
        below = values < values[0] - _BLOW_UP * max(abs(values[0]), first_change)
    wild = ~np.isfinite(values) | (below if below[-1] else above)
    diverged = not np.isfinite(values[-1]) or (wild[-1] and growing)
    return max(int(np.argmax(wild)), 1) if diverged else len(values)


def _scale_for(values: Floats) -> str:
    """Logarithmic, unless there is nothing that it could show."""
    return "log" if np.any(np.isfinite(values) & (values > 0)) else "linear"


def _styled(runs: Mapping[str, Trajectory]) -> Iterator[tuple[Trajectory, int, dict[str, Any]]]:
    if not isinstance(runs, Mapping) or not runs:
        raise TypeError('`runs` must map labels to trajectories, as in {"Nesterov": run}.')
    looks = zip(itertools.cycle(COLOURS), itertools.cycle(_MARKERS), strict=False)
    for (label, run), (colour, marker) in zip(runs.items(), looks, strict=False):
        rows = _tame_rows(run)
        style = {"color": colour, "marker": marker, "markersize": 3.5, "linewidth": 1.2}
        if rows < len(run.value):
            yield run, rows, style | {"label": f"{label} (diverged)", "linestyle": "--"}
        else:
            yield run, rows, style | {"label": label}


def _mark_divergence(ax: Axes, x: float, y: float, colour: str) -> None:
    ax.plot(
        x, y, "X", color=colour, markersize=11, markeredgecolor="white", clip_on=False, zorder=5
    )


def _flattened(params: Tree) -> tuple[jax.Array, Callable[[jax.Array], Tree]]:
    point, unravel = ravel_pytree(params)
    if point.size != 2 or jnp.iscomplexobj(point):
        raise ValueError(
            f"A contour plot needs exactly two real parameters, got {point.size} of type"
            f" {point.dtype}. `plot.convergence` takes any number."
        )
    return point, unravel


def _contours(ax: Axes, fun: Callable[[jax.Array], Any], points: Floats, square: bool) -> None:
    """Frames `points`, and fills the frame with level curves."""
    low, high = points.min(axis=0), points.max(axis=0)
    widest = np.max(high - low) or 1.0
    half = 0.62 * (np.full(2, widest) if square else np.where(high > low, high - low, widest))
    xs, ys = np.linspace((low + high) / 2 - half, (low + high) / 2 + half, 150, axis=1)
    grid = np.stack(np.meshgrid(xs, ys), axis=-1)
    heights = np.ma.masked_invalid(
        np.asarray(jax.vmap(jax.vmap(fun))(jnp.asarray(grid)), np.float64)
    )
    if heights.count():
        levels = np.unique(np.quantile(heights.compressed(), np.linspace(0.05, 0.98, 12) ** 2))
        ax.contour(xs, ys, heights, levels, colors="0.8", linewidths=0.7, linestyles="-", zorder=0)
    ax.set(xlim=xs[[0, -1]], ylim=ys[[0, -1]], xlabel="θ₁", ylabel="θ₂")


def paths(
    fun: Callable[..., Any], runs: Mapping[str, Trajectory], *args: Any, ax: Axes | None = None
) -> Axes:
    """Draws the iterates of each run over the contours of `fun(params, *args)`.

    The parameters must be two real numbers in all. A run that diverges is dashed, ends in a cross,
    and does not set the scale.
    """
    drawn = []
    for run, rows, style in _styled(runs):
        _, unravel = _flattened(jax.tree.map(lambda leaf: leaf[0], run.params))
        points = _rows(run.params).astype(np.float64)
        drawn.append((points[:rows], rows < len(points), style))
    settled = [points[:1] if diverged else points for points, diverged, _ in drawn]
    if all(diverged for _, diverged, _ in drawn):
        settled = [points for points, _, _ in drawn]
    ax = _axes(ax)
    _contours(ax, lambda x: fun(unravel(x), *args), np.concatenate(settled), square=False)
    low, high = np.transpose([ax.get_xlim(), ax.get_ylim()])
    for points, diverged, style in drawn:
        if diverged:
            outside = np.flatnonzero(np.any((points < low) | (points > high), axis=1))
            if len(outside):  # cut the path where it leaves the frame
                last, step = points[outside[0] - 1], points[outside[0]] - points[outside[0] - 1]
                room = np.where(step > 0, high - last, low - last)[step != 0] / step[step != 0]
                points = np.vstack([points[: outside[0]], last + room.min() * step])
            _mark_divergence(ax, points[-1, 0], points[-1, 1], style["color"])
        ax.plot(*points.T, **style, alpha=0.9)
        ax.plot(*points[0], "o", color="black", markersize=6)
    _legend(ax)
    return ax


def convergence(
    runs: Mapping[str, Trajectory],
    *,
    optimum: float = 0.0,
    smoothness: float | None = None,
    distance: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws each run's gap to the optimum against the step, on logarithmic axes.

    Args:
        runs: The trajectories, by label.
        optimum: The objective's least value.
        smoothness: L. With `distance`, it adds the bound 2LR²/(k + 1)² of `fista` at the rate 1/L.
        distance: R, from the start to a solution.
        ax: Where to draw.
    """
    if (smoothness is None) != (distance is None):
        raise ValueError("The bound needs both `smoothness` and `distance`.")
    styled, ax = list(_styled(runs)), _axes(ax)
    for run, rows, style in styled:
        gaps = np.asarray(run.value, np.float64)[:rows] - optimum
        if gaps[0] < 0 or (rows == len(run.value) and gaps.min() < -1e-3 * gaps[0]):
            raise ValueError(f"`optimum`={optimum} is above a run's values. Pass the least value.")
        marked = np.unique(np.geomspace(1, rows, 12).round().astype(int) - 1).tolist()
        # A gap that has rounded to zero has no place on a logarithmic axis.
        ax.plot(np.arange(1, rows + 1), np.where(gaps > 0, gaps, np.nan), markevery=marked, **style)
        if rows < len(run.value) and gaps[-1] > 0:
            _mark_divergence(ax, rows, gaps[-1], style["color"])
    if smoothness is not None:
        factor = (
            2
            * number("smoothness", smoothness, POSITIVE)
            * number("distance", distance, POSITIVE) ** 2
        )
        counts = np.array([1.0, max(len(run.value) for run in runs.values())])
        ax.plot(counts, factor / counts**2, ":", color="black", label="bound 2LR²/(k + 1)²")
    drawn = np.concatenate([np.asarray(line.get_ydata()) for line in ax.lines])
    ax.set(
        xscale="log",
        yscale=_scale_for(drawn),
        xlabel="k + 1, after k steps",
        ylabel="gap to the optimum",
    )
    _legend(ax)
    return ax


def points(run: Trajectory, *, ax: Axes | None = None) -> Axes:
    """Draws the iterate and the look-ahead of a run with one parameter, against the step."""
    if not isinstance(run, Trajectory):
        raise TypeError(f"`run` must be one trajectory, got a {type(run).__name__}.")
    iterate, lookahead = _rows(run.params).ravel(), _rows(run.lookahead).ravel()
    if len(iterate) != len(run.value):
        raise ValueError("`plot.points` needs one parameter. `plot.paths` takes two.")
    ax, rows = _axes(ax), _tame_rows(run)
    diverged = rows < len(iterate)
    label = "iterate θ (diverged)" if diverged else "iterate θ"
    ax.plot(iterate[:rows], "o-", color=COLOURS[0], markersize=4, label=label)
    ax.plot(lookahead[:rows], "D--", color=COLOURS[1], markersize=4, label="look-ahead")
    if diverged:
        _mark_divergence(ax, rows - 1, float(iterate[rows - 1]), COLOURS[0])
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="step", ylabel="parameter")
    _legend(ax)
    return ax


def step(
    fun: Callable[..., Any],
    params: Tree,
    velocity: Tree,
    *args: Any,
    learning_rate: float,
    momentum: float = 0.9,
    ax: Axes | None = None,
) -> Axes:
    """Draws one step of Nesterov's method as arrows, beside that of heavy ball.

    Both make the momentum jump βv from θ. Nesterov then follows the gradient at the look-ahead,
    and heavy ball the one at θ.

    Args:
        fun: The objective, `fun(params, *args)`.
        params: θ, two real numbers in all.
        velocity: v, the last step's displacement.
        *args: Further arguments of `fun`.
        learning_rate: η.
        momentum: β.
        ax: Where to draw.
    """
    params, velocity = inexact_arrays(params, "params"), inexact_arrays(velocity, "velocity")
    theta, unravel = _flattened(params)
    check_alike(velocity, "velocity", params, "`params`", "It is their last displacement.")

    def objective(point: jax.Array) -> Any:
        return fun(unravel(point), *args)

    optimizer = heavy_ball(learning_rate, momentum, convention="displacement")
    moving = {
        "velocity": _flattened(velocity)[0],
        "heavy_ball_displacement_factor": jnp.asarray(momentum),
    }
    state = optax.tree.set(optimizer.init(theta), **moving)
    lookahead = lookahead_params(state, theta)
    new, heavy = (
        theta + optimizer.update(jax.grad(objective)(at), state)[0] for at in (lookahead, theta)
    )

    ax = _axes(ax)
    _contours(ax, objective, np.array([theta, lookahead, new, heavy], np.float64), square=True)
    for tail, head, colour, line, label in [
        (theta, lookahead, "0.35", "-", "momentum jump βv"),
        (lookahead, new, COLOURS[0], "-", "Nesterov: −η∇f(look-ahead)"),
        (lookahead, heavy, COLOURS[1], "--", "heavy ball: −η∇f(θ)"),
    ]:
        look: dict[str, Any] = {"color": colour, "linestyle": line, "linewidth": 2}
        arrow = look | {"arrowstyle": "-|>", "mutation_scale": 18, "shrinkA": 5, "shrinkB": 5}
        ax.annotate("", tuple(head.tolist()), tuple(tail.tolist()), arrowprops=arrow)
        ax.plot([], [], label=label, **look)
    for point, colour, marker, label in [
        (theta, "black", "o", "θ"),
        (lookahead, "0.35", "D", "look-ahead θ + βv"),
        (new, COLOURS[0], "s", "Nesterov's new θ"),
        (heavy, COLOURS[1], "^", "heavy ball's new θ"),
    ]:
        ax.plot(*point, marker, color=colour, markersize=8, label=label)
    ax.set_aspect("equal")
    _legend(ax)
    return ax


def stability(
    curvature: float = 1.0,
    *,
    mark: Sequence[tuple[float, float]] = (),
    ax: Axes | None = None,
) -> Axes:
    """Draws the rates and momenta at which each method is stable on a quadratic.

    Args:
        curvature: The Hessian's largest eigenvalue.
        mark: Pairs `(learning_rate, momentum)` to mark.
        ax: Where to draw.
    """
    momenta = np.linspace(0, 1 - 1e-6, 100)
    ours, heavy = (
        max_stable_learning_rate(curvature, momenta, m) for m in ("nesterov", "heavy_ball")
    )
    ax = _axes(ax)
    ax.fill_between(momenta, 0, ours, color=COLOURS[0], alpha=0.3, label="both are stable")
    hatched: dict[str, Any] = {
        "facecolor": "none",
        "edgecolor": COLOURS[1],
        "hatch": "///",
        "linewidth": 0,
    }
    ax.fill_between(momenta, ours, heavy, label="only heavy ball is stable", **hatched)
    ax.plot(momenta, ours, color=COLOURS[0], label="Nesterov's limit")
    ax.plot(momenta, heavy, "--", color=COLOURS[1], label="heavy ball's limit")
    ax.plot(momenta, max_stable_learning_rate(curvature, momenta, "sgd"), ":k", label="SGD's limit")
    for (rate, momentum), marker in zip(
        np.reshape(mark, (-1, 2)), itertools.cycle(_MARKERS), strict=False
    ):
        ax.plot(momentum, rate, marker, color="black", label=f"η = {rate:g}, β = {momentum:g}")
    ax.set(xlim=(0, 1), ylim=(0, None), xlabel="momentum β")
    ax.set_ylabel(f"learning rate η, at curvature {curvature:g}")
    _legend(ax)
    return ax


def learning_curves(
    losses: Mapping[str, Sequence[float]],
    test_losses: Mapping[str, Mapping[int, float]] | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draws training losses, averaged over a fiftieth of the run, and test losses as markers.

    Args:
        losses: For each label, the batch loss at every step.
        test_losses: For some of those labels, the test loss at some steps.
        ax: Where to draw.
    """
    ax = _axes(ax)
    for (label, history), colour, marker in zip(
        losses.items(), itertools.cycle(COLOURS), itertools.cycle(_MARKERS), strict=False
    ):
        values = np.asarray(history, np.float64)
        if not len(values):
            raise ValueError(f"`losses` has no entries for {label!r}.")
        windows = np.array_split(np.arange(len(values)), min(len(values), 50))
        steps, means = np.transpose([(window.mean(), values[window].mean()) for window in windows])
        wild = ~(means <= means[0] + _BLOW_UP * abs(means[0]))
        rows = max(int(np.argmax(wild)), 1) if wild[-1] else len(means)
        suffix = " (diverged)" if wild[-1] else ""
        ax.plot(steps[:rows], means[:rows], color=colour, label=f"{label}, training{suffix}")
        if wild[-1]:
            _mark_divergence(ax, steps[rows - 1], means[rows - 1], colour)
            continue
        if tested := (test_losses or {}).get(label):
            ax.plot(
                list(tested),
                list(tested.values()),
                f"{marker}:",
                color=colour,
                label=f"{label}, test",
            )
    positive = all(np.all(np.asarray(line.get_ydata()) > 0) for line in ax.lines)
    ax.set(xlabel="step", ylabel="loss", yscale="log" if positive else "linear")
    _legend(ax)
    return ax
