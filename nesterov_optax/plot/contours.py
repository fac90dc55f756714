"""Trajectories and single steps, over the contours of an objective of two parameters."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from nesterov_optax._core.trees import Tree, check_alike, inexact_arrays
from nesterov_optax.diagnostics import Trajectory
from nesterov_optax.plot.canvas import (
    METHOD_COLOURS,
    Axes,
    Floats,
    add_legend,
    axes_or_new,
    colours,
    mark_divergence,
    styles,
)
from nesterov_optax.plot.runs import as_rows, check_labelled, styled_run
from nesterov_optax.points.accessors import lookahead_params
from nesterov_optax.training.momentum import heavy_ball
from nesterov_optax.training.starting import in_motion


def _flattened(params: Tree) -> tuple[jax.Array, Callable[[jax.Array], Tree]]:
    point, unravel = ravel_pytree(params)
    if point.size != 2 or jnp.iscomplexobj(point):
        raise ValueError(
            f"A contour plot needs exactly two real parameters, got {point.size} of type"
            f" {point.dtype}. `plot.convergence` takes any number."
        )
    return point, unravel


def _contours(ax: Axes, fun: Callable[[jax.Array], Any], points: Floats, shape: float) -> None:
    """Frames `points`, and fills the frame with level curves.

    Unless `shape` is 0, the axes are equal, and the short side is at least that share of the long.
    """
    low, high = points.min(axis=0), points.max(axis=0)
    widest = np.max(high - low) or 1.0
    sides = np.maximum(high - low, shape * widest)
    half = 0.62 * np.where(sides > 0, sides, widest)
    ax.set_aspect("equal" if shape else "auto")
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
    fun: Callable[..., Any],
    runs: Mapping[str, Trajectory],
    *args: Any,
    equal: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Draws the iterates of each run over the contours of `fun(params, *args)`.

    The parameters must be two real numbers in all. A run that diverges is dashed, ends in a cross,
    and does not set the scale. The axes are equal, so that a ravine looks like one. For parameters
    in unlike units, pass `equal=False`.
    """
    check_labelled(runs)
    drawn = []
    for (label, run), look in zip(runs.items(), styles(colours(runs)), strict=True):
        rows, style = styled_run(label, run, look)
        _, unravel = _flattened(jax.tree.map(lambda leaf: leaf[0], run.params))
        points = as_rows(run.params).astype(np.float64)
        drawn.append((points[:rows], rows < len(points), style))
    settled = [points[:1] if diverged else points for points, diverged, _ in drawn]
    if all(diverged for _, diverged, _ in drawn):
        settled = [points for points, _, _ in drawn]
    ax = axes_or_new(ax)
    _contours(ax, lambda x: fun(unravel(x), *args), np.concatenate(settled), 0.45 if equal else 0)
    low, high = np.transpose([ax.get_xlim(), ax.get_ylim()])
    for points, diverged, style in drawn:
        if diverged:
            outside = np.flatnonzero(np.any((points < low) | (points > high), axis=1))
            if len(outside):  # cut the path where it leaves the frame
                last, step = points[outside[0] - 1], points[outside[0]] - points[outside[0] - 1]
                room = np.where(step > 0, high - last, low - last)[step != 0] / step[step != 0]
                points = np.vstack([points[: outside[0]], last + room.min() * step])
            mark_divergence(ax, points[-1, 0], points[-1, 1], style["color"])
        ax.plot(*points.T, **style, alpha=0.9)
        ax.plot(*points[0], "o", color="black", markersize=6)
    add_legend(ax)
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
    _, state = in_motion(optimizer, theta, _flattened(velocity)[0])
    lookahead = lookahead_params(state, theta)
    new, heavy = (
        theta + optimizer.update(jax.grad(objective)(at), state)[0] for at in (lookahead, theta)
    )

    ax = axes_or_new(ax)
    _contours(ax, objective, np.array([theta, lookahead, new, heavy], np.float64), shape=1)
    for tail, head, colour, line, label in [
        (theta, lookahead, "0.35", "-", "momentum jump βv"),
        (lookahead, new, METHOD_COLOURS["nesterov"], "-", "Nesterov: −η∇J(look-ahead)"),
        (lookahead, heavy, METHOD_COLOURS["heavy ball"], "--", "heavy ball: −η∇J(θ)"),
    ]:
        look: dict[str, Any] = {"color": colour, "linestyle": line, "linewidth": 2}
        arrow = look | {"arrowstyle": "-|>", "mutation_scale": 18, "shrinkA": 5, "shrinkB": 5}
        ax.annotate("", tuple(head.tolist()), tuple(tail.tolist()), arrowprops=arrow)
        ax.plot([], [], label=label, **look)
    for point, colour, marker, label in [
        (theta, "black", "o", "θ"),
        (lookahead, "0.35", "D", "look-ahead θ + βv"),
        (new, METHOD_COLOURS["nesterov"], "s", "Nesterov's new θ"),
        (heavy, METHOD_COLOURS["heavy ball"], "^", "heavy ball's new θ"),
    ]:
        ax.plot(*point, marker, color=colour, markersize=8, label=label)
    add_legend(ax)
    return ax
