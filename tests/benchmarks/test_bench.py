"""The benchmark's cases, goals, report and commands. The figures here are made up to exercise the arithmetic."""

import contextlib
import gc
import json
import os
import runpy
import subprocess
import sys
import weakref
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from cases import peers, registry
from cases import route as route_cases
from cases.case import OURS, Case, Goal, Setup, UnavailableError, get_base_name
from measure import case_runner, results, workers
from report import docs, goals, tables

BENCH = Path(__file__).parents[2] / "bench"
CASES = list(registry.BY_NAME.values())
# The swapped routers have tests of their own against the original ones.
FIRST_OF_EACH_JOB = {case.job: case for case in reversed(CASES) if not case.job.startswith(("swapped", "scaling"))}
TOKEN_JOBS = ("dispatch_tokens", "dispatch_tokens with dispatch_plan", "weighted_swiglu", "combine_tokens")
NOT_COMPARABLE = ("copy", "ours in fp32", "compiled, bf16 logits", "triton_kernels", "Transformer Engine", "SGLang")
NOT_COMPARABLE += ("cuBLAS", "Liger", "SonicMoE")
TIES_MATTER = ("plain, decoding", "plain with dispatch_plan")  # `torch.topk` orders equal bf16 logits in its own way
REAL_SHAPES = [(8, 2), (16, 1), (60, 4), (64, 8), (128, 4), (128, 8), (160, 6), (256, 8), (288, 8), (384, 8)]
REAL_SHAPES += [(512, 10), (896, 16)]


def make_result(name, case_goals=(), **builders):
    job, shape, tokens, dtype = name.split("/")
    case = Case(job, shape, int(tokens), {"bf16": torch.bfloat16, "fp32": torch.float32}[dtype], {}, case_goals)
    return results.make_result(case, builders, smoke=True) | {"smoke": False, "gpu": "Made-up GPU"}


def assert_near(actual, expected, dtype, name):
    error, size = (actual.double() - expected.double()).norm(), expected.double().norm()
    assert size > 0 and error <= (2**-6 if dtype == torch.bfloat16 else 1e-4) * size, name


def run_python(*arguments):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run([sys.executable, *arguments], capture_output=True, encoding="utf-8", env=environment)


def test_the_registry_is_well_formed():
    for case in CASES:
        assert next(iter(case.builders)) == OURS
        assert {goal.against for goal in case.goals} <= set(case.builders)


@pytest.mark.parametrize("entry", ["full", "plain", "Router", "FisherRao", "Takagi", "dispatch_plan", "swapped router"])
def test_each_entry_point_is_swept_over_sizes_and_dtypes_eager_and_compiled(entry):
    actual = [case for case in CASES if case.job.startswith(entry)]
    assert {case.tokens for case in actual} >= {1, 1_000_000}
    assert {case.dtype for case in actual} in ({torch.bfloat16, torch.float32}, {torch.int64})
    assert all({"ours", "ours compiled", "eager", "compiled"} <= set(case.builders) for case in actual)
    assert {f"E={experts}" for experts, _ in REAL_SHAPES} <= {word for case in actual for word in case.shape.split()}
    assert any(case.short for case in actual)


def test_the_goals_form_contains_the_main_goals_at_every_real_shape():
    covered = {
        (case.job, " ".join(case.shape.split()[:2]), case.tokens, *goal[:3])
        for case in registry.select_cases("goals", [], smoke=False)
        for goal in case.goals
    }
    for shape in (f"E={experts} k={top_k}" for experts, top_k in REAL_SHAPES):
        for tokens in (4096, 16_384, 65_536):
            speedup = 12 if shape.split()[0] in ("E=64", "E=128", "E=160", "E=256") else 10
            for goal in [("compiled", "device", speedup), ("compiled", "wall", 3), ("ours in fp32", "device", 2)]:
                assert ("full", shape, tokens, *goal) in covered
        assert ("plain", shape, 16_384, "triton_kernels", "device", 3) in covered
        for job, tokens in [("plain", 16_384), ("plain, decoding", 1), ("plain, decoding", 256)]:
            assert (job, shape, tokens, "eager", "wall", 1) in covered


