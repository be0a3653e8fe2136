"""The studies' loaders, on small files in each data set's format."""

import gzip
import struct

import numpy as np
import pytest
import torch
from studies import data, train
from studies.settings import Settings


def decode_symbols(symbols):
    return bytes((symbols + 32).tolist()).decode()


def write_cifar(directory, images=32):
    """Every pixel of an image is 20 times its label."""
    records = b"".join(bytes([i % 10]) + bytes([20 * (i % 10)]) * 3072 for i in range(images))
    for name in [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]:
        (directory / f"{name}.bin").write_bytes(records)


def test_wikitext_targets_are_the_next_characters_with_white_space_collapsed(tmp_path):
    (tmp_path / "wiki.train.tokens").write_text(" \n = The   quick \n\n brown fox jumps \n", encoding="utf-8")
    (tmp_path / "wiki.valid.tokens").write_text("é" * 19, encoding="utf-8")
    name, task = data.load_task(f"wikitext-103={tmp_path}")
    assert name == "wikitext-103"
    assert [decode_symbols(row) for row in task.train.inputs] == ["= The quick brown "]
    assert [decode_symbols(row) for row in task.train.targets] == ["he quick brown f"]
    assert (task.test.targets == 95).all()


def test_gcide_holds_out_sequences_that_it_does_not_train_on(tmp_path):
    (tmp_path / "gcide.dict.dz").write_bytes(gzip.compress(b"".join(b"%018dx" % i for i in range(400))))
    task = data.load_gcide(tmp_path)
    numbers = [{int(decode_symbols(row)) for row in split.inputs} for split in (task.train, task.tuning, task.test)]
    assert [len(some) for some in numbers] == [396, 2, 2]
    assert set.union(*numbers) == set(range(400))


def test_cifar_keeps_each_image_with_its_label_and_trains(tmp_path):
    write_cifar(tmp_path)
    task = data.load_task(f"cifar-10={tmp_path}")[1]
    assert task.train.inputs.shape == (10, 16, 3072)
    for inputs, targets in (task.train, task.tuning, task.test):
        torch.testing.assert_close(inputs, (targets * 20.0 / 255 - 0.5)[..., None].expand_as(inputs))
    assert np.isfinite(list(train.run_experiment(task, Settings(steps=2, batch=2, width=4), "cpu").values())).all()


def test_pickled_cifar_is_rejected_with_the_remedy(tmp_path):
    (tmp_path / "data_batch_1").touch()
    with pytest.raises(ValueError, match=r"pickled.*cifar-10-binary"):
        data.load_cifar10(tmp_path)


def test_truncated_cifar_is_rejected(tmp_path):
    write_cifar(tmp_path)
    (tmp_path / "test_batch.bin").write_bytes(bytes(5000))
    with pytest.raises(ValueError, match=r"test_batch.*5000 bytes"):
        data.load_cifar10(tmp_path)


def test_fashion_mnist_skips_the_idx_headers(tmp_path):
    labels = np.arange(32, dtype=np.uint8) % 10
    for name in ("train", "t10k"):
        images = struct.pack(">4I", 2051, 32, 28, 28) + labels.repeat(784).tobytes()
        (tmp_path / f"{name}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (tmp_path / f"{name}-labels-idx1-ubyte.gz").write_bytes(
            gzip.compress(struct.pack(">2I", 2049, 32) + labels.tobytes())
        )
    inputs, targets = data.load_fashion_mnist(tmp_path).train
    assert targets.flatten().tolist() == labels.tolist()
    torch.testing.assert_close(inputs, (targets / 255 - 0.5)[..., None].expand(2, 16, 784))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("mnist", "allowed: clusters"),
        ("wikitext-103", "=DIRECTORY"),
        ("wikitext-103={}", "wiki.train.tokens is missing"),
    ],
)
def test_bad_data_is_explained(spec, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        data.load_task(spec.format(tmp_path))
