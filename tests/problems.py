"""Random convex problems whose solutions are known by construction, in numpy alone.

A point and a subgradient of h there are drawn first. A linear term then makes the gradient of f
cancel that subgradient, which is the condition for a minimum.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nesterov_optax import prox

SHAPE = (6, 4)
SIZE = 24


class Penalty(NamedTuple):
    operator: object
    point: np.ndarray
    subgradient: np.ndarray
    value: object = lambda x: 0.0


def _sparse(rng, unit):
    return unit * rng.normal(size=SHAPE) * (rng.random(SHAPE) < rng.uniform(0.2, 0.9))


def _signs(rng, x):
    return np.where(x == 0, rng.uniform(-1, 1, SHAPE), np.sign(x))


def free(rng, unit, force):
    return Penalty(None, unit * rng.normal(size=SHAPE), np.zeros(SHAPE))


def l1(rng, unit, force):
    x = _sparse(rng, unit)
    return Penalty(prox.l1(force), x, force * _signs(rng, x), lambda x: force * np.abs(x).sum())


def elastic_net(rng, unit, force):
    _, x, subgradient, value = l1(rng, unit, force)
    ridge = force / unit
    operator = prox.elastic_net(force, ridge)
    return Penalty(
        operator, x, subgradient + ridge * x, lambda x: value(x) + ridge * np.sum(x**2) / 2
    )


def group_l2(rng, unit, force):
    directions = rng.normal(size=SHAPE)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    kept, lengths = rng.random((6, 1)) < 0.6, rng.random((6, 1))
    x, subgradient = unit * kept * lengths * directions, np.where(kept, 1, lengths) * directions
    return Penalty(
        prox.group_l2(force),
        x,
        force * subgradient,
        lambda x: force * np.linalg.norm(x, axis=1).sum(),
    )


def nuclear(rng, unit, force):
    left, values, right = np.linalg.svd(rng.normal(size=SHAPE), full_matrices=False)
    kept = np.arange(4) < rng.integers(1, 5)
    x, subgradient = (left * w @ right for w in (kept * values, np.where(kept, 1, rng.random(4))))
    return Penalty(
        prox.nuclear(force),
        unit * x,
        force * subgradient,
        lambda x: force * np.linalg.norm(x, "nuc"),
    )


def nonnegative(rng, unit, force):
    x = np.abs(_sparse(rng, unit))
    return Penalty(prox.nonnegative(), x, -force * rng.random(SHAPE) * (x == 0))


def box(rng, unit, force):
    outside = rng.normal(size=SHAPE)
    x = np.clip(outside, -0.3, 0.9)
    return Penalty(prox.box(-0.3 * unit, 0.9 * unit), unit * x, force * (outside - x))


def simplex(rng, unit, force):
    _, x, subgradient, _ = nonnegative(rng, unit, force)
    return Penalty(prox.simplex(x.sum()), x, subgradient + force * rng.normal())


def l1_ball(rng, unit, force):
    _, x, subgradient, _ = l1(rng, unit, force)
    return Penalty(prox.l1_ball(np.abs(x).sum()), x, subgradient)


def l2_ball(rng, unit, force):
    x = rng.normal(size=SHAPE)
    return Penalty(prox.l2_ball(unit * np.linalg.norm(x)), unit * x, force * x)


def _ridge_prox(x, step, strength):
    return x / (1 + step * strength)


def custom(rng, unit, force):
    x, ridge = unit * rng.normal(size=SHAPE), force / unit
    operator = prox.custom(_ridge_prox, _ridge_value, (ridge,))
    return Penalty(operator, x, ridge * x, lambda x: ridge * np.sum(x**2) / 2)


def _ridge_value(x, strength):
    return strength * jnp.sum(x**2) / 2


def by_leaf(rng, unit, force):
    penalty = l1(rng, unit, force)
    return penalty._replace(operator=prox.by_leaf(penalty.operator))


PENALTIES = [
    *(free, l1, elastic_net, group_l2, nuclear, nonnegative),
    *(box, simplex, l1_ball, l2_ball, custom, by_leaf),
]


def nonnegative_l1(rng, unit, force):
    _, x, subgradient, _ = nonnegative(rng, unit, force)
    operator = prox.l1(force, nonnegative=True)
    return Penalty(operator, x, subgradient + force, lambda x: force * x.sum())


def pinball(rng, unit, force):
    x, q = _sparse(rng, unit), rng.choice([0, 0.2, 0.5, 1], 4)
    return Penalty(
        prox.pinball(q, force),
        x,
        force * (q + (_signs(rng, x) - 1) / 2),
        lambda x: force * np.maximum(q * x, (q - 1) * x).sum(),
    )


def _group_norms(x, labels):
    """That of each entry's group, in each row."""
    return np.sqrt(x**2 @ (labels[:, None] == labels))


