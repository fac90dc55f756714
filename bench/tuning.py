"""The runs behind the tuning guide: one choice varied at a time, each with its own tuned rate."""

import dataclasses
from typing import Any

import numpy as np

from bench.timing import environment, print_table
from bench.training import COARSE, METRICS, SEEDS, Lab, default, mean_and_spread, parser_for
from nesterov_optax.demo.training import Trainer

NESTEROV = {
    "momentum 0.5": {"momentum": 0.5, "learning_rate": 0.4},
    "momentum 0.9": {},
    "momentum 0.95": {"momentum": 0.95, "learning_rate": 0.05},
    "momentum 0.99": {"momentum": 0.99, "learning_rate": 0.0125},
    "batch 1,024, 300 steps": {"batch_size": 1024, "steps": 300},
    "the same, momentum 0.95": {"batch_size": 1024, "steps": 300, "momentum": 0.95},
    "the same, momentum 0.99": {"batch_size": 1024, "steps": 300, "momentum": 0.99},
    "step schedule": {"schedule": "step"},
    "constant rate": {"schedule": "constant", "learning_rate": 0.025},
    "no weight decay": {"weight_decay": 0.0},
    "weight decay 0.005": {"weight_decay": 5e-3},
}
# The period, the outer rate and the outer momentum.
OUTER = [
    *[(20, 0.5, 0.75), (20, 0.8, 0.5), (20, 0.8, 0.75), (20, 0.25, 0.9), (20, 0.7, 0.9)],
    *[(10, 0.5, 0.75), (10, 0.25, 0.9), (50, 0.5, 0.75), (50, 0.8, 0.5)],
]
OUTER_ON_CNN = [(20, 0.5, 0.75), (20, 0.8, 0.5), (10, 0.5, 0.75)]


def sweep(lab: Lab, model: str, optimizer: str, variants: dict[str, dict[str, Any]]) -> None:
    rows = []
    for label, changes in variants.items():
        best = lab.tuned(
            dataclasses.replace(default(model, optimizer), **changes), METRICS[1], COARSE
        )
        losses = [mean_and_spread(lab.over_seeds(best, metric)) for metric in METRICS]
        rows.append([label, f"{best.learning_rate:.2g}", *losses])
    print_table(f"{optimizer}, {model}", ["variant", "best rate", *METRICS], rows)


def batch_statistics(lab: Lab) -> None:
    """How much it matters where a CNN's batch statistics were gathered."""
    rows = []
    for schedule in ("constant", "cosine"):
        losses = []
        for seed in SEEDS:
            changes = {"schedule": schedule, "seed": seed, "steps": 600}
            trainer = Trainer(
                dataclasses.replace(default("cnn", "nesterov"), **changes), lab.dataset
            )
            list(trainer.run())
            right, state = trainer.variables(), trainer.state
            at_lookahead = trainer.statistics_at(state.params)
            models = [
                {"params": state.params, "batch_stats": state.batch_stats},
                right | {"batch_stats": state.batch_stats},
                right | {"batch_stats": at_lookahead},
                right,
            ]
            losses.append([trainer.score(model, lab.dataset.test).loss for model in models])
        rows.append([schedule, *(mean_and_spread(column, 4) for column in np.transpose(losses))])
    header = ["schedule", "y, running", "θ, running", "θ, measured at y", "θ, measured at θ"]
    print_table("Validation loss, by weights and statistics", header, rows)


def main() -> None:
    arguments = parser_for(__doc__).parse_args()
    print(environment())
    lab = Lab(arguments.data, arguments.log)
    names = ("period", "outer_learning_rate", "outer_momentum")
    for model, rows in {"mlp": OUTER, "cnn": OUTER_ON_CNN}.items():
        variants = {str(row): dict(zip(names, row, strict=True)) for row in rows}
        sweep(lab, model, "accelerated_adamw", variants)
    sweep(lab, "mlp", "nesterov", NESTEROV)
    batch_statistics(lab)


if __name__ == "__main__":
    main()