def test_the_short_form_contains_the_jobs_that_people_train_with_and_data_that_is_hard_for_us():
    assert {case.name for case in registry.select_cases("short", [], smoke=False)} >= {
        "full/E=128 k=8 rank=96 depth=3/16384/fp32",
        "full/E=256 k=8 rank=192 depth=3/16384/fp32",
        "full/E=256 k=8 rank=32 depth=3/16384/bf16",
        "sigmoid, bias and groups/E=256 k=8/16384/fp32",
        "sigmoid, bias, groups and balance/E=256 k=8/16384/fp32",
        "softmax and groups/E=160 k=6/16384/fp32",
        "softmax and balance/E=128 k=8/16384/fp32",
        "softmax and balance/E=512 k=10/16384/fp32",
        "full/E=256 k=8 rank=32 depth=3, sharp logits/16384/bf16",
        "sigmoid, bias and groups/E=256 k=8, large bias/16384/fp32",
    }


def test_a_run_that_is_cut_short_keeps_the_whole_layer_and_loses_the_variations():
    names = [case.name for case in registry.select_cases("short", [], smoke=False)]
    assert names[:30] == registry.FIRST and names[0].startswith("MoE block/")
    assert names.index("full/E=512 k=10 rank=32 depth=3/16384/bf16") < min(
        i for i, x in enumerate(names) if "sharp" in x
    )
    assert [case.name for case in registry.select_cases("all", [], smoke=False)][: len(names)] == names


@pytest.mark.parametrize("job", ["plain, decoding", "sigmoid, bias and groups, decoding", "dispatch_plan"])
def test_decoding_is_swept_from_one_token_to_256(job):
    assert {case.tokens for case in CASES if case.job == job and "E=256" in case.shape} >= {1, 2, 4, 16, 64, 256}


FAKE_SGLANG = """
from sglang.kernels.kernel_api_logging import debug_kernel_api
from sglang.kernels.ops.moe import moe_route_warp

from moe_fused import Groups, route


@debug_kernel_api
def moe_fused_gate(x, bias, k, score, *, routed_scaling_factor, apply_routed_scaling_factor_on_output, **groups):
    assert not moe_route_warp.covered(x.dtype)
    groups = Groups(groups["num_expert_group"], groups["topk_group"]) if groups else None
    scale = routed_scaling_factor if apply_routed_scaling_factor_on_output else 1.0
    return route(x, k, score=score, bias=bias, groups=groups, scale=scale, backend="reference")[:2]
"""


@pytest.mark.parametrize("job", [job for job, case in FIRST_OF_EACH_JOB.items() if peers.SGLANG in case.builders])
def test_sglangs_router_is_loaded_without_its_package_and_given_the_same_job(job, tmp_path, monkeypatch, device):
    (tmp_path / "moe_fused_gate.py").write_text(FAKE_SGLANG)
    monkeypatch.setattr(
        peers, "_import_peer", lambda name, _: SimpleNamespace(**runpy.run_path(tmp_path / f"{name}.py"))
    )
    builders = FIRST_OF_EACH_JOB[job].builders
    setup = Setup(6, torch.float32, device, smoke=True, backend="reference")
    torch.testing.assert_close(builders[peers.SGLANG](setup)(), builders[OURS](setup)()[:2])
    assert not any(name.startswith("sglang") for name in sys.modules)


def test_sharp_logits_and_a_large_bias_reach_route(monkeypatch, device):
    monkeypatch.setattr(route_cases, "route", spy := mock.Mock(wraps=route_cases.route))
    setup = Setup(64, torch.float32, device, smoke=True, backend="reference")
    for data, logit_std, bias_mean in [("", 1, 0), (", sharp logits", 8, 0), (", large bias", 1, 5)]:
        registry.BY_NAME[f"sigmoid, bias and groups/E=256 k=8{data}/16384/fp32"].builders[OURS](setup)()
        assert spy.call_args.args[0].std().item() == pytest.approx(logit_std, rel=0.05)
        assert spy.call_args.kwargs["bias"].mean().item() == pytest.approx(bias_mean, abs=0.02)


@pytest.mark.parametrize(
    ("always_sorts", "job", "expected"),
    [
        (False, "plain", ["topk"]),
        (False, "plain with dispatch_plan", ["topk", "sort"]),
        (True, "plain", None),
        (True, "plain with dispatch_plan", ["topk", "sort"]),
    ],
)
def test_either_release_of_triton_kernels_is_timed_only_on_the_work_that_ours_does(
    always_sorts, job, expected, monkeypatch, device
):
    done = []

    def topk(logits, k):
        done.append("topk")
        return logits.topk(k)

    def topk_and_sort(logits, k):
        values = topk(logits, k).values
        done.append("sort")
        return SimpleNamespace(vals=values, gate_scal=values)

    older = SimpleNamespace(topk=topk, routing=lambda logits, k: (topk_and_sort(logits, k), None, None))
    newer = SimpleNamespace(topk=topk_and_sort, SparseMatrix=SimpleNamespace)
    monkeypatch.setattr(peers, "_import_peer", lambda *_: newer if always_sorts else older)
    build = registry.BY_NAME[f"{job}/E=8 k=2/16384/bf16"].builders["triton_kernels"]
    with pytest.raises(UnavailableError, match="sorts by expert") if expected is None else contextlib.nullcontext():
        build(Setup(4, torch.float32, device, smoke=True))()
    assert done == (expected or [])


