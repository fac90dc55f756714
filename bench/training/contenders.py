"""The optimizers of the race, each with the choices that it may tune."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import nesterov_optax as nag
from bench.training.networks import Network, Text
from bench.training.search import Choice, doublings

B2, LONG = 0.99, 2000
MOMENTA = (0.0, 0.3, 0.5, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 0.98)
LADDERS = {
    "rate": doublings(0.5),
    "momentum": MOMENTA,
    "weight_decay": (
        0.0,
        1e-4,
        2e-4,
        5e-4,
        1e-3,
        2e-3,
        5e-3,
        0.01,
        0.025,
        0.05,
        0.1,
        0.2,
        0.4,
        0.8,
        1.6,
    ),
    "warmup": (1, 5, 10, 20, 50, 100, 150, 200, 300, 500, 800),
    "b2": (0.9, 0.95, 0.99, 0.999, 0.9999),
    # The last share of the run, over which the rate falls linearly to 0. Beyond 1, it's a cosine.
    "cooldown": (0.1, 0.2, 0.35, 0.5, 0.7, 1.0, 2.0),
    "window": (0.025, 0.05, 0.1, 0.15, 0.2, 0.25, 0.33, 0.5),
    # These two multiply the rate: of the embeddings, and of all that Muon leaves to Adam.
    "embeddings": (0.5, 1, 2, 4, 8, 12, 16, 32, 64),
    "adam": (0.03, 0.06, 0.125, 0.25, 0.5, 1, 2, 4),
    "tilt": (0.0, 0.07, 0.14, 0.21, 0.28, 0.4),
    "annealing": (0.0, 0.15, 0.3, 0.4, 0.5, 0.65, 0.8),
}


class Setting(NamedTuple):
    """What a contender is built from. The numbers are traced, so that all runs share a program."""

    network: Network
    choice: Choice
    steps: Any

    def rate(self, count: jax.Array) -> jax.Array:
        warmup, cooldown = self.choice["warmup"], self.choice.get("cooldown")
        rate = self.choice["rate"] * jnp.minimum((count + 1) / warmup, 1)
        if cooldown is None:
            return rate
        left = jnp.clip((self.steps - count) / jnp.maximum(self.steps - warmup, 1), 0, 1)
        cosine = jnp.sin(left * jnp.pi / 2) ** 2
        return rate * jnp.where(cooldown > 1, cosine, jnp.minimum(left / cooldown, 1))

    def by_kind(self, **values: Any) -> Callable[[Any], Any]:
        """A function from the parameters to the value for each leaf's kind."""

        def value(path: Any, leaf: jax.Array) -> Any:
            kinds = {"tokens": "embedding", "positions": "embedding", self.network.head: "head"}
            return values[kinds.get(path[0].key, "hidden") if leaf.ndim > 1 else "vector"]

        return functools.partial(jax.tree.map_with_path, value)

    def decayed(self) -> dict[str, Any]:
        mask = self.by_kind(hidden=True, head=True, embedding=False, vector=False)
        return {"weight_decay": self.choice["weight_decay"], "mask": mask}

    def with_own_rates(self, optimizer: Any) -> Any:
        adam, embeddings = self.choice.get("adam", 1), self.choice.get("embeddings", 1)
        factors = self.by_kind(hidden=1, head=adam, embedding=adam * embeddings, vector=adam)
        scale = optax.stateless(lambda u, _: jax.tree.map(jnp.multiply, u, factors(u)))
        return optax.chain(optimizer, scale)


def adamw(of: Setting, nesterov: bool = False) -> Any:
    b1, b2 = of.choice["momentum"], of.choice.get("b2", B2)
    return of.with_own_rates(optax.adamw(of.rate, b1, b2, nesterov=nesterov, **of.decayed()))


def schedule_free(of: Setting) -> Any:
    base = adamw(of._replace(choice=of.choice | {"momentum": 0.0}))
    return optax.contrib.schedule_free(base, of.rate, of.choice["momentum"])


