"""The picture of a regularization path."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from nesterov_optax import plot
from nesterov_optax.solve.result import Path
from tests.plot.support import lines


def path_of(strengths, params, failed=()):
    converged = ~np.isin(np.arange(len(strengths)), failed)
    unused = dict.fromkeys(["value", "aux", "residual", "steps", "evaluations", "status"])
    return Path(np.array(strengths), params, converged=converged, **unused)


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_strengths_are_sorted_and_the_largest_lines_named(ax):
    path = path_of([0.1, 10, 1], np.array([[1.0, 0, -3], [0, 0, 0], [0.5, 0, -1]]))
    drawn = lines(plot.path(path, labels=["a", "b", "c"], ax=ax))
    assert legend(ax) == ["c", "a"]
    assert_allclose(drawn["c"], [[0.1, -3], [1, -1], [10, 0]])
    assert ax.get_xscale() == "log"


def test_a_strength_of_zero_is_in_view(ax):
    lines(plot.path(path_of([1, 1e-3, 0], np.array([0.0, 1, 2])), ax=ax))
    left = (ax.transData + ax.transAxes.inverted()).transform([[0, 0], [1e-3, 0], [1, 0]])[:, 0]
    assert 0 < left[0] < left[1] - 0.05 < left[2] - 0.5 < 0.5


def test_a_failed_strength_is_marked_and_not_drawn(ax):
    drawn = lines(plot.path(path_of([3, 2, 1], np.array([1.0, 2, 1e9]), failed=[2]), ax=ax))
    assert_array_equal(drawn["params"][:, 1], [np.nan, 2, 1])
    assert_array_equal(drawn["did not converge"][:, 0], [1])
    assert ax.get_ylim()[1] < 3
    assert ax.get_xlim()[0] <= 1


@pytest.mark.parametrize("failed", [(), (0, 1)])
def test_a_path_with_nothing_to_draw(ax, failed):
    drawn = lines(plot.path(path_of([2, 1], np.zeros((2, 3)), failed), ax=ax))
    assert ("did not converge" in drawn) == bool(failed)
    assert ax.get_xlim()[0] <= 1 < 2 <= ax.get_xlim()[1]


def test_thousands_of_coefficients_make_few_lines(ax):
    params = np.zeros((2, 20_000))
    params[1, 100:400] = np.arange(1, 301)
    drawn = lines(plot.path(path_of([2, 1], params), ax=ax))
    assert legend(ax) == [*(f"params[{399 - k}]" for k in range(6)), "294 more"]
    assert np.nansum(drawn["294 more"][:, 1]) == np.arange(295).sum()


def test_labels_name_the_leaf_that_they_fit(ax):
    path = path_of([1], {"b": np.array([5.0]), "w": np.array([[[1.0, 0], [0, 2], [0, 0]]])})
    plot.path(path, labels=["age", "dose", "sex"], ax=ax)
    assert legend(ax) == ["params['b']", "dose[1]", "age[0]"]
    with pytest.raises(ValueError, match="`labels` has 2 entries, but there are 7"):
        plot.path(path, labels=["age", "dose"], ax=ax)


def test_bad_input(ax):
    with pytest.raises(TypeError, match="draws trajectories"):
        plot.path({}, ax=ax)
    with pytest.raises(ValueError, match="several paths"):
        plot.path(path_of([[1, 2]], np.ones((1, 2))), ax=ax)