def test_a_ratio_is_taken_against_the_faster_variant_and_not_while_a_variant_is_missing():
    def make_results(one_hot):
        measurements = {"ours": {"device_us": 10}, "compiled": {"device_us": 200}, "compiled (one-hot)": one_hot}
        return [make_result("full/E=8/4096/bf16", [Goal("compiled", "device", 10)], **measurements)]

    for one_hot, ratio in [({"device_us": 70}, 7), ({"device_us": 900}, 20), ({"error": "failed"}, None)]:
        assert [verdict.value for verdict in goals.evaluate_goals(make_results(one_hot))] == [ratio]
        assert f"is {ratio or '-'} times as fast" in next(tables.format_headlines(make_results(one_hot)))
    for job in ("full", "Router", "Takagi alone"):
        assert {"eager (one-hot)", "compiled (one-hot)"} <= set(FIRST_OF_EACH_JOB[job].builders)


def test_our_variants_get_fp32_and_ten_times_the_tokens(device):
    setup = Setup(3, torch.bfloat16, device, smoke=True, backend="reference")
    (gradient,) = registry.BY_NAME["plain/E=8 k=2/16384/bf16"].builders["ours in fp32"](setup)()
    assert (gradient.shape, gradient.dtype) == ((3, 8), torch.float32)
    (gradient,) = registry.BY_NAME["scaling/plain, E=8 k=2/10000/bf16"].builders["ours on 10× the tokens"](setup)()
    assert (gradient.shape, gradient.dtype) == ((30, 8), torch.bfloat16)


@pytest.mark.parametrize("job", FIRST_OF_EACH_JOB)
def test_the_implementations_of_a_job_give_the_same_result(job, device):
    case = FIRST_OF_EACH_JOB[job]
    dtype = torch.float32 if job in TIES_MATTER else case.dtype
    setup = Setup(6, dtype, device, smoke=True)
    torch.compiler.reset()
    ours = case.builders[OURS](setup)()
    for name in sorted(case.builders):
        if get_base_name(name) not in (OURS, *NOT_COMPARABLE):
            for actual, expected in zip(case.builders[name](setup)(), ours, strict=False):  # ours may add the counts
                assert_near(actual, expected, dtype if job in TOKEN_JOBS else expected.dtype, name)


@pytest.mark.parametrize("job", [*TOKEN_JOBS, "MoE block"])
def test_the_token_functions_and_the_block_are_swept_from_one_token_at_both_models_shapes(job):
    actual = [case for case in CASES if case.job in (job, f"{job}, decoding")]
    covered = {(word, case.tokens) for case in actual for word in case.shape.split()}
    assert covered >= {(experts, tokens) for experts in ("E=128", "E=256") for tokens in (1, 256, 4096, 16_384, 65_536)}
    assert all({"ours", "ours compiled", "eager", "compiled"} <= set(case.builders) for case in actual)
    assert any(case.short for case in actual)


@pytest.mark.parametrize("job", ["dispatch_tokens", "weighted_swiglu", "combine_tokens"])
def test_a_token_functions_copy_moves_the_bytes_of_its_inputs_and_results(job, device):
    setup = Setup(6, torch.bfloat16, device, smoke=True, backend="reference")
    decoding, training = (FIRST_OF_EACH_JOB[name].builders for name in (f"{job}, decoding", job))
    (result,), (gradient, *_) = decoding[OURS](setup)(), training[OURS](setup)()
    forward = gradient.nbytes + result.nbytes
    reads_its_input_again = job != "dispatch_tokens"
    assert 2 * decoding["copy"](setup)().nbytes == forward
    assert 2 * training["copy"](setup)().nbytes == 2 * forward + reads_its_input_again * gradient.nbytes


