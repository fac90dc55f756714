"""`accelerate` on one device."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import nesterov_optax as nag
from nesterov_optax._core.tracing import enable_x64
from tests.support import run, stepper

START = np.array([1.0, -2.0, 0.5])


def loss(x):
    return jnp.sum(jnp.arange(1, 4) * jnp.log(jnp.cosh(x - 0.2)))


def path(optimizer, steps=9, **extra_args):
    return np.array([params for params, _ in run(optimizer, START, steps, loss, **extra_args)])


@pytest.mark.parametrize("momentum", [0.9, nag.schedules.sutskever(period=2)])
def test_around_sgd_it_is_nesterov(momentum, x64):
    outer = nag.accelerate(optax.sgd(0.1), period=1, learning_rate=1, momentum=momentum)
    assert_allclose(path(outer), path(nag.nesterov(0.1, momentum)), atol=1e-14)


@pytest.mark.parametrize("period", [1, 4])
def test_without_momentum_it_is_the_inner_optimizer(period, x64):
    outer = nag.accelerate(optax.adamw(0.1), period=period, learning_rate=1, momentum=0)
    assert_allclose(path(outer), path(optax.adamw(0.1)), atol=1e-14)


@given(
    period=st.integers(1, 3),
    rates=st.lists(st.sampled_from([0.0, 0.3, 1.5]), min_size=7, max_size=7),
    momentum=st.floats(0, 0.95),
)
def test_it_follows_the_literal_recurrence(period, rates, momentum):
    with enable_x64():
        inner, gradient = optax.adam(0.1), jax.grad(loss)
        optimizer = nag.accelerate(
            inner, period=period, learning_rate=lambda k: jnp.array(rates)[k], momentum=momentum
        )
        params, state = START, optimizer.init(START)
        point, anchor, velocity, inner_state = START, START, np.zeros(3), inner.init(START)
        for step in range(1, 8):
            params, state = stepper(optimizer, loss)(params, state)
            updates, inner_state = inner.update(gradient(point), inner_state)
            point = point + updates
            if step % period == 0:
                drift = anchor - point
                velocity = momentum * velocity + drift
                point = anchor = anchor - rates[step // period - 1] * (drift + momentum * velocity)
            assert_allclose(params, point, atol=1e-12)
            assert_allclose(optax.tree.get(state, "outer_velocity"), velocity, atol=1e-12)


@pytest.mark.parametrize("wrap", [lambda inner: inner, lambda inner: optax.MultiSteps(inner, 1)])
def test_extra_arguments_reach_the_inner_optimizer(wrap):
    polyak = optax.polyak_sgd(0.2)
    outer = nag.accelerate(wrap(polyak), period=2, learning_rate=1, momentum=0)
    assert_allclose(path(outer, value=0.01), path(polyak, value=0.01), rtol=1e-5)


@pytest.mark.parametrize(
    "optimizer", [nag.accelerate(optax.lbfgs(), period=2), nag.average(optax.lbfgs(), momentum=0.5)]
)
def test_a_line_search_does_not_reuse_a_value_from_another_point(optimizer):
    @jax.jit
    def step(params, state):
        value, gradient = optax.value_and_grad_from_state(loss)(params, state=state)
        extra = {"value": value, "grad": gradient, "value_fn": loss}
        updates, state = optimizer.update(gradient, state, params, **extra)
        return params + updates, state, value - loss(params)

    params, state = START, optimizer.init(START)
    for _ in range(4):
        params, state, error = step(params, state)
        assert abs(error) < 1e-6


def test_weights_loaded_after_init_are_the_first_anchor():
    optimizer = nag.accelerate(optax.adam(0.1), period=2)
    carry, step = (START, optimizer.init(0 * START)), jax.jit(stepper(optimizer, loss))
    assert_allclose(step(*step(*carry))[0], path(optimizer)[1], rtol=1e-6)


def test_reverse_mode_matches_finite_differences(x64):
    def final_loss(rate):
        optimizer = nag.accelerate(optax.adam(rate), period=2, learning_rate=5 * rate)
        return loss(run(optimizer, START, 5, loss)[-1][0])

    difference = (final_loss(0.1 + 1e-6) - final_loss(0.1 - 1e-6)) / 2e-6
    assert_allclose(jax.grad(final_loss)(0.1), difference, rtol=1e-6)


def test_the_accessors_answer_for_the_inner_optimizer():
    params, state = run(nag.accelerate(nag.nesterov(0.1)), 1.0, 2)[-1]
    assert_allclose(nag.eval_params(state, params), 0.729, rtol=1e-6)
    params, state = run(nag.accelerate(optax.adam(0.1), period=2), 1.0, 3)[-1]
    chex.assert_trees_all_equal(
        nag.eval_params(state, params), nag.lookahead_params(state, params), params
    )
    plain, plateau = nag.accelerate(optax.adam(0.1)), optax.contrib.reduce_on_plateau()
    for optimizer, message in [
        (nag.accelerate(optax.chain(nag.nesterov(0.1), optax.scale(2.0))), "after ours"),
        (optax.chain(plain, optax.scale(2.0)), "after ours"),
        (optax.chain(plain, plateau), "inside `inner`"),
    ]:
        with pytest.raises(ValueError, match=message):
            nag.eval_params(optimizer.init(1.0), 1.0)


def test_bad_input():
    penalized = nag.fista(0.1, prox=nag.prox.l1(1))
    for inner in (penalized, optax.chain(optax.clip(1.0), penalized)):
        with pytest.raises(ValueError, match="`inner` has a `prox`"):
            nag.accelerate(inner).init(1.0)
    with pytest.raises(ValueError, match="`period` must be at least 1"):
        nag.accelerate(optax.adam(0.1), period=0)
    with pytest.raises(TypeError, match="`inner` must be an optimizer"):
        nag.accelerate(optax.adam)
    optimizer = nag.accelerate(nag.fista(0.1))
    with pytest.raises(ValueError, match="needs `params`"):
        optimizer.update(1.0, optimizer.init(1.0))


def test_a_bound_is_refused_inside_and_kept_outside(eps):
    bound = optax.keep_params_nonnegative()
    bounded = optax.chain(optax.sgd(0.1), bound)
    wrapped = optax.masked(bounded, True), optax.partition({0: bounded}, 0)
    for inner in (bounded, *wrapped, optax.MultiSteps(bounded, 2), nag.average(bounded)):
        with pytest.raises(ValueError, match="Chain it after `accelerate`"):
            nag.accelerate(inner)
    optimizer = optax.chain(nag.accelerate(optax.sgd(0.1), period=3), bound)
    history = run(optimizer, jnp.ones(2), 150, lambda x: jnp.sum((x - jnp.array([-1, 2])) ** 2) / 2)
    assert min(params.min() for params, _ in history) == 0
    assert_allclose(history[-1][0], [0, 2], atol=1e-3)


def test_accumulator_dtype_narrows_the_velocity_and_not_the_anchor():
    narrow = nag.accelerate(optax.sgd(0.1), period=2, accumulator_dtype=jnp.bfloat16)
    state = run(narrow, START, 9, loss)[-1][1]
    assert (state.outer_velocity.dtype, state.outer_anchor.dtype) == (jnp.bfloat16, jnp.float32)
    assert_allclose(path(narrow), path(nag.accelerate(optax.sgd(0.1), period=2)), atol=1e-2)
    with pytest.raises(ValueError, match="cannot decay a bfloat16 velocity"):
        nag.accelerate(optax.sgd(0.1), momentum=0.999, accumulator_dtype=jnp.bfloat16)
