"""Each operator beside the same h in cvxpy, and regressions on raw columns to try them on."""

from typing import NamedTuple

import cvxpy as cp
import jax.numpy as jnp
import numpy as np

from nesterov_optax import prox

SHAPE, SIZE = (4, 4), 16
LABELS = np.array([7, 2, 7, 9, 2, 2, 30, 9, 7, 7, 4, 30, 2, 9, 9, 7])


class Pair(NamedTuple):
    """`strength` sizes a penalty, and `typical`, a point like the answer, sizes a constraint."""

    operator: object
    penalty: object = lambda x: 0
    constraints: object = lambda x: []
    shape: tuple = (SIZE,)


def pinball(rng, strength, typical):
    quantiles = rng.choice([0, 0.3, 0.9, 1], SIZE)
    return Pair(
        prox.pinball(quantiles, strength),
        lambda x: strength * cp.sum(cp.pos(x) - cp.multiply(1 - quantiles, x)),
    )


def nonnegative_l1(rng, strength, typical):
    operator = prox.l1(strength, nonnegative=True)
    return Pair(operator, lambda x: strength * cp.sum(x), lambda x: [x >= 0])


def labelled_groups(rng, strength, typical):
    strengths = strength * rng.uniform(0.5, 2, 5)
    pairs = list(zip(strengths, [2, 4, 7, 9, 30], strict=True))
    return Pair(
        prox.group_l2(strengths, groups=LABELS),
        lambda x: sum(s * cp.norm(x[label == LABELS]) for s, label in pairs),
    )


def sparse_group(rng, strength, typical):
    groups = labelled_groups(rng, strength, typical)
    return Pair(
        prox.sparse_group(strength / 2, groups.operator.strength, groups=LABELS),
        lambda x: strength / 2 * cp.norm1(x) + groups.penalty(x),
    )


def sorted_l1(rng, strength, typical):
    strengths = strength * np.sort(rng.random(SIZE))[::-1]
    return Pair(prox.sorted_l1(strengths), lambda x: cp.dotsort(cp.abs(x), strengths))


def total_variation(rng, strength, typical):
    return Pair(prox.total_variation(strength), lambda x: strength * cp.norm1(cp.diff(x)))


def monotone(rng, strength, typical):
    """Every pair has a constraint in its own unit, or cvxpy's tolerance would swallow some."""
    first, second = np.triu_indices(SIZE, 1)
    units = np.maximum(np.abs(typical[first]), np.abs(typical[second]))
    return Pair(prox.monotone(), constraints=lambda x: [(x[second] - x[first]) / units >= 0])


def capped_simplex(rng, strength, typical):
    upper = np.abs(typical) * rng.uniform(0.5, 2, SIZE)
    total = upper.sum() * rng.uniform(0.1, 0.9)
    return Pair(
        prox.simplex(total, upper=upper),
        constraints=lambda x: [x >= 0, x <= upper, cp.sum(x) == total],
    )


def affine(rng, strength, typical):
    """Three sparse equations and a redundant one, each in a unit of its own."""
    matrix = rng.integers(1, 4, (3, SIZE)) * (rng.random((3, SIZE)) < 0.4) + np.eye(3, SIZE)
    target = matrix @ (typical * rng.uniform(0, 2, SIZE))
    mixed = np.r_[np.eye(3), [[1, -2, 0]]] * 2.0 ** rng.integers(-20, 20, (4, 1))
    return Pair(
        prox.affine(mixed @ matrix, mixed @ target), constraints=lambda x: [matrix @ x == target]
    )


def positive_semidefinite(rng, strength, typical):
    def constraints(x):
        # A congruence leaves the cone as it is, and lets cvxpy see it in one unit.
        units = np.abs(np.diagonal(typical.reshape(SHAPE))) ** -0.5
        matrix = cp.multiply(np.outer(units, units), cp.reshape(x, SHAPE, order="C"))
        return [matrix == matrix.T, matrix >> 0]

    return Pair(prox.positive_semidefinite(), constraints=constraints, shape=SHAPE)


PAIRS = [
    *(pinball, nonnegative_l1, labelled_groups, sparse_group, sorted_l1),
    *(total_variation, monotone, capped_simplex, affine, positive_semidefinite),
]


def least_squares(pair, x, y):
    """Minimizes ‖xw − y‖²/2 + h(w), in units in which the columns have length 1."""
    lengths, u = np.linalg.norm(x, axis=0), cp.Variable(SIZE)
    w = cp.multiply(u, 1 / lengths)
    objective = cp.sum_squares(x / lengths @ u - y) / 2 + pair.penalty(w)
    tolerances = dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), 1e-12)
    cp.Problem(cp.Minimize(objective), pair.constraints(w)).solve(cp.CLARABEL, **tolerances)
    return u.value / lengths


def squares(w, x, y):
    return jnp.sum((x @ w.ravel() - y) ** 2) / 2


def raw_regression(seed, make):
    """Correlated columns of sizes from 10⁻³ to 10⁵, with a year beside an intercept."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(60, SIZE)) + rng.normal(size=(60, 1))
    if make is positive_semidefinite:  # the products of four raw columns
        sizes = 10.0 ** rng.uniform(-1.5, 2.5, 4)
        x *= np.outer(sizes, sizes).ravel()
    else:
        x *= 10.0 ** rng.uniform(-3, 5, SIZE)
        x[:, 0], x[:, 1] = 1, rng.integers(1990, 2025, 60)
    x = x.astype(np.float32).astype(float)
    lengths = np.linalg.norm(x, axis=0)
    typical = rng.uniform(0.5, 2, SIZE) * rng.choice([-1, 1, 1], SIZE) / lengths
    y = (x @ typical + rng.normal(size=60) / 20).astype(np.float32).astype(float)
    return make(rng, rng.choice(lengths) * 10.0 ** rng.uniform(-3, -1), typical), x, y
