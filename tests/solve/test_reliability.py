"""Random problems on raw scales, in both precisions, judged by their parameters."""

import numpy as np
import pytest

import nesterov_optax as nag
from tests.problems import PENALTIES, nuclear, raw_problem, smooth_part
from tests.solve.references import allowed

PER_PENALTY = 42


@pytest.mark.parametrize("penalty", PENALTIES, ids=lambda draw: draw.__name__)
def test_every_problem_is_solved(penalty, eps, every_pass):
    dtype, failures = ("float32" if eps > 1e-10 else "float64"), []
    for index in range(PER_PENALTY):
        problem, lengths = raw_problem([PENALTIES.index(penalty), index], penalty)
        start, *data = problem.in_dtype(dtype)
        result = nag.minimize(smooth_part, start, *data, prox=problem.penalty.operator, throw=False)
        # Each entry counts by its effect on the fit, so that a large one cannot hide the others.
        truth = problem.penalty.point * lengths
        error = np.linalg.norm(result.params * lengths - truth) / np.linalg.norm(truth)
        if not (result.converged and error <= allowed(eps) and result.params.dtype == dtype):
            failures.append((index, nag.Status(int(result.status)), int(result.steps), error))
    # A matrix's entries share one scale, which float32 cannot always bear. It must then say so.
    excused = 2 if (penalty, dtype) == (nuclear, "float32") else 0
    assert len(failures) <= excused, failures
    assert all(status == nag.Status.STALLED for _, status, *_ in failures), failures
