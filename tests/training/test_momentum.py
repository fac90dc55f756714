"""Known answers and refusals of `sgd`, `heavy_ball` and `nesterov`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import nesterov_optax as nag
from tests.support import python, run

conventions = pytest.mark.parametrize("convention", ["gradient", "displacement"])
momentum_methods = pytest.mark.parametrize("factory", [nag.heavy_ball, nag.nesterov])


def iterates(history):
    return [nag.eval_params(state, params) for params, state in history]


def listed(*values):
    return lambda count: jnp.array(values)[count]


def test_textbook_table():
    history = run(nag.nesterov(0.1, 0.9, convention="displacement"), 1.0, 3)
    assert_allclose(iterates(history), [0.9, 0.729, 0.51759], rtol=1e-6)
    assert_allclose([params for params, _ in history[:2]], [0.81, 0.5751], rtol=1e-6)
    velocities = [optax.tree.get(state, "velocity") for _, state in history]
    assert_allclose(velocities, [-0.1, -0.171, -0.21141], rtol=1e-6)
    assert_allclose(iterates(run(nag.heavy_ball(0.1), 1.0, 2)), [0.9, 0.72], rtol=1e-6)


@pytest.mark.parametrize(
    ("rate", "norms"),
    [
        (0.02, [1.326196, 4.230269e-02, 1.962179e-02]),
        (0.025, [7.951729e-01, 4.461507e-02, 7.565238e-03]),
        (0.035, [2.836164e-01, 4.525317e-02, 1.741581e25]),
    ],
)
def test_ravine(rate, norms, x64):
    for factory, expected in zip([nag.sgd, nag.heavy_ball, nag.nesterov], norms, strict=True):
        history = run(
            factory(rate), jnp.array([10.0, 1.0]), 100, lambda x: (x[0] ** 2 + 50 * x[1] ** 2) / 2
        )
        assert_allclose(jnp.linalg.norm(iterates(history[-1:])[0]), expected, rtol=1e-6)


@pytest.mark.parametrize(("convention", "second"), [("gradient", -1.375), ("displacement", -1.75)])
def test_conventions_part_under_a_schedule(convention, second):
    optimizer = nag.heavy_ball(listed(0.5, 0.125), 0.5, convention=convention)
    assert iterates(run(optimizer, 0.0, 2, lambda x: 2 * x)) == [-1, second]


@conventions
def test_zero_rate_and_zero_momentum(convention):
    warming = nag.nesterov(listed(0, 0, 0.1), convention=convention)
    assert_allclose(iterates(run(warming, 1.0, 3)), [1, 1, 0.9], rtol=1e-6)
    plain = nag.nesterov(0.1, 0, convention=convention)
    assert_allclose(iterates(run(plain, 1.0, 2)), [0.9, 0.81], rtol=1e-6)


def velocity_after(optimizer, gradients, dtype):
    def step(state, gradient):
        return optimizer.update(gradient, state)[1], None

    state, _ = jax.lax.scan(step, optimizer.init(jnp.ones((), dtype)), jnp.array(gradients, dtype))
    return state.velocity


@momentum_methods
def test_half_precision_parameters_get_a_velocity_that_decays(factory):
    velocity = velocity_after(factory(0.1, 0.999), [1] + [0] * 100, jnp.bfloat16)
    assert velocity.dtype == jnp.float32
    assert_allclose(velocity, 0.9048, rtol=1e-4)


def test_a_bfloat16_accumulator_levels_off_as_documented():
    optimizer = nag.nesterov(0.1, 0.99, accumulator_dtype=jnp.bfloat16)
    velocity = velocity_after(optimizer, [1] * 1000, jnp.float32)
    assert (velocity.dtype, velocity) == (jnp.bfloat16, 75)


def test_complex_leaves_keep_their_imaginary_part():
    optimizer = nag.nesterov(0.1, accumulator_dtype=jnp.bfloat16)
    assert_allclose(iterates(run(optimizer, 1 + 2j, 2))[-1], 0.729 * (1 + 2j), rtol=1e-6)
    injected = optax.inject_hyperparams(nag.nesterov)(0.1)
    assert_allclose(iterates(run(injected, 1 + 2j, 2))[-1], 0.729 * (1 + 2j), rtol=1e-6)


@pytest.mark.parametrize("start", [1.0, 3.0])
def test_derivatives_through_the_steps(start):
    def two_points(centre):
        params, state = run(nag.nesterov(0.1), start, 2, lambda x: (x - centre) ** 2 / 2)[-1]
        return nag.eval_params(state, params), nag.lookahead_params(state, params)

    assert_allclose(jax.jacrev(two_points)(3.0), [0.271, 0.4249], rtol=1e-6)


def test_injected_hyperparameters_under_jit():
    optimizer = optax.inject_hyperparams(nag.nesterov)(0.1, 0.9)
    assert_allclose(jax.jit(optimizer.update)(1.0, optimizer.init(1.0), 1.0)[0], -0.19, rtol=1e-6)
    assert optax.inject_hyperparams(nag.sgd)(0.1).init(1.0).hyperparams == {"learning_rate": 0.1}


def kernels(params):
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


PARAMS = {"layer": {"w": jnp.full((2, 2), 2.0)}, "b": jnp.ones(2)}


@pytest.mark.parametrize("mask", [None, kernels, {"layer": True, "b": False}])
@pytest.mark.parametrize("decay", [0.3, optax.linear_schedule(0.3, 0.1, 4)])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(nag.sgd, ()), (nag.heavy_ball, (0.9,)), (nag.nesterov, (0.9, True))],
)
def test_weight_decay_is_that_of_optax_chained_before(ours, theirs, decay, mask):
    peer = optax.chain(optax.add_decayed_weights(decay, mask), optax.sgd(0.1, *theirs))
    params, state = run(ours(0.1, weight_decay=decay, mask=mask), PARAMS, 4)[-1]
    chex.assert_trees_all_close(params, run(peer, PARAMS, 4)[-1][0], rtol=1e-5)
    chex.assert_trees_all_equal_structs(state, ours(0.1).init(PARAMS))


@pytest.mark.parametrize("factory", [nag.sgd, nag.heavy_ball, nag.nesterov])
def test_only_weight_decay_needs_params(factory):
    state = factory(0.1).init(1.0)
    assert factory(0.1).update(1.0, state)[0] < 0
    with pytest.raises(ValueError, match="`weight_decay` needs `params`"):
        factory(0.1, weight_decay=0.1).update(1.0, state)


@momentum_methods
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"momentum": 1}, r"`momentum` must be in \[0, 1\)"),
        ({"momentum": lambda count: 1.5}, r"`momentum\(0\)` must be in \[0, 1\)"),
        ({"learning_rate": optax.constant_schedule(-1.0)}, "learning_rate.*at least 0"),
        ({"learning_rate": jnp.ones(2)}, "`learning_rate` must be a scalar"),
        ({"convention": "keras"}, '`convention` must be "gradient" or "displacement"'),
        ({"momentum": 0.999, "accumulator_dtype": "bfloat16"}, "cannot decay a bfloat16"),
        ({"momentum": lambda count: 0.999, "accumulator_dtype": "bfloat16"}, "cannot decay"),
        ({"weight_decay": 0.1, "mask": {"layer": "yes", "b": "no"}}, "a boolean, not 'no'"),
        ({"momentum": 1 - 1e-9}, "cannot decay a float32"),
        ({"accumulator_dtype": jnp.int32}, "`accumulator_dtype` must be a real floating"),
        ({"weight_decay": 0.1, "mask": {"b": True}}, "`mask` must have the structure"),
        ({"weight_decay": 0.1, "mask": PARAMS}, "`mask` selects whole leaves"),
    ],
)
def test_bad_arguments(factory, arguments, message):
    with pytest.raises(ValueError, match=message):
        run(factory(**{"learning_rate": 0.1} | arguments), PARAMS, 1)


def test_a_state_of_another_convention_is_refused():
    state = nag.nesterov(0.1).init(1.0)
    with pytest.raises(ValueError, match="NesterovGradientState, not a NesterovDisplacementState"):
        nag.nesterov(0.1, convention="displacement").update(1.0, state)


def test_sgd_points_momentum_elsewhere():
    for args, kwargs in [((0.9,), {}), ((), {"momentum": 0.9}), ((), {"nesterov": True})]:
        with pytest.raises(TypeError, match=r"heavy_ball.*nesterov"):
            nag.sgd(0.1, *args, **kwargs)


@pytest.mark.parametrize(
    ("arguments", "dtype", "fix"),
    [
        ({"mask": kernels, "weight_decay": 0.1}, jnp.float32, {"static_args": ("mask",)}),
        ({"accumulator_dtype": jnp.bfloat16}, jnp.float32, {"static_args": ("accumulator_dtype",)}),
        ({"momentum": 0.999}, jnp.bfloat16, {"hyperparam_dtype": jnp.float32}),
    ],
)
def test_the_traps_of_inject_hyperparams_and_their_mends(arguments, dtype, fix):
    params = optax.tree.cast(PARAMS, dtype)
    trapped = optax.inject_hyperparams(nag.nesterov)(0.1, **arguments)
    for init in (trapped.init, jax.jit(trapped.init)):
        with pytest.raises(ValueError, match=next(iter(fix))):
            init(params)
    mended = optax.inject_hyperparams(nag.nesterov, **fix)(0.1, **arguments)
    expected = run(nag.nesterov(0.1, **arguments), params, 3)[-1][0]
    chex.assert_trees_all_close(run(mended, params, 3)[-1][0], expected, rtol=1e-6)


@momentum_methods
@conventions
@pytest.mark.parametrize("accumulator", [None, jnp.bfloat16])
def test_a_step_keeps_one_vector_and_no_temporary(factory, convention, accumulator):
    optimizer = factory(0.1, convention=convention, accumulator_dtype=accumulator)
    params = [jnp.ones(2**16), jnp.ones(2**16)]
    state = optimizer.init(params)

    def step(params, state, gradients):
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1024
    assert optax.tree.size(state) == optax.tree.size(params) + 2


def test_schedules():
    counts = np.array([0, 1, 2, 3, 249, 250, 500, 10**6])
    sutskever = [0.5, 0.5, 0.5, 0.5, 0.5, 0.75, 5 / 6, 0.99]
    assert_allclose(nag.schedules.sutskever()(counts), sutskever, rtol=1e-6)
    assert_allclose(nag.schedules.nesterov_1983()(counts[:4]), [0, 0, 1 / 4, 2 / 5], rtol=1e-6)
    with pytest.raises(ValueError, match="max_momentum"):
        nag.schedules.sutskever(1.0)
    with pytest.raises(ValueError, match="period"):
        nag.schedules.sutskever(period=0)


def test_importing_the_package_loads_no_extra():
    extras = "{'flax', 'matplotlib', 'sklearn', 'tqdm'}"
    loaded = python("-c", f"import sys, nesterov_optax; print({extras} & set(sys.modules))")
    assert loaded.stdout == "set()\n"
