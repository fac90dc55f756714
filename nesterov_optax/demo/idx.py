"""Reads a folder of IDX files, the format of MNIST."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nesterov_optax.demo.errors import UsageError

_ELEMENT_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_ADVICE = "Download or copy it again."


def read_split(folder: Path, split: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns the images and labels of `split`, which is "train" or "t10k"."""
    images_path = _find(folder, split, "images", axes=3)
    labels_path = _find(folder, split, "labels", axes=1)
    images, labels = (
        read_idx(images_path, 3),
        read_idx(labels_path, 1, 2),
    )
    if labels.ndim == 2:  # as in QMNIST, where the class is followed by the writer and more
        if labels.shape[1] > 1 and np.isin(labels, (0, 1)).all():
            raise UsageError(f"{labels_path} seems to be one-hot. Save one class for each image.")
        labels = labels[:, 0]
    if len(images) != len(labels):
        raise UsageError(
            f"{images_path} holds {len(images)} images, but {labels_path} holds {len(labels)}"
            " labels. Use files from one data set."
        )
    if labels.dtype.kind == "f" or labels.min() < 0:
        raise UsageError(f"{labels_path}: labels must be integers from 0 up.")
    if not np.isfinite(images).all():
        raise UsageError(f"{images_path}: some pixels are not finite. {_ADVICE}")
    return images, labels


def read_idx(path: Path, *ranks: int) -> NDArray[Any]:
    """Returns the array in an IDX file, gzipped or not. The header never sizes an allocation."""
    try:
        content = path.read_bytes()
        # Browsers unpack a download and keep its ".gz", so the name does not tell.
        if content.startswith(_GZIP_MAGIC):
            content = gzip.decompress(content)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"{path} is truncated or damaged ({error}). {_ADVICE}") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None

    axes = next((rank for rank in ranks if content[3:4] == bytes([rank])), ranks[0])
    header = struct.Struct(f">HBB{axes}I")
    if len(content) < header.size:
        raise UsageError(f"{path} is truncated: it ends inside its header. {_ADVICE}")
    magic, type_code, axes_found, *shape = header.unpack_from(content)
    if magic != 0 or type_code not in _ELEMENT_TYPES:
        raise UsageError(f"{path} is not an IDX file: it starts with {content[:4]!r}. {_ADVICE}")
    if axes_found != axes:
        raise UsageError(
            f"{path} holds an array of rank {axes_found}, not {axes}. Are images and labels"
            " swapped?"
        )
    dtype = np.dtype(_ELEMENT_TYPES[type_code])
    promised, held = math.prod(shape) * dtype.itemsize, len(content) - header.size
    if promised != held:
        raise UsageError(
            f"{path} is {'truncated' if held < promised else 'too long'}: its header promises"
            f" {promised:,} bytes for shape {tuple(shape)}, but it holds {held:,}. {_ADVICE}"
        )
    if held == 0:
        raise UsageError(f"{path} holds no data: its shape is {tuple(shape)}.")
    return np.frombuffer(content, dtype, offset=header.size).reshape(shape)


def _find(folder: Path, split: str, kind: str, axes: int) -> Path:
    # Mirrors write "." for "-", and EMNIST adds a prefix and says "test" for "t10k".
    names = "t10k|test" if split == "t10k" else split
    pattern = re.compile(rf"(\w.*-)?({names})-{kind}[-.]idx\d-\w+(\.gz)?", re.IGNORECASE)
    try:
        paths = sorted(p for p in folder.iterdir() if pattern.fullmatch(p.name) and p.is_file())
    except OSError as error:
        raise UsageError(
            f"--data: cannot open {folder}: {error.strerror}. Give a folder of IDX files."
        ) from None
    if not paths:
        raise UsageError(
            f"--data: {split}-{kind}-idx{axes}-ubyte (or .gz) is missing from {folder}."
            " The folder needs the four files of MNIST's format: train and t10k, images and labels."
        )
    if len({path.name.lower().rpartition(kind)[0] for path in paths}) > 1:
        raise UsageError(
            f"--data: {folder} holds several data sets ({', '.join(p.name for p in paths)})."
            " Keep one in a folder."
        )
    return paths[0]
