"""Tensors of more than 2³¹ elements, whose offsets overflow int32.

A large batch is many copies of a small one, whose float64 result is cheap. The small batch has a prime number of
tokens, so that an offset that wraps around does not address an equal value.
"""

import gc

import pytest
import torch
from filelock import FileLock
from float64_layer import (
    TOLERANCES,
    assert_norm_close,
    assert_results_close,
    parametrize_dtype,
    run_float64_layer,
    run_layer,
)

from moe_fused import MoE, combine_tokens, dispatch_plan, dispatch_tokens, route, weighted_activation

INT32_LIMIT = 2**31
PERIOD = 1021  # tokens
WIDTH = 2048
REQUIRED_GIB = 40


@pytest.fixture(autouse=True)
def reserve_gpu_memory(cuda_device, tmp_path_factory):
    """Runs these tests one at a time across the xdist workers, whose temporary directories share a parent."""
    with FileLock(tmp_path_factory.getbasetemp().parent / "large_tensors.lock"):
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < REQUIRED_GIB * 2**30:
            pytest.skip(f"needs {REQUIRED_GIB} GiB of free GPU memory")
        yield
        gc.collect()
        torch.cuda.empty_cache()


def count_copies(elements_per_token):
    return INT32_LIMIT // (PERIOD * elements_per_token) + 2


def assert_copies_close(name, actual, expected):
    """Compares each copy separately, so that one wrong copy is not averaged away."""
    chunks = actual.detach().view(-1, expected.numel()).split(16)
    errors = torch.cat([(chunk.double() - expected.flatten()).norm(dim=1) for chunk in chunks]) / expected.norm()
    error, index = errors.max(0)
    assert error <= TOLERANCES[actual.dtype], f"copy {index} of {name} has a relative error of {error:.2e}"


@parametrize_dtype
def test_route_takes_more_than_2_to_the_31_logits(dtype, cuda_device):
    num_experts, top_k = 256, 8
    copy_count = count_copies(num_experts)
    logits = torch.randn(PERIOD, num_experts, dtype=dtype, device=cuda_device)
    grad_weights = torch.randn(PERIOD, top_k, device=cuda_device)
    exact_logits = logits.double().requires_grad_()
    expected = route(exact_logits, top_k, balance_weight=1.0, backend="reference")
    expected.weights.backward(grad_weights.double())

    logits = logits.repeat(copy_count, 1).requires_grad_()
    actual = route(logits, top_k, balance_weight=1.0)
    actual.weights.backward(grad_weights.repeat(copy_count, 1))
    assert (actual.indices.view(copy_count, PERIOD, top_k) == expected.indices).all()
    assert torch.equal(actual.counts, copy_count * expected.counts)
    assert_norm_close("aux_loss", actual.aux_loss, expected.aux_loss)
    assert_copies_close("weights", actual.weights, expected.weights.detach())
    assert_copies_close("the gradient", logits.grad, exact_logits.grad)


# With top_k=1 the tokens pass the limit too, not only the rows. That takes twice the memory.
@pytest.mark.parametrize(("dtype", "top_k"), [(torch.bfloat16, 1), (torch.float16, 8), (torch.float32, 8)], ids=str)
def test_the_dispatch_functions_take_rows_of_more_than_2_to_the_31_elements(dtype, top_k, cuda_device):
    copy_count = count_copies(top_k * WIDTH)
    hidden, grad_output = torch.randn(2, PERIOD, WIDTH, dtype=dtype, device=cuda_device)
    weights, indices = torch.rand(PERIOD, 64, device=cuda_device).topk(top_k)
    exact_hidden, exact_weights = hidden.double().requires_grad_(), weights.double().requires_grad_()
    expected = exact_weights.sum(1, keepdim=True) * exact_hidden.relu().square()
    expected.backward(grad_output.double())

    hidden, weights = (tensor.repeat(copy_count, 1).requires_grad_() for tensor in (hidden, weights))
    plan = dispatch_plan(indices.repeat(copy_count, 1), 64)
    output = combine_tokens(weighted_activation(dispatch_tokens(hidden, plan), plan, weights, activation="relu2"), plan)
    output.backward(grad_output.repeat(copy_count, 1))
    assert_copies_close("the output", output, expected.detach())
    assert_copies_close("the gradient of hidden", hidden.grad, exact_hidden.grad)
    # The tolerance is that of the rows, from which this fp32 gradient is computed.
    assert_copies_close("the gradient of weights", weights.grad.to(dtype), exact_weights.grad)


@parametrize_dtype
def test_a_layer_takes_activations_of_more_than_2_to_the_31_elements(dtype, cuda_device):
    num_experts, top_k = 16, 8
    copy_count = count_copies(top_k * WIDTH)
    layer = MoE(WIDTH, WIDTH // 2, num_experts, top_k, device=cuda_device, dtype=dtype)
    hidden, grad_output = torch.randn(2, PERIOD, WIDTH, dtype=dtype, device=cuda_device)
    indices = torch.rand(PERIOD, num_experts, device=cuda_device).topk(top_k).indices
    inputs = hidden, indices, grad_output / 16  # keeps the sums over all the tokens within the range of fp16
    expected = run_float64_layer(layer, *inputs)

    actual = run_layer(layer, *(tensor.repeat(copy_count, 1) for tensor in inputs))
    for name in ("output", "grad_hidden"):
        assert_copies_close(name, getattr(actual, name), getattr(expected, name))
    for name in ("grad_router", "grad_gate_up", "grad_down"):
        assert_norm_close(name, getattr(actual, name), copy_count * getattr(expected, name))


@parametrize_dtype
def test_a_layer_takes_expert_weights_of_more_than_2_to_the_31_elements(dtype, cuda_device):
    num_experts = INT32_LIMIT // WIDTH**2 + 8
    layer = MoE(WIDTH, WIDTH // 2, num_experts, 2, device=cuda_device, dtype=dtype)
    hidden, grad_output = torch.randn(2, 64, WIDTH, dtype=dtype, device=cuda_device)
    indices = torch.tensor([[0, num_experts - 1], [num_experts - 2, 1]], device=cuda_device).repeat(32, 1)
    inputs = hidden, indices, grad_output
    assert_results_close(run_layer(layer, *inputs), run_float64_layer(layer, *inputs))
