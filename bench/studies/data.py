"""The data sets, each as sequences of 16 tokens."""

import gzip
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

LENGTH = 16  # tokens in a sequence
WINDOW = 3  # characters that one text token sees
ALPHABET = 96  # printable ASCII, and one symbol for every other byte
HELD_OUT = 4096  # most sequences in each of the two held-out splits


class Split(NamedTuple):
    inputs: Tensor  # [N, LENGTH, features] floats, or [N, LENGTH + WINDOW - 1] symbols
    targets: Tensor  # [N, LENGTH]


@dataclass(frozen=True)
class Task:
    text: bool
    classes: int
    train: Split
    tuning: Split
    test: Split

    def limit_held_out(self, sequences: int) -> "Task":
        tuning, test = (Split(inputs[:sequences], targets[:sequences]) for inputs, targets in (self.tuning, self.test))
        return replace(self, tuning=tuning, test=test)


def generate_clusters() -> Task:
    """27 overlapping Gaussian clusters in a ternary hierarchy, each with its own linear rule for the label.

    A sequence stays within one of the three top-level groups, so a router can keep its tokens together.
    """
    generator = torch.Generator().manual_seed(0)
    features, classes, sequences = 16, 4, 32768
    centres = sum(
        0.7 * torch.randn(nodes, features, generator=generator).repeat_interleave(27 // nodes, 0)
        for nodes in (3, 9, 27)
    )
    rules = torch.randn(27, features, classes, generator=generator)
    group = torch.randint(3, (sequences, 1), generator=generator)
    cluster = 9 * group + torch.randint(9, (sequences, LENGTH), generator=generator)
    offsets = torch.randn(sequences, LENGTH, features, generator=generator)
    labels = torch.einsum("nlf,nlfc->nlc", offsets, rules[cluster]).argmax(-1)
    points, cut = centres[cluster] + offsets, 2 * HELD_OUT
    return _build_task(Split(points[cut:], labels[cut:]), Split(points[:cut], labels[:cut]), classes)


def load_gcide(directory: Path) -> Task:
    """The dictionary of Debian's dict-gcide. Every 100th sequence is held out."""
    rows = _encode_text(gzip.decompress(_read_file(directory / "gcide.dict.dz")))
    held_out = torch.arange(len(rows)) % 100 == 0
    return _build_task(
        _split_next_character(rows[~held_out]), _split_next_character(rows[held_out]), ALPHABET, text=True
    )


def load_wikitext103(directory: Path) -> Task:
    train, valid = (
        _split_next_character(_encode_text(_read_file(directory / f"wiki.{name}.tokens")))
        for name in ("train", "valid")
    )
    return _build_task(train, valid, ALPHABET, text=True)


def load_fashion_mnist(directory: Path) -> Task:
    def load_split(name: str) -> Split:
        images = _to_byte_tensor(gzip.decompress(_read_file(directory / f"{name}-images-idx3-ubyte.gz")))[16:]
        labels = _to_byte_tensor(gzip.decompress(_read_file(directory / f"{name}-labels-idx1-ubyte.gz")))[8:]
        return _split_images(images.view(len(labels), 28 * 28), labels)

    return _build_task(load_split("train"), load_split("t10k"), classes=10)


def load_cifar10(directory: Path) -> Task:
    if (directory / "data_batch_1").exists() and not (directory / "data_batch_1.bin").exists():
        raise ValueError(
            f"{directory} contains CIFAR-10's Python version, which is pickled, and unpickling can run code. "
            "Download the binary version, cifar-10-binary.tar.gz, and pass its directory cifar-10-batches-bin."
        )

    def load_split(*names: str) -> Split:
        records = _to_byte_tensor(b"".join(_read_file(directory / f"{name}.bin") for name in names))
        if len(records) % 3073:
            raise ValueError(f"{', '.join(names)} in {directory}: {len(records)} bytes is not whole 3073-byte records")
        records = records.view(-1, 3073)  # a label, then three 32 × 32 planes
        return _split_images(records[:, 1:], records[:, 0])

    return _build_task(load_split(*(f"data_batch_{i}" for i in range(1, 6))), load_split("test_batch"), classes=10)


LOADERS: dict[str, Callable[[Path], Task]] = {
    "gcide": load_gcide,
    "fashion-mnist": load_fashion_mnist,
    "wikitext-103": load_wikitext103,
    "cifar-10": load_cifar10,
}
DEBIAN_DIRECTORIES = {"gcide": "/usr/share/dictd", "fashion-mnist": "/usr/share/datasets/fashion-mnist"}


def load_task(spec: str) -> tuple[str, Task]:
    """Loads `OBSERVATION_NAME` or `NAME=DIRECTORY`, and returns the name with the task."""
    name, _, directory = spec.partition("=")
    if spec == "clusters":
        return name, generate_clusters()
    if name not in LOADERS:
        raise ValueError(f"data is {spec!r}; allowed: clusters, or NAME=DIRECTORY with NAME in {', '.join(LOADERS)}")
    if not directory and name not in DEBIAN_DIRECTORIES:
        raise ValueError(f"data is {spec!r}, which needs the directory you downloaded it to: {name}=DIRECTORY")
    return name, LOADERS[name](Path(directory or DEBIAN_DIRECTORIES[name]).expanduser())


def _read_file(path: Path) -> bytes:
    if not path.is_file():
        raise ValueError(f"{path} is missing; docs/studies.md says where each data set comes from")
    return path.read_bytes()


def _to_byte_tensor(raw: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(raw, np.uint8).copy())


def _encode_text(text: bytes) -> Tensor:
    """Symbols as [N, LENGTH + WINDOW], with each run of white space made one space."""
    table = bytes(byte - 32 if 32 <= byte < 127 else ALPHABET - 1 for byte in range(256))
    lines = (b" ".join(line.split()) for line in text.splitlines())  # a list of all the words would take gigabytes
    symbols = _to_byte_tensor(b" ".join(filter(None, lines)).translate(table))
    size = LENGTH + WINDOW
    return symbols[: len(symbols) // size * size].view(-1, size)


def _split_next_character(rows: Tensor) -> Split:
    return Split(rows[:, :-1], rows[:, WINDOW:])


def _split_images(pixels: Tensor, labels: Tensor) -> Split:
    """Each image is one token, as in a Switch MLP, so a sequence is 16 unrelated images."""
    count = len(labels) // LENGTH
    pixels = pixels[: count * LENGTH].float().div_(255).sub_(0.5)
    return Split(pixels.unflatten(0, (count, LENGTH)), labels[: count * LENGTH].unflatten(0, (count, LENGTH)))


def _build_task(train: Split, held_out: Split, classes: int, text: bool = False) -> Task:
    if len(train.inputs) < 1 or len(held_out.inputs) < 2:
        raise ValueError(
            f"data has {len(train.inputs)} training and {len(held_out.inputs)} held-out sequences: too few"
        )
    order = torch.randperm(len(held_out.inputs), generator=torch.Generator().manual_seed(0))[: 2 * HELD_OUT]
    tuning, test = (Split(held_out.inputs[half], held_out.targets[half]) for half in order.chunk(2))
    return Task(text, classes, train, tuning, test)
