"""A small transformer that predicts the next character of a text."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

CONTEXT, WIDTH, HEADS, LAYERS = 32, 64, 2, 2
BATCH, HELD_OUT = 32, 1024


class Transformer(nn.Module):
    vocabulary: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        positions = self.param("positions", nn.initializers.normal(0.02), (CONTEXT, WIDTH))
        x = nn.Embed(self.vocabulary, WIDTH, name="tokens")(tokens) + positions
        x = x.reshape(-1, WIDTH)
        for _ in range(LAYERS):
            x += nn.Dense(WIDTH)(attend(nn.Dense(3 * WIDTH)(nn.LayerNorm()(x))))
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(self.vocabulary, name="head")(nn.LayerNorm()(x))


def attend(projected: jax.Array) -> jax.Array:
    split = projected.reshape(-1, CONTEXT, 3, HEADS, WIDTH // HEADS)
    query, key, value = split.transpose(2, 0, 3, 1, 4)
    scores = query @ key.mT / np.sqrt(WIDTH // HEADS)
    weights = nn.softmax(jnp.where(np.tri(CONTEXT, dtype=bool), scores, -1e30))
    return (weights @ value).transpose(0, 2, 1, 3).reshape(-1, WIDTH)


class Corpus:
    """A text in shuffled chunks. The held-out ones are the same for every seed."""

    def __init__(self, text: bytes) -> None:
        letters, tokens = np.unique(np.frombuffer(text, np.uint8), return_inverse=True)
        whole = len(tokens) - len(tokens) % (CONTEXT + 1)
        chunks = tokens[:whole].reshape(-1, CONTEXT + 1).astype(np.int32)
        chunks = np.random.default_rng(0).permutation(chunks)
        self.held_out, self._training = chunks[:HELD_OUT], chunks[HELD_OUT:]
        self.model = Transformer(len(letters))

    def batches(self, seed: int, steps: int) -> np.ndarray:
        order = np.random.default_rng(seed).permutation(len(self._training))
        return self._training[np.resize(order, (steps, BATCH))]

    def start(self, seed: int) -> Any:
        return _initialize(self.model, jax.random.key(seed), self.held_out[:1, :-1])["params"]

    def validation_loss(self, params: Any) -> float:
        parts = self.held_out.reshape(-1, BATCH, CONTEXT + 1)
        return float(np.mean([loss(self.model, params, part) for part in parts]))


_initialize = jax.jit(Transformer.init, static_argnums=0)


@functools.partial(jax.jit, static_argnums=0)
def loss(model: Transformer, params: Any, chunks: jax.Array) -> jax.Array:
    logits = model.apply({"params": params}, chunks[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, chunks[:, 1:].ravel()).mean()


@functools.partial(jax.jit, static_argnums=0)
def gradient(model: Transformer, params: Any, chunks: jax.Array) -> Any:
    return jax.grad(loss, 1)(model, params, chunks)
