"""A generated batch of the user's own shape, and the times. The timers are mocked, so the timed calls run anywhere."""

import functools
import re
from pathlib import Path

import pytest
import torch

from moe_fused.benchmark import timing
from moe_fused.cli import benchmark, synthetic


@pytest.fixture
def timed_results(run_command, skip_check, monkeypatch):
    """The result of each timed call. The n-th takes n µs on the device, and 10 n on the wall."""
    results = []
    monkeypatch.setattr(benchmark, "can_measure", lambda device: True)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(timing, "measure_device_us", lambda call: results.append(call()) or float(len(results)))
    monkeypatch.setattr(timing, "measure_wall_us", lambda call: 10.0 * len(results))
    return results


def assert_gradients_close(results):
    for gradients in results[1:]:
        for actual, expected in zip(gradients, results[0], strict=True):
            assert expected.any() and (actual - expected).float().norm() <= 2**-5 * expected.float().norm()


def test_the_users_shape_is_routed_and_checked_with_neither_method(run_command):
    status, printed, _ = run_command(*["--experts", "32", "--top-k", "8", "--tokens", "40", "--out", "o.pt"])
    assert status == 0 and "40 tokens, 32 experts" in printed and "  softmax top-8\n" in printed
    assert " ok\n" in printed and torch.load("o.pt")["indices"].shape == (40, 8)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(
            (f"--hidden 8 --inner 8 --{name} {value}", f"--{name}: must be a positive integer")
            for name in ("experts", "tokens", "hidden", "inner")
            for value in (0, -1)
        ),
        ("--experts 1", "--experts must be from 2 to 4096, got 1"),
        ("--experts 4097", "--experts must be from 2 to 4096, got 4097"),
        ("--experts 64 --top-k 0", "--top-k for 64 experts must be from 1 to 32, got 0"),
        ("--experts 64 --top-k 33", "--top-k for 64 experts must be from 1 to 32, got 33"),
        ("--experts 4096 --tokens 65537", "--tokens times --experts must be at most 268,435,456"),
        (f"--tokens {10**30}", "--tokens times --experts must be at most"),
        ("--hidden 65537 --inner 8", "--hidden must be at most 65,536"),
        ("--hidden 8 --inner 65537", "--inner must be at most 65,536"),
        ("--experts 4096 --hidden 4096 --inner 4096", "the layer's weights"),
        ("--tokens 1000000 --hidden 8192 --inner 8", "the layer's rows"),
        ("--hidden 8", "--hidden and --inner must be given together"),
        ("--experts 32 --ranks 64", "--ranks must divide the 32 experts"),
    ],
)
def test_a_bad_size_gets_one_line_and_status_2_before_the_batch_exists(options, cause, run_command, monkeypatch):
    monkeypatch.setattr(synthetic.Shape, "generate_logits", lambda shape: pytest.fail("allocated"))
    status, printed, error = run_command(*options.split())
    assert (status, printed) == (2, "") and cause in error and error.count("\n") == 1


def test_a_layer_that_the_gpu_cannot_fit_is_rejected(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (24 * 2**30, 24 * 2**30))
    synthetic.Shape(4096, 128, 2048, 768).check_limits(8, torch.device("cuda"))
    with pytest.raises(synthetic.UsageError, match=r"needs over 42\.7 GiB, and the GPU has 24\.0 free"):
        synthetic.Shape(4096, 256, 7168, 2048).check_limits(8, torch.device("cuda"))


@pytest.mark.parametrize(
    ("options", "baseline_count"),
    [("--rank 9 --depth 2", 4), ("--score sigmoid --bias bias.pt --groups 4,2 --scale 2.5 --no-normalize", 2)],
)
def test_pytorch_is_timed_on_the_same_computation_whatever_the_options(
    options, baseline_count, run_command, timed_results, monkeypatch
):
    monkeypatch.setattr(benchmark, "MAX_TIMED_LOGITS", 12)  # only a file is sampled
    torch.save(torch.randn(12) / 10, "bias.pt")
    status, printed, _ = run_command("--experts", 12, "--top-k", 3, "--tokens", 20, *options.split())
    assert status == 0 and len(timed_results) == 1 + baseline_count and timed_results[0][0].shape == (20, 12)
    assert printed.split()[-4:] == [
        f"{1 + baseline_count}.0",
        f"{1 + baseline_count}.00x",
        f"{1 + baseline_count}0.0",
        f"{1 + baseline_count}.00x",
    ]
    assert_gradients_close(timed_results)


@pytest.mark.parametrize("options", ["", "--score sigmoid --bias bias.pt --groups 4,2 --rank 9 --depth 1"])
def test_the_whole_layer_is_timed_against_pytorch_on_the_same_weights(options, run_command, timed_results, monkeypatch):
    monkeypatch.setattr(
        benchmark, "benchmark_layer", functools.partial(benchmark.benchmark_layer, dtype=torch.float32)
    )  # so no ties
    monkeypatch.setattr(
        timing, "measure_wall_us", lambda call: call() and 1.0
    )  # a second pass, which untracked state rejects
    torch.save(torch.randn(12) / 10, "bias.pt")
    assert (
        run_command(
            *["--experts", "12", "--top-k", "3", "--tokens", "20", "--hidden", "16", "--inner", "8"], *options.split()
        )[0]
        == 0
    )
    layers = timed_results[len(timed_results) // 2 :]
    assert [x.shape for x in layers[0]] == [(20, 16), (12, 16), (12, 16, 16), (12, 8, 16)] and len(layers) >= 3
    assert_gradients_close(layers)


def test_the_docs_show_the_table_as_it_is_printed(run_command, timed_results):
    def normalize_table(text):
        return re.sub(r"[0-9]+\.[0-9]+x?", "…", " ".join(text.split()))

    printed = run_command("--experts", 32, "--top-k", 8, "--tokens", 4096)[1]
    page = (Path(__file__).parents[2] / "docs" / "cli.md").read_text(encoding="utf-8")
    assert normalize_table(printed[printed.index("Times:") :]) in normalize_table(page)


def test_a_baseline_that_cannot_run_or_be_captured_leaves_the_rest_of_the_table(timed_results, monkeypatch, capsys):
    def raise_out_of_memory():
        raise torch.OutOfMemoryError("CUDA out of memory.\nAdvice")

    monkeypatch.setattr(timing, "measure_device_us", lambda call: call())
    monkeypatch.setattr(timing, "measure_wall_us", lambda call: 8.0)
    benchmark.print_times("a job", {"moe_fused": lambda: 2.0, "large": raise_out_of_memory, "waits": lambda: None})
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[2:]]
    assert rows == ["moe_fused 2.0 1.00x 8.0 1.00x", "waits - - 8.0 1.00x", "large cannot run: CUDA out of memory."]
    with pytest.raises(torch.OutOfMemoryError):
        benchmark.print_times("a job", {"moe_fused": raise_out_of_memory})
