"""What only a process of its own can show: Ctrl-C, and a failure on several devices."""

import signal
import subprocess
import sys

import pytest

from tests.support import ROOT, python

LONG_SOLVE = """
import jax, jax.numpy as jnp, numpy as np, signal, sys
import nesterov_optax as nag

signal.signal(signal.SIGINT, signal.default_int_handler)

def chain(x):
    return jnp.sum(jnp.diff(x, 2) ** 2) + jnp.sum(jnp.diff(x) ** 2) + x[0] ** 2 + (x[-1] - 1) ** 2

def solve(steps):
    return nag.minimize(chain, np.zeros(10**6), max_steps=steps, throw=False, progress=%s)

solve(1)
print("compiled", flush=True)
try:
    solve(10**8)
except KeyboardInterrupt:
    print(nag.minimize(lambda x: (x - 2) ** 2, 0.0).params)
"""


@pytest.mark.parametrize("progress", [False, True])
def test_ctrl_c_stops_a_long_solve(progress):
    """The solve would take hours. Afterwards the device is free for another."""
    command = [sys.executable, "-c", LONG_SOLVE % progress]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "compiled\n"
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(2)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60)[0] == "2.0\n"
        finally:
            process.kill()


SHARDED = """
import jax, jax.numpy as jnp, numpy as np
import nesterov_optax as nag

jax.config.update("jax_num_cpu_devices", 2)
mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
rows = jax.NamedSharding(mesh, jax.P("rows"))
x = jax.device_put(np.random.default_rng(0).normal(size=(40, 6)), rows)

def fit(x):
    w = nag.minimize(lambda w: jnp.sum((x @ w - 1) ** 2), np.zeros(6), max_steps=2).params
    return jnp.sum(x @ w)

try:
    jax.block_until_ready(jax.jit(fit)(x))
except jax.errors.JaxRuntimeError as error:
    print("MAX_STEPS" in str(error))
"""


def test_a_failure_on_sharded_data_raises():
    """If it raised on one device alone, the other would wait until the process aborted."""
    finished = python("-c", SHARDED, timeout=200)
    assert (finished.returncode, finished.stdout) == (0, "True\n"), finished.stderr[-2000:]
