import os

import hypothesis
import jax
import numpy as np
import pytest

from nesterov_optax._core.tracing import enable_x64

os.environ["KERAS_BACKEND"] = "jax"
jax.config.update("jax_num_cpu_devices", 8)
# Tests compare with float32 answers, which an accelerator's faster products would miss.
jax.config.update("jax_default_matmul_precision", "highest")
# Most tests spend their time compiling. Those of numerical reliability ask for `optimized`.
jax.config.update("jax_disable_most_optimizations", True)
# These passes only speed up long loops, and take a third of the solver's compilation.
LOOP_PASSES = (
    "simplify-while-loops,while-loop-invariant-code-motion,small-while-loop-hoisting,"
    "cpu-parallel-task-assigner"
)
FLAGS = [f"--xla_disable_hlo_passes={LOOP_PASSES}", "--xla_cpu_parallel_codegen_split_count=1"]
if jax.__version_info__ < (0, 11):  # the older emitters take half the time
    FLAGS.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join([*FLAGS, os.environ.get("XLA_FLAGS", "")])

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def x64():
    with enable_x64():
        yield


@pytest.fixture(params=["float32", "float64"])
def eps(request):
    """Runs a test in both precisions."""
    with enable_x64(request.param == "float64"):
        yield float(np.finfo(request.param).eps)


@pytest.fixture
def optimized():
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Thousands of live executables would exhaust a process's memory maps."""
    yield
    jax.clear_caches()
