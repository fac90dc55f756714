"""`auto_fista`: its relation to conjugate gradients, its recovery, and its safeguard."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse.linalg
import sklearn.datasets
import sklearn.preprocessing
from numpy.testing import assert_allclose

import nesterov_optax as nag
from nesterov_optax import prox
from nesterov_optax.convex import line_search, safeguard
from nesterov_optax.convex.largest import largest_of_each
from tests import problems


def history(fun, start, steps, operator=None, prepare=lambda state: state):
    """The points where gradients were taken, and the state after each."""
    optimizer = nag.auto_fista(prox=operator)

    def step(carry, _):
        params, state = carry
        value, gradient = jax.value_and_grad(fun)(params)
        updates, state = optimizer.update(gradient, state, params, value=value)
        return (params + updates, state), (params, state)

    start = jnp.asarray(start)
    return jax.device_get(
        jax.lax.scan(step, (start, prepare(optimizer.init(start))), length=steps)[1]
    )


def test_on_a_quadratic_the_anchors_are_those_of_conjugate_gradients(x64):
    curvatures = np.linspace(1, 30, 50)
    _, states = history(lambda x: curvatures @ (x - 1) ** 2 / 2, np.zeros(50), 25)
    first = np.argmin(states.anchor_is_measured)
    expected = []
    scipy.sparse.linalg.cg(
        np.diag(curvatures),
        curvatures,
        states.anchor[first - 1],
        rtol=0,
        maxiter=15,
        callback=lambda x: expected.append(x.copy()),
    )
    assert_allclose(states.anchor[first : first + 15], expected, atol=1e-10)


def test_the_state_is_four_vectors():
    leaves = jax.tree.leaves(nag.auto_fista().init(jnp.ones(7)))
    assert sum(leaf.size for leaf in leaves if leaf.ndim) == 4 * 7


@pytest.mark.parametrize("shape", [(), (3, 5), (5000,)])
def test_the_largest_entries_of_two_trees(shape, optimized):
    def tree(entry):
        return [jnp.ones(shape).at[(-1,) * len(shape)].set(entry), jnp.zeros(0), jnp.array([2j])]

    both = jax.jit(largest_of_each)
    assert both(tree(-3.0), tree(0.0)) == [3, 2]
    assert both(tree(0.0), tree(np.nan)) == [2, np.inf]
    assert jax.grad(lambda entry: both(tree(entry), tree(0.0))[0])(-3.0) == -1


def test_gradients_are_asked_for_inside_the_constraint(x64):
    problem = problems.random_problem(3, problems.nonnegative)
    fun = lambda x: problems.smooth_part(x, *problem.data)  # noqa: E731
    points, _ = history(fun, np.abs(problem.start), 100, prox.nonnegative())
    assert points.min() == 0


def test_it_comes_back_from_outside_the_domain():
    points, states = history(lambda x: 10 * x - jnp.log(x), 1.0, 60)
    assert points.min() < 0
    assert_allclose(states.iterate[-1], 0.1, rtol=1e-5)


def test_values_keep_it_steady_on_nearly_separable_data(x64):
    features, labels = sklearn.datasets.load_wine(return_X_y=True)
    features = sklearn.preprocessing.scale(features)

    def fun(w):
        losses = optax.softmax_cross_entropy_with_integer_labels(features @ w, labels)
        return losses.mean() + 5e-5 * jnp.sum(w**2)

    _, states = history(fun, np.zeros((13, 3)), 150)
    assert np.abs(jax.grad(fun)(states.iterate[-1])).max() < 1e-7


def test_it_returns_from_extrapolating_up_an_exponential(x64):
    features, counts = sklearn.datasets.load_diabetes(return_X_y=True)
    features = np.c_[sklearn.preprocessing.scale(features), np.ones(len(counts))]

    def fun(w):
        return jnp.mean(jnp.exp(features @ w) - counts * (features @ w))

    _, states = history(fun, np.zeros(11), 100)
    assert np.abs(jax.grad(fun)(states.iterate[-1])).max() < 0.01


def test_with_no_finite_point_it_gives_nan():
    assert np.isnan(history(jnp.log, -1.0, 5)[1].iterate[-1])


@pytest.mark.parametrize("operator", [prox.box(0.5, 2.0), prox.l1(9.0), prox.simplex(), None])
def test_it_stays_at_a_solution(operator):
    _, states = history(lambda x: jnp.sum((x - jnp.array([3, 0])) ** 2), np.ones(2), 5000, operator)
    assert np.abs(states.iterate[100:] - states.iterate[100]).max() < 1e-4


@pytest.mark.parametrize("draw", problems.PENALTIES[:6], ids=lambda draw: draw.__name__)
def test_the_safeguards_premises(draw, x64):
    """Safe steps descend as the proof says, and a record bounds the distance to the solution."""
    problem = problems.random_problem(5, draw, decades=1)
    operator = problem.penalty.operator
    start = problem.start if operator is None else operator.apply(problem.start, 0)
    fun = lambda x: problems.smooth_part(x, *problem.data)  # noqa: E731

    _, safe = history(
        fun, start, 60, operator, lambda s: optax.tree.set(s, safe_steps=jnp.int32(99))
    )
    values = np.array([problem.objective(anchor) for anchor in safe.anchor])
    promised = np.sum(np.diff(safe.anchor, axis=0) ** 2, axis=(1, 2)) / (2 * safe.step_size[:-1])
    assert (np.diff(values) <= -promised + 1e-13 * np.abs(values).max()).all()
    assert values[-1] < values[0]

    records = history(fun, start, 60, operator)[1].safeguard
    is_record = records.record_residual < np.r_[np.inf, records.record_residual[:-1]]
    distances = np.linalg.norm(records.refuge - problem.penalty.point, axis=(1, 2))
    assert (problem.curvatures[0] * distances <= records.record_residual + 1e-12)[is_record].all()
    assert is_record.sum() > 3


def test_the_safeguard_rescues_a_broken_acceleration(monkeypatch, x64):
    """With τ at twice the truth, accelerated steps cross the valley and gain nothing."""
    original = line_search.secant_of

    def doubled(trial, state):
        secant = original(trial, state)
        factor = jnp.where(state.safeguard.active, 1, 2)
        return secant._replace(line_minimum=factor * secant.line_minimum)

    def error():
        return np.abs(history(lambda x: x**2 / 2, 1.0, 3000)[1].anchor[-10:]).max()

    monkeypatch.setattr(line_search, "secant_of", doubled)
    assert error() < 1e-6
    monkeypatch.setattr(safeguard, "_FIRST_PATIENCE", 10**6)
    assert error() > 1e-2
