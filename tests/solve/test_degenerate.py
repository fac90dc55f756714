"""Problems with no minimizer, with many, and with stationary points that are none."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import nesterov_optax as nag
from nesterov_optax import Status, prox
from tests.solve.references import ALLOWED, EPS, least_squares, logistic, poisson, softplus, squares

pytestmark = pytest.mark.usefixtures("x64", "as_for_users")

losses = pytest.mark.parametrize("loss", [logistic, softplus])


def separated(seed, rows=60):
    rng = np.random.default_rng(seed)
    x = np.c_[np.ones(rows), rng.normal(size=(rows, 3))]
    return x * 10.0 ** rng.uniform(-3, 3, 4), 1.0 * (x @ rng.normal(size=4) + x[:, 1] > 0)


@losses
def test_one_separated_entry_is_named(loss):
    x, y = np.array([[1.0, 0], [1, 0], [1, 1], [1, 1]]), np.array([0.0, 1, 1, 1])
    message = r"NO_MINIMIZER.* as params\[1\] runs away.*penalty"
    with pytest.raises(nag.ConvergenceError, match=message) as raised:
        nag.minimize(loss, np.zeros(2), x, y)
    last = raised.value.result.params
    assert abs(last[0]) < 0.01 < 10 < last[1]
    assert nag.minimize(loss, last, x, y, throw=False).status == Status.NO_MINIMIZER


@losses
def test_separated_data(loss):
    for seed in range(20):
        result = nag.minimize(loss, np.zeros(4), *separated(seed), throw=False)
        assert result.status == Status.NO_MINIMIZER, seed
        ridge = prox.elastic_net(0.0, 1e-3 * np.mean(separated(seed)[0] ** 2, 0))
        assert nag.minimize(loss, np.zeros(4), *separated(seed), prox=ridge).converged


@pytest.mark.parametrize("loss", [logistic, softplus, poisson])
@pytest.mark.parametrize("baseline", [False, True])
def test_a_rare_category_with_one_outcome(loss, baseline):
    """As the baseline of the dummies, it diverges along no single axis."""
    for seed in range(12):
        rng = np.random.default_rng(seed)
        rare, z = np.arange(2000) < rng.choice([1, 3, 100]), rng.normal(size=2000)
        y = 1.0 * (z + rng.logistic(size=2000) > 0) * ~rare
        x = np.c_[np.ones(2000), 50 + 10 * z, rare ^ baseline]
        names = r"params\[0\], params\[2\] run" if baseline else r"params\[2\] runs"
        with pytest.raises(nag.ConvergenceError, match=rf"NO_MINIMIZER.* as {names} away"):
            nag.minimize(loss, np.zeros(3), x, y)


def raw(seed, kind):
    """A year, a price, a column in any unit, and a flag. It separates, or all of them do."""
    rng = np.random.default_rng(seed)
    z, rare = rng.normal(size=(300, 3)), np.arange(300) < rng.choice([1, 3, 20])
    x = np.c_[2000 + 8 * z[:, 0], 2e5 * np.exp(0.4 * z[:, 1]), 10 ** rng.uniform(-3, 3) * z[:, 2]]
    logits = (x - x.mean(0)) / x.std(0) @ rng.normal(size=3)
    if kind == "all":
        return np.c_[np.ones(300), x, rng.random(300) < 0.3], 1.0 * (logits > 0.1)
    y = np.where(rare, rng.integers(2), logits + rng.logistic(size=300) > 0)
    return np.c_[np.ones(300), x, rare ^ (kind == "baseline")], 1.0 * y


def naive(w, x, y):
    """It overflows, and far out JAX's second derivative of it is wrong."""
    return jnp.mean(jnp.log1p(jnp.exp(x @ w)) - y * (x @ w))


def hinge(w, x, y):
    return jnp.mean(jnp.maximum(1 - (2 * y - 1) * (x @ w), 0) ** 2)


