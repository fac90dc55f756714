"""`upgrade` and `eval_params` on checkpoints that have lost their types, and on old averages.

`tests/stored/wrapped_averages` is what this file saved when it was run as a script with 0.2.0.
"""

import functools
import pickle

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import nesterov_optax as nag
from tests.devices import make_mesh
from tests.support import half_square, import_nnx, run, stepper
from tests.test_stored_states import FURTHER, SAVED_AT, STORED, as_stored, loss, record, save, start

OURS, WATCHING = nag.averaged_adamw(0.1), nag.average(optax.adamw(0.1))
WRAPPED = {
    "watching": WATCHING,
    "scheduled": nag.average(optax.sgd(0.1), momentum=nag.schedules.sutskever(period=2)),
    "chain": optax.chain(optax.clip(1.0), optax.add_noise(0.1, 0.5, key=0), OURS),
    "named_chain": optax.named_chain(("z", optax.clip(1.0)), ("a", OURS)),
    "injected": optax.inject_hyperparams(nag.average)(optax.sgd(0.1)),
    "multi_steps": optax.MultiSteps(OURS, 2),
    "unstarted": optax.MultiSteps(OURS, SAVED_AT + 1),
    "apply_if_finite": optax.apply_if_finite(WATCHING, 3),
    "masked": optax.masked(OURS, {"w": True, "b": False}),
    "partition": optax.partition({0: OURS, 1: nag.nesterov(0.1)}, {"w": 0, "b": 1}),
    "accelerate": nag.accelerate(WATCHING, period=3),
    "nested": nag.average(nag.accelerate(WATCHING, period=2), decay=0.5),
}


def nnx_run(seed=0):
    nnx = import_nnx()
    model = nnx.Sequential(
        nnx.Linear(2, 2, rngs=nnx.Rngs(seed)), nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    )
    optimizer = nnx.Optimizer(model, optax.chain(optax.clip(9.0), OURS), wrt=nnx.Param)

    def train(steps):
        for _ in range(steps):
            optimizer.update(model, nnx.state(model, nnx.Param))
        return jax.tree.leaves(nag.eval_params(optimizer.opt_state, nnx.state(model)))

    return nnx, model, optimizer, train


def nnx_record():
    nnx, model, optimizer, train = nnx_run()
    now = train(SAVED_AT)
    saved = jax.tree.map(np.array, {"model": nnx.state(model), "optimizer": nnx.state(optimizer)})
    return saved | {"now": now, "later": train(FURTHER)}


def assert_close(found, expected):
    chex.assert_trees_all_close(found, expected, rtol=1e-5, atol=2e-6)


@pytest.fixture(scope="module")
def stored():
    return as_stored("wrapped_averages")


@pytest.mark.parametrize("name", WRAPPED)
def test_an_old_average_goes_on_as_its_unbroken_run_did(stored, name):
    params, saved, iterates = map(stored[name].get, ("params", "state", "iterates"))
    optimizer = WRAPPED[name]
    assert_close(nag.eval_params(saved, params, check=name != "named_chain"), iterates["now"])
    state = nag.upgrade(saved, optimizer, params)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, optimizer.init(params))
    assert_close(nag.eval_params(state, params), iterates["now"])
    step = jax.jit(stepper(optimizer, loss))
    for _ in range(FURTHER):
        params, state = step(params, state)
    assert_close(nag.eval_params(state, params), iterates["later"])


