"""The pictures of runs and methods, by the data that they put on their axes."""

import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import nesterov_optax as nag
from nesterov_optax import plot
from tests.plot.support import lines

START = np.array([10.0, 1.0])


def ravine(x):
    return (x[0] ** 2 + 50 * x[1] ** 2) / 2


def race(rate, **methods):
    return {k: nag.trajectory(make(rate), ravine, START, steps=100) for k, make in methods.items()}


@pytest.mark.parametrize("rate", [0.035, 0.07])  # huge but finite values, then NaN
def test_a_diverged_run_is_marked_and_leaves_the_scale_alone(rate):
    runs = race(rate, ball=nag.heavy_ball, nesterov=nag.nesterov)
    both, alone, gaps, only = Figure().subplots(4)
    assert plot.paths(ravine, runs, ax=both) is both
    plot.paths(ravine, {"ball": runs["ball"]}, ax=alone)
    assert both.axis() == alone.axis()
    assert_allclose(lines(both)["ball"], runs["ball"].params)
    assert "nesterov (diverged)" in lines(both).keys() & lines(plot.convergence(runs, ax=gaps))
    assert gaps.get_ylim()[1] < 1e5
    assert np.abs(plot.paths(ravine, {"nesterov": runs["nesterov"]}, ax=only).axis()).max() < 50


def test_divergence_is_told_from_a_penalty_that_raises_the_value():
    def saddle(x):
        return x[0] ** 2 - x[1] ** 2

    left, right = Figure().subplots(2)
    shrinking = nag.fista(0.001, prox=nag.prox.l1(5.0))
    warm = nag.trajectory(shrinking, lambda x: ravine(x - 1), np.ones(2), steps=100)
    assert "warm" in lines(plot.paths(ravine, {"warm": warm}, ax=left))
    falling = nag.trajectory(nag.nesterov(0.1), saddle, START, steps=50)
    assert "down (diverged)" in lines(plot.paths(saddle, {"down": falling}, ax=right))
    assert right.get_ylim()[1] < 100


def test_learning_curves_that_explode_or_turn_negative(ax):
    curves = {"up": np.logspace(0, 30, 100), "down": np.linspace(2, -3, 100)}
    assert "up, training (diverged)" in lines(plot.learning_curves(curves, ax=ax))
    assert -4 < ax.get_ylim()[0] < -2.9 < 2 < ax.get_ylim()[1] < 100


def test_convergence_shows_gaps_under_their_bound(ax):
    runs = race(1 / 50, fista=lambda rate: nag.fista(rate, restart=False))
    drawn = lines(plot.convergence(runs, optimum=-1.0, smoothness=50, distance=101**0.5, ax=ax))
    assert_allclose(drawn["fista"][:, 1], runs["fista"].value + 1, rtol=1e-6)
    assert_allclose(drawn["bound 2LR²/(k + 1)²"], [[1, 10100], [101, 10100 / 101**2]])
    assert ax.get_xscale() == ax.get_yscale() == "log"


def test_one_step_is_the_textbooks_second(ax):
    theta, velocity = {"a": 0.9, "b": 0.0}, {"a": -0.1, "b": 0.0}
    drawn = lines(plot.step(lambda p: p["a"] ** 2 / 2, theta, velocity, learning_rate=0.1, ax=ax))
    labels = ["θ", "look-ahead θ + βv", "Nesterov's new θ", "heavy ball's new θ"]
    assert_allclose([drawn[label][0, 0] for label in labels], [0.9, 0.81, 0.729, 0.72], rtol=1e-6)


def test_stability_limits(ax):
    drawn = lines(plot.stability(50, mark=[(0.035, 0.9)], ax=ax))
    limits = [
        np.interp(0.9, *drawn[f"{name}'s limit"].T) for name in ("SGD", "heavy ball", "Nesterov")
    ]
    assert_allclose(limits, [0.04, 0.076, 0.027143], rtol=1e-4)


def test_points_and_learning_curves():
    left, right = Figure().subplots(2)
    run = nag.trajectory(nag.nesterov(0.1), lambda x: x**2 / 2, 1.0, steps=2)
    assert_allclose(
        lines(plot.points(run, ax=left))["look-ahead"][:, 1], [1, 0.81, 0.5751], rtol=1e-6
    )
    drawn = lines(plot.learning_curves({"a": [3.0, 1.0] * 50}, {"a": {100: 2.5}}, ax=right))
    assert_allclose(drawn["a, training"][:, 1], 2)
    assert_allclose(drawn["a, test"], [[100, 2.5]])


def test_bad_input(ax):
    three = {"run": nag.trajectory(nag.sgd(0.01), ravine, jnp.ones(3), steps=1)}
    with pytest.raises(ValueError, match="exactly two real parameters, got 3"):
        plot.paths(ravine, three, ax=ax)
    with pytest.raises(TypeError, match="must map labels"):
        plot.convergence(three["run"], ax=ax)
    with pytest.raises(ValueError, match="both `smoothness` and `distance`"):
        plot.convergence(three, smoothness=1, ax=ax)
    with pytest.raises(ValueError, match="is above a run's values"):
        plot.convergence(three, optimum=99, ax=ax)


def test_a_method_keeps_its_colour_and_a_ravine_its_shape():
    def fun(x):
        return x[0] ** 2 + 9 * x[1] ** 2

    run = nag.trajectory(nag.sgd(0.01), fun, np.array([10.0, 1.0]), steps=3)

    def colours(ax):
        return {line.get_label().split(",")[0].split("'")[0]: line.get_color() for line in ax.lines}

    paths = plot.paths(fun, dict.fromkeys(["SGD", "mine", "heavy ball", "Nesterov"], run))
    assert paths.get_aspect() == 1
    expected = {label: c for label, c in colours(paths).items() if label[0] != "_"}
    assert len(set(expected.values())) == 4
    del expected["mine"]
    for other in (
        plot.convergence(dict.fromkeys(["Nesterov", "SGD", "heavy ball"], run)),
        plot.learning_curves({label: [2.0, 1.0] for label in ["heavy ball", "Nesterov", "SGD"]}),
        plot.stability(),
    ):
        assert expected.items() <= colours(other).items()
