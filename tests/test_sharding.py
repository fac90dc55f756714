"""Parameters sharded over eight CPU devices."""

import re

import chex
import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import nesterov_optax as nag
from tests.methods import METHODS, TRAINING, each
from tests.support import run, stepper

COLLECTIVE = re.compile("all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter")
SPECS = {"w": P("rows", "columns"), "b": P("rows")}


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return jax.make_mesh(
        (4, 2), ("rows", "columns"), (request.param,) * 2, devices=jax.devices("cpu")
    )


def start():
    return {"w": jnp.linspace(-2, 3, 48).reshape(8, 6), "b": jnp.linspace(1, 2, 8)}


def sharded(mesh):
    return jax.device_put(start(), {k: NamedSharding(mesh, spec) for k, spec in SPECS.items()})


def loss(params):
    return sum(jnp.sum(jnp.logaddexp(x, -x) + x**2 / 4) for x in params.values())


def assert_sharded_like(state, params):
    by_shape = {leaf.shape: leaf.sharding for leaf in params.values()}
    for leaf in jax.tree.leaves(state):
        assert leaf.ndim == 0 or leaf.sharding.is_equivalent_to(by_shape[leaf.shape], leaf.ndim)


@each(METHODS)
def test_state_stays_sharded_and_the_result_is_that_of_one_device(method, mesh):
    optimizer = method.build()
    expected = nag.eval_params(*run(optimizer, start(), 7, loss)[-1][::-1])
    params = sharded(mesh)
    with jax.set_mesh(mesh):
        assert_sharded_like(optimizer.init(params), params)
        assert_sharded_like(jax.jit(optimizer.init)(params), params)
        final, state = run(optimizer, params, 7, loss)[-1]
        iterate = nag.eval_params(state, final)
    assert_sharded_like((state, final, iterate), params)
    chex.assert_trees_all_close(jax.device_get(iterate), expected, rtol=1e-4, atol=1e-5)


@each(TRAINING)
def test_a_momentum_step_adds_no_collective(method, mesh):
    optimizer, params = method.build(weight_decay=0.1), sharded(mesh)
    with jax.set_mesh(mesh):
        step = jax.jit(stepper(optimizer, loss)).lower(params, optimizer.init(params))
        assert not COLLECTIVE.search(step.compile().as_text())
        assert COLLECTIVE.search(jax.jit(loss).lower(params).compile().as_text())
