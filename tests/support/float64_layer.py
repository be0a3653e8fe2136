"""The output and gradients of an `MoE` for given expert indices, and a dense float64 oracle for them."""

from typing import NamedTuple

import pytest
import torch
from dense_experts import apply_dense_experts
from torch import Tensor

# The largest norm of the error, relative to the norm of the expected tensor. For the 16-bit dtypes it is four times
# the machine epsilon, since a result passes through several roundings.
TOLERANCES = {torch.bfloat16: 2**-5, torch.float16: 2**-8, torch.float32: 1e-4}
parametrize_dtype = pytest.mark.parametrize("dtype", list(TOLERANCES), ids=str)


class LayerResults(NamedTuple):
    output: Tensor
    grad_hidden: Tensor
    grad_router: Tensor
    grad_gate_up: Tensor  # of the selected experts only
    grad_down: Tensor  # of the selected experts only


def run_layer(layer, hidden, indices, grad_output):
    """Runs both passes, and asserts that exactly the experts in `indices` have non-zero gradients."""
    hidden = hidden.detach().requires_grad_()
    output, _ = layer(hidden, indices=indices)
    inputs = hidden, layer.router.weight, layer.gate_up, layer.down
    grad_hidden, grad_router, *expert_gradients = torch.autograd.grad(output, inputs, grad_output)
    selected = indices.unique()
    for gradient in expert_gradients:
        assert gradient.any((1, 2)).nonzero().flatten().tolist() == selected.tolist()  # NaN is true
    return LayerResults(output.detach(), grad_hidden, grad_router, *(each[selected] for each in expert_gradients))


def run_float64_layer(layer, hidden, indices, grad_output):
    """The expected result of `run_layer`, for a layer with default settings and `top_k` above 1."""
    selected, compact_indices = indices.unique(return_inverse=True)
    tensors = hidden, layer.router.weight, layer.gate_up[selected], layer.down[selected]
    hidden, router, gate_up, down = inputs = [tensor.detach().double().requires_grad_() for tensor in tensors]
    weights = (hidden @ router.T).gather(1, indices).softmax(-1)
    output = apply_dense_experts(
        hidden, weights, gate_up, down, compact_indices, torch.ones_like(indices, dtype=torch.bool)
    )
    return LayerResults(output.detach(), *torch.autograd.grad(output, inputs, grad_output.double()))


def assert_norm_close(name, actual, expected):
    error = ((actual.double() - expected).norm() / expected.norm()).item()
    assert error <= TOLERANCES[actual.dtype], f"{name} has a relative error of {error:.2e}"


def assert_results_close(actual, expected):
    for name in LayerResults._fields:
        assert_norm_close(name, getattr(actual, name), getattr(expected, name))
