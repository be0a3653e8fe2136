"""The four functions under `torch.compile`, on fake tensors, and in a CUDA graph."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

from moe_fused import Activation, combine_tokens, dispatch_plan, dispatch_tokens, weighted_activation, weighted_swiglu

EXPERTS, WIDTH = 13, 16  # more experts than the smallest batch has slots
CLAMPED = Activation(alpha=1.702, limit=1.0, up_offset=1.0, interleaved=True)


def make_batch(*tokens, device):
    """Hidden states, weights, indices and a mask."""
    hidden, weights = torch.randn(*tokens, WIDTH, device=device), torch.rand(*tokens, 2, device=device)
    return hidden, weights, torch.randint(EXPERTS, (*tokens, 2), device=device), torch.rand(tokens, device=device) < 0.8


def run_layer(hidden, weights, indices, mask, align, backend):
    """Uses each function with and without weights and a bias, and a capacity that follows from the token count."""
    capacity = indices.numel() // EXPERTS
    plan = dispatch_plan(indices, EXPERTS, mask=mask, capacity=capacity, priority=weights, align=align, backend=backend)
    rows = weighted_swiglu(dispatch_tokens(hidden, plan, backend=backend), plan, weights, backend=backend)
    bias = torch.arange(EXPERTS, device=hidden.device)[:, None] * hidden.flatten(0, -2).sum(0)[: WIDTH // 2] / 100
    rows = weighted_activation(rows, plan, activation=CLAMPED, bias=bias, backend=backend)
    tokens = combine_tokens(rows, plan, backend=backend)
    tokens = tokens + combine_tokens(rows, plan, weights, bias=bias[:, ::2], backend=backend)
    return tokens, plan, plan.counts


def make_leaf(tensor):
    return tensor.detach().requires_grad_()


def run_forward_backward(function, hidden, weights, *rest):
    inputs = [hidden.requires_grad_(), weights.requires_grad_()]
    tokens, plan, counts = function(*inputs, *rest)
    return tokens, *plan, counts, *torch.autograd.grad(tokens.sum(), inputs)


@pytest.mark.parametrize(("backend", "align"), [("triton", 1), ("triton", 4), ("reference", 4)])
def test_one_graph_serves_every_token_count(backend, align, device):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor" if device.type == "cuda" else "aot_eager")
    compiled = torch.compile(run_layer, fullgraph=True, backend=counter)
    for tokens in (7, 2, 11):
        inputs = make_batch(3, tokens, device=device)
        for tensor in inputs:
            torch._dynamo.mark_dynamic(tensor, 1)
        torch.testing.assert_close(
            run_forward_backward(compiled, *inputs, align, backend),
            run_forward_backward(run_layer, *inputs, align, "reference"),
        )
    assert counter.frame_count == 1


def test_the_operators_pass_opcheck(device):
    hidden, weights, indices, mask = make_batch(6, device=device)
    order, inverse, offsets, _ = dispatch_plan(indices, EXPERTS, mask=mask, align=2, backend="reference")
    rows, bias = torch.randn(WIDTH, len(order), device=device).T, torch.randn(EXPERTS, WIDTH, device=device)
    for name, arguments in [
        ("dispatch_plan", (indices.T.contiguous().T, mask[:, None], weights, EXPERTS, 2, 1)),
        ("dispatch_plan", (indices, None, None, EXPERTS, None, 4)),
        ("dispatch_tokens", (make_leaf(hidden), order, inverse, offsets, 2)),
        ("combine_tokens", (make_leaf(rows), make_leaf(weights), make_leaf(bias), order, inverse, offsets, 2)),
        ("combine_tokens_backward", (hidden, rows, weights, bias, order, inverse, offsets, 2)),
        (
            "weighted_activation",
            (make_leaf(rows), make_leaf(weights), make_leaf(bias), order, offsets, *CLAMPED.settings),
        ),
        ("weighted_activation_backward", (rows[:, ::2], rows, weights, None, order, offsets, *CLAMPED.settings)),
        ("sum_runs", (rows, offsets, torch.bfloat16)),
    ]:
        operator = getattr(torch.ops.moe_fused, name).default
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_a_token_count_that_depends_on_data_compiles(backend, device):
    """As under expert parallelism, where the other ranks say how many rows arrive."""

    def run_first_tokens(hidden, weights, indices, mask, count):
        token_ids = torch.arange(count.item(), device=device)
        return run_layer(hidden[token_ids], weights[token_ids], indices[token_ids], mask[token_ids], 4, backend)

    torch.compiler.reset()
    compiled, inputs = torch.compile(run_first_tokens, fullgraph=True, backend="eager"), make_batch(20, device=device)
    for count in torch.tensor([15, 7]):
        torch.testing.assert_close(
            run_forward_backward(compiled, *inputs, count), run_forward_backward(run_first_tokens, *inputs, count)
        )


def test_an_exported_layer_has_gradients_and_takes_any_token_count(device):
    class Layer(torch.nn.Module):
        def forward(self, *inputs):
            tokens, plan, counts = run_layer(*inputs, 2, "triton")
            return tokens, tuple(plan), counts

    shapes = {"inputs": ({0: torch.export.Dim("tokens")},) * 4}
    exported = torch.export.export(Layer(), make_batch(6, device=device), dynamic_shapes=shapes).module()
    inputs = make_batch(21, device=device)
    torch.testing.assert_close(
        run_forward_backward(exported, *inputs), run_forward_backward(run_layer, *inputs, 2, "reference")
    )


@pytest.mark.parametrize(
    "transform", [torch.func.grad, lambda f: lambda x: torch.func.jvp(f, (x,), (x,))], ids=["grad", "jvp"]
)
@pytest.mark.parametrize("function", [dispatch_tokens, weighted_swiglu, combine_tokens])
def test_a_compiled_transform_raises_where_it_could_return_a_derivative_of_0(function, transform, device):
    torch.compiler.reset()
    plan = dispatch_plan(torch.randint(EXPERTS, (4, 1), device=device), EXPERTS, backend="reference")
    derivative = transform(lambda x: function(x, plan, backend="triton").sum())
    with pytest.raises(RuntimeError, match=r"torch\.func|functorch"):
        torch.compile(derivative, backend="aot_eager")(torch.randn(4, WIDTH, device=device))


def test_fake_tensors_reach_no_kernel(device):
    inputs = make_batch(6, device=device)
    graph = make_fx(lambda *inputs: run_layer(*inputs, 2, "triton")[0], tracing_mode="fake")(*inputs)
    torch.testing.assert_close(graph(*inputs), run_layer(*inputs, 2, "reference")[0])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("tokens", [8, 300_000])
def test_a_cuda_graph_replays_the_layer_on_new_inputs(tokens, device):
    inputs = make_batch(tokens, device=device)
    run_layer(*inputs, 4, "triton")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = run_layer(*inputs, 4, "triton")
    inputs[2].random_(EXPERTS)
    graph.replay()
    torch.testing.assert_close(replayed, run_layer(*inputs, 4, "triton"), rtol=0, atol=0)
