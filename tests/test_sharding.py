"""Eight CPU devices, in one process and in two."""

import shutil
import subprocess
import sys

import chex
import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import nesterov_optax as nag
from tests import devices
from tests.methods import AVERAGED_ADAMW, METHODS, TRAINING, WRAPPING, each
from tests.support import ROOT, run, stepper

axis_types = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])


@each(METHODS)
@axis_types
def test_sharded_parameters(method, axis_type):
    devices.check_sharded_parameters(method, axis_type)


@each(TRAINING | WRAPPING | {"averaged_adamw": AVERAGED_ADAMW})
@axis_types
def test_a_momentum_step_adds_no_collective(method, axis_type):
    devices.check_no_collective(method, axis_type)


@pytest.mark.parametrize("spec", [P("rows"), P(None, "rows"), P()], ids=str)
@axis_types
def test_soap_divides_its_state_and_leaves_the_parameters_sharding(spec, axis_type, x64):
    """The first leaf has a block for each device, and the second's blocks must be divided."""
    generator, mesh = np.random.default_rng(0), devices.make_mesh(axis_type, rows=4)
    start = {"a": generator.normal(size=(16, 16)), "b": generator.normal(size=(8, 4))}
    optimizer = nag.averaged_soap(0.02, block_size=8)
    params = {name: devices.placed(mesh, leaf, spec) for name, leaf in start.items()}
    step = jax.jit(stepper(optimizer, devices.loss))
    for init in (optimizer.init, jax.jit(optimizer.init)):
        final, state = params, init(params)
        for _ in range(8):
            final, state = step(final, state)
        assert all(final[k].sharding.is_equivalent_to(params[k].sharding, 2) for k in params)
        for leaf in jax.tree.leaves(state.inner_state[0].soap_stacks) if spec else []:
            assert 4 * leaf.addressable_data(0).size == leaf.size
        expected = jax.device_get(run(optimizer, start, 8, devices.loss)[-1][0])
        chex.assert_trees_all_close(jax.device_get(final), expected, atol=1e-8)


def test_soap_on_replicas_under_shard_map():
    mesh, optimizer = devices.make_mesh(AxisType.Auto, replica=2), nag.averaged_soap(0.02)

    def trained(params):
        step, state = stepper(optimizer, devices.loss), optimizer.init(params)
        return step(*step(params, state))[0]

    start = {"w": np.random.default_rng(0).normal(size=(2, 4, 6)).astype("f")}
    local = jax.shard_map(trained, mesh=mesh, in_specs=P("replica"), out_specs=P("replica"))
    expected = jax.jit(jax.vmap(trained))(start)
    chex.assert_trees_all_close(jax.device_get(jax.jit(local)(start)), expected, atol=1e-4)


@axis_types
def test_minimize_on_sharded_data(axis_type):
    devices.check_minimize_under_vmap(axis_type)


@axis_types
def test_minimize_on_sharded_parameters(axis_type):
    devices.check_minimize_on_sharded_parameters(axis_type)


@axis_types
def test_diloco_under_shard_map(axis_type):
    devices.check_diloco(axis_type)


def test_diloco_under_vmap():
    params = np.ones((8, 2), np.float32)
    step = jax.jit(jax.vmap(devices.replica_step, axis_name="replica"))
    devices.check_replicas(step, params, jax.vmap(devices.DILOCO.init)(params), devices.TARGETS)


# A network namespace with only `lo` keeps all traffic on this machine. Gloo listens on whatever the
# host name resolves to, so that gets a namespace too. Ending the PID namespace ends both processes.
ISOLATED = ["unshare", "--map-root-user", "--net", "--uts", "--pid", "--kill-child", "sh", "-ec"]
LOOPBACK_ONLY = "ip link set lo up; hostname localhost"


def test_two_processes():
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, LOOPBACK_ONLY]).returncode:
        pytest.skip("needs `unshare`, `ip` and the right to make a network namespace")
    both = '"$0" -m tests.devices 1 29500 & "$0" -m tests.devices 0 29500; wait $!'
    command = [*ISOLATED, f"{LOOPBACK_ONLY}; {both}", sys.executable]
    finished = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=300)
    assert finished.returncode == 0, finished.stderr[-3000:]
    assert finished.stdout.count("passed") == 2
