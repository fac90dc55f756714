import gzip
import struct

import numpy as np
import pytest

from nesterov_optax.demo import data, idx
from nesterov_optax.demo.errors import UsageError

IMAGES = np.arange(6 * 4 * 5, dtype=np.uint8).reshape(6, 4, 5)
LABELS = np.array([1, 2, 7, 1, 2, 7], np.uint8)
TRAIN_IMAGES = "train-images-idx3-ubyte"


def encoded(array, type_code=0x08):
    return (
        struct.pack(f">HBB{array.ndim}I", 0, type_code, array.ndim, *array.shape) + array.tobytes()
    )


def write(folder, rename=lambda name: name, pack=lambda content: content):
    for split in ("train", "t10k"):
        (folder / rename(f"{split}-images-idx3-ubyte")).write_bytes(pack(encoded(IMAGES)))
        (folder / rename(f"{split}-labels-idx1-ubyte")).write_bytes(pack(encoded(LABELS)))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "rename",
    [
        str,
        lambda name: name + ".gz",
        lambda name: name.replace("-idx", ".idx"),
        lambda name: "emnist-letters-" + name.replace("t10k", "test"),
    ],
)
def test_files_as_people_save_them(tmp_path, rename, pack):
    write(tmp_path, rename, pack)
    (tmp_path / f"._{rename(TRAIN_IMAGES)}").write_bytes(b"macOS metadata")
    dataset = data.load(tmp_path)
    expected = (IMAGES - IMAGES.mean()) / IMAGES.std()
    np.testing.assert_allclose(dataset.test.images[..., 0], expected, atol=1e-6)
    assert (dataset.classes, dataset.train.labels.tolist()) == (3, [0, 1, 2, 0, 1, 2])


def test_wider_elements_are_big_endian(tmp_path):
    (tmp_path / "file").write_bytes(encoded(IMAGES.astype(">f4"), 0x0D))
    np.testing.assert_array_equal(idx.read_idx(tmp_path / "file", 3), IMAGES)


@pytest.mark.parametrize("unit", [1e-200, 1e25, 1e200])
def test_the_pixels_unit_does_not_matter(unit):
    plain = data.from_arrays(IMAGES, LABELS, IMAGES, LABELS)
    scaled = data.from_arrays(IMAGES * unit, LABELS, IMAGES * unit, LABELS)
    np.testing.assert_allclose(scaled.test.images, plain.test.images, atol=1e-6)


BROKEN = {
    "is missing": None,
    "inside its header": b"\0\0\x08",
    "truncated: its header promises 120 bytes": encoded(IMAGES)[:-1],
    "truncated or damaged": gzip.compress(encoded(IMAGES))[:-12],
    "promises 79,228,162,458,924,105,385,300,197,375": b"\0\0\x08\x03" + b"\xff" * 20,
    "too long": encoded(IMAGES) + b"\n",
    "not an IDX file": b"<!DOCTYPE html><title>404</title>",
    "swapped": encoded(np.tile(LABELS, 4)),
    "5 images, but": encoded(IMAGES[:5]),
    "but the test images are": encoded(IMAGES[:, :3]),
    "holds no data": encoded(IMAGES[:0]),
    "not finite": encoded(np.full(IMAGES.shape, np.nan, ">f4"), 0x0D),
}


@pytest.mark.parametrize(("message", "content"), BROKEN.items(), ids=BROKEN.keys())
def test_a_broken_file_is_explained(tmp_path, message, content):
    write(tmp_path)
    (tmp_path / TRAIN_IMAGES).unlink()
    if content is not None:
        (tmp_path / TRAIN_IMAGES).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        data.load(tmp_path)


def test_two_data_sets_in_a_folder_are_ambiguous(tmp_path):
    write(tmp_path)
    write(tmp_path, lambda name: name + ".gz", gzip.compress)
    assert data.load(tmp_path).classes == 3
    write(tmp_path, lambda name: "qmnist-" + name)
    with pytest.raises(UsageError, match="several data sets"):
        data.load(tmp_path)


def test_qmnists_labels_have_the_class_first(tmp_path):
    table = np.c_[LABELS, np.arange(42).reshape(6, 7)].astype(">i4")
    for split in ("train", "test"):
        (tmp_path / f"qmnist-{split}-images-idx3-ubyte").write_bytes(encoded(IMAGES))
        (tmp_path / f"qmnist-{split}-labels-idx2-int").write_bytes(encoded(table, 0x0C))
    assert data.load(tmp_path).test.labels.tolist() == [0, 1, 2, 0, 1, 2]
    (tmp_path / "qmnist-train-labels-idx1-ubyte").write_bytes(encoded(LABELS))  # it ships both
    assert data.load(tmp_path).train.labels.tolist() == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize(
    ("labels", "message"),
    [(LABELS + 1, r"labels \[3, 8\] never occur"), (np.eye(8, dtype="u1")[LABELS], "one-hot")],
)
def test_test_labels_that_cannot_be_scored(tmp_path, labels, message):
    write(tmp_path)
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(encoded(labels))
    with pytest.raises(UsageError, match=message):
        data.load(tmp_path)


def test_each_epoch_is_a_fresh_permutation_wherever_it_is_entered():
    rows = data.batch_indices(0, 12, 4, range(6))
    assert sorted(rows[:3].flat) == sorted(rows[3:].flat) == list(range(12))
    assert rows[:3].tolist() != rows[3:].tolist()
    np.testing.assert_array_equal(data.batch_indices(0, 12, 4, range(2, 5)), rows[2:5])
