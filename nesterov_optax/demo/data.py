"""The demo's data sets, and the order in which their examples are drawn."""

import functools
import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nesterov_optax.demo import idx
from nesterov_optax.demo.errors import UsageError


class Split(NamedTuple):
    """Standardized images of shape (examples, height, width, 1), and their classes."""

    images: NDArray[np.float32]
    labels: NDArray[np.int32]


class Dataset(NamedTuple):
    train: Split
    test: Split
    classes: int
    digest: str  # of the training examples as they were read


def load(folder: Path | None = None) -> Dataset:
    """Returns the IDX files in `folder`, or by default scikit-learn's digits."""
    if folder is None:
        return _digits()
    train, test = idx.read_split(folder, "train"), idx.read_split(folder, "t10k")
    if train[0].shape[1:] != test[0].shape[1:]:
        raise UsageError(
            f"--data: the training images in {folder} are {train[0].shape[1:]} but the test images"
            f" are {test[0].shape[1:]}. Use files from one data set."
        )
    if len(unseen := np.setdiff1d(test[1], train[1])):
        raise UsageError(
            f"--data: the test labels {unseen[:10].tolist()} never occur in training. Use files"
            " from one data set."
        )
    return from_arrays(*train, *test)


def _digits() -> Dataset:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    train_images, test_images, train_labels, test_labels = train_test_split(
        digits.images, digits.target, test_size=0.2, stratify=digits.target, random_state=0
    )
    return from_arrays(train_images, train_labels, test_images, test_labels)


def from_arrays(
    train_images: NDArray[Any],
    train_labels: NDArray[Any],
    test_images: NDArray[Any],
    test_labels: NDArray[Any],
) -> Dataset:
    """Standardizes the pixels by the training set's moments, and numbers the classes from 0."""
    # In units of the largest pixel, so that float32 holds the squares of any file's.
    unit = max(abs(float(train_images.min())), abs(float(train_images.max()))) or 1.0
    pixels = (train_images / unit).astype(np.float32)
    mean, spread = pixels.mean(), pixels.std() or np.float32(1)
    classes = np.union1d(train_labels, test_labels)

    def split(scaled: NDArray[Any], labels: NDArray[Any]) -> Split:
        standardized = (np.asarray(scaled, np.float32) - mean) / spread
        return Split(standardized[..., None], np.searchsorted(classes, labels).astype(np.int32))

    train, test = split(pixels, train_labels), split(test_images / unit, test_labels)
    digest = hashlib.sha256(train_images.tobytes() + train.labels.astype("<i4").tobytes())
    return Dataset(train, test, len(classes), digest.hexdigest()[:16])


def batch_indices(seed: int, examples: int, batch_size: int, steps: range) -> NDArray[np.int32]:
    """One row of example indices for each step. A row depends on no step before it."""
    positions = (divmod(step, examples // batch_size) for step in steps)
    rows = [
        _shuffled(seed, epoch, examples)[batch * batch_size :][:batch_size]
        for epoch, batch in positions
    ]
    return np.array(rows, np.int32)


@functools.lru_cache(maxsize=2)
def _shuffled(seed: int, epoch: int, examples: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(examples)