@pytest.mark.parametrize(
    ("loss", "tol", "allowed"),
    [
        (logistic, None, {Status.NO_MINIMIZER}),
        (naive, None, {Status.NO_MINIMIZER, Status.STALLED, Status.MAX_STEPS}),
        (naive, 1e-2, {Status.NO_MINIMIZER, Status.STALLED, Status.MAX_STEPS}),
        (hinge, None, {Status.CONVERGED}),
    ],
)
def test_separated_data_on_raw_columns(loss, tol, allowed):
    for seed, kind in itertools.product(range(50), ["all", "flag", "baseline"]):
        fit = nag.minimize(loss, np.zeros(5), *raw(seed, kind), tol=tol, max_steps=500, throw=False)
        assert int(fit.status) in allowed, (seed, kind)


MATRIX = np.random.default_rng(0).normal(size=(5, 10))
NO_MINIMIZER = {
    "exponential": lambda x: jnp.exp(-x).sum(),
    "linear": lambda x: x.sum(),
    "concave": lambda x: -x @ x,
    "logarithm": lambda x: -jnp.log(x).sum(),
    "reciprocal": lambda x: (1 / x**2).sum(),
    "trough": lambda x: (x[0] - 3) ** 2 - 1e-3 * x[1],
    "steep trough": lambda x: 1e6 * (x[0] - 1.1) ** 2 + 0.1 * x[1],
    "tilted trough": lambda x: (x[0] - 2 * x[1]) ** 2 + x[0],
    "rank deficient": lambda x: jnp.sum((MATRIX @ x) ** 2) + 0.1 * x.sum(),
}


@pytest.mark.parametrize("fun", NO_MINIMIZER.values(), ids=NO_MINIMIZER.keys())
def test_an_objective_that_keeps_falling(fun):
    result = nag.minimize(fun, np.ones(10), throw=False)
    assert result.status == Status.NO_MINIMIZER
    assert result.value < fun(jnp.ones(10))
    assert result.steps < 3000


def test_the_message_names_leaves_under_jit():
    def fun(p):
        return (p["a"] - 1) ** 2 + jnp.sum((p["b"][0] - 2) ** 2) + p["b"][1, 0] ** 2 - p["b"][1, 1]

    solve = jax.jit(lambda start: nag.minimize(fun, start).params)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"as params\['b'\]\[1, 1\] runs away"):
        jax.block_until_ready(solve({"a": 0.0, "b": np.zeros((2, 2))}))


def test_a_squared_hinge_on_separated_data_has_minimizers():
    for seed in range(30):
        assert nag.minimize(hinge, np.zeros(4), *separated(seed)).value < EPS


@pytest.mark.parametrize("operator", [None, prox.l1(0.01), prox.nonnegative()], ids=str)
def test_dependent_columns_converge(operator):
    """A duplicate, a multiple, and dummies that add up to the intercept."""
    for seed in range(30):
        rng = np.random.default_rng(seed)
        z, group = rng.normal(size=(2, 200)).round(2), rng.integers(3, size=200)
        extra = [np.eye(3)[group], np.c_[z[0], z[1], group == 0], np.c_[4 * z[0], 0 * z[0], group]]
        x = np.c_[np.ones(200), z[0], 100 * z[1], extra[seed % 3]]
        y = 3 + z.sum(0) + group + rng.choice([0, 1, 10]) * rng.normal(size=200)
        found = nag.minimize(squares, np.zeros(6), x, y, prox=operator).params
        if operator is None:
            kept = x[:, x.any(0)]
            assert_allclose(x @ found, kept @ least_squares(kept, y), atol=100 * EPS**0.75)