def sparse_group(rng, unit, force):
    lasso = force / 2
    labels, strengths = np.array([5, -1, 5, 5]), force * np.array([0.5, 2.0])
    each, x = strengths[[1, 0, 1, 1]], _sparse(rng, unit)
    norms = _group_norms(x, labels)
    pulls = np.where(norms > 0, x / np.where(norms > 0, norms, 1), rng.uniform(-0.5, 0.5, SHAPE))
    return Penalty(
        prox.sparse_group(lasso, strengths, groups=labels),
        x,
        lasso * _signs(rng, x) + each * pulls,
        lambda x: lasso * np.abs(x).sum() + np.sum(_group_norms(x, labels)[:, [1, 0]] @ strengths),
    )


def labelled_groups(rng, unit, force):
    labels = np.array([3, 0, 3, 8, 0, 3])
    x = unit * rng.normal(size=SHAPE) * (rng.random((9, 4)) < 0.7)[labels]
    norms = _group_norms(x.T, labels).T
    pulls = np.where(norms > 0, x / np.where(norms > 0, norms, 1), rng.uniform(-0.5, 0.5, SHAPE))
    return Penalty(
        prox.group_l2(force, 0, groups=labels),
        x,
        force * pulls,
        lambda x: force * _group_norms(x.T, labels)[:, [0, 1, 3]].sum(),
    )


def sorted_l1(rng, unit, force):
    """Entries of one size share their strengths, by any average of the ways to order them."""
    x = unit * rng.choice(np.r_[0, 0, rng.random(5)], SHAPE) * rng.choice([-1, 1], SHAPE)
    strengths = force * np.sort(rng.random(SIZE))[::-1]
    ranks = [np.argsort(np.lexsort((rng.random(SIZE), -np.abs(x).ravel()))) for _ in range(20)]
    return Penalty(
        prox.sorted_l1(strengths),
        x,
        _signs(rng, x) * strengths[np.array(ranks)].mean(0).reshape(SHAPE),
        lambda x: strengths @ np.sort(np.abs(x).ravel())[::-1],
    )


def _from_flows(flows):
    """The gradient of Σ flowsᵢ·(xᵢ − xᵢ₋₁) down each column."""
    return -np.diff(flows[1:], axis=0, prepend=0, append=0)


def total_variation(rng, unit, force):
    jumps = _sparse(rng, unit)
    return Penalty(
        prox.total_variation(force, axis=0),
        np.cumsum(jumps, 0) + unit,
        force * _from_flows(_signs(rng, jumps)),
        lambda x: force * np.abs(np.diff(x, axis=0)).sum(),
    )


def monotone(rng, unit, force):
    _, jumps, flows, _ = nonnegative(rng, unit, force)
    return Penalty(prox.monotone(axis=0), np.cumsum(jumps, 0) - unit, _from_flows(flows))


def capped_simplex(rng, unit, force):
    outside, upper = rng.normal(size=SHAPE), rng.uniform(0.3, 1.5, 4)
    x = np.clip(outside, 0, upper)
    operator = prox.simplex(unit * x.sum(), upper=unit * upper)
    return Penalty(operator, unit * x, force * (outside - x + rng.normal()))


def affine(rng, unit, force):
    matrix, x = rng.normal(size=(5, SIZE)), unit * rng.normal(size=SHAPE)
    rows = np.r_[matrix, matrix[:1] - matrix[1:2]] * 10.0 ** rng.uniform(-6, 6, (6, 1))
    subgradient = force * (rng.normal(size=5) @ matrix).reshape(SHAPE)
    return Penalty(prox.affine(rows, rows @ x.ravel()), x, subgradient)


def positive_semidefinite(rng, unit, force):
    """Its point is square, unlike the others."""
    vectors, skew = np.linalg.qr(rng.normal(size=(5, 5)))[0], rng.normal(size=(5, 5))
    values = np.r_[1, rng.normal(size=4)]
    x, below = (vectors * part(values, 0) @ vectors.T for part in (np.maximum, np.minimum))
    return Penalty(prox.positive_semidefinite(), unit * x, force * (below + skew - skew.T))


# tests/prox tries these alone and in `minimize`. The methods' tests need no more than the above.
STRUCTURED = [
    *(nonnegative_l1, pinball, labelled_groups, sparse_group, sorted_l1),
    *(total_variation, monotone, capped_simplex, affine, positive_semidefinite),
]


