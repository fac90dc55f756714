"""The cost of `accelerate` and of averaging beside AdamW's, over the steps of one period."""

import argparse
from typing import Any

import jax
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import nesterov_optax as nag
from bench.timing import environment, interleave, print_table, spread
from bench.training.step import LARGE, MIB, RATE, Stepper, nbytes, step_of, tree

PERIOD = 20


def replicated(optimizer: optax.GradientTransformation, gradients: list[jax.Array]) -> Stepper:
    """One replica on each device, with a leading replica axis on everything."""
    mesh, spec = Mesh(jax.devices(), ("replica",)), PartitionSpec("replica")

    stacked = jax.tree.map(lambda x: x[None].repeat(mesh.size, axis=0), gradients)
    stacked = jax.device_put(stacked, NamedSharding(mesh, spec))
    params = optax.tree.ones_like(stacked)
    state = jax.jit(nag.per_replica(optimizer.init, mesh))(params)
    return Stepper(nag.per_replica(step_of(optimizer), mesh), params, state, stacked, PERIOD)


def kept_by_hand(optimizer: optax.GradientTransformation, gradients: list[jax.Array]) -> Stepper:
    """With an exponential moving average of the parameters beside the state."""

    def step(params: Any, carried: Any, gradients: Any) -> Any:
        state, average = carried
        params, state = step_of(optimizer)(params, state, gradients)
        return params, (state, optax.incremental_update(params, average, 1e-3))

    params, average = (optax.tree.ones_like(gradients) for _ in range(2))
    return Stepper(step, params, (optimizer.init(params), average), gradients, PERIOD)


def report(title: str, steppers: dict[str, Stepper], rounds: int) -> None:
    seconds = interleave(steppers, rounds)
    rows = [
        [
            name,
            spread(1e3 * seconds[name] / PERIOD, 1),
            spread(seconds[name] / seconds["adamw"]),
            stepper.temporary_mib,
            f"{nbytes(stepper.carry[1]) / MIB:.0f}",
        ]
        for name, stepper in steppers.items()
    ]
    print_table(title, ["method", "step, ms", "ratio", "temporary, MiB", "state, MiB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", action="store_true", help="with `axis_name`, on two devices")
    parser.add_argument("--shape", type=int, nargs=2, default=LARGE, metavar=("LEAVES", "SIZE"))
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 2 if arguments.replicas else 1)
    gradients, adamw = tree(arguments.shape, 0), optax.adamw(RATE)
    axis_name = "replica" if arguments.replicas else None
    optimizers = {
        "adamw": adamw,
        "accelerate": nag.accelerate(adamw, period=PERIOD, axis_name=axis_name),
    }
    if not axis_name:
        optimizers |= {
            "nadamw": optax.nadamw(RATE),
            "schedule_free_adamw": optax.contrib.schedule_free_adamw(RATE),
            "averaged_adamw": nag.averaged_adamw(RATE),
            "average(adamw)": nag.average(adamw),
        }
    steppers = {
        name: replicated(opt, gradients) if axis_name else Stepper.of(opt, gradients, PERIOD)
        for name, opt in optimizers.items()
    }
    if not axis_name:
        steppers["adamw, with an average kept by hand"] = kept_by_hand(adamw, gradients)
    report(f"{environment()}, {jax.device_count()} device(s)", steppers, arguments.rounds)


if __name__ == "__main__":
    main()
