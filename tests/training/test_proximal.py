"""`prox=` on the training methods."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import nesterov_optax as nag
from tests.methods import TRAINING, each
from tests.support import run, stepper

GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(400, 8))
Y = X @ np.array([2.0, -1.0, 0.5, 0, 0, 0, 0, 0]) + GENERATOR.normal(size=400) / 2
WITH_MOMENTUM = {name: method for name, method in TRAINING.items() if name != "sgd"}
OPERATORS = {
    "l1": nag.prox.l1(0.2),
    "box": nag.prox.box(-0.3, 0.7),
    "groups": nag.prox.group_l2(0.3, groups=np.arange(8) // 2),
    "simplex": nag.prox.simplex(),
    "ball": nag.prox.l2_ball(1.0),
}


def loss(w, rows=slice(None)):
    return jnp.mean((jnp.asarray(X)[rows] @ w - jnp.asarray(Y)[rows]) ** 2) / 2


def trained(optimizer, steps, batch=None):
    def step(carry, key):
        rows = slice(None) if batch is None else jax.random.randint(key, (batch,), 0, len(Y))
        return stepper(optimizer, lambda w: loss(w, rows))(*carry), None

    start = jnp.full(8, 0.25)
    keys = jax.random.split(jax.random.key(0), steps)
    params, state = jax.lax.scan(step, (start, optimizer.init(start)), keys)[0]
    return nag.eval_params(state, params)


@pytest.mark.parametrize("prox", OPERATORS.values(), ids=OPERATORS.keys())
def test_exact_gradients_reach_the_answer_of_minimize(prox, x64):
    expected = nag.minimize(loss, np.zeros(8), prox=prox).params
    for method in TRAINING.values():
        found = trained(method.build(prox=prox), 600)
        assert_allclose(found, expected, atol=1e-7)
        np.testing.assert_array_equal(found == 0, expected == 0)


@each(WITH_MOMENTUM)
def test_a_rising_momentum_keeps_the_limit(method, x64):
    """Its velocity never reaches g/(1 − β), so the step η/(1 − β) would misweigh the penalty."""
    rising = method.build(momentum=nag.schedules.nesterov_1983(), prox=OPERATORS["l1"])
    expected = trained(nag.sgd(0.5, prox=OPERATORS["l1"]), 300)
    assert_allclose(trained(rising, 3000), expected, atol=2e-3)


@each(WITH_MOMENTUM)
@pytest.mark.parametrize(
    "rate", [0.01, optax.cosine_decay_schedule(0.02, 400)], ids=["held", "decayed"]
)
def test_minibatches_give_exact_zeros_and_bounds(method, rate):
    sparse = trained(method.build(learning_rate=rate, prox=OPERATORS["l1"]), 400, batch=16)
    np.testing.assert_array_equal(sparse != 0, np.arange(8) < 3)
    bounded = trained(method.build(learning_rate=rate, prox=OPERATORS["box"]), 400, batch=16)
    np.testing.assert_array_equal(bounded[:2], np.float32([0.7, -0.3]))


@each(TRAINING)
@pytest.mark.parametrize("decoupled", [False, True])
def test_a_penalty_of_zero_changes_nothing_under_any_schedule(method, decoupled, x64):
    options = {"learning_rate": lambda k: 0.1 / (1 + k % 3), "weight_decay": 0.1}
    if "momentum" in method.numbers:
        options["momentum"] = nag.schedules.sutskever(period=2)

    def points(**more):
        history = run(method.build(**options, **more, decoupled=decoupled), np.ones(8), 8, loss)
        return [(p, nag.eval_params(s, p), nag.lookahead_params(s, p)) for p, s in history]

    assert_allclose(points(prox=nag.prox.l1(0.0)), points(), atol=1e-7)


def test_the_step_of_the_prox_is_the_effective_rate(x64):
    history = run(nag.heavy_ball(0.1, 0.8, prox=nag.prox.l1(0.2)), np.ones(8), 8, loss)
    theta, velocity = np.ones(8), 0
    for params, state in history:
        velocity = 0.8 * velocity + jax.grad(loss)(theta)
        theta = theta - 0.1 * velocity
        theta = theta - np.clip(theta, -0.1, 0.1)  # 0.2 × 0.1/(1 − 0.8)
        assert_allclose(nag.eval_params(state, params), theta, atol=1e-14)


def test_heavy_ball_at_the_lookahead_is_nesterov(x64):
    optimizer = nag.heavy_ball(0.1, prox=OPERATORS["l1"])
    params, state = np.ones(8), optimizer.init(np.ones(8))
    for y, theirs in run(nag.nesterov(0.1, prox=OPERATORS["l1"]), params, 6, loss):
        gradient = jax.grad(loss)(nag.lookahead_params(state, params))
        updates, state = optimizer.update(gradient, state, params)
        params = params + updates
        assert_allclose(params, nag.eval_params(theirs, y), atol=1e-14)


@each(TRAINING)
def test_weights_loaded_after_init_are_kept(method):
    optimizer = method.build(prox=OPERATORS["simplex"])
    step, weights = stepper(optimizer, loss), jnp.arange(8.0) / 28
    loaded, own = (step(weights, optimizer.init(first))[0] for first in (0 * weights, weights))
    assert_allclose(loaded, own, atol=1e-6)


def test_bad_input():
    with pytest.raises(TypeError, match="must be an operator"):
        nag.nesterov(0.1, prox=nag.prox.l1)
    optimizer = nag.nesterov(0.1, prox=OPERATORS["l1"])
    with pytest.raises(ValueError, match="needs `params`"):
        optimizer.update(1.0, optimizer.init(1.0))
    with pytest.raises(ValueError, match="`inner` has a `prox`"):
        nag.accelerate(optimizer).init(1.0)
    with pytest.raises(ValueError, match="scale into `learning_rate`"):
        nag.eval_params(optax.chain(optimizer, optax.contrib.reduce_on_plateau()).init(1.0), 1.0)


@each(TRAINING)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rounding_never_takes_params_across_a_bound(method, dtype, optimized):
    optimizer, params = method.build(prox=nag.prox.box(1e-8, 1.0)), jnp.linspace(0.1, 0.9, 500)

    @jax.jit
    def step(params):
        updates, _ = optimizer.update(jnp.full(500, 99, dtype), optimizer.init(params), params)
        return optax.apply_updates(params, updates)

    assert np.float32(1e-8) <= step(params).min() <= step(params).max() < 0.02


def test_the_iterate_outlives_a_donated_state():
    optimizer = nag.nesterov(0.1, prox=OPERATORS["l1"])
    params, state = jnp.ones(2), optimizer.init(jnp.ones(2))
    kept = nag.eval_params(state, params)
    jax.jit(stepper(optimizer), donate_argnums=(0, 1))(params, state)
    assert kept.sum() == 2
