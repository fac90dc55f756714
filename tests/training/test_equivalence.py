"""The training methods against the literal recurrence, optax, PyTorch and Keras."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import nesterov_optax as nag
from nesterov_optax._core.tracing import enable_x64
from tests.support import run

STEPS = 8
seeds = st.integers(0, 2**32 - 1)
rate = st.floats(0, 0.3)
rates = st.lists(rate, min_size=STEPS + 1, max_size=STEPS + 1)
momenta = st.lists(st.floats(0, 0.99), min_size=STEPS + 1, max_size=STEPS + 1)
# The conventions are the textbook's method at a constant rate, and "displacement" at any.
textbook_settings = st.one_of(
    st.tuples(st.sampled_from(["gradient", "displacement"]), rate.map(lambda r: [r] * (STEPS + 1))),
    st.tuples(st.just("displacement"), rates),
)


def problem(seed):
    """A start, and the gradient of a function that is not quadratic."""
    generator = np.random.default_rng(seed)
    matrix, start = generator.normal(size=(4, 3)), generator.normal(size=3)
    return start, lambda x: matrix.T @ np.tanh(matrix @ np.asarray(x)) + 0.1 * np.asarray(x)


def listed(values):
    return lambda count: jnp.array(values)[count]


def literal(start, gradient, rates, momenta):
    iterate, velocity = start, 0
    for k in range(STEPS):
        velocity = momenta[k] * velocity - rates[k] * gradient(iterate + momenta[k] * velocity)
        iterate = iterate + velocity
        yield iterate, iterate + momenta[k + 1] * velocity


def steps(optimizer, start, gradient, where=lambda state, params: params):
    params, state = jnp.asarray(start), optimizer.init(start)
    for _ in range(STEPS):
        updates, state = optimizer.update(gradient(where(state, params)), state, params)
        params = optax.apply_updates(params, updates)
        yield state, params


@pytest.mark.parametrize("factory", [nag.nesterov, nag.heavy_ball])
@given(seed=seeds, setting=textbook_settings, momenta=momenta)
def test_both_points_follow_the_literal_recurrence(factory, seed, setting, momenta):
    (convention, rates), (start, gradient) = setting, problem(seed)
    with enable_x64():
        optimizer = factory(listed(rates), listed(momenta), convention=convention)
        points = [
            (nag.eval_params(*step), nag.lookahead_params(*step))
            for step in steps(optimizer, start, gradient, nag.lookahead_params)
        ]
        assert_allclose(points, list(literal(start, gradient, rates, momenta)), atol=1e-11)


@pytest.mark.parametrize("factory", [nag.nesterov, nag.heavy_ball])
@given(seed=seeds, rates=rates, momentum=st.floats(0, 0.99))
def test_params_follow_optax_under_any_schedule(factory, seed, rates, momentum):
    with enable_x64():
        ours = steps(factory(listed(rates), momentum), *problem(seed))
        peer = optax.sgd(listed(rates), momentum, nesterov=factory is nag.nesterov)
        for (_, params), (_, expected) in zip(ours, steps(peer, *problem(seed)), strict=True):
            assert_allclose(params, expected, atol=1e-12)


@pytest.mark.parametrize("convention", ["gradient", "displacement"])
@given(rates=rates, momenta=momenta)
def test_heavy_ball_looks_ahead_to_where_a_zero_gradient_leads(convention, rates, momenta):
    optimizer = nag.heavy_ball(listed(rates), listed(momenta), convention=convention)
    for state, params in steps(optimizer, *problem(0)):
        coasting = params + optimizer.update(jnp.zeros(3), state)[0]
        assert_allclose(nag.lookahead_params(state, params), coasting, atol=1e-5)


CHANGING = [0.1, 0.1, 0.05, 0.2, 0.0, 0.01, 0.1, 0.03]
schedules = pytest.mark.parametrize(
    "rates", [[0.1] * STEPS, CHANGING], ids=["constant", "changing"]
)


@schedules
def test_params_follow_pytorch(rates, x64):
    torch = pytest.importorskip("torch")
    start, gradient = problem(0)
    weights = torch.tensor(start, requires_grad=True)
    peer = torch.optim.SGD([weights], lr=0.1, momentum=0.9, nesterov=True, weight_decay=5e-4)
    ours = steps(nag.nesterov(listed(rates), 0.9, weight_decay=5e-4), start, gradient)
    for rate, (state, params) in zip(rates, ours, strict=True):
        peer.param_groups[0]["lr"] = rate
        weights.grad = torch.tensor(gradient(weights.detach().numpy()))
        peer.step()
        assert_allclose(params, weights.detach().numpy(), rtol=1e-12)
        assert_allclose(state.velocity, peer.state[weights]["momentum_buffer"].numpy(), rtol=1e-12)


@schedules
def test_displacement_follows_keras(rates):
    keras = pytest.importorskip("keras")
    weights = keras.Variable([1.0, -2.0])
    peer = keras.optimizers.SGD(0.1, momentum=0.9, nesterov=True)
    ours = run(nag.nesterov(listed(rates), convention="displacement"), weights.numpy(), STEPS)
    for rate, (params, _) in zip(rates, ours, strict=True):
        peer.learning_rate = rate
        peer.apply([weights.value], [weights])
        assert_allclose(params, weights.numpy(), atol=1e-6)
