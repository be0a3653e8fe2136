"""The input file formats, and `--out`."""

import os
import pickle
import stat
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import safetensors.torch
import torch

from moe_fused.cli import entries, output
from moe_fused.cli.errors import UsageError

LOGITS = torch.arange(24.0).view(2, 3, 4) / 4 - 3  # exact in every float dtype
IDS = torch.ones(2, 3, dtype=torch.int64)


def read_logits(path, key=None, **options):
    """The only layer, or all of them stacked."""
    first, *others = entries.read_logits(path, key, **options).values()
    return torch.stack([first, *others]) if others else first


def save_file_as(path, value):
    if isinstance(value, bytes):
        path.write_bytes(value)
    elif path.suffix.lower() == ".safetensors":
        safetensors.torch.save_file(value, path)
    elif path.suffix.lower() in (".npy", ".npz"):
        with path.open("wb") as file:
            np.savez(file, **value) if isinstance(value, dict) else np.save(file, value)
    else:
        torch.save(value, path)
    return path


VALID_FILES = {
    "plain.pt": LOGITS,
    "upper case é.PT": LOGITS.bfloat16(),
    "parameter.pth": torch.nn.Parameter(LOGITS.double()),
    "with_history.pt": LOGITS.clone().requires_grad_() * 1,
    "transposed.pt": LOGITS.transpose(0, 2).contiguous().transpose(0, 2),
    "dict.pt": {"logits": LOGITS.half(), "step": 3, "name": "run"},
    "outputs.pt": OrderedDict(loss=torch.tensor(1.0), input_ids=IDS, extra={"router": [LOGITS]}),
    "layers.pt": (LOGITS[0], None, LOGITS[1]),
    "named_layers.pt": {"router_logits": list(LOGITS)},
    "plain.npy": LOGITS.numpy(),
    "big_endian.NPY": LOGITS.numpy().astype(">f8"),
    "fortran.npy": np.asfortranarray(LOGITS.numpy().astype(">f2")),
    "archive.npz": {"arr_0": LOGITS.numpy(), "note": np.array("text")},
    "plain.safetensors": {"any name": LOGITS.bfloat16()},
    "layers.SafeTensors": {f"layer.{i}": LOGITS[i].clone() for i in range(2)},
}


@pytest.mark.parametrize("name", VALID_FILES)
def test_reads_the_same_logits_however_they_were_saved(name, tmp_path):
    logits = read_logits(save_file_as(tmp_path / name, VALID_FILES[name]))
    assert not logits.requires_grad and torch.equal(logits.float(), LOGITS)


