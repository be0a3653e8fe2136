"""`python -m moe_fused --model`, on tiny models that are saved to a directory."""

import csv
import functools
import io
import json
import re
import shutil
import sys
import tracemalloc
from pathlib import Path

import pytest
import safetensors.torch
import torch
from huggingface_models import COMMON, EXPERTS, VOCAB, build_small_model
from more_models import build_any_model
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedTokenizerFast

from moe_fused import FisherRao, neutral_basis
from moe_fused.benchmark import timing
from moe_fused.cli import accuracy, benchmark
from moe_fused.cli.model import loading, text
from moe_fused.integrations.huggingface import swap_routers
from moe_fused.integrations.huggingface.routers.swapped_router import SwappedRouter

pytestmark = pytest.mark.needs("accelerate")

BOS, WINDOW = 1, 16
IDS = torch.randint(2, VOCAB, (40,), generator=torch.Generator().manual_seed(0))
TEXT = "".join(f"é{token}" + " \n"[index % 7 == 6] for index, token in enumerate(IDS.tolist()))
WINDOWS = [[BOS, *part.tolist()] for part in IDS.split(WINDOW - 1)]


def build_tokenizer(adds_bos=True):
    """The word é5 is token 5."""
    words = {"<unk>": 0, "<s>": BOS} | {f"é{token}": token for token in range(2, VOCAB)} | {"a": VOCAB}
    core = Tokenizer(models.WordLevel(words, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", unk_token="<unk>")


@pytest.fixture
def save_model(run_command, monkeypatch):
    """Saves a model as the directory `model`, beside `text.txt`."""
    # The families' own tokenizer classes would rebuild this one as theirs.
    monkeypatch.setattr(loading.AutoTokenizer, "from_pretrained", PreTrainedTokenizerFast.from_pretrained)

    def save_model(model):
        model.save_pretrained("model")
        build_tokenizer().save_pretrained("model")
        Path("text.txt").write_text(TEXT, encoding="utf-8")
        return model.eval()

    return save_model


@pytest.fixture
def run_on_model(run_command):
    return functools.partial(run_command, "--model", "model", "--text", "text.txt", "--window", WINDOW)


@torch.no_grad()
def record_expert_indices(model):
    """Each layer's indices [T, k], as its experts receive them."""
    layers = {}

    def record_indices(experts, arguments):
        layers.setdefault(experts, []).extend(x for x in arguments if not x.is_floating_point())

    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(record_indices)
    for window in WINDOWS:
        model(torch.tensor([window], device=model.device))
    return [torch.cat(parts) for parts in layers.values()]


@pytest.mark.parametrize(
    ("model_type", "dtype", "settings"),
    [
        ("granitemoe", torch.bfloat16, "softmax top-3"),
        ("deepseek_v3", torch.float32, "sigmoid top-3, a bias, 2 of 4 groups, scale 2.5"),
        ("minimax_m2", torch.float32, "sigmoid top-3, a bias"),  # the block passes the bias to its router
    ],
)
def test_each_layers_figures_are_those_of_the_original_router(
    model_type, dtype, settings, save_model, run_on_model, parse_table, assert_row, device
):
    save_model(build_any_model(model_type).to(dtype))
    status, printed, error = run_on_model()
    assert (status, error) == (0, "") and f"2 layers of {EXPERTS} experts, {settings}\n" in printed
    assert "43 tokens in windows of 16" in printed and len(re.findall(r"the original's .* ok\n", printed)) == 2
    selected = record_expert_indices(AutoModel.from_pretrained("model").to(device))
    for row, indices in zip(parse_table(printed).values(), selected, strict=True):
        assert_row(row, indices, EXPERTS)


@pytest.mark.needs("matplotlib")
@torch.no_grad()
def test_the_saved_load_has_the_tokens_and_weights_that_the_experts_receive(
    save_model, run_on_model, skip_check, parse_table
):
    model, received = save_model(build_small_model("deepseek_v3")), torch.zeros(2, EXPERTS, 2)
    for totals, layer in zip(received, model.model.layers, strict=True):

        def accumulate(experts, arguments, totals=totals):
            _, indices, weights = arguments
            totals.index_add_(0, indices.flatten(), torch.stack([weights**0, weights], -1).flatten(0, 1))

        layer.mlp.experts.register_forward_pre_hook(accumulate)
    for window in WINDOWS:
        model(torch.tensor([window]))
    status, printed, _ = run_on_model("--ranks", 4, "--out", "load.csv", "--plot", "load.svg")
    assert status == 0 and Path("load.svg").stat().st_size > 0
    _, *rows = csv.reader(Path("load.csv").read_text().splitlines())
    assert [row[:2] for row in rows] == [[f"{layer}", f"{expert}"] for layer in range(2) for expert in range(EXPERTS)]
    torch.testing.assert_close(torch.tensor([[*map(float, row[2:])] for row in rows]), received.flatten(0, 1))
    busiest = received[..., 0].view(2, 4, -1).sum(2).amax(1) / (43 * 3 / 4)
    assert [row["rank_load"] for row in parse_table(printed).values()] == pytest.approx(busiest.tolist(), abs=5.1e-3)


@torch.no_grad()
def test_the_entropy_is_that_of_the_models_own_logits(save_model, run_on_model, skip_check, parse_table):
    model = save_model(build_small_model())
    logits = [torch.stack(model(torch.tensor([x]), output_router_logits=True).router_logits) for x in WINDOWS]
    entropy = torch.distributions.Categorical(logits=torch.cat(logits, 1)).entropy().mean(1)
    assert [row["entropy"] for row in parse_table(run_on_model()[1]).values()] == pytest.approx(
        entropy.tolist(), rel=1e-3
    )


def test_a_model_that_was_saved_with_a_projection_is_reported_with_it(
    save_model, run_on_model, parse_table, assert_row, device
):
    model = build_small_model()
    swap_routers(model, fisher=FisherRao(neutral_basis(EXPERTS, 4)))
    selected = record_expert_indices(save_model(model).to(device))
    status, printed, _ = run_on_model()
    assert status == 0 and "Fisher-Rao rank 4" in printed and "original" not in printed
    for row, indices in zip(parse_table(printed).values(), selected, strict=True):
        assert_row(row, indices, EXPERTS)


@pytest.mark.parametrize("build", [lambda: build_small_model("deepseek_v4"), lambda: build_small_model().model])
def test_checkpoints_with_converted_names_or_no_head_load_whole(
    build, save_model, run_on_model, skip_check, parse_table
):
    save_model(build())
    status, printed, _ = run_on_model()
    assert status == 0 and len(parse_table(printed)) == 2


def test_a_model_that_is_offloaded_gives_the_same_report(save_model, run_on_model, monkeypatch, device):
    monkeypatch.setattr(accuracy, "check_sample", lambda *_: [])
    save_model(build_small_model("deepseek_v3"))
    whole = run_on_model()
    device_map = dict.fromkeys(["embed_tokens", "layers.0", "norm", "rotary_emb"], device.type) | {"layers.1": "disk"}
    offloaded = AutoModel.from_pretrained("model", device_map=device_map, offload_folder="offloaded")
    assert offloaded.layers[1].mlp.gate.weight.is_meta
    monkeypatch.setattr(loading, "load_model", lambda *_: offloaded)
    status, printed, _ = run_on_model()
    assert status == 0 and printed.partition("Load:")[2] == whole[1].partition("Load:")[2]


@pytest.mark.parametrize(
    ("name", "inject_bug"),
    [
        ("the original's selection", lambda weights, indices: (weights, (indices + 1) % EXPERTS)),
        ("the original's weights", lambda weights, indices: (1.001 * weights, indices)),
    ],
)
def test_a_swapped_router_that_differs_from_the_original_one_gives_status_1(
    name, inject_bug, save_model, run_on_model, monkeypatch
):
    select_experts = SwappedRouter.select_experts
    monkeypatch.setattr(SwappedRouter, "select_experts", lambda *arguments: inject_bug(*select_experts(*arguments)))
    monkeypatch.setattr(accuracy, "check_sample", lambda *_: [])
    save_model(build_small_model())
    status, printed, _ = run_on_model()
    assert status == 1 and re.search(f"{name} .* MISMATCH in layer", printed)


def test_both_routers_are_timed_on_the_same_work(save_model, run_on_model, skip_check, monkeypatch):
    results = []
    monkeypatch.setattr(benchmark, "can_measure", lambda device: True)
    monkeypatch.setattr("moe_fused.cli.model.compare.TRAINING_TOKENS", 20)
    monkeypatch.setattr(timing, "measure_device_us", lambda call: 1.0)
    monkeypatch.setattr(timing, "measure_wall_us", lambda call: results.append(call()) or 1.0)
    save_model(build_small_model())
    status, printed, _ = run_on_model()
    assert status == 0 and re.findall(r"(?m)^  (\w+) +1\.0 ", printed) == ["moe_fused", "original"] * 2
    decoded, original_decoded, (gradient,), (original_gradient,) = results
    assert len(decoded[0]) == 1 and len(gradient) == 20
    torch.testing.assert_close((decoded, gradient), (original_decoded, original_gradient))


def test_a_terminal_gets_a_progress_bar(save_model, run_on_model, skip_check, monkeypatch):
    save_model(build_small_model())
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    assert run_on_model("--max-tokens", 20)[0] == 0 and re.search(r"Routing: .* 0/20", terminal.getvalue())


def edit_config(**changes):
    path = Path("model/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def make_dense():
    shutil.rmtree("model")  # so it has to be rejected without its weights
    AutoConfig.for_model("llama", **COMMON).save_pretrained("model")


def need_remote_code():
    Path("model/own.py").write_text("open('ran', 'w')")
    edit_config(model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"})


def drop_a_gate():
    weights = safetensors.torch.load_file("model/model.safetensors")
    del weights["model.layers.1.mlp.gate.weight"]
    safetensors.torch.save_file(weights, "model/model.safetensors")


@pytest.mark.parametrize(
    ("corrupt", "options", "cause"),
    [
        (make_dense, "", "LlamaForCausalLM is not a mixture of experts"),
        (need_remote_code, "", "needs code of its own"),
        (drop_a_gate, "", "lacks model.layers.1.mlp.gate.weight"),
        (Path("model/model.safetensors").unlink, "", "cannot load the weights"),
        (lambda: Path("model/model.safetensors").write_bytes(b"cut short"), "", "model: cannot load the weights"),
        (Path("text.txt").unlink, "", "text.txt: no such file"),
        (lambda: Path("text.txt").write_text(" \n"), "", "contains no token"),
        (lambda: Path("text.txt").write_text(TEXT, encoding="cp1252"), "", "is not UTF-8 text"),
        (lambda: Path("text.txt").write_text("a a", encoding="utf-16-le"), "", "NUL characters"),
        (None, "--model ./no/such/directory", "./no/such/directory: no such directory"),
        (None, "--encoding morse", "unknown encoding: morse"),
        (None, "--window 1", "must be at least 2"),
        (None, "--window 1000000", "at most the model's 32,768 positions"),
        (None, "--top-k 2", "--top-k cannot be used with --model"),
        (Path("model/model.safetensors").unlink, "--ranks 5", f"--ranks must divide the {EXPERTS} experts"),
        (None, "--out o.pt", "--out must end in .csv with --model"),
        (None, "--experts 8", "--experts is a size of a generated batch"),
        (None, "logits.pt", "takes no file of logits"),
    ],
)
def test_invalid_input_gets_one_line_and_status_2(corrupt, options, cause, save_model, run_on_model):
    save_model(build_small_model())
    if corrupt:
        corrupt()
    status, printed, error = run_on_model(*options.split())
    assert (status, printed) == (2, "") and cause in error and error.count("\n") == 1
    assert not Path("ran").exists()


def test_a_directory_with_no_tokenizer_is_rejected(run_command):
    build_small_model().save_pretrained("model")
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    status, _, error = run_command("--model", "model", "--text", "text.txt")
    assert status == 2 and "tokenizer" in error and error.count("\n") == 1


def test_code_that_a_config_names_is_not_loaded(save_model, run_on_model, skip_check):
    save_model(build_small_model())
    Path("model/own.py").write_text("open('ran', 'w')")
    edit_config(auto_map={"AutoModelForCausalLM": "own.Model"}, attn_implementation="someone/kernel")
    with pytest.raises((ImportError, ValueError)):  # so the config does ask for that kernel
        AutoModelForCausalLM.from_pretrained("model", trust_remote_code=False)
    assert run_on_model()[0] == 0 and not Path("ran").exists()


@pytest.mark.parametrize(
    ("written", "encoding", "newline"),
    [("utf-8", None, "\n"), ("utf-8-sig", None, "\r\n"), ("utf-16", "utf-16", "\r"), ("cp1252", "cp1252", "\n")],
)
def test_windows_do_not_depend_on_how_the_text_was_saved_or_read(written, encoding, newline, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_SIZE", 30)
    (tmp_path / "text").write_text(TEXT, encoding=written, newline=newline)
    source = text.TextSource(tmp_path / "text", encoding, build_tokenizer(), WINDOW, None)
    assert list(source.iter_windows()) == WINDOWS
    assert list(source._replace(max_tokens=20).iter_windows()) == [WINDOWS[0], WINDOWS[1][:4]]
    assert list(source._replace(tokenizer=build_tokenizer(False)).iter_windows()) == [
        x.tolist() for x in IDS.split(WINDOW)
    ]


def test_a_long_text_with_no_line_break_is_read_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_SIZE", 1000)
    (tmp_path / "text").write_text("a " * 200_000)
    iter_windows = text.TextSource(tmp_path / "text", None, build_tokenizer(False), WINDOW, None).iter_windows()
    tracemalloc.start()
    tokens, (_, peak) = sum(map(len, iter_windows)), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert tokens == 200_000 and peak < 200_000
