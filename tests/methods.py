"""Every transformation of the package. A method joins the shared suites by being listed here."""

import functools
from typing import NamedTuple

import pytest

import nesterov_optax as nag


class Method(NamedTuple):
    factory: object
    numbers: dict  # the hyperparameters that may be traced
    static: dict = {}  # noqa: RUF012

    def build(self, **numbers):
        return self.factory(**self.static, **self.numbers | numbers)

    @property
    def partial(self):
        return functools.partial(self.factory, **self.static)


MOMENTUM = {"learning_rate": 0.1, "momentum": 0.9}
DISPLACEMENT = {"convention": "displacement"}

TRAINING = {
    "sgd": Method(nag.sgd, {"learning_rate": 0.1}),
    "heavy_ball": Method(nag.heavy_ball, MOMENTUM),
    "heavy_ball_displacement": Method(nag.heavy_ball, MOMENTUM, DISPLACEMENT),
    "nesterov": Method(nag.nesterov, MOMENTUM),
    "nesterov_displacement": Method(nag.nesterov, MOMENTUM, DISPLACEMENT),
}
# One entry for each type of state.
DISTINCT = TRAINING
METHODS = DISTINCT | {
    "nesterov_scheduled": Method(
        nag.nesterov,
        {"learning_rate": 0.1, "weight_decay": 0.01},
        {"momentum": nag.schedules.sutskever(period=2)},
    ),
}


def each(methods):
    return pytest.mark.parametrize("method", methods.values(), ids=methods.keys())
