"""The grouped GEMMs' tiles compile for each GPU, at the sizes of real models."""

import aot
import pytest
import torch
from targets import ALL_TARGETS

from moe_fused import Activation, DispatchPlan, dispatch_plan
from moe_fused.experts.forward import Experts, apply_experts

EXPERTS, TOP_K, HIDDEN, INNER = 16, 8, 2048, 768
TOKENS = {"small": 1, "medium": 64, "large": 1024}
# In fp16 the gradient of `down` has no gather, and a transposed matrix moves the gather to the other operand.
VARIANTS = {"small": (torch.bfloat16, True), "medium": (torch.bfloat16, False), "large": (torch.float16, True)}
GEMMS = {"up_projection_kernel", "grouped_matmul_kernel", "down_projection_backward_kernel", "matrix_gradient_kernel"}


def compile_experts(batches, dtype, is_transposed, hidden=HIDDEN, inner=INNER):
    """The launches only compile, so no tensor needs values."""
    shapes = (EXPERTS, hidden, 2 * inner), (EXPERTS, inner, hidden)
    strides = [(rows * columns, *((1, rows) if is_transposed else (columns, 1))) for _, rows, columns in shapes]
    up, down = (
        torch.empty_strided(*each, dtype=dtype, requires_grad=True) for each in zip(shapes, strides, strict=True)
    )
    for tokens in batches:
        rows = torch.empty(tokens * TOP_K, dtype=torch.int64)
        offsets, kept = torch.empty(EXPERTS, dtype=torch.int32), torch.empty(tokens, TOP_K, dtype=torch.bool)
        states, weights = torch.empty(tokens, hidden, dtype=dtype), torch.empty(tokens, TOP_K)
        inputs = states.requires_grad_(), weights.requires_grad_(), up, down
        plan = DispatchPlan(rows, rows.clone(), offsets, kept)
        output = apply_experts(Experts(up, down, Activation()), states, plan, weights, dtype, "triton", "triton")
        torch.autograd.grad(output, inputs, torch.empty_like(output))


def compile_gemms(target, *arguments):
    reports = [each for each in aot.compile_in_subprocess(target, compile_experts, *arguments) if each.kernel in GEMMS]
    assert len(reports) == 6 * len(arguments[0])
    return reports


@pytest.mark.parametrize("batch", TOKENS)
@pytest.mark.parametrize(
    "target",
    [
        name if name == "sm_90" else pytest.param(name, marks=pytest.mark.slow)
        for name in ALL_TARGETS
        if name != "gfx950"
    ],
)
def test_each_tile_fits_and_uses_the_tensor_cores(target, batch):
    reports = compile_gemms(target, [TOKENS[batch]], *VARIANTS[batch])
    aot.assert_valid_kernels(target, reports)
    for each in reports:
        assert each.uses_tensor_cores and not each.uses_tensor_memory, each
        if ALL_TARGETS[target].backend == "cuda":
            assert each.has_16_byte_async_loads and not each.spilled, each
            has_epilogue_loads = each.kernel == "down_projection_backward_kernel"
            assert has_epilogue_loads or not each.has_16_byte_blocking_loads, each


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_86", "sm_90", "gfx942"])
def test_fp32_tiles_fit(target):
    reports = compile_gemms(target, [TOKENS["large"]], torch.float32, False)
    aot.assert_valid_kernels(target, reports)
    assert not any(each.spilled for each in reports), reports
    assert target == "gfx942" or not any(each.uses_tensor_cores for each in reports), reports  # AMD's are exact


def compile_tf32_experts():
    torch.set_float32_matmul_precision("high")
    try:
        compile_experts([TOKENS["large"]], torch.float32, True)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_86", "sm_90"])
def test_fp32_uses_the_tensor_cores_at_high_precision(target):
    reports = [each for each in aot.compile_in_subprocess(target, compile_tf32_experts) if each.kernel in GEMMS]
    assert len(reports) == 6
    for each in reports:
        assert each.uses_tensor_cores and each.shared <= ALL_TARGETS[target].shared_memory, each


def compile_decoding():
    up, down = (torch.empty(EXPERTS, *shape, dtype=torch.bfloat16) for shape in [(64, 32), (16, 64)])
    for tokens in (1, 256):
        plan = dispatch_plan(torch.empty(tokens, TOP_K, dtype=torch.int64), EXPERTS, backend="triton")
        states, weights = torch.empty(tokens, 64, dtype=torch.bfloat16), torch.empty(tokens, TOP_K)
        apply_experts(Experts(up, down, Activation()), states, plan, weights, torch.bfloat16, "triton")


def test_decoding_takes_four_launches():
    launches = ["build_small_plan", "up_projection_kernel", "grouped_matmul_kernel", "sum_rows"]
    assert [each.kernel for each in aot.compile_in_subprocess("sm_90", compile_decoding)] == 2 * launches


def test_all_batch_sizes_compile_three_variants():
    reports = compile_gemms("sm_90", [1, 2, 3, 16, 17, 100, 193, 256, 1001], torch.bfloat16, True, 32, 16)
    for launch in range(6):
        assert len({each.binary for each in reports[launch::6]}) == 3
