"""504 random problems, each in both precisions, with the default settings."""

import jax
import numpy as np
import pytest

import nesterov_optax as nag
from tests.problems import PENALTIES, random_problem, smooth_part

PER_PENALTY = 42


@pytest.mark.parametrize(("dtype", "gap_left"), [("float32", 1e-4), ("float64", 1e-9)])
@pytest.mark.parametrize("penalty", PENALTIES, ids=lambda draw: draw.__name__)
def test_every_problem_converges(penalty, dtype, gap_left, optimized):
    failures = []
    with jax.enable_x64(dtype == "float64"):
        for index in range(PER_PENALTY):
            problem = random_problem([PENALTIES.index(penalty), index], penalty)
            operator = problem.penalty.operator
            start, *data = problem.in_dtype(dtype)
            result = nag.minimize(smooth_part, start, *data, prox=operator, throw=False)
            feasible_start = start if operator is None else operator.apply(start, 0)
            # The modulus counts a point that gains by leaving the constraint set.
            ratio = np.abs(problem.gap(result.params)) / problem.gap(feasible_start)
            if not (result.converged and ratio <= gap_left and result.params.dtype == dtype):
                failures.append((index, nag.Status(int(result.status)), int(result.steps), ratio))
    assert not failures