class FakeTransformerEngine:
    """The three calls of Transformer Engine that the token jobs make, with its signatures, in plain PyTorch."""

    def moe_permute(self, inp, routing_map, num_out_tokens, max_token_num=-1, map_type="mask"):
        indices = routing_map if map_type == "index" else routing_map.nonzero()[:, 1].view(len(inp), -1)
        assert num_out_tokens == indices.numel()
        return inp[indices.flatten().argsort(stable=True) // indices.shape[1]], indices

    def moe_unpermute(self, inp, row_id_map, merging_probs=None, restore_shape=None, map_type="mask"):
        weights = merging_probs if map_type == "index" else merging_probs.gather(1, row_id_map)
        rows = inp[row_id_map.flatten().argsort(stable=True).argsort()].unflatten(0, weights.shape)
        return (rows * weights[..., None]).sum(1).view(restore_shape)

    def ScaledSwiGLU(self):
        return lambda x, scales: torch.nn.functional.silu(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1] * scales[:, None]


@pytest.mark.parametrize("job", TOKEN_JOBS[1:])
def test_transformer_engine_is_given_the_same_routing_and_tensors(job, monkeypatch, device):
    monkeypatch.setattr(peers, "_import_peer", lambda *_: FakeTransformerEngine())
    builders = FIRST_OF_EACH_JOB[job].builders
    setup = Setup(6, torch.float32, device, smoke=True, backend="reference")
    te_builders = [build for name, build in builders.items() if get_base_name(name) == peers.TRANSFORMER_ENGINE]
    assert te_builders
    for build in te_builders:
        torch.testing.assert_close(build(setup)()[0], builders[OURS](setup)()[0])


def test_deepseeks_block_runs_on_one_set_of_weights_that_ends_with_its_case(device):
    case = registry.BY_NAME["MoE block/DeepSeek V3 E=256 k=8/16384/bf16"]
    setup = Setup(6, torch.bfloat16, device, smoke=True, backend="reference")
    ours, original = (case.builders[name].args[0](setup) for name in (OURS, "eager"))
    assert all(a is b for a, b in zip(ours.parameters, original.parameters, strict=True))
    assert_near(ours.function(*ours.inputs)[0], original.function(*original.inputs)[0], torch.bfloat16, "output")
    weights = [weakref.ref(weight) for weight in ours.parameters]
    del ours, original
    gc.collect()
    assert not any(weight() is not None for weight in weights)


def test_one_tokens_block_is_held_against_both_of_transformers_ways():
    for case in registry.select_cases("all", ["MoE block"], smoke=False):
        assert ("eager (batched_mm)" in case.builders) == (case.tokens == 1)


def test_a_peer_that_is_installed_but_cannot_load_is_only_left_out(tmp_path, monkeypatch):
    (tmp_path / "broken_peer.py").write_text("raise RuntimeError('no shared library\\nadvice')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UnavailableError, match=r"^no shared library$"):
        peers._import_peer("broken_peer", SimpleNamespace(is_cuda=True))


def test_a_failing_or_missing_implementation_does_not_stop_the_others():
    def missing(setup):
        raise UnavailableError("not installed")

    builders = {"ours": lambda setup: lambda: 1 / 0, "peer": missing, "eager": lambda setup: lambda: None}
    measurements = case_runner.CaseRunner(
        Case("job", "shape", 8, torch.float32, builders, cold=True), smoke=True
    ).measure_all()
    assert measurements["ours"] == {"error": "ZeroDivisionError: division by zero"}
    assert measurements["peer"] == {"skipped": "not installed"}
    assert set(measurements["eager"]) == {"first_call_s", "wall_us"}


def test_a_failed_capture_keeps_every_wall_time_and_the_device_times_that_the_goals_need(monkeypatch):
    errors = []

    def replay(call, setup):
        errors.extend(call())
        return {"device_us": 1 / (not errors)}

    monkeypatch.setattr(case_runner, "measure_replays", replay)
    builders = {"ours": lambda setup: list, "extra": lambda setup: lambda: [1], "eager": lambda setup: list}
    case = Case("job", "shape", 8, torch.float32, builders, (Goal("eager", "device", 1),))
    measurements = case_runner.CaseRunner(case, smoke=True).measure_all()
    assert set(measurements["ours"]) == set(measurements["eager"]) == {"wall_us", "device_us"}
    assert set(measurements["extra"]) == {"wall_us", "error"}


def test_a_batch_fits_the_workers_and_the_memory():
    sized = [SimpleNamespace(name=n, memory=m) for n, m in zip("abcdefg", [6, 5, 1, 1, 1, 99, 1], strict=True)]
    actual = ["".join(case.name for case in batch) for batch in workers.split_into_batches(sized, 3, 10)]
    assert actual == ["acd", "beg", "f"]


def test_a_worker_that_dies_is_reported_and_a_spent_budget_is_not(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    unknown = replace(CASES[0], job="not in the worker's table")
    assert list(workers.run_cases([unknown], 1, 0, smoke=True)) == []
    (failure,) = workers.run_cases([unknown], 1, 300, smoke=True)
    assert failure["contenders"] == {"ours": {"error": "the case's process ended with status 1"}}


def test_the_report_has_the_worst_ratios_first_the_slower_timings_and_the_distance_from_a_copy():
    expected = [
        ("compiled", "device", 10),
        ("compiled", "wall", 1),
        ("peer", "device", 2),
        ("ours ×10", "memory", 11, True),
    ]
    measurements = {
        "ours": {"device_us": 10, "wall_us": 100, "peak_bytes": 8, "first_call_s": 2},
        "ours ×10": {"device_us": 1, "peak_bytes": 96},
        "compiled": {"device_us": 50, "wall_us": 300, "peak_bytes": 20},
        "eager": {"device_us": None, "wall_us": 80},
        "peer": {"skipped": "not installed"},
        "copy": {"device_us": 2.5},
    }
    measured = [make_result("full/E=8/4096/bf16", [Goal(*goal) for goal in expected], **measurements)]
    assert [
        (v.label, v.value, v.attainment >= 1) for v in goals.sort_worst_first(list(goals.evaluate_goals(measured)))
    ] == [
        ("compiled / ours, device", 5, False),
        ("ours ×10 / ours, memory", 12, False),
        ("compiled / ours, wall", 3, True),
        ("first call, seconds", 2, True),
    ]
    assert goals.find_slower_timings(measured) == [(0.8, "full/E=8/4096/bf16", "eager", "wall")]
    brief, whole = (" ".join(tables.format_report(measured, brief).split()) for brief in (True, False))
    for part in [
        "is 5 times as fast as `torch.compile` in device time and 3 times in wall time",
        "2 of 4 measured goals are missed",
        "| full | peer / ours, device | ≥ 2 | - | 0 | 0 | 1 |",
        "| full/E=8/4096/bf16 | eager | wall | 0.8 |",
        "| full | 4 |",
        "peer (not installed)",
    ]:
        assert part in brief and part in whole
    assert "| 5 / 3 / 2.5 |" in whole and "| 5 / 3 / 2.5 |" not in brief


@pytest.mark.needs("matplotlib")
def test_the_docs_are_written_from_the_latest_saved_results(tmp_path):
    saved, page, name = tmp_path / "gpu.jsonl", tmp_path / "performance.md", CASES[0].name
    page.write_text(f"before\n{docs.BEGIN}\nstale\n{docs.END}\nafter\n")
    docs.write_docs(page, {})
    assert "No results" in page.read_text() and not page.with_suffix(".png").exists()

    results.append_result(saved, make_result(name, ours={"device_us": 777}, eager={"device_us": 888}))
    results.append_result(saved, make_result(name, ours={"device_us": 12.5}))
    docs.write_docs(page, results.load_results(saved))
    text = page.read_text(encoding="utf-8")
    assert text.startswith("before\n") and text.endswith("\nafter\n") and "(performance.png)" in text
    assert "Made-up GPU" in text and torch.__version__ in text and "12.5" in text
    assert not any(old in text for old in ("777", "888", "stale", "No results"))
    assert page.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_a_smoke_run_saves_resumes_and_never_reaches_the_docs(tmp_path):
    saved, name = tmp_path / "smoke.jsonl", "dispatch_plan by priority/E=8 k=2/16384/int64"
    arguments = (BENCH / "report.py", "--smoke", "--match", name, "--out", saved, "--resume")
    for _ in range(2):
        run = run_python(*arguments)
        assert run.returncode == 0 and "not a speed result" in run.stdout, run.stderr
    (line,) = map(json.loads, saved.read_text().splitlines())
    assert line["name"] == name and line["smoke"] and line["versions"]["torch"] == torch.__version__
    assert all(set(entry) == {"wall_us"} for entry in line["contenders"].values())
    with pytest.raises(ValueError, match="not a speed result"):
        docs.write_docs(tmp_path / "performance.md", results.load_results(saved))


@pytest.mark.needs("pytest_benchmark")
def test_pytest_bench_runs_in_smoke_mode(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # pytest-benchmark turns itself off in a worker
    options = [
        "--smoke",
        "-k",
        "dispatch_plan and eager and int64 and 16384 and not priority",
        "-p",
        "no:cacheprovider",
        f"--benchmark-json={tmp_path}/b.json",
    ]
    run = run_python("-P", "-m", "pytest", BENCH, *options)
    assert run.returncode == 0 and "not a speed result" in run.stdout, run.stdout
    rows = json.loads((tmp_path / "b.json").read_text())["benchmarks"]
    assert len(rows) == 2 and all(row["extra_info"]["smoke"] for row in rows)
