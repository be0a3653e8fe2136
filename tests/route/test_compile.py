"""`route` under torch.compile, CUDA graphs and the modes of autograd. test_router_compile.py has the modules."""

import inspect
import re
from pathlib import Path

import pytest
import torch
import triton.language as tl
from assertions import make_methods, track_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from moe_fused import BiasBalancer, FisherRao, Groups, neutral_basis, route
from moe_fused.kernels import buffers
from moe_fused.routing import operators


def make_all_options(device):
    return {
        **make_methods(12, 5, 2, device),
        "fisher": FisherRao(neutral_basis(12, 5), learn=True).to(device),
        "bias": track_module(BiasBalancer(12).to(device)),
        "groups": Groups(3, 2),
        "score": "sigmoid",
        "scale": 2.3,
        "balance_weight": 0.013,
        "z_weight": 0.007,
        "balance_scope": "sequence",
        "index_dtype": torch.int32,
        "return_probs": True,
    }


def run_forward_backward(call_route, logits):
    logits = logits.detach().requires_grad_()
    out = call_route(logits)
    loss = out.weights[..., 0].sum() + out.aux_loss + (0 if out.probs is None else out.probs[..., 1].sum())
    return out, torch.autograd.grad(loss, logits)


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("options", [lambda device: {}, make_all_options], ids=["plain", "everything"])
def test_inductor_returns_the_bits_of_eager(options, device):
    settings = options(device)

    def call_route(logits):
        return route(logits, 3, backend="triton", **settings)

    logits = torch.randn(2, 5, 12, device=device)
    actual = run_forward_backward(torch.compile(call_route, fullgraph=True), logits)
    torch.testing.assert_close(actual, run_forward_backward(call_route, logits), rtol=0, atol=0)


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_every_batch_with_checkpointing(backend, device):
    settings = make_all_options(device)

    def call_route(logits):
        return route(logits, 3, mask=logits[..., 0] > -1, backend=backend, **settings)

    def run_checkpointed(logits):
        return checkpoint(lambda x: call_route(x)[:4], logits, use_reentrant=False)

    compiled = torch.compile(run_checkpointed, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in (2, 7), (3, 4), (4, 9):
        logits = torch.randn(*shape, 12, device=device, requires_grad=True)
        actual, expected = compiled(logits), call_route(logits)[:4]
        torch.testing.assert_close(tuple(actual), expected)
        gradients = [torch.autograd.grad(out[0][..., 0].sum() + out[3], logits) for out in (actual, expected)]
        torch.testing.assert_close(*gradients)


@torch._dynamo.config.patch(error_on_recompile=True)
def test_attention_of_any_length_shares_one_graph(device):
    fisher = FisherRao()
    compiled = torch.compile(lambda x: fisher(x, backend="triton"), fullgraph=True, dynamic=True, backend="aot_eager")
    for length in 5, 70:
        scores = torch.randn(3, length, device=device, requires_grad=True)
        torch.testing.assert_close(compiled(scores), scores.softmax(-1))


@pytest.mark.parametrize("options", [lambda device: {}, make_all_options], ids=["plain", "everything"])
def test_the_operators_pass_opcheck(options, device):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "moe_fused":
                calls.append((func, [arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args]))
            return func(*args, **(kwargs or {}))

    with pytest.MonkeyPatch.context() as patch, Recorder():
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        run_forward_backward(
            lambda x: route(x, 3, backend="triton", **options(device)), torch.randn(2, 3, 12, device=device)
        )
    assert [func.name() for func, _ in calls] == ["moe_fused::route", "moe_fused::route_backward"]
    for func, args in calls:
        assert set(torch.library.opcheck(func, args).values()) == {"SUCCESS"}


def test_inference_mode(backend, device):
    settings, logits = make_all_options(device), torch.randn(2, 5, 12, device=device)
    expected = route(logits, 3, backend=backend, **settings)
    with torch.inference_mode():
        actual = route(logits.clone(), 3, backend=backend, **settings)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_second_derivative_raises(device):
    logits = torch.randn(4, 8, device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(route(logits, 2, backend="triton").weights[:, 0].sum(), logits, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (gradient.square().sum() + logits.sum()).backward()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("tokens", [16, 8192])
@pytest.mark.parametrize("full", [False, True])
def test_a_cuda_graph_replays_on_new_logits(full, tokens, device):
    settings = {"balance_weight": 0.01, **make_methods(27, 9, 3, device)} if full else {}
    logits = torch.randn(tokens, 27, device=device)

    def run_step():
        return run_forward_backward(lambda x: route(x, 2, **settings), logits)

    run_step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = run_step()
    for _ in range(2):
        logits.normal_()
        graph.replay()
        torch.testing.assert_close(captured, run_step(), rtol=0, atol=0)


def test_graphs_that_an_earlier_release_left_on_disk_are_not_reused(device, monkeypatch):
    logits = torch.randn(5, 8, device=device, requires_grad=True)

    def loss(x):
        return route(x, 2, balance_weight=1.0, backend="triton").aux_loss

    torch.compile(loss, fullgraph=True)(logits)
    torch.compiler.reset()
    # A release in which one output is longer.
    monkeypatch.setattr(buffers, "GRAD_TABLE", tl.constexpr(buffers.GRAD_TABLE.value + 32))
    read = inspect.getsource
    monkeypatch.setattr(inspect, "getsource", lambda module: read(module) + "\n" * (module is buffers))
    monkeypatch.setattr(operators, "REVISION", operators.compute_revision())
    assert torch.equal(torch.compile(loss, fullgraph=True)(logits), loss(logits))


def sum_squared_weights(logits, backend="triton"):
    return route(logits, 2, groups=Groups(4, 2), balance_weight=0.1, backend=backend).weights.square().sum()


def test_an_exported_call_keeps_its_gradient(device):
    class Model(torch.nn.Module):
        forward = staticmethod(sum_squared_weights)

    logits = torch.randn(6, 8, device=device, requires_grad=True)
    exported = torch.export.export(Model(), (logits.detach(),)).module()
    outputs = exported(logits), sum_squared_weights(logits, "reference")
    torch.testing.assert_close(*[torch.autograd.grad(output, logits) for output in outputs])


def test_a_compiled_jvp_raises(device):
    compiled = torch.compile(lambda x: torch.func.jvp(sum_squared_weights, (x,), (x,))[1], backend="aot_eager")
    with pytest.raises(RuntimeError, match=r"torch\.func|forward-mode|functorch"):
        compiled(torch.randn(6, 8, device=device))


def test_a_compiled_func_grad_matches_the_reference_or_raises_where_torch_cannot_trace_it(device):
    logits = torch.randn(6, 8, device=device)
    try:
        actual = torch.compile(torch.func.grad(sum_squared_weights), backend="aot_eager")(logits)
    except RuntimeError as error:
        assert torch.__version__ < "2.16" and re.search(r"torch\.func|functorch", str(error))
    else:
        torch.testing.assert_close(actual, torch.func.grad(sum_squared_weights)(logits, "reference"))


def test_the_operators_keep_the_schemas_that_exported_programs_of_0_3_0_call():
    for line in (Path(__file__).parents[1] / "fixtures" / "operator_schemas.txt").read_text().splitlines():
        name = re.match(r"moe_fused::(\w+)", line)[1]
        assert str(getattr(torch.ops.moe_fused, name).default._schema) == line
