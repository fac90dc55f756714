"""The training loop, data-parallel over all devices, and evaluation at the iterate θ."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

import nesterov_optax as nag
from nesterov_optax._core.trees import Tree
from nesterov_optax.demo import data
from nesterov_optax.demo.errors import DivergedError
from nesterov_optax.demo.models import Classifier
from nesterov_optax.demo.settings import MODELS, Settings, make_optimizer

_BLOW_UP = 2  # times the first loss
_STEADY = 64  # examples, whose mean loss varies by much less than that
_GUESSING = 0.9  # of the labels' entropy, which is the loss of a model that ignores the images
_RUNNING_MEMORY = 0.9
_CALIBRATION_BATCHES = 100
_EVALUATION_BATCH = 500
# On a CPU, jax 0.7.2 multiplies by stale weights when new ones arrive in the same buffer.
_OPTIONS = {"xla_cpu_use_xnnpack": False} if jax.__version_info__ < (0, 10) else None
_jit = functools.partial(jax.jit, compiler_options=_OPTIONS)


class TrainState(NamedTuple):
    params: Tree
    batch_stats: Tree  # running averages, gathered where the gradients were taken
    opt_state: Any


class Score(NamedTuple):
    loss: float
    accuracy: float


class Trainer:
    """One run. `state` is where it stands, and `losses` has an entry for each step taken."""

    def __init__(self, settings: Settings, dataset: data.Dataset) -> None:
        self.settings = settings
        self._model = Classifier(MODELS[settings.model].channels, settings.hidden, dataset.classes)
        self._mesh = Mesh(jax.devices(), ("batch",))
        self._replicated = NamedSharding(self._mesh, PartitionSpec())
        self._train = jax.device_put(dataset.train, self._replicated)
        variables = _initialize(
            self._model, jax.random.key(settings.seed), dataset.train.images[:1]
        )
        params, batch_stats = variables["params"], variables.get("batch_stats", {})
        state = TrainState(params, batch_stats, make_optimizer(settings).init(params))
        self.state: TrainState = jax.device_put(state, self._replicated)
        self.losses: list[float] = []
        self.epoch = len(dataset.train.labels) // settings.batch_size  # in steps

    def resume(self, saved: TrainState, losses: list[float]) -> None:
        """Goes on from a state that any release saved, restored without a target."""
        opt_state = nag.upgrade(saved.opt_state, make_optimizer(self.settings), saved.params)
        self.state = jax.device_put(saved._replace(opt_state=opt_state), self._replicated)
        self.losses = losses

    def run(self) -> Iterator[int]:
        """Trains to the end. It yields the steps taken as it goes, and at each epoch's end."""
        total, stride = self.settings.steps, MODELS[self.settings.model].steps_per_call
        while (start := len(self.losses)) < total:
            stop = min(total, *(start + every - start % every for every in (stride, self.epoch)))
            # Padded to one length, so that all calls share a program.
            batches = np.resize(
                self._batches(range(start, stop)), (stride, self.settings.batch_size)
            )
            self.state, losses = _take_steps(
                self._model,
                self._mesh,
                dataclasses.replace(self.settings, seed=0),  # which the steps do not use
                self.state,
                self._train,
                batches,
                stop - start,
            )
            losses = np.asarray(losses)[: stop - start]
            self._check_finite(losses, start)
            self.losses += losses.tolist()
            yield stop

    def check_recovered(self, variables: dict[str, Tree], count: int) -> None:
        """Scores `count` training examples. After a blow-up, the loss often settles at guessing."""
        picked = np.linspace(0, len(self._train.labels) - 1, count).astype(int)
        sample = data.Split(*(np.asarray(part)[picked] for part in self._train))
        last = self.score(variables, sample).loss
        width = min(-(-_STEADY // self.settings.batch_size), len(self.losses))
        steady = np.convolve(self.losses, np.ones(width) / width, "valid")
        shares = np.unique_counts(sample.labels).counts / len(sample.labels)
        entropy, first, peak = -shares @ np.log(shares), steady[0], max(steady.max(), last)
        if peak > _BLOW_UP * max(first, entropy) and last > _GUESSING * entropy:
            raise self._diverged(f"rose from {first:.3g} to {peak:.3g}, and ended at {last:.3g}")

    def variables(self) -> dict[str, Tree]:
        """The trained model at θ."""
        # Adam's state holds none of ours, and its parameters are already the answer.
        params = nag.eval_params(self.state.opt_state, self.state.params, check=False)
        return {"params": params, "batch_stats": self.statistics_at(params)}

    def statistics_at(self, params: Tree) -> Tree:
        """Batch statistics measured afresh: the running ones belong to past look-aheads."""
        if not self.state.batch_stats:
            return {}
        variables = {"params": params, "batch_stats": self.state.batch_stats}
        # One at a time: CPU devices deadlock when many programs with collectives are queued.
        samples = [
            jax.device_get(_moments(self._model, self._mesh, variables, self._train, batch))
            for batch in self._batches(range(min(_CALIBRATION_BATCHES, self.epoch)))
        ]
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *samples)
        return {
            layer: {"mean": of["mean"].mean(0), "var": of["var"].mean(0) + of["mean"].var(0)}
            for layer, of in stacked.items()
        }

    def score(self, variables: dict[str, Tree], split: data.Split) -> Score:
        """The mean loss and the accuracy of a model on `split`."""
        parts = (
            split.images[start : start + _EVALUATION_BATCH]
            for start in range(0, len(split.labels), _EVALUATION_BATCH)
        )
        logits = np.concatenate(
            [np.asarray(_predict(self._model, variables, part)) for part in parts]
        )
        loss = np.asarray(_mean_loss(logits, split.labels))
        self._check_finite(loss, len(self.losses))
        return Score(float(loss), float(np.mean(logits.argmax(-1) == split.labels)))

    def _batches(self, steps: range) -> NDArray[np.int32]:
        settings = self.settings
        return data.batch_indices(
            settings.seed, len(self._train.labels), settings.batch_size, steps
        )

    def _check_finite(self, losses: NDArray[np.float32], first_step: int) -> None:
        if not np.isfinite(losses).all():
            step = first_step + np.argmin(np.isfinite(losses))
            raise self._diverged(f"stopped being finite at step {step}")

    def _diverged(self, symptom: str) -> DivergedError:
        return DivergedError(
            f"the loss {symptom}. Try a lower --learning-rate than {self.settings.learning_rate:g},"
            " such as a tenth of it."
        )


_initialize = jax.jit(Classifier.init, static_argnums=0)
_predict = _jit(Classifier.apply, static_argnums=0)


@jax.jit
def _mean_loss(logits: Any, labels: Any) -> jax.Array:
    return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, labels))


