"""A regularization path."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from nesterov_optax._core.trees import Tree
from nesterov_optax.plot.canvas import (
    COLOURS,
    Axes,
    Floats,
    add_legend,
    axes_or_new,
    styles,
)
from nesterov_optax.plot.runs import as_rows
from nesterov_optax.solve.result import Path


def path(path: Path, *, labels: Iterable[Any] | None = None, ax: Axes | None = None) -> Axes:
    """Draws the coefficients of a regularization path against the strength.

    The largest are coloured and named, the others are grey, and those that are always zero are left
    out. A strength that failed gets a cross on the axis, and a break in the lines.

    Args:
        path: What `nesterov_optax.path` returned. Complex coefficients are drawn by their modulus.
        labels: Names, such as a frame's columns: one for each coefficient, or one for each row of
            the leaves that have as many rows.
        ax: Where to draw.
    """
    if not isinstance(path, Path):
        raise TypeError(
            f"`path` must be the result of `nesterov_optax.path`, got a {type(path).__name__}."
            " `plot.paths` draws trajectories."
        )
    if np.ndim(path.strengths) != 1:
        raise ValueError(
            "`path` holds several paths. Pick one, as in `jax.tree.map(lambda x: x[0], path)`."
        )
    names = _names(path.params, None if labels is None else [str(label) for label in labels])
    order = np.argsort(np.asarray(path.strengths))
    strengths = np.asarray(path.strengths, np.float64)[order]
    solved, values = np.asarray(path.converged)[order], as_rows(path.params)[order]
    values = np.where(solved[:, None], abs(values) if np.iscomplexobj(values) else values, np.nan)
    sizes = np.nanmax(abs(values), axis=0, initial=0)
    ranked = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    largest, others = np.split(ranked, [len(COLOURS) - 1])  # black is for the failures

    ax = axes_or_new(ax)
    ax.axhline(0, color="black", linewidth=0.6, zorder=1)
    for entry, style in zip(largest, styles(), strict=False):
        marked = _marked(solved).tolist()
        ax.plot(strengths, values[:, entry], **style, markevery=marked, label=names[entry])
    if len(others):  # as one line with breaks, which is quick for thousands
        xs = np.tile(np.r_[strengths, np.nan], len(others))
        ys = np.vstack([values[:, others], np.full(len(others), np.nan)]).T.ravel()
        label = f"{len(others):,} more"
        ax.plot(xs, ys, ".-", color="0.7", linewidth=0.6, markersize=1, zorder=1, label=label)
    if not solved.all():
        on_axis: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "clip_on": False}
        failed = strengths[~solved]
        ax.plot(failed, np.zeros(len(failed)), "kX", **on_axis, label="did not converge")
    _scale_strengths(ax, strengths[np.isfinite(strengths)])
    ax.set(xlabel="strength", ylabel="coefficient")
    if len(ranked) or not solved.all():
        add_legend(ax)
    return ax


def _marked(solved: NDArray[np.bool_]) -> NDArray[np.intp]:
    """A dozen points along a line, and those between two failures, which no line would show."""
    padded = np.r_[False, solved, False]
    spaced = np.arange(len(solved)) % max(len(solved) // 12, 1) == 0
    return np.flatnonzero(spaced | ~(padded[:-2] | padded[2:]))


def _scale_strengths(ax: Axes, strengths: Floats) -> None:
    """Logarithmic, with a linear stretch that reaches a strength of 0."""
    ax.update_datalim(np.c_[strengths, np.zeros(len(strengths))])
    positive = strengths[strengths > 0]
    if len(positive) == len(strengths):
        ax.set_xscale("log")
    elif len(positive):
        decade = 10 ** np.floor(np.log10(positive.min()))
        ax.set_xscale("symlog", linthresh=decade, linscale=0.4)
        ax.set_xlim(-decade / 4, 1.3 * positive.max())


def _names(params: Tree, labels: list[str] | None) -> list[str]:
    leaves = [(key, np.shape(leaf)[1:]) for key, leaf in jax.tree.leaves_with_path(params)]
    count = sum(math.prod(shape) for _, shape in leaves)
    if labels is not None and len(labels) == count:
        return labels
    if labels is not None and all(shape[:1] != (len(labels),) for _, shape in leaves):
        raise ValueError(
            f"`labels` has {len(labels)} entries, but there are {count} coefficients, in leaves of"
            f" shapes {[shape for _, shape in leaves]}."
        )
    names = []
    for key, shape in leaves:
        for index in np.ndindex(shape):
            if labels is not None and shape[:1] == (len(labels),):
                name, index = labels[index[0]], index[1:]
            else:
                name = f"params{jax.tree_util.keystr(key)}"
            names.append(f"{name}{list(index) or ''}")
    return names
