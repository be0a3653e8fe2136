"""A dense reference for the experts, with no dispatch plan and no sorting."""

import pytest
import torch
import torch.nn.functional as F


def apply_swiglu(rows):
    gate, up = rows.chunk(2, -1)
    return F.silu(gate) * up


def apply_dense_experts(hidden, weights, gate_up, down, indices, kept, activation=apply_swiglu):
    """Apply every expert to every token, and sum the selected experts' outputs."""
    mixture = (F.one_hot(indices, len(down)) * weights.where(kept, 0)[..., None]).sum(-2)
    rows = torch.einsum("...i,eio->...eo", hidden.where(kept.any(-1, keepdim=True), 0), gate_up)
    return torch.einsum("...e,...ei,eio->...o", mixture, activation(rows), down)


def run_with_gradients(function, inputs, upstream):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*inputs)
    return out, *torch.autograd.grad(out, inputs, upstream.to(out.dtype), allow_unused=True)


@pytest.fixture
def nan_in_new_memory():
    """In deterministic mode `torch.empty` fills its result, so an element that is left unwritten shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