def muon(of: Setting) -> Any:
    """As its authors advise, the embeddings and the head are left to Adam."""
    is_hidden = of.by_kind(hidden=True, head=False, embedding=False, vector=False)

    def layout(leaf: jax.Array, hidden: bool) -> Any:
        *inputs, output = range(leaf.ndim)
        return optax.contrib.MuonDimensionNumbers(tuple(inputs), output) if hidden else None

    optimizer = optax.contrib.muon(
        of.rate,
        beta=of.choice["momentum"],
        weight_decay=of.choice["weight_decay"],
        adam_b2=B2,
        muon_weight_dimension_numbers=lambda params: jax.tree.map(
            layout, params, is_hidden(params)
        ),
    )
    return of.with_own_rates(optimizer)


def averaged_adamw(of: Setting) -> Any:
    momentum, decay = of.choice["momentum"], nag.schedules.window(of.choice["window"])
    optimizer = nag.averaged_adamw(of.rate, momentum=momentum, decay=decay, **of.decayed())
    return of.with_own_rates(optimizer)


def averaged_soap(of: Setting) -> Any:
    options = dict(of.choice)
    if "window" in options:
        options["decay"] = nag.schedules.window(options.pop("window"))
        options["warmup_steps"] = options.pop("warmup")
    return nag.averaged_soap(options.pop("rate"), **options)


def with_momentum(method: Callable[..., Any]) -> Callable[[Setting], Any]:
    return lambda of: method(of.rate, of.choice["momentum"], **of.decayed())


class Contender(NamedTuple):
    build: Callable[[Setting], optax.GradientTransformation]
    start: Choice
    share: float = 1.0  # of a network's steps: it is tuned near where it reaches AdamW's loss
    saved: Callable[[Any, Any], Any] = functools.partial(nag.eval_params, check=False)


def contenders(network: Network) -> dict[str, Contender]:
    """Each starts its tuning from a choice that is known to be good."""
    is_text = isinstance(network, Text)
    adam = {
        "rate": 0.00707,
        "momentum": 0.75,
        "weight_decay": 0.1,
        "warmup": 100 if is_text else 50,
    }
    adam |= {"embeddings": 12} if is_text else {}
    cooled = adam | {"cooldown": 0.7}
    orthogonal = {"rate": 0.0283 if is_text else 0.02, "momentum": 0.85, "weight_decay": 0.05}
    orthogonal |= {"warmup": 20, "cooldown": 0.7, "adam": 0.25} | (
        {"embeddings": 8} if is_text else {}
    )
    soap = {"rate": 0.01, "momentum": 0.65, "weight_decay": 0.2, "warmup": 20, "window": 0.25}
    everywhere = {
        "averaged_soap": Contender(averaged_soap, {"rate": 0.01}, 0.5),
        "averaged_soap, all tuned": Contender(
            averaged_soap, soap | {"tilt": 0.14, "annealing": 0.4}, 0.5
        ),
        "Muon": Contender(muon, orthogonal, 0.6),
        "averaged_adamw": Contender(averaged_adamw, adam | {"rate": 0.005, "window": 0.15}),
        "NAdamW": Contender(
            functools.partial(adamw, nesterov=True), cooled | {"momentum": 0.85, "b2": B2}
        ),
        "AdamW": Contender(adamw, cooled | {"b2": B2}),
    }
    if network.steps > LONG:  # only the leaders are tuned again for a long run
        return {name: everywhere[name] for name in ("averaged_soap", "Muon", "AdamW")}
    if is_text:
        start, saved = adam | {"momentum": 0.85, "b2": B2}, optax.contrib.schedule_free_eval_params
        return everywhere | {"schedule-free AdamW": Contender(schedule_free, start, saved=saved)}
    plain = cooled | {"rate": 0.113, "momentum": 0.9, "weight_decay": 5e-4}
    return everywhere | {
        "accelerate(adamw)": Contender(lambda of: nag.accelerate(adamw(of)), cooled),
        "nesterov": Contender(with_momentum(nag.nesterov), plain),
        "heavy_ball": Contender(with_momentum(nag.heavy_ball), plain),
    }