def _shared_out(mesh: Mesh, split: data.Split, batch: jax.Array) -> data.Split:
    """The examples in `batch`, divided among the devices. XLA adds the communication."""
    sharding = NamedSharding(mesh, PartitionSpec("batch"))
    return data.Split(
        *(jax.lax.with_sharding_constraint(field[batch], sharding) for field in split)
    )


@functools.partial(_jit, static_argnums=(0, 1), donate_argnums=3)
def _take_steps(
    model: Classifier,
    mesh: Mesh,
    settings: Settings,
    state: TrainState,
    split: data.Split,
    batches: jax.Array,
    count: int,
) -> tuple[TrainState, jax.Array]:
    optimizer = make_optimizer(settings)

    def step(state: TrainState, batch: jax.Array) -> tuple[TrainState, jax.Array]:
        images, labels = _shared_out(mesh, split, batch)

        def loss_of(params: Tree) -> tuple[jax.Array, Tree]:
            variables = {"params": params, "batch_stats": state.batch_stats}
            logits, changed = model.apply(variables, images, _RUNNING_MEMORY, mutable="batch_stats")
            return _mean_loss(logits, labels), changed["batch_stats"]

        (loss, batch_stats), gradients = jax.value_and_grad(loss_of, has_aux=True)(state.params)
        updates, opt_state = optimizer.update(gradients, state.opt_state, state.params)
        return TrainState(optax.apply_updates(state.params, updates), batch_stats, opt_state), loss

    def recorded(index: jax.Array, carry: tuple[TrainState, jax.Array]) -> Any:
        state, loss = step(carry[0], batches[index])
        return state, carry[1].at[index].set(loss)

    if len(batches) == 1:  # even a loop of one turn would slow the convolutions
        state, losses = step(state, batches[0])
    else:
        state, losses = jax.lax.fori_loop(0, count, recorded, (state, jnp.zeros(len(batches))))
    state = jax.lax.with_sharding_constraint(state, NamedSharding(mesh, PartitionSpec()))
    return state, losses.reshape(-1)


@functools.partial(_jit, static_argnums=(0, 1))
def _moments(
    model: Classifier, mesh: Mesh, variables: Tree, split: data.Split, batch: jax.Array
) -> Tree:
    images = _shared_out(mesh, split, batch).images
    return model.apply(variables, images, 0.0, mutable="batch_stats")[1]["batch_stats"]
