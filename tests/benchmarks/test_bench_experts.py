"""The benchmark's "experts" job, its peers, and the throughput report. The timings here are synthetic."""

from types import SimpleNamespace

import pytest
import torch
from cases import experts, peers, registry
from cases.case import Setup
from dense_experts import apply_dense_experts
from measure.results import make_result
from report import command, docs, goals
from torch.utils.flop_counter import FlopCounterMode

TRAINING = "experts/Qwen3 E=128 k=8/16384/bf16"
DECODING = "experts, decoding/Qwen3 E=128 k=8/1/bf16"
BLOCK = "MoE block/Qwen3 E=128 k=8/16384/bf16"
H100 = {"smoke": False, "gpu": "Synthetic H100", "capability": 9, "peak_bytes_per_s": 3.35e12}


def apply_dense(hidden, gate_up, down, indices, weights):
    """Has the signature of `LigerFusedMoEFunction.apply`."""
    assert indices.dtype == torch.int32
    return apply_dense_experts(hidden, weights, gate_up.mT, down.mT, indices.long(), indices >= 0)


def apply_dense_to_slots(
    x, router_scores, token_indices, expert_indices, w1, b1, w2, b2, E, stream_id, activation_type, **options
):
    """Has the signature of SonicMoE's `moe_general_routing_inputs`."""
    assert options.keys() == {"is_inference_mode_enabled", "concat_layout"} and options["concat_layout"]
    by_token = (len(x), -1)
    assert (token_indices.view(by_token).cpu() == torch.arange(len(x))[:, None]).all() and w2.shape[2] == E
    matrices = w1.permute(2, 0, 1), w2.permute(2, 0, 1)
    return apply_dense(x, *matrices, expert_indices.view(by_token), router_scores.view(by_token)), None


@pytest.mark.parametrize("name", [TRAINING, DECODING, BLOCK])
@pytest.mark.parametrize("peer", peers.EXPERTS_PEERS)
def test_a_peer_gets_the_same_tensors_as_transformers(name, peer, monkeypatch):
    library = SimpleNamespace(
        LigerFusedMoEFunction=SimpleNamespace(apply=apply_dense),
        moe_general_routing_inputs=apply_dense_to_slots,
        enums=SimpleNamespace(ActivationType=SimpleNamespace(SWIGLU="swiglu")),
    )
    monkeypatch.setattr(peers, "_import_peer", lambda *_: library)
    monkeypatch.setenv("LIGER_FUSED_MOE_AUTOTUNE", "1")
    builders, setup = registry.BY_NAME[name].builders, Setup(3, torch.float32, torch.device("cpu"), smoke=True)
    expected = builders["eager" if name == BLOCK else "transformers"](setup)()
    torch.testing.assert_close(builders[peer](setup)(), expected, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize("gemm", ["triton", "grouped_mm"])
def test_each_of_our_variants_requests_its_gemm_and_matches_transformers(gemm, monkeypatch, device):
    requested, apply_experts = [], experts.apply_experts
    monkeypatch.setattr(experts, "apply_experts", lambda *args: requested.append(args[-1]) or apply_experts(*args))
    builders, setup = registry.BY_NAME[DECODING].builders, Setup(1, torch.float32, device, smoke=True)
    actual, expected = (builders[name](setup)() for name in (f"ours ({gemm})", "transformers"))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-7)
    assert requested == [gemm]


def test_cublas_does_the_flops_that_the_case_reports():
    case = registry.BY_NAME[TRAINING]
    call = case.builders["cuBLAS"](Setup(case.tokens, torch.float32, torch.device("cpu"), smoke=True))
    with FlopCounterMode(display=False) as counter:
        call()
    assert counter.get_total_flops() * (2048 // 16) * (768 // 8) == case.flops  # a smoke run has smaller matrices
    assert registry.BY_NAME[BLOCK].flops == case.flops == pytest.approx(3.71e12, rel=1e-3)


def test_successive_decoding_calls_read_disjoint_experts_with_the_reported_bytes():
    selections = []
    setup = Setup(1, torch.float32, torch.device("cpu"), smoke=True)
    inputs = experts.Inputs(experts.MODEL_SHAPES["Qwen3"], training=False)
    workload = inputs.build_routed(lambda hidden, indices, *_: selections.append(indices), setup)
    for _ in range(16):
        workload.function(*workload.inputs)
    assert torch.cat(selections).flatten().sort().values.tolist() == list(range(128))
    assert registry.BY_NAME[DECODING].weight_bytes == 8 * 3 * 2048 * 768 * 2


def test_throughput_is_compared_with_its_goal_and_cublas_is_not_a_competitor():
    timings = {"ours": {"wall_us": 7422.0, "device_us": 45.07}, "cuBLAS": {"wall_us": 1.0}}
    results = [make_result(registry.BY_NAME[name], timings, smoke=True) | H100 for name in (TRAINING, DECODING)]
    actual = [(goal.label, goal.value, goal.goal) for goal in goals.evaluate_goals(results) if goal.value]
    assert actual == [
        ("TFLOP/s", pytest.approx(500, rel=1e-3), 550),
        ("share of the memory bandwidth", pytest.approx(0.5, rel=1e-3), 0.8),
    ]
    assert goals.find_slower_timings(results) == []


def test_the_docs_section_of_the_short_form_has_three_tables_in_under_500_words():
    timings = {"wall_us": 7422.0, "device_us": 45.07, "peak_bytes": 2.5e9}
    results = [
        make_result(case, dict.fromkeys(case.builders, timings), smoke=True) | H100
        for case in registry.select_cases("short", [], smoke=False)
    ]
    section = docs.format_section({"Synthetic H100": results}, "performance.png")
    words = section.split()
    for row in ["| full, compiled | 45.1 |", "| Liger | 500 | 667 | 500 | 667 | 2.5 |", "| Qwen3 bf16 | 50% (1×) |"]:
        assert row in " ".join(words)
    assert len(words) < 500


def test_match_is_repeatable_and_each_pattern_must_select_a_case(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["report.py", "--list", "--match", DECODING, "--match", BLOCK])
    assert command.main() == 0 and capsys.readouterr().out.splitlines() == [BLOCK, DECODING]
    monkeypatch.setattr("sys.argv", ["report.py", "--list", "--match", BLOCK, "--match", "misspelt"])
    with pytest.raises(SystemExit):
        command.main()
    assert "'misspelt'" in capsys.readouterr().err
