"""Eight CPU devices, in one process and in two."""

import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from tests import devices
from tests.methods import AVERAGED_ADAMW, METHODS, TRAINING, WRAPPING, each
from tests.support import ROOT

axis_types = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])


@each(METHODS)
@axis_types
def test_sharded_parameters(method, axis_type):
    devices.check_sharded_parameters(method, axis_type)


@each(TRAINING | WRAPPING | {"averaged_adamw": AVERAGED_ADAMW})
@axis_types
def test_a_momentum_step_adds_no_collective(method, axis_type):
    devices.check_no_collective(method, axis_type)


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