@pytest.mark.parametrize("given", ["whole", "opt_state", "tx"])
def test_an_old_nnx_optimizer_goes_on_as_its_unbroken_run_did(stored, given):
    (nnx, model, optimizer, train), saved = nnx_run(seed=1), stored["nnx"]
    variables = nnx.state(model)
    leaves = jax.tree.leaves(saved["model"])
    nnx.update(model, jax.tree.unflatten(jax.tree.structure(variables), leaves))
    if given == "whole":
        nnx.update(optimizer, nag.upgrade(saved["optimizer"], optimizer, model))
        assert optimizer.step[...] == SAVED_AT
    else:
        either = optimizer.tx if given == "tx" else optimizer
        state = nag.upgrade(saved["optimizer"]["opt_state"], either, model)
        nnx.update(optimizer.opt_state, nnx.state(state))
    exported = nag.eval_params(saved["optimizer"]["opt_state"], saved["model"])
    assert_close(jax.tree.leaves(exported), saved["now"])
    assert_close(train(FURTHER), saved["later"])


def test_an_old_state_is_not_misread_as_a_new_one(tmp_path):
    optimizer, saved = nag.average(optax.sgd(0.1)), as_stored("average")
    fields = "average_count", "average_velocity", "average_decay", "average_momentum"
    # A pickle names its class, and holds its fields by position.
    kind = pickle.loads(b"cnesterov_optax.training.averaging\nAverageState\n.")
    old = kind(*map(saved["state"].get, fields), optax.sgd(0.1).init(start()))
    with pytest.raises(ValueError, match="`upgrade`"):
        optimizer.update(start(), old, start())
    with pytest.raises(ValueError, match="do not match"):
        ocp.StandardCheckpointer().restore(
            STORED / "average", saved | {"state": optimizer.init(start())}
        )
    with pytest.raises(ValueError, match="do not match"):
        serialization.from_bytes(optimizer.init(start()), serialization.to_bytes(old))
    eqx.tree_serialise_leaves(tmp_path / "old.eqx", old)
    with pytest.raises(RuntimeError):
        eqx.tree_deserialise_leaves(tmp_path / "old.eqx", optimizer.init(start()))
    partly = ocp.args.PyTreeRestore({"state": optimizer.init(start())}, partial_restore=True)
    with pytest.raises(ValueError, match="restored in part"):
        nag.eval_params(
            ocp.PyTreeCheckpointer().restore(STORED / "average", partly)["state"], start()
        )
    for either in (old, functools.partial(eqx.tree_deserialise_leaves, tmp_path / "old.eqx")):
        state = nag.upgrade(either, optimizer, saved["params"])
        assert_close(nag.eval_params(state, saved["params"]), saved["iterates"]["now"])


def test_an_old_average_that_did_not_know_its_point_starts_it_again():
    saved, ours = as_stored("average"), nag.average(optax.sgd(0.1), momentum=0.5)
    optimizer, params = optax.chain(ours, optax.scale(0.01)), saved["params"]
    with pytest.warns(UserWarning, match="starts again.*after ours in a chain"):
        state = nag.upgrade([saved["state"], None], optimizer, params)
    assert_close(nag.eval_params(state, params), params)
    assert_close(state[0].average_lag.average_velocity, saved["state"]["average_velocity"])
    state = nag.upgrade([saved["state"], None], optimizer, params, check=False)
    assert_close(nag.eval_params(state, params), saved["iterates"]["now"])


def test_an_abstract_nnx_optimizer_is_filled():
    nnx, model, optimizer, train = nnx_run()
    train(2)
    abstract = nnx.eval_shape(lambda: nnx_run()[2])
    nnx.update(abstract, nag.upgrade(nnx.to_pure_dict(nnx.state(optimizer)), abstract, model))
    assert_close(*(jax.tree.leaves(nnx.state(x)) for x in (abstract, optimizer)))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_replicas_go_on_from_a_state_without_its_types(axis_type):
    mesh = make_mesh(axis_type, replica=2)
    optimizer = nag.accelerate(OURS, period=2, axis_name="replica")
    params = jax.device_put(start()["w"], NamedSharding(mesh, P("replica")))
    step = jax.jit(nag.per_replica(stepper(optimizer), mesh))
    params, state = step(params, jax.jit(nag.per_replica(optimizer.init, mesh))(params))
    saved = jax.device_get(serialization.to_state_dict(state))
    resumed = step(params, nag.upgrade(saved, optimizer, params))
    assert_close(*jax.device_get((resumed, step(params, state))))


