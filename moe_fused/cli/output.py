"""Writes the files of `--out` and `--plot`, atomically."""

import contextlib
import os
import shutil
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from moe_fused.cli.errors import UsageError, get_first_line
from moe_fused.cli.terminal import escape_unprintable, print_lines
from moe_fused.metrics.heatmap import plot_heatmap
from moe_fused.metrics.totals import LoadTotals

PLOT_FORMATS = (".png", ".svg", ".pdf")
WRITERS: dict[str, Callable[[dict[str, Any], BinaryIO], object]] = {
    ".pt": torch.save,
    ".pth": torch.save,
    ".npz": lambda tensors, file: np.savez(file, **{name: tensor.numpy() for name, tensor in tensors.items()}),
    ".safetensors": lambda tensors, file: file.write(safetensors.torch.save(tensors)),
}


def check_destination(option: str, path: Path, suffixes: Collection[str], inputs: Iterable[Path | None]) -> None:
    """Reject an invalid destination before any work is done."""
    if path.exists() and any(source and source.exists() and path.samefile(source) for source in inputs):
        raise UsageError(f"{option} {path} is an input file, which it would destroy")
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"{option} {path}: the name must end in one of {', '.join(suffixes)}")
    if path.exists() and not path.is_file():
        raise UsageError(f"{option} {path} exists and is not a file")
    directory = path.resolve().parent
    if not directory.is_dir():
        raise UsageError(f"{option} {path}: the directory {directory} does not exist")
    if not all(os.access(target, os.W_OK) for target in (directory, path) if target.exists()):
        raise UsageError(f"{option} {path}: the file or its directory is read-only")


def write_routing(path: Path, tensors: dict[str, Tensor]) -> None:
    write_atomically(path, lambda file: WRITERS[path.suffix.lower()](tensors, file))


def save_heatmap(path: Path, title: str, loads: Mapping[str, LoadTotals]) -> None:
    figure = plot_heatmap(escape_unprintable(title), [(escape_unprintable(name), x) for name, x in loads.items()])
    with warnings.catch_warnings(action="ignore"):  # of characters that the font lacks
        write_atomically(path, lambda file: figure.savefig(file, format=path.suffix.lower()[1:]))
    print_lines(f"Saved the heatmap to {path}.")


def write_atomically(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """Write a temporary file and rename it, so that `path` is always either the old or the complete new file."""
    destination = path.resolve()
    temporary = destination.with_name(f".moe_fused.{os.getpid()}.partial")
    is_overwrite = destination.exists()
    try:
        temporary.touch(
            0o600 if is_overwrite else 0o666, exist_ok=False
        )  # private until it has the old file's permissions
        with temporary.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        if is_overwrite:
            _copy_permissions(destination, temporary)
        temporary.replace(destination)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
        raise UsageError(f"{path}: cannot be written: {get_first_line(error)}") from error
    finally:
        temporary.unlink(missing_ok=True)


def _copy_permissions(old: Path, new: Path) -> None:
    if hasattr(os, "chown"):
        for user, group in ((-1, old.stat().st_gid), (old.stat().st_uid, -1)):
            with contextlib.suppress(OSError):  # only root may change a file's owner
                os.chown(new, user, group)
    shutil.copymode(old, new)
