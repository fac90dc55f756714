"""The training loop, and evaluation at the iterate θ."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray

import nesterov_optax as nag
from nesterov_optax._trees import Tree
from nesterov_optax.demo import data, models
from nesterov_optax.demo.errors import DivergedError
from nesterov_optax.demo.settings import Settings, make_optimizer

_STEPS_PER_CALL = 50
_EVALUATION_BATCH = 500


class TrainState(NamedTuple):
    params: Tree
    opt_state: Any


class Score(NamedTuple):
    loss: float
    accuracy: float


class Trainer:
    """One run. `state` is where it stands, and `losses` has an entry for each step taken."""

    def __init__(self, settings: Settings, dataset: data.Dataset) -> None:
        self.settings = settings
        self._model = models.MLP(settings.hidden, dataset.classes)
        self._optimizer = make_optimizer(settings)
        self._train = jax.device_put(dataset.train)
        self._apply = jax.jit(self._model.apply)
        params = self._model.init(jax.random.key(settings.seed), dataset.train.images[:1])["params"]
        self.state = TrainState(params, self._optimizer.init(params))
        self.losses: list[float] = []

    def run(self) -> Iterator[int]:
        """Trains to the end, and yields the number of steps taken so far as it goes."""
        settings = self.settings
        take_steps = jax.jit(self._take_steps, donate_argnums=0)
        for start in range(len(self.losses), settings.steps, _STEPS_PER_CALL):
            steps = range(start, min(start + _STEPS_PER_CALL, settings.steps))
            batches = data.batch_indices(
                settings.seed, len(self._train.labels), settings.batch_size, steps
            )
            self.state, losses = take_steps(self.state, self._train, batches)
            self._check_finite(np.asarray(losses), start)
            self.losses += losses.tolist()
            yield steps.stop

    def _take_steps(
        self, state: TrainState, split: data.Split, batches: jax.Array
    ) -> tuple[TrainState, jax.Array]:
        return jax.lax.scan(functools.partial(self._step, split), state, batches)

    def _step(
        self, split: data.Split, state: TrainState, batch: jax.Array
    ) -> tuple[TrainState, jax.Array]:
        def batch_loss(params: Tree) -> jax.Array:
            logits = self._model.apply({"params": params}, split.images[batch])
            return _losses(logits, split.labels[batch]).mean()

        loss, gradients = jax.value_and_grad(batch_loss)(state.params)
        updates, opt_state = self._optimizer.update(gradients, state.opt_state, state.params)
        return TrainState(optax.apply_updates(state.params, updates), opt_state), loss

    def variables(self) -> dict[str, Tree]:
        """The trained model at θ."""
        # Adam's state holds none of ours, and its parameters are already the answer.
        params = nag.eval_params(self.state.opt_state, self.state.params, check=False)
        return {"params": params}

    def score(self, variables: dict[str, Tree], split: data.Split) -> Score:
        """The mean loss and the accuracy of a model on `split`."""
        logits = jnp.concatenate(
            [
                self._apply(variables, split.images[start : start + _EVALUATION_BATCH])
                for start in range(0, len(split.labels), _EVALUATION_BATCH)
            ]
        )
        loss = np.asarray(_losses(logits, split.labels).mean())
        self._check_finite(loss, len(self.losses))
        return Score(float(loss), float(np.mean(np.asarray(logits).argmax(-1) == split.labels)))

    def _check_finite(self, losses: NDArray[np.float32], first_step: int) -> None:
        if not np.isfinite(losses).all():
            step = first_step + np.argmin(np.isfinite(losses))
            raise DivergedError(
                f"the loss stopped being finite at step {step}. Try a lower --learning-rate than"
                f" {self.settings.learning_rate:g}, such as a tenth of it."
            )


def _losses(logits: Any, labels: Any) -> jax.Array:
    return jnp.asarray(optax.softmax_cross_entropy_with_integer_labels(logits, labels))
