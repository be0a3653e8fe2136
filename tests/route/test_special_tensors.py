"""Lazily negated and wrapped tensors, saved-tensor hooks, function transforms and tracers."""

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.distributed as dist
from assertions import make_methods, track_module
from random_inputs import make_misaligned
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.fx.experimental.proxy_tensor import make_fx

from moe_fused import BiasBalancer, Takagi, dispatch_plan, route


def make_negated_view(tensor):
    """Return a view with equal values whose storage contains their negatives."""
    return torch.complex(torch.zeros_like(tensor), -tensor).conj().imag


UNPACK_HOOKS = {
    "padded rows": lambda x: torch.nn.functional.pad(x, (0, 3))[..., :-3] if x.dim() else x,
    "columns first": lambda x: x.T.contiguous().T if x.dim() == 2 else x.repeat_interleave(2)[::2],
    "not aligned": make_misaligned,
    "negated view": lambda x: make_negated_view(x) if x.dtype == torch.float32 else x,
}


@pytest.mark.parametrize("projected", [False, True])
@pytest.mark.parametrize("unpack_hook", UNPACK_HOOKS)
def test_a_saved_tensor_hook_may_return_equal_values_in_any_layout(unpack_hook, projected, device):
    logits = torch.randn(2, 5, 16, device=device, requires_grad=True)

    def compute_gradient_and_state():
        settings = make_methods(16, 6, 2, device) if projected else {}
        bias = track_module(BiasBalancer(16).to(device))
        out = route(logits, 3, balance_weight=1.0, balance_scope="sequence", bias=bias, backend="triton", **settings)
        return torch.autograd.grad(
            out.weights[..., 0].sum() + out.aux_loss, logits
        ), bias.get_balancer_inputs().accumulator

    expected = compute_gradient_and_state()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, UNPACK_HOOKS[unpack_hook]):
        actual = compute_gradient_and_state()
    torch.testing.assert_close(actual, expected)


def test_negated_views_return_the_results_of_their_values(backend, device):
    logits, bias, grad_output = (torch.randn(shape, device=device) for shape in ((7, 8), (8,), (7, 2)))

    def run_forward_backward(view):
        leaf = view(logits).requires_grad_()
        out = route(leaf, 2, bias=view(bias), backend=backend)
        return out.indices, out.weights, torch.autograd.grad(out.weights, leaf, view(grad_output))

    torch.testing.assert_close(run_forward_backward(make_negated_view), run_forward_backward(torch.clone))


def sum_first_weights(logits, backend):
    return route(logits, 2, balance_weight=0.1, backend=backend).weights[..., 0].sum()


def compute_tangent(function, logits):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(logits, logits))).tangent


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (compute_tangent, "no forward-mode derivative"),
        (lambda function, x: (torch.func.grad(function)(x) * x).sum(), "torch.func"),
        (lambda function, x: (torch.vmap(torch.func.grad(function))(x) * x).sum(), "torch.func"),
    ],
    ids=["tangents", "grad", "vmap"],
)
def test_transforms_work_in_the_reference_and_are_named_by_the_kernels(transform, message, device):
    logits = torch.randn(3, 4, 8, device=device)
    with pytest.raises(RuntimeError, match=message):
        transform(lambda x: sum_first_weights(x, "triton"), logits)
    leaf = logits.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(sum_first_weights(leaf, "reference"), leaf)
    torch.testing.assert_close(
        transform(lambda x: sum_first_weights(x, "reference"), logits), (gradient * logits).sum()
    )


def test_a_dtensor_is_named(backend):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        logits = DTensor.from_local(torch.randn(4, 8), init_device_mesh("cpu", (1,)))
        with pytest.raises(TypeError, match="logits must be a plain tensor, got a DTensor"):
            route(logits, 2, backend=backend)
    finally:
        dist.destroy_process_group()


def test_takagi_cannot_take_a_mask_for_leaves():
    with pytest.raises(TypeError, match="positional"):
        Takagi(9, 1.0)(torch.full((4, 9), 1 / 9), torch.ones(4, dtype=torch.int64))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.uint32, torch.uint64, torch.int8])
def test_ids_and_masks_of_any_integer_dtype(dtype, backend, device):
    logits, takagi = torch.randn(6, 9, device=device), track_module(Takagi(9, 1.0).to(device))
    ids = {"indices": torch.randint(9, (6, 2)), "leaves": torch.randint(9, (6,)), "mask": torch.arange(6) % 3}
    actual, expected = (
        route(logits, 2, takagi=takagi, backend=backend, **{name: x.to(device, id_dtype) for name, x in ids.items()})
        for id_dtype in (dtype, torch.int64)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", ["make_fx", "jit.trace"] if hasattr(torch.jit, "trace") else ["make_fx"])
@pytest.mark.parametrize("function", ["route", "dispatch_plan"])
def test_a_tracer_that_cannot_see_the_kernels_returns_no_graph(function, tracer, device):
    logits = torch.randn(4, 8, device=device)
    call = {
        "route": lambda x: route(x, 2, backend="triton").weights,
        "dispatch_plan": lambda x: dispatch_plan(x.topk(2).indices, 8, backend="triton").offsets,
    }[function]
    call(logits)
    # Under `jit.trace` a size is a tensor, which a check may reject first.
    with pytest.raises((RuntimeError, TypeError), match=r"does not see moe_fused's kernels|must be an int"):
        make_fx(call)(logits) if tracer == "make_fx" else torch.jit.trace(call, logits)
