"""A call that hits the launch cache must launch the same kernels as an uncached one."""

import pytest
import torch
import triton
from assertions import assert_matches_reference, make_methods

from moe_fused import route
from moe_fused.routing import launch

pytestmark = [
    pytest.mark.compiled,
    pytest.mark.skipif(triton.knobs.runtime.interpret, reason="the interpreter's launches are not cached"),
]


def test_a_repeated_call_is_not_planned_again_and_reads_its_own_tensors(device, monkeypatch):
    settings = {"balance_weight": 0.1, **make_methods(12, 4, 1, device)}
    assert_matches_reference(torch.randn(5, 12, device=device), 2, **settings)
    monkeypatch.setattr(launch, "build_kernel_config", None)
    assert_matches_reference(torch.randn(5, 12, device=device), 2, **settings)


def test_calls_that_differ_only_in_a_layout_or_a_number_are_distinguished(device):
    memory = torch.randn(128, device=device)
    views = memory[:32].view(4, 8), memory[1:33].view(4, 8), memory[:32].view(8, 4).T, memory[:40].view(5, 8)
    for logits in 2 * (*views, torch._neg_view(views[0])):
        for scale in 1.0, 2.0:
            actual, expected = (route(logits, 2, scale=scale, backend=name) for name in ("triton", "reference"))
            torch.testing.assert_close(actual[:4], expected[:4])


def test_one_tensor_passed_as_two_arguments_is_not_cached(device):
    logits, takagi = torch.randn(5, 12, device=device), make_methods(12, 4, 1, device)["takagi"].eval()
    ones, others = torch.tensor([[0, 1, 1, 0, 1], [2, 2, 1, 0, 0]], device=device).clone().unbind()
    for leaves in ones, others.clone():
        actual, expected = (
            route(logits, 2, takagi=takagi, mask=ones, leaves=leaves, backend=name) for name in ("triton", "reference")
        )
        torch.testing.assert_close(actual[:4], expected[:4])


def test_a_profiler_sees_every_launch(device):
    logits, seen = torch.randn(4, 8, device=device), []
    route(logits, 2, backend="triton")
    triton.knobs.runtime.launch_enter_hook.add(hook := lambda launch: seen.append(launch.get()["name"]))
    try:
        route(logits, 2, backend="triton"), route(logits, 2, backend="triton")
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(hook)
    assert seen == ["forward_kernel"] * 2
