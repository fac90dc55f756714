"""DiLoCo when a replica's gradient is not finite, under `shard_map` and under `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import nesterov_optax as nag
from tests.devices import make_mesh

PERIOD, STEPS = 3, 12
TARGETS, ONES = np.arange(8.0).reshape(4, 2), np.ones((4, 2))
INNER = optax.sgd(0.1, 0.5)
mappings = pytest.mark.parametrize("mapping", ["shard_map", "vmap"])


def diloco(inner=INNER, **options):
    return nag.accelerate(inner, period=PERIOD, axis_name="replica", **options)


def history(optimizer, mapping, overflows, rolls_back=False, params=ONES):
    """Replica 1's gradient overflows at the steps in `overflows`."""

    def step(params, state, target, overflow):
        gradient = params - target + overflow
        updates, new_state = optimizer.update(gradient, state, params)
        stepped = params + updates, new_state
        if rolls_back:  # as flax's and jmp's examples of loss scaling do
            return optax.tree.where(jnp.isfinite(gradient).all(), stepped, (params, state))
        return stepped

    def mapped(function):
        if mapping == "vmap":
            return jax.jit(jax.vmap(function, axis_name="replica"))
        return jax.jit(nag.per_replica(function, make_mesh(AxisType.Auto, replica=4)))

    step, found = mapped(step), []
    state = mapped(optimizer.init)(params)
    for count in range(STEPS):
        overflow = np.array([0, np.inf if count in overflows else 0, 0, 0])
        params, state = step(params, state, TARGETS, overflow)
        found.append(np.asarray(params))
    return np.array(found), state


def expected(overflows):
    params, trace, anchor, velocity, found = np.ones((4, 2)), np.zeros((4, 2)), 1, 0, []
    for count in range(STEPS):
        taken = np.array([[True], [count not in overflows], [True], [True]])
        trace = np.where(taken, 0.5 * trace + params - TARGETS, trace)
        params = params - 0.1 * trace * taken
        if (count + 1) % PERIOD == 0:
            drift = np.mean(anchor - params, axis=0)
            velocity = 0.75 * velocity + drift
            anchor = anchor - 0.5 * (drift + 0.75 * velocity)
            params = np.tile(anchor, (4, 1))
        found.append(params)
    return np.array(found)


@mappings
@pytest.mark.parametrize("is_counted", [False, True])
def test_a_replica_skips_its_inner_step_and_meets_the_others(mapping, is_counted, eps):
    overflows = (0, 4, 8, 9, 10, 11)  # each place in a period, and a whole period
    inner = optax.apply_if_finite(INNER, 9) if is_counted else INNER
    found, state = history(diloco(inner), mapping, overflows)
    assert_allclose(found, expected(overflows), atol=100 * eps)
    if is_counted:
        np.testing.assert_array_equal(state.inner_state.total_notfinite, [0, 6, 0, 0])


def test_skipping_can_be_turned_off():
    assert not np.isfinite(history(diloco(skip_nonfinite=False), "vmap", (1,))[0][-1]).any()


@mappings
@pytest.mark.parametrize("overflows", [(0,), (1,), (2,), (1, 2, 3, 4, 5, 6)])
def test_a_replica_that_was_rolled_back_rejoins(mapping, overflows, eps):
    optimizer = diloco(lockstep=mapping == "shard_map")
    found, state = history(optimizer, mapping, overflows, rolls_back=True)
    assert np.ptp(found[-1], axis=0).max() < 100 * eps
    np.testing.assert_array_equal(state.outer_count, STEPS // PERIOD)
    if 2 not in overflows:  # it missed no meeting, so it only skipped a step
        assert_allclose(found, expected(overflows), atol=100 * eps)


def test_apply_if_finite_outside_rejoins_under_vmap_and_is_refused_under_shard_map(eps):
    outside = optax.apply_if_finite(diloco(), 9)
    assert_allclose(history(outside, "vmap", (1,))[0], expected((1,)), atol=100 * eps)
    assert np.ptp(history(outside, "vmap", (2,))[0][-1], axis=0).max() < 100 * eps
    with pytest.raises(ValueError, match="move it inside"):
        history(outside, "shard_map", ())


@pytest.mark.parametrize("is_manual", [False, True])
def test_all_shards_of_a_replica_skip_together(is_manual):
    mesh, optimizer = make_mesh(AxisType.Auto, replica=4, model=2), diloco(optax.adam(0.1))
    spec = P("replica", "model")

    def step(params, gradient):
        updates, state = optimizer.update(gradient, optimizer.init(params), params)
        return updates, jnp.reshape(state.inner_state[0].count, (1,))

    if is_manual:
        mapped = jax.shard_map(step, mesh=mesh, in_specs=spec, out_specs=(spec, P("replica")))
    else:
        mapped = nag.per_replica(step, mesh)
    gradients = np.ones((4, 2), "f")
    gradients[1, 0] = np.nan
    arrays = jax.device_put((np.ones((4, 2), "f"), gradients), NamedSharding(mesh, spec))
    updates, counts = jax.jit(mapped)(*arrays)
    assert_allclose(updates, np.outer([-0.1, 0, -0.1, -0.1], [1, 1]), rtol=1e-4)
    np.testing.assert_array_equal(np.ravel(counts), [1, 0, 1, 1])


def test_per_replica_names_what_does_not_fit():
    mesh = make_mesh(AxisType.Auto, replica=4)
    with pytest.raises(ValueError, match=r"arguments\[0\]\['w'\] has shape \(8,\).*length 4"):
        nag.per_replica(lambda x: x, mesh)({"w": np.ones(8)})
    with pytest.raises(ValueError, match="none is 'hosts'"):
        nag.per_replica(lambda x: x, mesh, "hosts")


@mappings
def test_replicas_that_start_apart_agree_after_a_period(mapping):
    starts = np.array([[-3.0], [5], [1], [1]]) * np.ones(2)
    found, _ = history(diloco(), mapping, (), params=starts)
    assert_allclose(found[PERIOD - 1], expected(())[PERIOD - 1], atol=1e-5)  # from their mean, 1
    assert np.ptp(found[-1], axis=0).max() < 1e-6


def test_multi_steps_outside_changes_nothing_about_skipping():
    for skips in (True, False):
        found, _ = history(optax.MultiSteps(diloco(skip_nonfinite=skips), 2), "vmap", (1,))
        assert np.isfinite(found[-1]).all() == skips
    skipping = optax.MultiSteps(diloco(), 2, should_skip_update_fn=optax.skip_not_finite)
    with pytest.raises(ValueError, match="Move it inside"):
        history(skipping, "vmap", ())


def test_a_guard_in_one_group_does_not_expose_the_others():
    groups = optax.partition({0: INNER, 1: optax.apply_if_finite(INNER, 9)}, 0)
    assert_allclose(history(diloco(groups), "vmap", (1,))[0], expected((1,)), atol=1e-5)


def test_a_whole_run_in_one_shard_map():
    optimizer = diloco(optax.sgd(lambda count: 0.1, 0.5))

    def train(params, target):
        def step(carry, _):
            updates, state = optimizer.update(carry[0] - target, carry[1], carry[0])
            return (carry[0] + updates, state), None

        return jax.lax.scan(step, (params, optimizer.init(params)), length=STEPS)[0][0]

    mapped = jax.jit(nag.per_replica(train, make_mesh(AxisType.Auto, replica=4)))
    assert_allclose(mapped(np.ones((4, 2)), TARGETS), expected(())[-1], atol=1e-5)
