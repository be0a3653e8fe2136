"""The counting sort and the permutation kernels compile for GPUs that are absent."""

import aot
import pytest
import torch
from targets import TARGETS

from moe_fused import Activation, combine_tokens, dispatch_plan, dispatch_tokens, weighted_activation

PLANS = [
    # tokens, k, experts, dtype of the indices, dtype of the priority
    (16384, 8, 256, "int64", None),
    (1, 3, 5, "int32", "bfloat16"),
    (400, 32, 4096, "int16", "float64"),
    (1_000_000, 2, 8, "int64", "float32"),
]
PERMUTATIONS = [
    # k, width, dtype, align, whether the matrices are contiguous, the activation, whether there are biases
    (8, 7168, "bfloat16", 128, True, "swiglu", False),
    (10, 2880, "float32", 1, False, Activation(gate_softcap=4.0, up_softcap=25.0), False),
    (4, 5760, "bfloat16", 1, True, Activation(alpha=1.702, limit=7.0, up_offset=1.0, interleaved=True), True),
]


def compile_plan(tokens, top_k, experts, index_dtype, priority_dtype):
    indices, options = torch.zeros(tokens, top_k, dtype=getattr(torch, index_dtype)), {}
    if priority_dtype:
        options = {"mask": indices[:, 0] == 0, "capacity": 1, "priority": indices.to(getattr(torch, priority_dtype))}
        options["align"] = 48
    dispatch_plan(indices, experts, backend="triton", **options)


def compile_permutation(top_k, width, dtype, align, contiguous, activation, has_biases):
    plan = dispatch_plan(torch.zeros(4, top_k, dtype=torch.int64), 8, align=align, backend="reference")
    hidden = torch.zeros(4, width, dtype=getattr(torch, dtype), requires_grad=True)
    weights = torch.zeros(4, top_k, requires_grad=True)

    def apply_layout(matrix):
        return matrix if contiguous else matrix.T.contiguous().T

    def make_bias(rows):
        return torch.zeros(8, rows.shape[1], requires_grad=True) if has_biases else None

    rows = dispatch_tokens(apply_layout(hidden), plan, backend="triton")
    rows = weighted_activation(
        apply_layout(rows), plan, weights, activation=activation, bias=make_bias(rows), backend="triton"
    )
    out = combine_tokens(apply_layout(rows), plan, weights, bias=make_bias(rows), backend="triton")
    out.backward(apply_layout(torch.zeros_like(out)))


@pytest.mark.parametrize(
    "target", [pytest.param(name, marks=[] if name == "sm_90" else pytest.mark.slow) for name in TARGETS]
)
def test_compiles_in_few_launches_without_spills(target):
    calls = [aot.compile_in_subprocess(target, compile_plan, *each) for each in PLANS]
    calls += [aot.compile_in_subprocess(target, compile_permutation, *each) for each in PERMUTATIONS]
    assert [len(launches) for launches in calls] == [3, 3, 15, 11, 6, 6, 8]
    for reports in calls:
        aot.assert_valid_kernels(target, reports)
        assert not [report for report in reports if report.spilled or report.shared > 64 * 1024]


def test_every_batch_size_takes_one_of_three_variants():
    sizes = [1, 2, 3, 16, 32, 33, 255, 1024, 1025, 4096, 16384, 100_001]
    calls = [aot.compile_in_subprocess("sm_90", compile_plan, tokens, 8, 256, "int64", None) for tokens in sizes]
    assert [len(launches) for launches in calls] == [1] * 8 + [3] * 4
    assert len({tuple(report.binary for report in launches) for launches in calls}) == 3