def test_reads_a_file_saved_from_a_gpu(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        torch.save(LOGITS, tmp_path / "gpu.pt")
    assert b"cuda:7" in (tmp_path / "gpu.pt").read_bytes()
    assert torch.equal(read_logits(tmp_path / "gpu.pt"), LOGITS)


def test_the_pre_zipfile_format_is_read_if_torch_loads_it_safely_and_is_otherwise_named(tmp_path):
    torch.save(LOGITS, path := tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    try:
        torch.load(path, weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(UsageError, match=r"zipfile format.*_use_new_zipfile_serialization=False, save it again"):
            read_logits(path)
    else:
        assert torch.equal(read_logits(path), LOGITS)
        path.write_bytes(2 * path.read_bytes())
        with pytest.raises(UsageError, match="several saves"):
            read_logits(path)


def test_a_key_selects_an_entry_or_a_layer(tmp_path):
    path = save_file_as(tmp_path / "x.pt", {"logits": torch.zeros(3, 9), "logits_router": tuple(LOGITS)})
    assert torch.equal(read_logits(path, "logits_router.1"), LOGITS[1])
    assert list(entries.read_logits(path, "logits_router")) == ["logits_router.0", "logits_router.1"]
    assert read_logits(path, "logits").shape == (3, 9)
    with pytest.raises(UsageError, match=r"no entry 'router'; it contains 'logits' torch.float32 \[3, 9\]"):
        read_logits(path, "router")


@pytest.mark.parametrize(("name", "key"), [("x.safetensors", None), ("x.npz", "layer.*"), ("x.pt", None)])
def test_layers_come_in_the_order_of_their_numbers(name, key, tmp_path):
    layers = {f"layer.{i}": torch.full((2, 4), float(i)) for i in reversed(range(12))}
    assert read_logits(save_file_as(tmp_path / name, layers), key)[:, 0, 0].tolist() == list(range(12))


def test_a_wildcard_selects_the_entries_that_it_matches(tmp_path):
    hooked = {f"model.layers[{i}].gate": LOGITS[i] for i in range(2)} | {"hidden": torch.zeros(3, 9)}
    path = save_file_as(tmp_path / "hooked.pt", hooked)
    assert torch.equal(read_logits(path, "model.layers[*].gate"), LOGITS)
    with pytest.raises(UsageError, match=r"one dtype and number of experts, got 'hidden' torch.float32 \[3, 9\]"):
        read_logits(path, "*")


@pytest.mark.parametrize("batch_sizes", [(4, 4), (4, 2)])
@pytest.mark.parametrize("form", ["stacked", "model.layers.{}.gate", "Block{}"])
def test_joining_batches_never_mixes_layers(form, batch_sizes, tmp_path):
    batches, is_stacked = [torch.randn(12, size, 5) for size in batch_sizes], form == "stacked"
    by_layer = {form.format(layer): [batch[layer] for batch in batches] for layer in range(12)}
    torch.save(batches if is_stacked else by_layer, tmp_path / "a.pt")
    layers = entries.read_logits(tmp_path / "a.pt", *((None, 0) if is_stacked else ("*", None)), batches=True)
    assert torch.equal(torch.stack([layer.reshape(-1, 5) for layer in layers.values()]), torch.cat(batches, 1))


def test_a_wildcard_selects_one_layer_from_batches_of_any_sizes(tmp_path):
    rows = LOGITS.flatten(0, 1)
    batches = [[part + layer for layer in range(12)] for part in (rows[0], rows[1:2], rows[2:].view(2, 2, 4))]
    assert torch.equal(read_logits(save_file_as(tmp_path / "batches.pt", batches), "*.1", batches=True), rows + 1)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("x.pt", lambda file: torch.save(LOGITS, file)),
        ("x.npy", lambda file: np.save(file, LOGITS.numpy())),
        ("x.npz", lambda file: np.savez(file, LOGITS.numpy())),
        ("x.safetensors", lambda file: file.write(safetensors.torch.save({"x": LOGITS}))),
    ],
)
def test_a_file_of_several_saves_is_rejected_and_not_read_in_part(name, write, tmp_path):
    with (tmp_path / name).open("wb") as file:
        write(file)
        file.flush()
        assert torch.equal(read_logits(tmp_path / name), LOGITS)
        write(file)
    with pytest.raises(UsageError, match=r"several saves|not fully covered"):
        read_logits(tmp_path / name)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_an_archive_that_contains_a_name_twice_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        for logits in (LOGITS, -LOGITS):
            with archive.open("logits.npy", "w") as file:
                np.save(file, logits.numpy())
    with pytest.raises(UsageError, match="several saves"):
        read_logits(tmp_path / "x.npz")


INVALID_FILES = {
    "empty.pt": (b"", "the file is empty"),
    "text.pt": (b"0.1,0.2\n", "cannot be read as .pt"),
    "text.npy": (b"0.1,0.2\n0.3,0.4\n", "cannot be read as .npy"),
    "logits.csv": (b"0.1,0.2\n", "must end in one of .pt"),
    "module.pt": (torch.nn.Linear(2, 2), "pickled objects other than tensors"),
    "objects.npy": (np.array([{}, []], dtype=object), "Object arrays cannot be loaded"),
    "strings.npy": (np.array(["a"]), "no numeric tensor"),
    "lists.pt": (LOGITS.tolist(), "no numeric tensor"),
    "ids.pt": (IDS, r"needs floating-point logits .* torch.int64 \[2, 3\]"),
    "complex.npy": (np.ones((2, 2), complex), "complex128"),
    "scalar.pt": (torch.tensor(1.0), "needs floating-point logits"),
    "sparse.pt": (LOGITS.to_sparse(), "sparse"),
    "meta.pt": (LOGITS.to("meta"), "meta"),
    "fp4.pt": (torch.zeros(2, 4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2), "packed fp4"),
    "same_name.pt": ({0: LOGITS, "0": -LOGITS}, "two tensors have the name '0'"),
    "same_path.pt": ({"a.b": LOGITS, "a": {"b": -LOGITS}}, "two tensors have the name 'a.b'"),
    "two.safetensors": ({"a": LOGITS, "b": -LOGITS}, "--key: 'a' .* 'b'"),
    "uneven.pt": ([LOGITS, LOGITS[0]], "--key: '0' .* '1'"),
    "model.pt": ({f"layer{i}.weight": LOGITS for i in range(50)}, "and 44 more"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_an_invalid_file_gets_one_line_that_names_it_and_the_cause(name, tmp_path):
    with pytest.raises(UsageError, match=INVALID_FILES[name][1]) as caught:
        read_logits(save_file_as(tmp_path / name, INVALID_FILES[name][0]))
    assert name in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize("name", ["plain.pt", "plain.npy", "archive.npz", "plain.safetensors"])
def test_a_file_truncated_anywhere_is_rejected(name, tmp_path):
    contents = save_file_as(tmp_path / name, VALID_FILES[name]).read_bytes()
    for length in range(1, len(contents), len(contents) // 20):
        with pytest.raises(UsageError, match="cannot be read"):
            read_logits(save_file_as(tmp_path / name, contents[:length]))


class CreatesDirectory:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("name", ["x.pt", "x.npy", "x.npz"])
def test_a_pickle_is_never_run(name, tmp_path):
    pickled = np.array([CreatesDirectory(tmp_path / "ran")], dtype=object)
    with pytest.raises(UsageError):
        read_logits(
            save_file_as(tmp_path / name, {"x.pt": pickled[0], "x.npy": pickled, "x.npz": {"a": pickled}}[name])
        )
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_out_may_not_be_the_input_under_any_name(link, tmp_path):
    source = save_file_as(tmp_path / "x.pt", LOGITS)
    out = tmp_path / ".." / tmp_path.name / ("y.pt" if link else "x.pt")
    if link:
        link(source, out)
    with pytest.raises(UsageError, match="is an input file"):
        output.check_destination("--out", out, output.WRITERS, [None, source])


@pytest.mark.parametrize(
    ("name", "cause"), [("x.npy", "must end in"), ("no/x.pt", "directory"), ("d.pt", "not a file")]
)
def test_a_bad_out_is_rejected(name, cause, tmp_path):
    (tmp_path / "d.pt").mkdir()
    with pytest.raises(UsageError, match=cause):
        output.check_destination("--out", tmp_path / name, output.WRITERS, [])


@pytest.mark.parametrize(
    ("failure", "expected_error"), [(OSError("No space left"), UsageError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_a_failed_write_leaves_the_old_file_and_nothing_else(failure, expected_error, tmp_path, monkeypatch):
    def write_half(tensors, file):
        file.write(b"half")
        raise failure

    monkeypatch.setitem(output.WRITERS, ".pt", write_half)
    out = save_file_as(tmp_path / "out.pt", b"old")
    with pytest.raises(expected_error):
        output.write_routing(out, {"weights": LOGITS})
    assert list(tmp_path.iterdir()) == [out] and out.read_bytes() == b"old"


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_mode_and_is_private_while_it_is_written(mode, tmp_path):
    out = save_file_as(tmp_path / "out.pt", b"old")
    out.chmod(mode)
    output.write_atomically(out, lambda file: file.write(oct(stat.S_IMODE(os.fstat(file.fileno()).st_mode)).encode()))
    assert (out.read_bytes(), stat.S_IMODE(out.stat().st_mode)) == (b"0o600", mode)


def test_a_new_file_has_the_usual_mode(tmp_path):
    output.write_routing(tmp_path / "new.pt", {"weights": LOGITS})
    assert (tmp_path / "new.pt").stat().st_mode == save_file_as(tmp_path / "usual.pt", b"").stat().st_mode