def test_a_singular_laplacian_converges():
    def energy(x, laplacian, b):
        return x @ laplacian @ x / 2 - b @ x

    for seed in range(20):
        rng = np.random.default_rng(seed)
        weights = np.triu(rng.integers(0, 4, (12, 12)), 1)
        laplacian = 1.0 * np.diag((weights + weights.T).sum(0)) - weights - weights.T
        truth = rng.integers(-9, 9, 12)
        found = nag.minimize(energy, np.zeros(12), laplacian, laplacian @ truth).params
        assert np.ptp(found - truth) < 100 * EPS**0.75


FLAT_MINIMA = {
    "at zero": (lambda x: x[0] ** 4 + x[1] ** 4, [0, 0]),
    "beside a parabola": (lambda x: x[0] ** 4 + (x[1] - 2) ** 2, [0, 2]),
    "shifted": (lambda x: jnp.sum((x - 3) ** 4), [3, 3]),
}


@pytest.mark.parametrize(("fun", "solution"), FLAT_MINIMA.values(), ids=FLAT_MINIMA.keys())
def test_a_fourth_power_converges(fun, solution):
    for start in (np.ones(2), np.array(solution, float)):
        assert_allclose(nag.minimize(fun, start).params, solution, atol=ALLOWED)


# The objective, the start, the operator, and the least value if there is one.
STATIONARY = {
    "maximum": (lambda x: jnp.cos(x[0]) + x[1] ** 2, [0, 0], None, -1),
    "high maximum": (lambda x: 1e6 + jnp.cos(x).sum(), [0, 0], None, 1e6 - 2),
    "saddle": (lambda x: x[0] ** 2 - x[1] ** 2, [1, 0], None, None),
    "double well": (lambda x: x[0] ** 2 + (x[1] ** 2 - 1) ** 2, [1, 0], None, 0),
    "product": (lambda x: (x[0] * x[1] - 2) ** 2, [0, 0], None, 0),
    "top of a box": (lambda x: -x @ x, [0, 0], prox.box(-1, 1), -2),
    "inflection": (lambda x: x[0] ** 3 + x[1] ** 2, [1, 1], None, None),
    "shifted inflection": (lambda x: jnp.sum((x - 1) ** 3), [2, 2], None, None),
    "at an inflection": (lambda x: x[0] ** 3 + (x[1] - 1) ** 2, [0, 0], None, None),
    "flat maximum": (lambda x: -jnp.sum(x**4), [0, 0], None, None),
}


@pytest.mark.parametrize(
    ("fun", "start", "operator", "least"), STATIONARY.values(), ids=STATIONARY.keys()
)
def test_a_stationary_point_is_not_taken_for_a_minimum(fun, start, operator, least):
    result = nag.minimize(fun, np.array(start, float), prox=operator, throw=False)
    assert result.converged == (least is not None)
    assert least is None or result.value == pytest.approx(least, abs=10 * EPS)


def test_sums_of_exponentials_end_at_a_local_minimum_or_fail():
    times = np.linspace(0, 1, 60)

    def residuals(p, t, y, xp=jnp):
        return p[0] * xp.exp(-p[1] * t) + p[2] * xp.exp(-p[3] * t) - y

    def loss(p, t, y):
        return jnp.sum(residuals(p, t, y) ** 2)

    converged = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        height, span = 10.0 ** rng.uniform(-4, 4, 2)
        truth = np.array([height, 1 / span, 3 * height, 12 / span])
        y = residuals(truth, span * times, 0, np) + height * 1e-2 * rng.normal(size=60)
        start, data = truth * np.exp(rng.normal(size=4)), (span * times, y)
        result = nag.minimize(loss, start, *data, throw=False)
        if result.converged:
            converged.append(seed)
            found = np.asarray(result.params, float)
            polished = scipy.optimize.least_squares(
                residuals, found, args=(*data, np), x_scale=truth, gtol=None, xtol=1e-14, ftol=None
            )
            assert_allclose(found, polished.x, rtol=ALLOWED, err_msg=f"seed {seed}")
            assert result.value <= loss(start, *data)
    assert converged == list(range(40))
