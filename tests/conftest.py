import gc
import os
import re

import hypothesis
import jax
import numpy as np
import pytest
from jax._src import compiler

from nesterov_optax._core.tracing import enable_x64
from tests.support import ROOT

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # idle threads spin, on the other worker's core
os.environ["KERAS_BACKEND"] = "jax"
jax.config.update("jax_num_cpu_devices", 8)
# Most tests spend their time compiling. Those of numerical reliability ask for `as_for_users`.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_traceback_in_locations_limit", 0)  # pytest's deep stack slows the lowering
# Modules, workers and later runs share their compiled programs.
jax.config.update("jax_compilation_cache_dir", str(ROOT / ".pytest_cache" / "compiled"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
# These passes only speed up long loops, and take a third of the solver's compilation.
LOOP_PASSES = (
    "simplify-while-loops,while-loop-invariant-code-motion,small-while-loop-hoisting,"
    "cpu-parallel-task-assigner"
)
FLAGS = [f"--xla_disable_hlo_passes={LOOP_PASSES}", "--xla_cpu_parallel_codegen_split_count=1"]
DEFAULTS = {}
if jax.__version_info__ < (0, 11):  # the older emitters take half the time
    FLAGS.append("--xla_cpu_use_fusion_emitters=false")
    DEFAULTS["xla_cpu_use_fusion_emitters"] = True
os.environ["XLA_FLAGS"] = " ".join([*FLAGS, os.environ.get("XLA_FLAGS", "")])

gc.set_threshold(100_000)  # tracing makes many objects, and each collection walks all of them

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")

# What jax 0.7.2 is known to fail, by the start of a test's name.
ON_OLD_JAX = {
    "test_a_step_keeps_one_vector_and_no_temporary[bfloat16": "its XLA keeps a temporary",
    "test_minimize_on_sharded_data[AxisType.Explicit": "`jax.grad` of that product fails there",
}
# `make test-quick` leaves out what starts a process, and most of what compiles the solver.
SLOW = re.compile(
    r"tests/(solve/(?!test_minimize.py::test_(nonneg|bad))|demo/test_(train|checkpoints)"
    r"|prox/test_(against|spectral)|test_(docs|notebooks|sharding)"
    r"|test_contract.py(?!.*[\[-](nesterov|averaged_adamw|auto_fista_prox)\]))|answer_of_minimize"
)


def pytest_collection_modifyitems(items):
    for item in items:
        if not SLOW.search(item.nodeid):
            item.add_marker(pytest.mark.quick)
        for start, reason in ON_OLD_JAX.items():
            if jax.__version_info__ < (0, 10) and item.name.startswith(start):
                item.add_marker(pytest.mark.xfail(reason=reason))


@pytest.fixture
def x64():
    with enable_x64():
        yield


@pytest.fixture(params=["float32", "float64"])
def eps(request):
    """Runs a test in both precisions."""
    with enable_x64(request.param == "float64"):
        yield float(np.finfo(request.param).eps)


@pytest.fixture(autouse=True)
def _full_precision(request):
    """An accelerator's faster products would miss float32 answers. The solver must ask itself."""
    is_solver = request.path.parent.name == "solve"
    with jax.default_matmul_precision(None if is_solver else "highest"):
        yield


@pytest.fixture
def as_for_users(monkeypatch, optimized):
    """Compiles without `FLAGS`, since each of them changes the rounding."""
    options_of = compiler.get_compile_options

    def with_defaults(*args, **kwargs):
        options = options_of(*args, **kwargs)
        options.executable_build_options.debug_options.xla_disable_hlo_passes = ""
        overrides = dict(options.env_option_overrides)
        options.env_option_overrides = list((DEFAULTS | overrides).items())
        return options

    monkeypatch.setattr(compiler, "get_compile_options", with_defaults)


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
