"""The convergence of solves, from their histories."""

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_array_equal

import nesterov_optax as nag
from nesterov_optax import plot
from nesterov_optax.solve.result import History, Result, Status
from tests.plot.support import lines


def result_of(steps, values, residuals, status=Status.CONVERGED):
    history = History(*map(np.array, (steps, steps, values, residuals)))
    unused = dict.fromkeys(["params", "value", "aux", "residual", "steps", "evaluations"])
    return Result(status=status, converged=status == Status.CONVERGED, history=history, **unused)


PADDED = result_of([0, 4, 9, -1], [5.0, -1, -2, nan], [inf, 0.5, 1e-6, nan])


def test_one_result_shows_its_gap_and_residual(ax):
    drawn = lines(plot.convergence(PADDED, ax=ax))
    assert_array_equal(drawn["minimize"], [[1, 7], [5, 1], [10, nan]])
    assert_array_equal(drawn["minimize, residual"], [[1, nan], [5, 0.5], [10, 1e-6]])
    assert ax.get_yscale() == "log"


def test_results_share_the_least_value_and_trajectories_keep_zero(ax):
    runs = {
        "short": result_of([0, 2], [5.0, 1], [inf, inf], Status.MAX_STEPS),
        "long": PADDED,
        "bad": result_of([0], [inf], [inf], Status.NONFINITE),
        "sgd": nag.trajectory(nag.sgd(0.5), lambda x: x**2 / 2, 2.0, steps=1),
    }
    drawn = lines(plot.convergence(runs, ax=ax))
    assert_array_equal(drawn["short (MAX_STEPS)"][:, 1], [7, 3])
    assert_array_equal(drawn["sgd"][:, 1], [2, 0.5])
    assert "bad (NONFINITE)" in drawn


def test_a_given_optimum_and_bound(ax):
    drawn = lines(plot.convergence(PADDED, optimum=-3, smoothness=50, distance=1, ax=ax))
    assert_array_equal(drawn["minimize"][:, 1], [8, 2, 1])
    assert_array_equal(drawn["bound 2LR²/(k + 1)²"], [[1, 100], [10, 1]])


def test_bad_input(ax):
    with pytest.raises(ValueError, match="Pass `history=True`"):
        plot.convergence(PADDED._replace(history=None), ax=ax)
    with pytest.raises(ValueError, match="several solves"):
        plot.convergence(result_of([[0]], [[1.0]], [[1.0]]), ax=ax)
    with pytest.raises(ValueError, match="is above a run's values"):
        plot.convergence(PADDED, optimum=0, ax=ax)
