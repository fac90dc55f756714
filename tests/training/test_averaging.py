"""`average` and `averaged_adamw`, against their recurrence and the methods that they contain."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import nesterov_optax as nag
from tests.support import python, run, stepper

START = np.array([[1.0, -2.0], [0.5, 3.0]])
WARMUP = optax.linear_schedule(0.0, 0.1, 3)


def loss(x):
    return jnp.sum(jnp.arange(1, 5).reshape(2, 2) * jnp.log(jnp.cosh(x - 0.2)))


def points(optimizer, steps=12):
    """y and θ after each step."""
    history = run(optimizer, jnp.asarray(START), steps, loss)
    return np.array([(y, nag.eval_params(state, y)) for y, state in history]).swapaxes(0, 1)


def uniform(count):
    return count / (count + 1)


INNER = {
    "adamw": optax.adamw(0.1),
    "muon": optax.contrib.muon(0.1),
    "lion": optax.lion(0.1),
    "adafactor": optax.adafactor(0.1),
    "multi_steps": optax.MultiSteps(optax.adam(0.1), 2),
    "apply_if_finite": optax.apply_if_finite(optax.lamb(0.1), 3),
    "schedule_free": optax.contrib.schedule_free_adamw(0.1),
    "bounded": optax.chain(optax.sgd(0.3), optax.keep_params_nonnegative()),
    "nesterov": nag.nesterov(0.1, weight_decay=0.1),
    "accelerate": nag.accelerate(optax.sgd(0.1), period=3),
}


@pytest.mark.parametrize("inner", INNER.values(), ids=INNER.keys())
def test_without_momentum_training_is_untouched_and_the_iterate_is_its_ema(inner, optimized):
    lookaheads, iterates = points(nag.average(inner, decay=0.9))
    alone = np.array([y for y, _ in run(inner, jnp.asarray(START), 12, loss)])
    np.testing.assert_array_equal(lookaheads, alone)
    by_hand = START
    for params, iterate in zip(alone, iterates, strict=True):
        by_hand = 0.9 * by_hand + 0.1 * params
        assert_allclose(iterate, by_hand, atol=2e-6)


@pytest.mark.parametrize("beta", [0.5, 0.9])
def test_around_sgd_it_is_nesterov(beta, eps):
    averaged = nag.average(nag.sgd(0.5, weight_decay=0.1), momentum=beta, decay=beta)
    expected = points(nag.nesterov((1 - beta) * 0.5, beta, weight_decay=0.1))
    assert_allclose(points(averaged), expected, atol=50 * eps)


@pytest.mark.parametrize("momentum", [0.7, lambda k: 0.9 - 0.5 / (k + 1)], ids=["fixed", "rising"])
@pytest.mark.parametrize("decay", [0.0, 0.95, None, lambda k: 0.9 * (k % 3 > 0)])
def test_it_is_generalized_primal_averaging(momentum, decay, x64):
    def at(value, k):
        return value(k) if callable(value) else value

    inner = optax.adamw(0.1, b1=0.0)
    lookaheads, iterates = points(nag.average(inner, momentum=momentum, decay=decay))
    y, z, theta, state = START, START, START, inner.init(START)
    for k in range(12):
        move, state = inner.update(jax.grad(loss)(y), state, y)
        beta, mu = k / (k + 9) if decay is None else at(decay, k), at(momentum, k + 1)
        z = z + move
        theta = beta * theta + (1 - beta) * z
        y = mu * theta + (1 - mu) * z
        assert_allclose((lookaheads[k], iterates[k]), (y, theta), atol=1e-6)


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_with_a_uniform_average_it_is_schedule_free(name, x64):
    if name == "sgd":
        ours = nag.average(optax.sgd(0.1), momentum=0.9, decay=nag.schedules.window(0.5))
        theirs = optax.contrib.schedule_free_sgd(0.1, b1=0.9)
    else:
        ours = nag.averaged_adamw(0.1, momentum=0.9, decay=uniform, weight_decay=0.1)
        theirs = optax.contrib.schedule_free_adamw(0.1, b1=0.9, b2=0.99, weight_decay=0.1)
    history = run(theirs, jnp.asarray(START), 12, loss)
    expected = [(y, optax.contrib.schedule_free_eval_params(state, y)) for y, state in history]
    assert_allclose(points(ours).swapaxes(0, 1), expected, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_averaged_adamw_is_the_average_of_adamw_without_its_first_moment(dtype):
    start = {"w": jnp.asarray(START, dtype) * (1j if dtype == "complex64" else 1) + 1, "b": 2.0}
    options = {"b2": 0.9, "eps": 1e-2, "weight_decay": 0.3, "mask": {"w": True, "b": False}}
    generic = nag.average(optax.adamw(WARMUP, 0.0, **options), momentum=0.8)
    found, expected = (
        run(o, start, 12)[-1] for o in (nag.averaged_adamw(WARMUP, **options), generic)
    )
    chex.assert_trees_all_close(found[0], expected[0], atol=1e-5)
    chex.assert_trees_all_close(*(nag.eval_params(s, y) for y, s in (found, expected)), atol=1e-5)


def test_a_step_on_one_cpu_holds_its_vectors_and_no_temporary():
    script = """
