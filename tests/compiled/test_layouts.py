"""Inputs whose layout in Triton differs from the planned one. Only compiled code can fail on these."""

import contextlib
from unittest import mock

import aot
import pytest
import torch
import triton
import triton.language as tl
from assertions import assert_matches_reference, make_methods
from random_inputs import make_misaligned

from moe_fused.runtime import compiler_checks

LAYOUTS = {
    "dense": lambda x: x,
    "padded": lambda x: torch.nn.functional.pad(x, (0, 16 - x.shape[1] % 16))[:, : x.shape[1]],
    "odd": lambda x: torch.nn.functional.pad(x, (0, 1))[:, :-1],
    "shifted": make_misaligned,
}


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("experts", "top_k", "dtype", "bias_dtype", "layout"),
    [
        (128, 8, "float32", "bfloat16", "dense"),
        (66, 2, "float32", "float32", "dense"),
        (132, 8, "bfloat16", "bfloat16", "dense"),
        (60, 4, "bfloat16", "bfloat16", "padded"),
        (60, 4, "bfloat16", None, "padded"),
        (96, 16, "bfloat16", None, "odd"),
        (132, 31, "bfloat16", None, "shifted"),
    ],
)
def test_unplanned_load_widths_match_the_reference(experts, top_k, dtype, bias_dtype, layout, device):
    logits = LAYOUTS[layout](torch.randn(11, experts, device=device).to(getattr(torch, dtype)))
    bias = bias_dtype and (0.02 * torch.randn(experts, device=device)).to(getattr(torch, bias_dtype))
    assert_matches_reference(logits, top_k, score="sigmoid", bias=bias, balance_weight=0.1)


@pytest.mark.compiled
@pytest.mark.parametrize("layout", ["padded", "odd", "shifted"])
def test_both_methods_match_the_reference_on_strided_rows(layout, device):
    logits = LAYOUTS[layout](torch.randn(11, 72, device=device).bfloat16())
    assert_matches_reference(logits, 4, balance_weight=0.1, **make_methods(72, 16, 2, device))


@pytest.mark.compiled
def test_a_misaligned_bias_matches_the_reference(device):
    logits, bias = torch.randn(11, 128, device=device), make_misaligned(0.02 * torch.randn(128, device=device))
    assert_matches_reference(logits, 4, bias=bias, **make_methods(128, 16, 2, device))


def sum_rows(values, out, interleaved: tl.constexpr):
    """Each lane loads one value. With `interleaved`, a row's lanes are bits 0, 1 and 4 of their ids."""
    block = tl.reshape(tl.load(values + tl.arange(0, 32)), (2, 4, 4))
    if interleaved:
        block = tl.permute(block, (1, 0, 2))
    tl.store(out + tl.arange(0, 4), tl.sum(tl.reshape(block, (4, 8)), 1))


def compile_guarded(interleaved):
    kernel = triton.jit(sum_rows)
    with mock.patch.object(compiler_checks, "HAS_REDUCTION_BUG", True):
        compiler_checks.install_reduction_check(kernel)
    for _ in range(2):  # a rejected kernel must not stay in the cache
        with pytest.raises(RuntimeError, match=r"Install Triton 3\.8") if interleaved else contextlib.nullcontext():
            kernel[(1,)](torch.empty(32), torch.empty(4), interleaved, num_warps=1, enable_fp_fusion=True)


@pytest.mark.parametrize(("interleaved", "launches"), [(False, 2), (True, 0)])
def test_a_miscompiled_reduction_is_never_launched(interleaved, launches):
    assert len(aot.compile_in_subprocess("sm_90", compile_guarded, interleaved)) == launches
