"""Forward and backward passes give the same bits when repeated, replayed from a CUDA graph, or run on side streams."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from float64_layer import parametrize_dtype

from moe_fused import (
    FisherRao,
    Groups,
    MoE,
    Takagi,
    combine_tokens,
    dispatch_plan,
    dispatch_tokens,
    neutral_basis,
    route,
    weighted_activation,
)

DELAY_CYCLES = 10**8  # about 50 ms, in which the host enqueues the work that follows


class Workload(NamedTuple):
    sample_inputs: Callable  # returns new random tensors of fixed shapes
    run: Callable  # takes those tensors, and returns the outputs and the gradients by name


def add_gradients(outputs, loss, inputs):
    gradients = torch.autograd.grad(loss, list(inputs.values()))
    results = {name: output.detach() for name, output in outputs.items()}
    return results | {f"gradient of {name}": gradient for name, gradient in zip(inputs, gradients, strict=True)}


def build_route_workload(num_tokens, num_experts, dtype, device, **options):
    def sample_inputs():
        logits = torch.randn(num_tokens, num_experts, dtype=dtype, device=device)
        return logits, torch.randn(num_tokens, 8, device=device)

    def run(logits, grad_weights):
        logits = logits.detach().requires_grad_()
        routing = route(logits, 8, **options)
        outputs = {name: getattr(routing, name) for name in ("weights", "indices", "counts", "aux_loss")}
        return add_gradients(outputs, (routing.weights * grad_weights).sum() + routing.aux_loss, {"logits": logits})

    return Workload(sample_inputs, run)


def build_softmax_workload(num_tokens, dtype, device):
    return build_route_workload(num_tokens, 128, dtype, device)


def build_grouped_sigmoid_workload(num_tokens, dtype, device):
    options = {"score": "sigmoid", "bias": 0.1 * torch.randn(256, device=device), "groups": Groups(8, 4)}
    return build_route_workload(num_tokens, 256, dtype, device, balance_weight=1.0, **options)


def build_fisher_takagi_workload(num_tokens, dtype, device):
    fisher, takagi = FisherRao(neutral_basis(64, 16)).to(device), Takagi(64, 1.0).to(device).eval()
    options = {"fisher": fisher, "takagi": takagi, "balance_weight": 1.0, "z_weight": 0.1}
    return build_route_workload(num_tokens, 64, dtype, device, **options)


def build_dispatch_workload(num_tokens, dtype, device):
    num_experts, top_k, width = 32, 4, 256
    capacity = max(1, num_tokens * top_k // num_experts)  # the mean load, so about half of the experts drop slots

    def sample_inputs():
        weights, indices = torch.rand(num_tokens, num_experts, device=device).topk(top_k)
        hidden = torch.randn(num_tokens, width, dtype=dtype, device=device)
        return hidden, weights, torch.randn(num_experts, width, dtype=dtype, device=device), indices

    def run(hidden, weights, bias, indices):
        hidden, weights, bias = (tensor.detach().requires_grad_() for tensor in (hidden, weights, bias))
        plan = dispatch_plan(indices, num_experts, capacity=capacity, priority=weights, align=8)
        output = combine_tokens(weighted_activation(dispatch_tokens(hidden, plan), plan, bias=bias), plan, weights)
        inputs = {"hidden": hidden, "weights": weights, "bias": bias}
        return add_gradients(plan._asdict() | {"output": output}, output.float().square().sum() / 1024, inputs)

    return Workload(sample_inputs, run)


def build_layer_workload(num_tokens, dtype, device):
    layer = MoE(256, 128, 16, 4, shared_size=128, device=device, dtype=dtype)

    def sample_inputs():
        return torch.randn(2, num_tokens, 256, dtype=dtype, device=device).unbind()

    def run(hidden, grad_output):
        hidden = hidden.detach().requires_grad_()
        output, routing = layer(hidden)
        loss = (output.float() * grad_output).sum() + routing.aux_loss
        return add_gradients({"output": output}, loss, {"hidden": hidden, **dict(layer.named_parameters())})

    return Workload(sample_inputs, run)


BUILDERS = {
    "softmax": build_softmax_workload,
    "grouped_sigmoid": build_grouped_sigmoid_workload,
    "fisher_takagi": build_fisher_takagi_workload,
    "dispatch": build_dispatch_workload,
    "layer": build_layer_workload,
}
# Three tokens fit one program. 10,001 take many, and end in a partial tile.
pytestmark = [parametrize_dtype, pytest.mark.parametrize("num_tokens", [3, 10_001])]


@pytest.fixture(params=BUILDERS)
def workload(request, num_tokens, dtype, cuda_device):
    return BUILDERS[request.param](num_tokens, dtype, cuda_device)


def assert_equal(actual, expected):
    """NaN fails too."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def copy_inputs(destinations, sources):
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source)


def test_200_repeats_give_the_same_bits(workload):
    inputs = workload.sample_inputs()
    expected = workload.run(*inputs)
    mismatch_counts = dict.fromkeys(expected, 0)  # summed on the device, so that the launches run back to back
    for _ in range(200):
        for name, actual in workload.run(*inputs).items():
            mismatch_counts[name] += (actual != expected[name]).any().int()
    assert {name: count.item() for name, count in mismatch_counts.items() if count} == {}


def test_a_cuda_graph_replays_on_new_data(workload):
    static_inputs = workload.sample_inputs()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        workload.run(*static_inputs)  # compiles the kernels
    with torch.cuda.graph(graph, stream=stream):
        static_results = workload.run(*static_inputs)
    for _ in range(3):
        inputs = workload.sample_inputs()
        copy_inputs(static_inputs, inputs)
        graph.replay()
        assert_equal(static_results, workload.run(*inputs))


def test_two_streams_give_the_results_of_the_default_stream(workload):
    """Each stream writes its inputs after a delay, so a kernel that is launched on another stream reads stale data."""
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    inputs, buffers = ([workload.sample_inputs() for _ in streams] for _ in range(2))
    expected = [workload.run(*each) for each in inputs]
    torch.cuda.synchronize()
    for stream, buffer in zip(streams, buffers, strict=True):
        with torch.cuda.stream(stream):
            workload.run(*buffer)  # fills this stream's memory pool, since a new allocation may synchronize
    torch.cuda.synchronize()

    actual = []
    for stream, buffer, source in zip(streams, buffers, inputs, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(DELAY_CYCLES)
            copy_inputs(buffer, source)
            actual.append(workload.run(*buffer))
    torch.cuda.synchronize()
    assert_equal(actual, expected)
