"""Problems with terms, each in plain or raw units, and cvxpy's least value."""

from collections.abc import Callable
from typing import Any, NamedTuple

import cvxpy as cp
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from sklearn.datasets import load_sample_image

import nesterov_optax as nag
from nesterov_optax import prox


class Problem(NamedTuple):
    fun: Any
    shape: Any
    prox: Any
    terms: list
    value: Callable  # in float64
    least: Callable[[], float]
    missed: Callable = lambda w: 0.0  # the constraints of `terms`, relatively

    def solve(self, **options):
        start = np.zeros(self.shape)
        return nag.minimize(self.fun, start, prox=self.prox, terms=self.terms, **options)


def least(objective, constraints=(), unit=1.0):
    """cvxpy is given the problem in plain units."""
    problem = cp.Problem(cp.Minimize(objective), list(constraints))
    return lambda: unit * problem.solve(cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10)


def table(rng, rows, columns, raw):
    """With an intercept and, if raw, a year, a rare flag and sizes from 10⁻³ to 10⁵."""
    x = rng.normal(size=(rows, columns))
    x[:, 1:] += 0.5 * x[:, :-1]
    y = x @ rng.normal(size=columns) + rng.standard_t(3, size=rows)
    x[:, 0] = 1
    if raw:
        x[:, 1], x[:, 2] = np.round(2000 + 8 * x[:, 1]), rng.random(rows) < 0.05
        x[:, 3:] *= 10 ** rng.uniform(-3, 5, columns - 3)
        y = (y + 10) * 1e4
    return x, y


def quantile_regression(rng, raw):
    x, y = table(rng, 400, 10, raw)
    r = y / y.std() - x / np.abs(x).mean(0) @ cp.Variable(10)
    return Problem(
        None,
        10,
        None,
        [(lambda w: y - x @ w, prox.pinball(0.9))],
        lambda w: np.maximum(0.9 * (y - x @ w), -0.1 * (y - x @ w)).sum(),
        least(cp.sum(cp.maximum(0.9 * r, -0.1 * r)), unit=y.std()),
    )


def svm(rng, raw):
    x, y = table(rng, 300, 8, raw)
    signs, sizes, u = np.sign(y - np.median(y)), np.abs(x).mean(0), cp.Variable(8)
    hinge = cp.sum(cp.pos(1 - cp.multiply(signs, x / sizes @ u)))
    return Problem(
        lambda w: jnp.sum(w[1:] ** 2) / 2,
        8,
        None,
        [(lambda w: 1 - signs * (x @ w), prox.pinball(1.0))],
        lambda w: np.sum(w[1:] ** 2) / 2 + np.maximum(1 - signs * (x @ w), 0).sum(),
        least(cp.sum_squares((u / sizes)[1:]) / 2 + hinge),
    )


def fused_lasso(rng, raw):
    x, unit, u = rng.normal(size=(50, 80)), 1e4 if raw else 1.0, cp.Variable(80)
    plain = x @ np.repeat([0, 1.0, 0, -2, 0.5], 16) + rng.normal(size=50)
    x, y = x * 10 ** rng.uniform(-2 * raw, 2 * raw, 80), plain * unit
    return Problem(
        lambda w: jnp.sum((x @ w - y) ** 2) / 2,
        80,
        prox.l1(2 * unit),
        [(jnp.diff, prox.l1(10 * unit))],
        lambda w: (
            np.sum((x @ w - y) ** 2) / 2 + unit * (2 * abs(w).sum() + 10 * abs(np.diff(w)).sum())
        ),
        least(
            cp.sum_squares(x @ u - plain) / 2 + 2 * cp.norm1(u) + 10 * cp.norm1(cp.diff(u)),
            unit=unit**2,
        ),
    )


def trend_filter(rng, raw):
    plain = 3 * np.abs(np.sin(np.linspace(0, 5, 300))) + 0.3 * rng.normal(size=300)
    unit, u = 1e-4 if raw else 1.0, cp.Variable(300)
    y = plain * unit
    return Problem(
        lambda w: jnp.sum((w - y) ** 2) / 2,
        300,
        None,
        [(lambda w: jnp.diff(w, 2), prox.l1(5 * unit))],
        lambda w: np.sum((w - y) ** 2) / 2 + 5 * unit * abs(np.diff(w, 2)).sum(),
        least(cp.sum_squares(u - plain) / 2 + 5 * cp.norm1(cp.diff(u, 2)), unit=unit**2),
    )


