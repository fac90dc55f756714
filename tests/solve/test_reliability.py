"""Random problems on raw scales, judged by their parameters."""

import numpy as np
import pytest

import nesterov_optax as nag
from tests.problems import PENALTIES, raw_problem, smooth_part
from tests.solve.references import ALLOWED

pytestmark = pytest.mark.usefixtures("x64", "as_for_users")

PER_PENALTY = 42


@pytest.mark.parametrize("penalty", PENALTIES, ids=lambda draw: draw.__name__)
def test_every_problem_is_solved(penalty):
    for index in range(PER_PENALTY):
        problem, lengths = raw_problem([PENALTIES.index(penalty), index], penalty)
        operator = problem.penalty.operator
        found = nag.minimize(smooth_part, problem.start, *problem.data, prox=operator).params
        # Each entry counts by its effect on the fit, so that a large one cannot hide the others.
        truth = problem.penalty.point * lengths
        assert np.linalg.norm(found * lengths - truth) <= ALLOWED * np.linalg.norm(truth), index
