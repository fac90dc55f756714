"""Every transformation of the package. A method joins the shared suites by being listed here."""

from typing import NamedTuple

import optax
import pytest

import nesterov_optax as nag


class Method(NamedTuple):
    factory: object
    numbers: dict  # the hyperparameters that may be traced
    static: dict = {}  # noqa: RUF012

    def build(self, **numbers):
        return self.factory(**self.static, **self.numbers | numbers)


MOMENTUM = {"learning_rate": 0.1, "momentum": 0.9}
DISPLACEMENT = {"convention": "displacement"}

TRAINING = {
    "sgd": Method(nag.sgd, {"learning_rate": 0.1}),
    "heavy_ball": Method(nag.heavy_ball, MOMENTUM),
    "heavy_ball_displacement": Method(nag.heavy_ball, MOMENTUM, DISPLACEMENT),
    "nesterov": Method(nag.nesterov, MOMENTUM),
    "nesterov_displacement": Method(nag.nesterov, MOMENTUM, DISPLACEMENT),
}
PENALIZED = {"prox": nag.prox.elastic_net(0.0, 0.5)}
OUTER = {"learning_rate": 0.5, "momentum": 0.75}
AROUND_SGD = {"inner": optax.sgd(0.1), "period": 2}
CONVEX = {
    "fista": Method(nag.fista, {"learning_rate": 0.1}),
    "pogm": Method(nag.pogm, {"learning_rate": 0.1}),
    "auto_fista": Method(nag.auto_fista, {}),
}
# One entry for each type of state.
WRAPPING = {
    "accelerate": Method(nag.accelerate, OUTER, AROUND_SGD),
    "average": Method(nag.average, {"momentum": 0.5, "decay": 0.8}, {"inner": optax.sgd(0.1)}),
}
DISTINCT = (
    TRAINING | CONVEX | WRAPPING | {"nesterov_prox": Method(nag.nesterov, MOMENTUM, PENALIZED)}
)
AVERAGED_ADAMW = Method(nag.averaged_adamw, {"learning_rate": 0.1, "momentum": 0.8, "b2": 0.99})
AVERAGED_SOAP = Method(
    nag.averaged_soap, {"learning_rate": 0.01, "momentum": 0.65, "weight_decay": 0.25, "tilt": 0.14}
)
METHODS = DISTINCT | {
    "averaged_adamw": AVERAGED_ADAMW,
    "averaged_soap": AVERAGED_SOAP,
    "average_watching": Method(nag.average, {}, {"inner": optax.sgd(0.1)}),
    "sgd_prox": Method(nag.sgd, {"learning_rate": 0.1}, PENALIZED),
    "heavy_ball_prox_decoupled": Method(
        nag.heavy_ball,
        MOMENTUM | {"weight_decay": 0.1},
        PENALIZED | DISPLACEMENT | {"decoupled": True},
    ),
    "fista_prox": Method(nag.fista, {"learning_rate": 0.1, "strong_convexity": 0.5}, PENALIZED),
    "pogm_prox": Method(nag.pogm, {"learning_rate": 0.1}, PENALIZED | {"num_steps": 5}),
    "auto_fista_prox": Method(nag.auto_fista, {}, PENALIZED),
    "accelerate_nesterov": Method(nag.accelerate, OUTER, {"inner": nag.nesterov(0.1), "period": 3}),
    "nesterov_scheduled": Method(
        nag.nesterov,
        {"learning_rate": 0.1, "weight_decay": 0.01},
        {"momentum": nag.schedules.sutskever(period=2)},
    ),
}


def each(methods):
    return pytest.mark.parametrize("method", methods.values(), ids=methods.keys())
