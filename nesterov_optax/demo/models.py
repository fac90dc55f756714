"""The demo's flax models."""

import flax.linen as nn
import jax


class MLP(nn.Module):
    """Dense layers with ReLU."""

    hidden: tuple[int, ...]
    classes: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        features = images.reshape(len(images), -1)
        for width in self.hidden:
            features = nn.relu(nn.Dense(width)(features))
        return nn.Dense(self.classes)(features)
