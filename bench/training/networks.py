"""The networks that optimizers race on: character-level transformers, an MLP and a CNN."""

import subprocess
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from nesterov_optax.demo import data, idx
from nesterov_optax.demo.models import Classifier
from nesterov_optax.demo.settings import MODELS

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
CONTEXT, HEAD_WIDTH = 32, 32


class Transformer(nn.Module):
    vocabulary: int
    width: int
    layers: int = 2

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        width = self.width
        positions = self.param("positions", nn.initializers.normal(0.02), (CONTEXT, width))
        x = nn.Embed(self.vocabulary, width, name="tokens")(tokens) + positions
        x = x.reshape(-1, width)
        for _ in range(self.layers):
            x += nn.Dense(width)(attend(nn.Dense(3 * width)(nn.LayerNorm()(x))))
            x += nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(nn.LayerNorm()(x))))
        return nn.Dense(self.vocabulary, name="head")(nn.LayerNorm()(x))


def attend(projected: jax.Array) -> jax.Array:
    width = projected.shape[-1] // 3
    split = projected.reshape(-1, CONTEXT, 3, width // HEAD_WIDTH, HEAD_WIDTH)
    query, key, value = split.transpose(2, 0, 3, 1, 4)
    scores = query @ key.mT / np.sqrt(HEAD_WIDTH)
    weights = nn.softmax(jnp.where(np.tri(CONTEXT, dtype=bool), scores, -1e30))
    return (weights @ value).transpose(0, 2, 1, 3).reshape(-1, width)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels.ravel()).mean()


class Text:
    """Predicting the next character of a text in shuffled chunks, of which 1,024 are held out."""

    clip_norm, head = 1.0, "head"

    def __init__(self, text: Path | None, steps: int, width: int, batch: int) -> None:
        bible = ["bible", "-f", "gen1:1-rev22:21"]
        self.source = text.read_bytes() if text else subprocess.check_output(bible)
        letters, tokens = np.unique(np.frombuffer(self.source, np.uint8), return_inverse=True)
        whole = len(tokens) - len(tokens) % (CONTEXT + 1)
        chunks = tokens[:whole].reshape(-1, CONTEXT + 1).astype(np.int32)
        chunks = np.random.default_rng(0).permutation(chunks)
        self.held_out, self.training = jax.device_put((chunks[:1024], chunks[1024:]))
        self.model, self.steps, self.batch = Transformer(len(letters), width), steps, batch

    def start(self, key: jax.Array) -> Any:
        return self.model.init(key, jnp.zeros((1, CONTEXT), int))["params"]

    def loss(self, params: Any, chunks: jax.Array) -> jax.Array:
        return cross_entropy(self.model.apply({"params": params}, chunks[:, :-1]), chunks[:, 1:])

    def validation_loss(self, params: Any, held_out: jax.Array, training: jax.Array) -> jax.Array:
        return self.loss(params, held_out)


class Images:
    """The command's classifiers on Fashion-MNIST, with its last 10,000 training images held out."""

    clip_norm, head, batch = 5.0, "Dense_1", 128

    def __init__(self, folder: Path, steps: int, model: str) -> None:
        images, labels = idx.read_split(folder, "train")
        split = data.from_arrays(
            *(x[s] for s in np.s_[:-10_000, -10_000:] for x in (images, labels))
        )
        self.source, self.steps = split.digest.encode(), steps
        self.held_out, self.training = jax.device_put((split.test, split.train))
        self.model = Classifier(MODELS[model].channels, (128,), split.classes)

    def start(self, key: jax.Array) -> Any:
        return self.model.init(key, jnp.zeros((1, 28, 28, 1)))["params"]

    def _normalized_by_batch(self, params: Any, images: jax.Array) -> Any:
        return self.model.apply({"params": params}, images, 0.0, mutable="batch_stats")

    def loss(self, params: Any, batch: data.Split) -> jax.Array:
        return cross_entropy(self._normalized_by_batch(params, batch.images)[0], batch.labels)

    def validation_loss(self, params: Any, held_out: data.Split, training: data.Split) -> jax.Array:
        """With batch statistics measured afresh, at these parameters."""
        statistics = self._normalized_by_batch(params, training.images[:4096])[1]
        logits = self.model.apply({"params": params, **statistics}, held_out.images)
        return cross_entropy(logits, held_out.labels)


Network = Text | Images
NETWORKS = {
    "transformer": lambda text, _: Text(text, steps=1000, width=64, batch=32),
    "wide": lambda text, _: Text(text, steps=1000, width=128, batch=64),
    "long": lambda text, _: Text(text, steps=5000, width=64, batch=32),
    "mlp": lambda _, folder: Images(folder, steps=1500, model="mlp"),
    "cnn": lambda _, folder: Images(folder, steps=900, model="cnn"),
}
