"""Pruning the Fashion-MNIST MLP's hidden units with a group penalty: accuracy against sparsity.

A unit is gone when all its incoming weights are exactly 0. The peers get the same number of units:
the largest units of a dense network, and a narrow network. To retrain is to train the units that
are left once more, without the penalty.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import nesterov_optax as nag
from bench.timing import environment, print_table
from bench.training import search
from bench.training.networks import FASHION_MNIST
from bench.training.search import SEEDS
from nesterov_optax.demo import data
from nesterov_optax.demo.models import Classifier

STEPS, BATCH, UNITS, RATE = 4000, 128, 128, 0.05
STRENGTHS = (2e-3, 4e-3, 8e-3, 16e-3)


def logits(params: Any, images: jax.Array) -> jax.Array:
    units, classes = params["Dense_1"]["kernel"].shape
    return Classifier((), (units,), classes).apply({"params": params}, images)


@functools.partial(jax.jit, static_argnums=3)
def trained(params: Any, split: data.Split, batches: jax.Array, prunes: bool, strength: Any) -> Any:
    # Decay on the outgoing weights keeps a unit from escaping the penalty by rescaling.
    units = nag.prox.by_leaf(
        {"Dense_0": {"kernel": nag.prox.group_l2(strength, 0), "bias": None}, "Dense_1": None}
    )
    method = nag.nesterov(
        optax.warmup_cosine_decay_schedule(0, RATE, STEPS // 20, STEPS),
        weight_decay=2e-4,
        mask=lambda params: jax.tree.map(lambda leaf: leaf.ndim > 1, params),
        prox=units if prunes else None,
    )
    optimizer = optax.chain(optax.clip_by_global_norm(5.0), method)

    def step(carry: Any, batch: jax.Array) -> tuple[Any, None]:
        def loss(params: Any) -> jax.Array:
            found, labels = logits(params, split.images[batch]), split.labels[batch]
            return optax.softmax_cross_entropy_with_integer_labels(found, labels).mean()

        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return (optax.apply_updates(params, updates), state), None

    params, state = jax.lax.scan(step, (params, optimizer.init(params)), batches)[0]
    return nag.eval_params(state, params)


def largest(params: Any, count: int) -> Any:
    """The network of the units with the largest product of incoming and outgoing norms."""
    hidden, output = params["Dense_0"], params["Dense_1"]
    sizes = jnp.linalg.norm(hidden["kernel"], axis=0) * jnp.linalg.norm(output["kernel"], axis=1)
    kept = jnp.argsort(-sizes)[:count]
    return {
        "Dense_0": {"kernel": hidden["kernel"][:, kept], "bias": hidden["bias"][kept]},
        "Dense_1": {"kernel": output["kernel"][kept], "bias": output["bias"]},
    }


def outcomes(dataset: data.Dataset, seed: int) -> list[list[float]]:
    """For each strength, the units left and five test accuracies."""
    batches = data.batch_indices(seed, len(dataset.train.labels), BATCH, range(STEPS))
    split = jax.device_put(dataset.train)

    def start(units: int) -> Any:
        model = Classifier((), (units,), dataset.classes)
        return model.init(jax.random.key(seed), dataset.train.images[:1])["params"]

    def plainly(params: Any) -> Any:
        return trained(params, split, batches, False, 0.0)

    def accuracy(params: Any) -> float:
        return 100 * np.mean(logits(params, dataset.test.images).argmax(-1) == dataset.test.labels)

    dense = plainly(start(UNITS))
    rows = [[UNITS, *[accuracy(dense)] * 5]]
    for strength in STRENGTHS:
        pruned = trained(start(UNITS), split, batches, True, strength)
        left = int(pruned["Dense_0"]["kernel"].any(axis=0).sum())
        cut = largest(dense, left)
        models = pruned, plainly(largest(pruned, left)), cut, plainly(cut), plainly(start(left))
        rows.append([left, *map(accuracy, models)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=FASHION_MNIST)
    dataset = data.load(parser.parse_args().data)
    found = np.array([outcomes(dataset, seed) for seed in SEEDS]).transpose(1, 2, 0)
    rows = [
        [strength, *(search.mean_and_spread(samples, 1) for samples in row)]
        for strength, row in zip((0, *STRENGTHS), found, strict=True)
    ]
    header = ["strength", "units", "prox", "retrained", "largest units", "retrained", "narrow"]
    print_table(f"{environment()}: test accuracy, %", header, rows)


if __name__ == "__main__":
    main()