def matrix_with_condition(rng, rows, columns, condition):
    """AᵀA has eigenvalues from 1/condition to 1, spread in one of three ways."""
    exponents = [np.linspace(0, 1, columns), rng.random(columns), rng.random(columns) < 0.5]
    exponents = np.r_[0, exponents[rng.integers(3)][2:], 1]
    left, right = (np.linalg.qr(rng.normal(size=(n, columns)))[0] for n in (rows, columns))
    return left * condition ** (-exponents / 2) @ right


def smooth_part(x, matrix, offset, linear, blend, unit, scale, xp=jnp):
    """Squares blended with a logistic or a pseudo-Huber loss. Its curvature is at most 1."""
    x = x.ravel() / unit
    r = matrix @ x - offset
    terms = blend[0] * r**2 / 2 + blend[1] * 4 * xp.logaddexp(0, r) + blend[2] * xp.sqrt(1 + r**2)
    return scale * (terms.sum() + linear @ x)


class Problem(NamedTuple):
    start: np.ndarray
    data: tuple
    penalty: Penalty
    curvatures: tuple  # bounds on those of f

    def objective(self, x):
        x = np.asarray(x, np.float64)
        return smooth_part(x, *self.data, xp=np) + self.penalty.value(x)

    def gap(self, x):
        return self.objective(x) - self.objective(self.penalty.point)

    def in_dtype(self, dtype):
        return jax.tree.map(lambda x: jnp.asarray(x, dtype), (self.start, *self.data))


def random_problem(seed, draw_penalty, decades=6):
    """The condition number is up to 10⁴. Parameters and objective are scaled independently."""
    rng = np.random.default_rng(seed)
    unit, scale = 10.0 ** rng.uniform(-decades, decades, 2)
    condition = 10.0 ** min(rng.uniform(0, 5), 4)
    blend = np.array([[1, 0, 0], [0.1, 0.9, 0], [0.1, 0, 0.9]])[rng.integers(3)]
    matrix = matrix_with_condition(rng, 40, SIZE, max(condition * blend[0], 1))
    penalty = draw_penalty(rng, unit, scale / unit * 10.0 ** rng.uniform(-4, 0))
    r = rng.normal(size=40) * 10.0 ** rng.uniform(-2, 0.5)
    slopes = blend[0] * r + blend[1] * 4 / (1 + np.exp(-r)) + blend[2] * r / np.sqrt(1 + r**2)
    linear = -matrix.T @ slopes - penalty.subgradient.ravel() * unit / scale
    offset = matrix @ penalty.point.ravel() / unit - r
    start = unit * rng.normal(size=SHAPE) * rng.choice([0, 1, 10])
    curvatures = blend[0] * np.linalg.svdvals(matrix)[-1] ** 2, 1.0
    data = (matrix, offset, linear, blend, unit, scale)
    return Problem(start, data, penalty, tuple(c * scale / unit**2 for c in curvatures))


def raw_problem(seed, draw_penalty):
    """Correlated columns, with condition numbers from 10² to 10⁴, each in a unit of its own.

    Returns the problem and the columns' lengths. With those, the condition number is 10⁶ to 10¹⁶.
    """
    rng = np.random.default_rng(seed)
    unit, scale = 10.0 ** rng.uniform(-6, 6, 2)
    blend = np.array([[1, 0, 0], [0.5, 0.5, 0], [0.5, 0, 0.5]])[rng.integers(3)]
    penalty = draw_penalty(rng, unit, scale / unit * 10.0 ** rng.uniform(-4, -1))
    lengths = 10.0 ** rng.uniform(-1, 1, SHAPE)
    point, subgradient, operator = penalty.point, penalty.subgradient, penalty.operator
    if draw_penalty in (free, l1, nonnegative):  # each entry of the answer may then be rescaled
        lengths = lengths**3
        point, subgradient = point / lengths, subgradient * lengths
        operator = prox.l1(operator.strength * lengths) if draw_penalty is l1 else operator
    matrix = matrix_with_condition(rng, 40, SIZE, 10.0 ** rng.uniform(2, 4)) * lengths.ravel()
    r = rng.normal(size=40) * 10.0 ** rng.uniform(-2, 0)
    slopes = blend[0] * r + blend[1] * 4 / (1 + np.exp(-r)) + blend[2] * r / np.sqrt(1 + r**2)
    linear = -matrix.T @ slopes - subgradient.ravel() * unit / scale
    data = (matrix, matrix @ point.ravel() / unit - r, linear, blend, unit, scale)
    start = unit * rng.normal(size=SHAPE) / lengths * rng.choice([0, 1, 10])
    return Problem(start, data, Penalty(operator, point, subgradient), ()), lengths