import jax, jax.numpy as jnp, optax, nesterov_optax as nag
params = [jnp.ones(2**14) for _ in range(4)]
fused = [nag.averaged_adamw(0.1, momentum=momentum) for momentum in (0.8, 0)]
for optimizer in (*fused, nag.average(optax.adamw(0.1))):
    def step(params, state, gradients):
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(params, optimizer.init(params), params)
    memory = lowered.compile().memory_analysis()
    print(round((memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 2**18 - 2, 1))
"""
    finished = python("-c", script)
    assert finished.stdout.split() == ["3.0", "2.0", "3.0"], finished.stderr


def test_large_leaves_on_one_cpu_move_as_small_ones_do():
    """Only there does each leaf wait for the last one, which must not pass a NaN on."""
    script = """
import jax, jax.numpy as jnp, nesterov_optax as nag
from tests.support import run
small, large = (
    run(nag.averaged_adamw(0.1), [jnp.full(size, x) for x in (jnp.nan, 1.0, 2.0)], 5)[-1][0]
    for size in (1, 2**18)
)
assert all(jnp.allclose(a, b, equal_nan=True) for a, b in zip(small, large))
"""
    finished = python("-c", script)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("momentum", [0.0, 0.8])
def test_in_half_precision_it_averages_the_moves_that_were_made(dtype, momentum, optimized):
    """θ is an average of the past y, and the smaller of these updates never move y at all."""
    gradients = jnp.array([1e-4, 3e-3, 1e-2, 0.1], dtype)
    optimizer = nag.average(optax.sgd(1.0), momentum=momentum, decay=0.99)
    history = run(optimizer, jnp.full(4, 1.5, dtype), 200, lambda x: jnp.sum(x * gradients))
    theta, weight = np.full(4, 1.5), 0.01 / (1 - momentum * 0.99)
    for y, _ in history:
        theta += weight * (np.float64(y) - theta)
    y, state = history[-1]
    assert_allclose(nag.eval_params(state, y.astype("float32")), theta, atol=1e-4)


def test_the_default_window_is_a_tenth_of_the_run():
    for steps in (100, 1000):
        y, state = run(nag.average(optax.sgd(1.0)), 0.0, steps, lambda x: -x)[-1]
        assert_allclose(y - nag.eval_params(state, y), (steps - 1) / 10, rtol=1e-4)


def meddled(optimizer, meddle, start, gradients):
    """`params` as the loop left them after each step, and θ."""

    def step(carry, inputs):
        (params, state), (count, gradient) = carry, inputs
        updates, state = optimizer.update(gradient, state, params)
        params = meddle(count, optax.apply_updates(params, updates))
        wide = params.astype("float32")  # or θ would be rounded
        return (params, state), (wide, nag.eval_params(state, wide))

    inputs = jnp.arange(len(gradients)), jnp.asarray(gradients, start.dtype)
    return map(np.float64, jax.lax.scan(step, (start, optimizer.init(start)), inputs)[1])


@pytest.mark.parametrize("seed", range(6))
def test_whatever_the_loop_does_it_is_the_average_of_params_and_stays_in_their_box(seed, optimized):
    rng = np.random.default_rng(seed)
    dtype, decay = ["float32", "bfloat16", "float16"][seed % 3], rng.uniform(0.2, 0.99)
    gradients, resets = rng.normal(size=(2, 200, 30)) + rng.normal(size=30)
    choices, (low, high) = rng.integers(8, size=(200, 30)), np.sort(rng.normal(size=2))

    def meddle(count, params):
        choice, reset = jnp.asarray(choices)[count], jnp.asarray(resets, dtype)[count]
        changed = jnp.select([choice == 0, choice == 1, choice == 2], [0, reset, -params], params)
        return jnp.clip(changed, low, high).astype(dtype)

    start = jnp.full(30, low, dtype)
    seen, iterates = meddled(
        nag.average(optax.adam(0.3, eps=1e-3), decay=decay), meddle, start, gradients
    )
    by_hand = np.float64(start)
    for params, iterate in zip(seen, iterates, strict=True):
        by_hand = decay * by_hand + (1 - decay) * params
        assert_allclose(iterate, by_hand, atol=1e-6)
    momentum = rng.uniform(0, 0.99)
    for optimizer in (
        nag.average(optax.sgd(1.0), momentum=momentum, decay=decay),
        nag.averaged_adamw(1.0, momentum=momentum),
    ):
        seen, iterates = meddled(optimizer, meddle, start, gradients)
        assert seen.min() <= iterates.min() <= iterates.max() <= seen.max()


@pytest.mark.parametrize("optimizer", [nag.average(optax.sgd(0.01)), nag.averaged_adamw(0.01)])
def test_pushed_against_a_clip_it_ends_on_the_bound(optimizer):
    _, iterates = meddled(optimizer, lambda _, x: x.clip(0, 1), jnp.full((), 0.5), np.ones(10_000))
    assert 0 <= iterates[-1] < 1e-12


def test_a_long_run_in_bfloat16_keeps_the_average_of_its_weights(as_for_users):
    steps, rng = 300_000, np.random.default_rng(0)
    start, gradients = jnp.full(8, 0.7, "bfloat16"), rng.normal(size=(steps, 8))
    optimizer = nag.average(optax.sgd(0.01))
    seen, iterates = meddled(optimizer, lambda _, x: x.clip(0.5, 1), start, gradients)
    weights = np.prod(np.arange(steps) + np.arange(1.0, 9)[:, None], axis=0)  # of k/(k + 9)
    assert_allclose(iterates[-1], weights @ seen / weights.sum(), atol=2e-5)


def test_the_momentum_forgets_a_reset_of_the_weights():
    """It takes a reset for no progress of its own, so the updates are those without the reset."""
    optimizer, start = nag.averaged_adamw(0.1, weight_decay=0), jnp.zeros(3)
    gradients = np.random.default_rng(0).normal(size=(20, 3))
    plain, _ = meddled(optimizer, lambda _, x: x, start, gradients)
    reset, _ = meddled(optimizer, lambda k, x: jnp.where(k == 9, 5, x), start, gradients)
    assert_allclose(reset[9:] - 5, plain[9:] - plain[9], atol=1e-5)


@pytest.mark.parametrize("is_upgraded", [False, True])
@pytest.mark.parametrize(("before", "after"), [(0.8, 0), (0, 0.8)])
def test_a_run_resumed_with_another_momentum_is_continuous_at_zero(before, after, is_upgraded):
    def final(least):
        first, second = (nag.average(optax.sgd(0.1), momentum=x or least) for x in (before, after))
        params, state = run(first, jnp.asarray(START), 6, loss)[-1]
        state = nag.upgrade(state, second, params) if is_upgraded else state
        for _ in range(3):
            params, state = stepper(second, loss)(params, state)
        return params, nag.eval_params(state, params)

    assert_allclose(final(0), final(1e-9), atol=1e-5)


@pytest.mark.parametrize("momentum", [0.0, 0.8])
@pytest.mark.parametrize(
    "follower",
    [
        optax.scale(0.5),
        optax.keep_params_nonnegative(),
        optax.contrib.reduce_on_plateau(patience=1),
    ],
)
def test_anything_may_follow_it(follower, momentum):
    ours = nag.average(optax.sgd(0.5), momentum=momentum, decay=0.9)
    for optimizer in (ours, nag.accelerate(ours, period=3)):
        theta, weight = START, 0.1 / (1 - momentum * 0.9)
        for y, state in run(optax.chain(optimizer, follower), jnp.asarray(START), 6, loss, value=1):
            theta = theta + weight * (y - theta)
            assert_allclose(nag.eval_params(state, y), theta, atol=1e-6)


def test_an_injected_momentum_may_change(x64):
    def rising(k):
        return 0.9 - 0.5 / (k + 1.0)

    injected = optax.inject_hyperparams(nag.average)(
        optax.sgd(0.1), momentum=lambda k: rising(k + 1)
    )
    assert_allclose(points(injected), points(nag.average(optax.sgd(0.1), momentum=rising)), 1e-6)


def test_stacked_states_answer_lane_by_lane():
    def train(momentum):
        return run(nag.averaged_adamw(0.1, momentum=momentum), jnp.asarray(START), 4, loss)[-1]

    params, state = jax.vmap(train)(jnp.array([0.5, 0.8]))
    assert_allclose(
        nag.eval_params(state, params)[1], points(nag.averaged_adamw(0.1), 4)[1, -1], 1e-5
    )


def test_bad_input():
    with pytest.raises(ValueError, match="`inner` has a `prox`"):
        nag.average(nag.sgd(0.1, prox=nag.prox.l1(1))).init(1.0)
    with pytest.raises(ValueError, match="Chain it after `average`"):
        nag.average(INNER["bounded"], momentum=0.5)
    with pytest.raises(TypeError, match="`inner` must be an optimizer"):
        nag.average(optax.adam)
    with pytest.raises(ValueError, match=r"`share` must be in \(0, 0.5\]"):
        nag.schedules.window(0.9)
    with pytest.raises(ValueError, match="not a SecondMomentState"):
        stepper(nag.averaged_adamw(0.1))(1.0, nag.average(optax.sgd(0.1)).init(1.0))
    with pytest.raises(ValueError, match="`average` needs `params`"):
        nag.average(optax.sgd(0.1)).update(1.0, nag.average(optax.sgd(0.1)).init(1.0))


@pytest.mark.parametrize("momentum", [0.0, 0.8])
def test_inside_accelerate_it_averages_the_jumps_too(momentum, x64):
    inner = optax.masked(nag.average(optax.sgd(0.1), momentum=momentum, decay=0.9), True)
    theta, weight = START, 0.1 / (1 - momentum * 0.9)
    for y, iterate in points(nag.accelerate(inner, period=3)).swapaxes(0, 1):
        theta = theta + weight * (y - theta)
        assert_allclose(iterate, theta, atol=1e-12)


def test_the_derivative_of_a_run_is_finite_where_a_gradient_is_zero():
    def final(start):
        return run(nag.averaged_adamw(0.1), start, 3)[-1][0].sum()

    assert np.isfinite(jax.grad(final)(jnp.array([0.0, 1.0]))).all()