def restored_by_orbax(state, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "saved")


UNTYPED = {
    "orbax": restored_by_orbax,
    "msgpack": lambda state, _: serialization.msgpack_restore(serialization.to_bytes(state)),
    "nnx": lambda state, _: import_nnx().state(state),
}


@pytest.mark.parametrize("untyped", UNTYPED.values(), ids=UNTYPED.keys())
def test_a_state_without_its_types_gives_the_iterate_and_its_types_back(untyped, tmp_path):
    methods = {
        "w": optax.chain(nag.nesterov(0.1), optax.contrib.reduce_on_plateau(patience=1)),
        "b": optax.inject_hyperparams(nag.averaged_adamw)(0.1),
        "c": optax.apply_if_finite(nag.fista(0.1, prox=nag.prox.l1(0.1)), 1),
        "d": nag.accelerate(nag.heavy_ball(0.1), period=2),
        "e": nag.nesterov(0.1, prox=nag.prox.l1(0.1)),
    }
    groups = optax.partition(methods, {name: name for name in methods})
    accumulating = optax.GradientTransformationExtraArgs(
        *optax.MultiSteps(groups, 2).gradient_transformation()
    )
    optimizer = optax.chain(optax.clip(9.0), accumulating)
    params = start() | dict.fromkeys("cde", jnp.ones(3))
    params, state = run(optimizer, params, 7, value=jnp.ones(()))[-1]
    saved = untyped(state, tmp_path)
    for accessor in (nag.eval_params, nag.lookahead_params):
        for check in (True, False):
            assert_close(accessor(saved, params, check=check), accessor(state, params))
    chex.assert_trees_all_equal(nag.upgrade(saved, optimizer, params), state)


@pytest.mark.parametrize("untyped", [UNTYPED["orbax"], UNTYPED["msgpack"]])
def test_what_follows_a_method_is_still_refused_without_types(untyped, tmp_path):
    params, state = run(optax.chain(nag.nesterov(0.1), optax.scale(0.5)), start(), 2)[-1]
    with pytest.raises(ValueError, match="after ours in a chain"):
        nag.eval_params(untyped(state, tmp_path), params)


def test_it_keeps_the_shardings_of_init_and_the_axes_of_replicas():
    sharding = NamedSharding(make_mesh(AxisType.Auto, rows=2), P("rows"))
    params = jax.device_put(start(), sharding)
    saved = jax.device_get(serialization.to_state_dict(run(OURS, start(), 2)[-1][1]))
    state = nag.upgrade(saved, OURS, params)
    assert state.average_point["w"].sharding.is_equivalent_to(sharding, 2)
    assert half_square(jax.jit(stepper(OURS))(params, state)[0]) < half_square(params)
    params, state = jax.vmap(lambda x: run(OURS, x, 2)[-1])(start()["w"])
    chex.assert_trees_all_equal(
        nag.upgrade(serialization.to_state_dict(state), OURS, params), state
    )


@pytest.mark.parametrize(
    ("optimizer", "params", "message"),
    [
        (WATCHING, start(), "saved/inner_state/second_moment has no place"),
        (nag.nesterov(0.1), start(), "saved/average_weight has no place"),
        (optax.chain(OURS), start(), "has no place"),
        (OURS, start() | {"c": 1.0}, "saved/average_point/c is missing"),
        (OURS, start() | {"w": jnp.ones(2)}, r"has shape \(2, 2\), not \(2,\)"),
    ],
)
def test_a_state_of_another_run_is_refused(optimizer, params, message):
    with pytest.raises(ValueError, match=message):
        nag.upgrade(serialization.to_state_dict(OURS.init(start())), optimizer, params)


if __name__ == "__main__":
    save(
        "wrapped_averages", {name: record(x) for name, x in WRAPPED.items()} | {"nnx": nnx_record()}
    )