def basis_pursuit(rng, raw):
    plain, u = rng.normal(size=(30, 100)), cp.Variable(100)
    target = plain[:, :6] @ rng.normal(size=6)
    plain *= 10 ** rng.uniform(-raw, raw, 100)
    rows, unit = 10 ** rng.uniform(-4 * raw, 4 * raw, 30), 1e5 if raw else 1.0
    a, b = plain * rows[:, None], target * rows * unit
    return Problem(
        None,
        100,
        prox.l1(1.0),
        [(lambda w: a @ w, prox.box(b, b))],
        lambda w: abs(w).sum(),
        least(cp.norm1(u), [plain @ u == target], unit),
        lambda w: np.max(abs(a @ w - b) / (abs(a) @ abs(w))),
    )


def portfolio(rng, raw):
    factors, returns = 0.1 * rng.normal(size=(40, 5)), rng.normal(0.05, 0.04, 40)
    risk = factors @ factors.T + np.diag(rng.uniform(0.001, 0.05, 40))
    sectors, money, u = np.kron(np.eye(5), np.ones(8)), 1e6 if raw else 1.0, cp.Variable(40)
    limits = [u >= 0, u <= 0.15, sectors @ u <= 0.22, cp.sum(u) == 1, returns @ u >= 0.08]
    return Problem(
        lambda w: w @ risk @ w,
        40,
        prox.box(0, 0.15 * money),
        [
            (jnp.sum, prox.box(money, money)),
            (lambda w: returns @ w, prox.box(0.08 * money, np.inf)),
            (lambda w: sectors @ w / money, prox.box(-np.inf, 0.22)),
        ],
        lambda w: w @ risk @ w,
        least(cp.quad_form(u, risk), limits, money**2),
        lambda w: max(
            abs(w.sum() / money - 1),
            1 - returns @ w / money / 0.08,
            np.max(sectors @ w) / money / 0.22 - 1,
        ),
    )


def differences(image, xp=jnp):
    return xp.stack(
        [xp.diff(image, axis=0, append=image[-1:]), xp.diff(image, axis=1, append=image[:, -1:])]
    )


def restoration(rng, raw, side, width, noise, strength):
    """Total variation in a box, of a photograph that was blurred over `width` pixels."""
    photo = load_sample_image("china.jpg").mean(2)[20:404, 60:444] / 255
    photo = photo.reshape(side, 384 // side, side, 384 // side).mean((1, 3))
    blur = scipy.sparse.diags([1 / width] * width, np.arange(width) - width // 2, (side, side))
    dense, white = blur.toarray(), 255.0 if raw else 1.0
    plain = dense @ photo @ dense + noise * rng.normal(size=photo.shape)
    y, u = plain * white, cp.Variable((side, side))
    step = scipy.sparse.diags([np.r_[-np.ones(side - 1), 0], np.ones(side - 1)], [0, 1])
    slopes = cp.vstack([cp.vec(step @ u, "C"), cp.vec(u @ step.T, "C")])
    variation = cp.sum(cp.norm(slopes, 2, axis=0))

    def squares(x):
        return ((dense @ x @ dense - y if width > 1 else x - y) ** 2).sum() / 2

    return Problem(
        squares,
        photo.shape,
        prox.box(0, white),
        [(differences, prox.group_l2(strength * white, axis=0))],
        lambda x: squares(x) + strength * white * np.hypot(*differences(x, np)).sum(),
        least(
            cp.sum_squares(blur @ u @ blur - plain) / 2 + strength * variation,
            [u >= 0, u <= 1],
            white**2,
        ),
    )


def denoising(rng, raw):
    return restoration(rng, raw, 128, 1, 0.1, 0.1)


def deblurring(rng, raw):
    """Smaller, because cvxpy takes half a minute on 128 × 128. The benchmark has that size."""
    return restoration(rng, raw, 48, 5, 0.02, 0.005)
