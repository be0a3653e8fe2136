"""Reads a file of tensors. Only tensors and built-in containers are ever unpickled."""

import pickle
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from moe_fused.cli.errors import UsageError, get_first_line

SEVERAL_SAVES = "it contains several saves, one after another; save one list or one array instead"
PICKLED_OBJECTS = (
    "it contains pickled objects other than tensors, such as a ModelOutput, a defaultdict or a NumPy value. "
    "Save tensors in plain dicts, lists or tuples, with the default pickle_protocol"
)
NOT_ZIPFILE_FORMAT = (
    "it is not in torch.save's zipfile format, so it cannot be loaded safely. If it was saved before PyTorch 1.6 or "
    "with _use_new_zipfile_serialization=False, save it again with torch.save's defaults"
)


def _read_torch(file: BinaryIO) -> object:
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:  # torch's own message advises an unsafe load
        raise ValueError(PICKLED_OBJECTS if zipfile.is_zipfile(file) else NOT_ZIPFILE_FORMAT) from error


def _check_single_archive(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:  # reads the last archive in the file
            members = archive.infolist()
    except zipfile.BadZipFile as error:
        raise ValueError(f"it is truncated or corrupt ({error}), or {SEVERAL_SAVES}") from error
    is_appended = min((member.header_offset for member in members), default=0) > 0
    if is_appended or len({member.filename for member in members}) < len(members):
        raise ValueError(SEVERAL_SAVES)


def _reject_appended_saves(read: Callable[[BinaryIO], object]) -> Callable[[Path], object]:
    """Wrap `read` to reject a file that was appended to, of which torch and NumPy would silently read one save."""

    def read_path(path: Path) -> object:
        with path.open("rb") as file:
            is_zip = file.peek().startswith(b"PK")
            if is_zip:
                _check_single_archive(path)
            value = read(file)
            if not is_zip and file.read(1):
                raise ValueError(SEVERAL_SAVES)
            return value

    return read_path


READERS: dict[str, Callable[[Path], object]] = {
    ".pt": _reject_appended_saves(_read_torch),
    ".pth": _reject_appended_saves(_read_torch),
    ".npy": _reject_appended_saves(lambda file: np.lib.format.read_array(file, allow_pickle=False)),
    ".npz": _reject_appended_saves(lambda file: dict(np.lib.npyio.NpzFile(file, allow_pickle=False))),
    ".safetensors": safetensors.torch.load_file,
}


def check_is_file(path: Path) -> None:
    if not path.is_file():
        raise UsageError(f"{path}: {'not a file' if path.exists() else 'no such file'}")
    if path.stat().st_size == 0:
        raise UsageError(f"{path}: the file is empty")


def read_entries(path: Path) -> dict[str, Tensor]:
    """Return every tensor in the file, keyed by its dotted path."""
    check_is_file(path)
    if path.suffix.lower() not in READERS:
        raise UsageError(f"{path}: the name must end in one of {', '.join(READERS)}")
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns before it rejects a foreign pickle
            named_tensors = list(_iter_tensors(READERS[path.suffix.lower()](path)))
    except Exception as error:  # each library has its own errors for a damaged file
        raise UsageError(f"{path}: cannot be read as {path.suffix}: {get_first_line(error)}") from error
    entries: dict[str, Tensor] = {}
    for name, tensor in named_tensors:
        if name in entries:  # as in {0: a, "0": b}, or {"a.b": x, "a": {"b": y}}
            raise UsageError(f"{path}: two tensors have the name {name!r}; save them under keys that differ as text")
        entries[name] = tensor
    return entries


def _iter_tensors(value: object, name: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        yield name, torch.from_numpy(value.astype(value.dtype.newbyteorder("="), copy=False))
    elif isinstance(value, Tensor):
        yield name, value.detach()
    elif isinstance(value, Mapping | list | tuple):
        for part, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _iter_tensors(item, f"{name}.{part}" if name else str(part))
