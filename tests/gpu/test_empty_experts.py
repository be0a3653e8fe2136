"""Experts that receive no token, when every new tensor is filled with NaN: an unwritten element shows in the result."""

import pytest
import torch
from assertions import fill_empty_with_nan
from float64_layer import assert_norm_close, assert_results_close, parametrize_dtype, run_float64_layer, run_layer

from moe_fused import MoE, combine_tokens, dispatch_plan, dispatch_tokens, weighted_activation

HIDDEN_SIZE, INNER_SIZE, NUM_EXPERTS, TOP_K = 256, 128, 16, 2
pytestmark = [parametrize_dtype, pytest.mark.parametrize("num_tokens", [3, 2049])]
parametrize_experts = pytest.mark.parametrize("experts", [[0, 15], [3, 4, 9]], ids=["first_and_last", "interior"])


def sample_indices(experts, num_tokens, device):
    return torch.tensor(experts)[torch.rand(num_tokens, len(experts)).topk(TOP_K).indices].to(device)


@parametrize_experts
def test_a_layer_with_empty_experts_matches_float64(experts, num_tokens, dtype, cuda_device):
    layer = MoE(HIDDEN_SIZE, INNER_SIZE, NUM_EXPERTS, TOP_K, device=cuda_device, dtype=dtype)
    hidden, grad_output = torch.randn(2, num_tokens, HIDDEN_SIZE, dtype=dtype, device=cuda_device)
    indices = sample_indices(experts, num_tokens, cuda_device)
    with fill_empty_with_nan():
        assert torch.empty_like(hidden).isnan().all()
        actual = run_layer(layer, hidden, indices, grad_output)
    assert_results_close(actual, run_float64_layer(layer, hidden, indices, grad_output))


def test_a_fully_masked_batch_has_a_zero_output_and_zero_gradients(num_tokens, dtype, cuda_device):
    layer = MoE(HIDDEN_SIZE, INNER_SIZE, NUM_EXPERTS, TOP_K, device=cuda_device, dtype=dtype)
    hidden = torch.randn(num_tokens, HIDDEN_SIZE, dtype=dtype, device=cuda_device, requires_grad=True)
    with fill_empty_with_nan():
        output, routing = layer(hidden, mask=torch.zeros(num_tokens, dtype=torch.bool, device=cuda_device))
        (output.float().sum() + routing.aux_loss).backward()
    tensors = {"output": output, "hidden": hidden.grad} | {name: each.grad for name, each in layer.named_parameters()}
    assert [name for name, tensor in tensors.items() if tensor.any()] == []  # NaN is true


@parametrize_experts
def test_the_dispatch_functions_with_empty_experts_match_float64(experts, num_tokens, dtype, cuda_device):
    indices = sample_indices(experts, num_tokens, cuda_device)
    shapes = {
        "hidden": (num_tokens, 2 * INNER_SIZE),
        "weights": (num_tokens, TOP_K),
        "up_bias": (NUM_EXPERTS, 2 * INNER_SIZE),
        "down_bias": (NUM_EXPERTS, INNER_SIZE),
    }
    tensors = [torch.randn(shape, dtype=dtype, device=cuda_device) for shape in shapes.values()]
    grad_output = torch.randn(num_tokens, INNER_SIZE, dtype=dtype, device=cuda_device)

    hidden, weights, up_bias, down_bias = inputs = [tensor.double().requires_grad_() for tensor in tensors]
    gate, up = (hidden[:, None] + up_bias[indices]).chunk(2, -1)
    output = (weights[..., None] * (gate * gate.sigmoid() * up + down_bias[indices])).sum(1)
    expected = output, *torch.autograd.grad(output, inputs, grad_output.double())

    hidden, weights, up_bias, down_bias = inputs = [tensor.requires_grad_() for tensor in tensors]
    with fill_empty_with_nan():
        plan = dispatch_plan(indices, NUM_EXPERTS, align=8)
        rows = weighted_activation(dispatch_tokens(hidden, plan), plan, bias=up_bias)
        output = combine_tokens(rows, plan, weights, bias=down_bias)
        actual = output, *torch.autograd.grad(output, inputs, grad_output)
    for name, actual_tensor, expected_tensor in zip(["output", *shapes], actual, expected, strict=True):
        assert_norm_close(name, actual_tensor, expected_tensor)
