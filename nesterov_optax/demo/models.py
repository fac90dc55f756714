"""The demo's flax models."""

import flax.linen as nn
import jax


class Classifier(nn.Module):
    """Convolutions with batch normalization, if `channels` has any, then dense layers.

    With a `memory`, it normalizes by the batch and blends the batch's moments into `batch_stats`,
    keeping that share of the old ones. Without, it normalizes by `batch_stats`.
    """

    channels: tuple[int, ...]
    hidden: tuple[int, ...]
    classes: int

    @nn.compact
    def __call__(self, images: jax.Array, memory: float | None = None) -> jax.Array:
        features = images
        for width in self.channels:
            # A stride costs a third of what pooling does on a CPU.
            features = nn.Conv(width, (4, 4), strides=2, use_bias=False)(features)
            normalize = nn.BatchNorm(use_running_average=memory is None, momentum=memory or 0.0)
            features = nn.relu(normalize(features))
        features = features.reshape(len(images), -1)
        for width in self.hidden:
            features = nn.relu(nn.Dense(width)(features))
        return nn.Dense(self.classes)(features)
