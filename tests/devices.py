"""Checks on a mesh of eight CPU devices, which may belong to one process or to two.

As a script, it is one of two processes: `python -m tests.devices RANK PORT`.
"""

import re
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import nesterov_optax as nag
from tests.methods import AVERAGED_SOAP, DISTINCT, TRAINING
from tests.support import run, stepper

COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\S*\("
)
START = {"w": np.linspace(-2, 3, 48, dtype="f").reshape(8, 6), "b": np.linspace(1, 2, 8, dtype="f")}
SPECS = {"w": P("rows", "columns"), "b": P("rows")}
EVERY_PASS = {"xla_disable_hlo_passes": "none"}  # the tests turn some off
PERIOD, RATE, MOMENTUM = 3, 0.7, 0.6


def make_mesh(axis_type, **sizes):
    types, count = (axis_type,) * len(sizes), np.prod(list(sizes.values()))
    return jax.make_mesh(
        tuple(sizes.values()), tuple(sizes), types, devices=jax.devices("cpu")[:count]
    )


def placed(mesh, array, spec):
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), array.__getitem__)


def gathered(mesh, tree):
    whole = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, P()))(tree)
    return jax.tree.map(lambda x: np.asarray(x.addressable_data(0)), whole)


def loss(params):
    return sum(jnp.sum(jnp.logaddexp(x, -x) + x**2 / 4) for x in params.values())


def check_sharded_parameters(method, axis_type):
    """The state stays sharded, and the result is that of one device."""
    optimizer, mesh = method.build(), make_mesh(axis_type, rows=4, columns=2)
    expected = jax.device_get(nag.eval_params(*run(optimizer, START, 7, loss)[-1][::-1]))
    params = {name: placed(mesh, START[name], spec) for name, spec in SPECS.items()}
    with jax.set_mesh(mesh):
        initial = optimizer.init(params), jax.jit(optimizer.init)(params)
        final, state = run(optimizer, params, 7, loss)[-1]
        iterate = jax.jit(nag.eval_params)(state, final)
    by_shape = {leaf.shape: leaf.sharding for leaf in params.values()}
    for leaf in jax.tree.leaves((initial, state, final, iterate)):
        if method is AVERAGED_SOAP and leaf.shape not in by_shape:  # its stacks of blocks
            assert leaf.ndim == 0 or not leaf.sharding.is_fully_replicated
        elif leaf.ndim:
            assert leaf.sharding.is_equivalent_to(by_shape[leaf.shape], leaf.ndim)
    atol = 2e-4 if method is AVERAGED_SOAP else 1e-5  # it scales up rounding where the rank is low
    chex.assert_trees_all_close(gathered(mesh, iterate), expected, rtol=1e-4, atol=atol)


def check_no_collective(method, axis_type):
    optimizer, mesh = method.build(), make_mesh(axis_type, rows=4, columns=2)
    params = {name: placed(mesh, START[name], spec) for name, spec in SPECS.items()}
    with jax.set_mesh(mesh):
        step = jax.jit(stepper(optimizer, loss)).lower(params, optimizer.init(params))
        assert not COLLECTIVE.search(step.compile().as_text())
        assert COLLECTIVE.search(jax.jit(loss).lower(params).compile().as_text())


def check_minimize_on_sharded_data(axis_type):
    """With orthonormal columns, the lasso is a soft threshold."""
    generator, mesh = np.random.default_rng(0), make_mesh(axis_type, rows=8)
    x, y = np.linalg.qr(generator.normal(size=(40, 6)))[0], generator.normal(size=40)
    expected = np.sign(x.T @ y) * np.maximum(np.abs(x.T @ y) - 0.5, 0)
    data = [placed(mesh, array.astype("f"), P("rows")) for array in (x, y)]
    with jax.set_mesh(mesh):
        fun = lambda w, x, y: jnp.sum((x @ w - y) ** 2) / 2  # noqa: E731
        result = nag.minimize(fun, np.zeros(6), *data, prox=nag.prox.l1(0.5))
    np.testing.assert_allclose(gathered(mesh, result.params), expected, atol=1e-5)
    return mesh, fun, data, expected


