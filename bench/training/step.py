"""The cost of a step: `update` plus `apply_updates` under `jit`, with both trees donated."""

import argparse
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import nesterov_optax as nag
from bench.timing import environment, interleave, print_table, spread

LARGE, TENTH, MANY = (32, 2**20), (32, 2**20 // 10), (1000, 256)
PEER = "optax nesterov"
RATE, MOMENTUM = 1e-3, 0.9
MIB = 2**20


def tree(shape: tuple[int, int], seed: int) -> list[jax.Array]:
    rows = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return [jnp.array(row) for row in rows]


def nbytes(arrays: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(arrays))


def step_of(optimizer: optax.GradientTransformation) -> Callable[..., Any]:
    def step(params: Any, state: Any, gradients: Any) -> Any:
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    return step


class Stepper:
    """A compiled step, with the parameters and state that it carries from call to call."""

    def __init__(
        self, step: Callable[..., Any], params: Any, state: Any, gradients: Any, repeats: int
    ) -> None:
        self._step, self._gradients, self._repeats = step, gradients, repeats
        self.carry = (params, state)
        self.compiled = self.compile()

    @classmethod
    def of(cls, optimizer: optax.GradientTransformation, gradients: Any, repeats: int) -> "Stepper":
        params = jax.tree.map(jnp.ones_like, gradients)
        return cls(step_of(optimizer), params, optimizer.init(params), gradients, repeats)

    def compile(self) -> Any:
        """Traces and compiles afresh: JAX's caches are keyed on the function."""
        step = jax.jit(lambda *arguments: self._step(*arguments), donate_argnums=(0, 1))
        return step.lower(*self.carry, self._gradients).compile()

    @property
    def temporary_mib(self) -> str:
        return f"{self.compiled.memory_analysis().temp_size_in_bytes / MIB:.0f}"

    def __call__(self) -> Any:
        for _ in range(self._repeats):
            self.carry = self.compiled(*self.carry, self._gradients)
        return self.carry


def optimizers() -> dict[str, optax.GradientTransformation]:
    return {
        "optax sgd": optax.sgd(RATE),
        PEER: optax.sgd(RATE, MOMENTUM, nesterov=True),
        "nesterov": nag.nesterov(RATE, MOMENTUM),
        "nesterov, displacement": nag.nesterov(RATE, MOMENTUM, convention="displacement"),
        "heavy_ball": nag.heavy_ball(RATE, MOMENTUM),
        "optax nesterov, bfloat16": optax.sgd(RATE, MOMENTUM, True, jnp.bfloat16),
        "nesterov, bfloat16": nag.nesterov(RATE, MOMENTUM, accumulator_dtype=jnp.bfloat16),
        "optax adam": optax.adam(RATE),
    }


def torch_jobs(gradients: list[jax.Array], repeats: int) -> dict[str, Callable[[], None]]:
    """PyTorch's default and fused steps, where it can run on the device that JAX uses."""
    if importlib.util.find_spec("torch") is None:
        return {}
    import torch

    device = {"cpu": "cpu", "gpu": "cuda"}.get(jax.default_backend())
    if device is None or (device == "cuda" and not torch.cuda.is_available()):
        return {}

    def job(**options: bool) -> Callable[[], None]:
        params = [torch.ones(leaf.shape, device=device) for leaf in gradients]
        for param, gradient in zip(params, gradients, strict=True):
            param.grad = torch.tensor(np.asarray(gradient), device=device)
        optimizer = torch.optim.SGD(params, RATE, MOMENTUM, nesterov=True, **options)

        def steps() -> None:
            for _ in range(repeats):
                optimizer.step()
            if device == "cuda":
                torch.cuda.synchronize()

        return steps

    return {"torch nesterov": job(), "torch nesterov, fused": job(fused=True)}


def compare(shape: tuple[int, int], repeats: int, rounds: int) -> None:
    gradients = tree(shape, 0)
    steppers = {name: Stepper.of(opt, gradients, repeats) for name, opt in optimizers().items()}
    seconds = interleave(steppers | torch_jobs(gradients, repeats), rounds)

    def row(name: str) -> list[str]:
        cells = [
            name,
            spread(1e3 * seconds[name] / repeats, 1),
            spread(seconds[name] / seconds[PEER]),
        ]
        if name not in steppers:
            return [*cells, "", ""]
        return [
            *cells,
            steppers[name].temporary_mib,
            f"{nbytes(steppers[name].carry[1]) / MIB:.1f}",
        ]

    header = ["method", "step, ms", "ratio", "temporary, MiB", "state, MiB"]
    print_table(f"{shape[0]:,} leaves of {shape[1]:,} floats", header, map(row, seconds))
    narrow = seconds["optax nesterov, bfloat16"] / seconds["nesterov, bfloat16"]
    print(f"\nbfloat16 accumulator, optax's time over ours: {spread(narrow)}")
    names = (PEER, "nesterov", "nesterov, displacement")
    compiling = interleave({name: steppers[name].compile for name in names}, max(rounds // 8, 1))
    rows = [[n, spread(compiling[n]), spread(compiling[n] / compiling[PEER])] for n in names]
    print_table("Tracing and compiling", ["method", "seconds", "ratio"], rows)


def growth(rounds: int) -> None:
    trees = {"large": tree(LARGE, 0), "tenth": tree(TENTH, 0)}
    rows = []
    for name in ("optax sgd", PEER, "nesterov"):
        jobs = {size: Stepper.of(optimizers()[name], g, 1) for size, g in trees.items()}
        seconds = interleave(jobs, rounds)
        rows.append([name, spread(seconds["large"] / seconds["tenth"], 1)])
    print_table("Ten times the parameters", ["method", "time ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=80)
    rounds = parser.parse_args().rounds
    print(environment())
    compare(LARGE, repeats=3, rounds=rounds)
    growth(rounds)
    compare(MANY, repeats=3, rounds=rounds)


if __name__ == "__main__":
    main()
