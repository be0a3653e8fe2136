"""Tensors that have no memory of their own for a kernel to read."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from moe_fused import route
from moe_fused.runtime.launcher import Launcher


@pytest.mark.parametrize("wrapped", ["logits", "gradient"])
def test_the_result_of_a_collective_is_routed_as_its_values_are(wrapped, device):
    values, grad_output = torch.randn(5, 12, device=device), torch.randn(5, 2, device=device)

    def run_forward_backward(wrap):
        logits = (wrap(values) if wrapped == "logits" else values).detach().requires_grad_()
        out = route(logits, 2, balance_weight=0.1, backend="triton", bias=values[0])
        (gradient,) = torch.autograd.grad(
            out.weights, logits, wrap(grad_output) if wrapped == "gradient" else grad_output
        )
        return [tensor + 0 for tensor in (*out[:4], gradient)]

    torch.testing.assert_close(
        run_forward_backward(AsyncCollectiveTensor), run_forward_backward(torch.clone), rtol=0, atol=0
    )


def test_fake_logits_launch_nothing(device, monkeypatch):
    monkeypatch.setattr(Launcher, "__call__", None)
    with FakeTensorMode():
        logits = torch.randn(5, 12, device=device, requires_grad=True)
        out = route(logits, 2, balance_weight=0.1, backend="triton")
        assert torch.autograd.grad(out.weights.sum() + out.aux_loss, logits)[0].shape == (5, 12)