def check_minimize_under_vmap(axis_type):
    mesh, fun, data, expected = check_minimize_on_sharded_data(axis_type)

    def solve(strength, x, y):
        return nag.minimize(fun, np.zeros(6), x, y, prox=nag.prox.l1(strength)).params

    lanes = jax.vmap(solve, (0, None, None))
    with jax.set_mesh(mesh):
        for found in (call(jnp.array([0.5, 9.0]), *data) for call in (lanes, jax.jit(lanes))):
            np.testing.assert_allclose(gathered(mesh, found), [expected, 0 * expected], atol=1e-5)


def check_minimize_on_sharded_parameters(axis_type):
    mesh = make_mesh(axis_type, rows=4, columns=2)
    target = {name: placed(mesh, START[name], spec) for name, spec in SPECS.items()} | {"c": 3.0}

    def fun(p, target):
        return sum(jnp.sum((p[name] - target[name]) ** 2) for name in p) / 2

    with jax.set_mesh(mesh):
        found = nag.minimize(fun, target, target, prox=nag.prox.l1(0.5)).params
    for name, leaf in START.items():
        assert found[name].sharding.is_equivalent_to(target[name].sharding, leaf.ndim)
        shrunk = leaf - np.clip(leaf, -0.5, 0.5)
        np.testing.assert_allclose(gathered(mesh, found[name]), shrunk, atol=1e-6)


TARGETS = np.arange(16, dtype="f").reshape(8, 2) / 4
DILOCO = nag.accelerate(
    optax.sgd(0.1), period=PERIOD, learning_rate=RATE, momentum=MOMENTUM, axis_name="replica"
)


def replica_step(params, state, target):
    return stepper(DILOCO, lambda x: jnp.sum((x - target) ** 2) / 2)(params, state)


def check_replicas(step, params, state, targets, read=np.asarray):
    """Replicas part within a period and meet at its end, where numpy's DiLoCo says."""
    expected, anchor, velocity = np.ones((8, 2)), 1, 0
    for count in range(1, 2 * PERIOD + 2):
        params, state = step(params, state, targets)
        expected = expected - 0.1 * (expected - TARGETS)
        if count % PERIOD == 0:
            drift = np.mean(anchor - expected, axis=0)
            velocity = MOMENTUM * velocity + drift
            anchor = anchor - RATE * (drift + MOMENTUM * velocity)
            expected = np.tile(anchor, (8, 1))
        np.testing.assert_allclose(read(params), expected, atol=1e-6)
        assert (np.ptp(read(params), axis=0).max() < 1e-6) == (count % PERIOD == 0)


def check_diloco(axis_type):
    mesh = make_mesh(axis_type, replica=8)

    def per_replica(function):
        return jax.jit(nag.per_replica(function, mesh))

    params, targets = (placed(mesh, x, P("replica")) for x in (np.ones((8, 2), "f"), TARGETS))
    step, state = per_replica(replica_step), per_replica(DILOCO.init)(params)
    check_replicas(step, params, state, targets, lambda x: gathered(mesh, x))

    # Each collective is in the body of a loop, not in the code that every step runs.
    program = step.lower(params, state, targets).compile(EVERY_PASS).as_text()
    talking = [part for part in program.split("\n\n") if COLLECTIVE.search(part)]
    assert len(talking) == 2  # for the drift, and for the anchor at the end of the first period
    assert all(f"body={part.split()[0]}" in program for part in talking)
    return step, params, state, targets


def check_only_the_last_step_waits(rank, step, params, state, targets):
    """Process 0 takes a period's inner steps while process 1 waits. A collective would hang."""
    client = jax._src.distributed.global_state.client
    if rank == 1:
        client.blocking_key_value_get("stepped alone", 60_000)
    for _ in range(PERIOD - 1):
        params, state = jax.block_until_ready(step(params, state, targets))
    if rank == 0:
        client.key_value_set("stepped alone", "yes")
    jax.block_until_ready(step(params, state, targets))


def main(rank, port):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    assert (jax.local_device_count(), jax.device_count()) == (4, 8)
    for method in [*DISTINCT.values(), AVERAGED_SOAP]:
        check_sharded_parameters(method, AxisType.Auto)
    for method in (*TRAINING.values(), DISTINCT["accelerate"]):
        check_no_collective(method, AxisType.Auto)
    check_minimize_on_sharded_data(AxisType.Auto)
    check_only_the_last_step_waits(rank, *check_diloco(AxisType.Auto))
    print("passed")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
