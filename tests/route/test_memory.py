"""Addressing with any size and strides, and the launch count and saved memory of a call."""

import contextlib
from unittest import mock

import pytest
import torch
from assertions import assert_matches_reference, fill_empty_with_nan, make_methods, track_module
from torch.utils._python_dispatch import TorchDispatchMode

from moe_fused import BiasBalancer, FisherRao, route
from moe_fused.runtime import launch_cache
from moe_fused.runtime.launcher import Launcher

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("transposed", [False, True])
def test_offsets_past_32_bits(transposed, device):
    """Only the pages that hold the view's elements are ever touched."""
    storage = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=device)
    logits = storage.as_strided((3, 3), (1, 2**30 + 8) if transposed else (2**30 + 8, 1))
    assert_matches_reference(logits.copy_(torch.randn(3, 3)), 2, balance_weight=1.0)


@needs_gpu
def test_a_batch_of_more_than_two_billion_logits(device):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GB")
    logits = torch.randn(2**23 + 64, 256, dtype=torch.bfloat16, device=device, requires_grad=True)
    out = route(logits, 2)
    out.weights[:, 0].sum().backward()
    tail = logits[-64:].detach().requires_grad_()
    expected = route(tail, 2, backend="reference")
    expected.weights[:, 0].sum().backward()
    assert out.counts.sum() == 2 * len(logits)
    assert torch.equal(out.indices[-64:], expected.indices)
    torch.testing.assert_close(logits.grad[-64:], tail.grad)


@pytest.mark.parametrize("shape", [(0, 9), (2, 0, 9), (0, 3, 9)])
@pytest.mark.parametrize("scope", [None, "batch", "sequence"])
@fill_empty_with_nan()
def test_an_empty_batch_runs_forward_and_backward(shape, scope, backend, device):
    settings = {"bias": track_module(BiasBalancer(9).to(device)), "return_probs": True}
    if scope:
        settings |= {"balance_weight": 1.0, "z_weight": 1.0, "balance_scope": scope, **make_methods(9, 4, 2, device)}
    logits = torch.empty(shape, device=device, requires_grad=True)
    out = route(logits, 2, backend=backend, **settings)
    (out.weights.sum() + out.aux_loss).backward()
    assert out.weights.shape == out.indices.shape == (*shape[:-1], 2)
    assert out.counts.tolist() == [0] * 9
    assert out.aux_loss == 0
    assert logits.grad.shape == out.probs.shape == shape


@pytest.mark.parametrize("projected", [False, True])
@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, :12], lambda x: x[:12].T, lambda x: x[::2, 1::2], lambda x: x[:1, :12].expand(5, 12)],
    ids=["slice", "transpose", "steps", "broadcast"],
)
def test_any_strides(view, projected, device):
    settings = make_methods(12, 5, 2, device) if projected else {}
    assert_matches_reference(view(torch.randn(20, 24, device=device)), 3, **settings)


def test_strides_of_the_other_arguments(device):
    settings = make_methods(12, 5, 2, device)
    settings["fisher"].basis = settings["fisher"].basis.T.contiguous().T
    settings["bias"] = torch.randn(24, device=device)[::2]
    settings["mask"] = torch.randint(2, (5, 4), device=device).T
    settings["leaves"] = torch.randint(9, (5,), device=device, dtype=torch.uint8).expand(4, 5)
    logits = torch.randn(5, 4, 12, device=device).transpose(0, 1)
    assert_matches_reference(logits, 3, **settings)
    assert_matches_reference(logits, 3, indices=torch.randint(12, (4, 5, 6), device=device)[..., ::2], **settings)


def test_one_token_needs_no_batch_dimension(backend, device):
    out = route(
        torch.tensor([0.0, 2, 1], device=device), 2, balance_weight=1, balance_scope="sequence", backend=backend
    )
    assert out.indices.tolist() == [1, 2]


@pytest.mark.parametrize("loss", [torch.sum, lambda x: x.sum(0)[1], lambda x: x.T.contiguous().square().sum()])
def test_a_broadcast_or_transposed_gradient(loss, device):
    logits, gradients = torch.randn(9, 12, device=device, requires_grad=True), []
    for backend in "triton", "reference":
        out = route(logits, 3, normalize=False, return_probs=True, backend=backend)
        gradients.append(torch.autograd.grad(loss(out.weights) + loss(out.probs), logits)[0])
    torch.testing.assert_close(*gradients)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_an_input_on_a_gpu_that_is_not_current():
    assert_matches_reference(torch.randn(100, 27, device="cuda:1"), 2, **make_methods(27, 9, 3, "cuda:1"))
    assert torch.cuda.current_device() == 0


def test_results_can_be_changed_in_place_before_the_backward_pass(device):
    logits = torch.randn(9, 12, device=device, requires_grad=True)
    expected = torch.autograd.grad(2 * route(logits, 3, backend="reference").weights[:, 0].sum(), logits)
    out = route(logits, 3, backend="triton")
    out.weights.mul_(2), out.indices.zero_(), out.counts.zero_()
    torch.testing.assert_close(torch.autograd.grad(out.weights[:, 0].sum(), logits), expected)


@pytest.mark.parametrize("experts", [64, 256])
def test_the_backward_pass_keeps_k_plus_rank_words_a_token(experts, device):
    def count_saved_bytes(tokens):
        logits, sizes = torch.randn(tokens, experts, device=device, requires_grad=True), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), lambda _: None):
            route(logits, 8, balance_weight=0.01, backend="triton", **make_methods(experts, 16, 1, device))
        return sum(sizes) - logits.nbytes

    assert (count_saved_bytes(20) - count_saved_bytes(10)) / 10 == 4 * (16 + 2 * 8 + 4)


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def record_launches():
    """Skip every launch, and yield the list of the skipped kernels' names."""
    names = []
    with (
        mock.patch.object(Launcher, "__call__", lambda self, *_, **__: names.append(self.kernel.fn.__name__)),
        mock.patch.object(launch_cache, "needs_triton_launcher", lambda: True),  # bypasses the launch cache
    ):
        yield names


def test_decoding_a_few_tokens_is_one_launch(device):
    logits = torch.randn(4, 256, device=device)
    with record_launches() as launched, OperatorRecorder() as operators:
        route(logits, 8, backend="triton")
    assert (launched, operators.names) == (["forward_kernel"], {"new_empty"})


@pytest.mark.parametrize("full", [False, True])
def test_three_launches_and_no_pytorch_arithmetic(full, device):
    logits = torch.randn(8192, 27, device=device, requires_grad=True)
    settings = {"balance_weight": 0.01, **make_methods(27, 9, 3, device)} if full else {}
    grad_output = (torch.ones(8192, 2, device=device), torch.ones((), device=device))
    with record_launches() as launched, OperatorRecorder() as operators:
        out = route(logits, 2, backend="triton", **settings)
        torch.autograd.grad((out.weights, out.aux_loss), logits, grad_output)
    assert launched == ["forward_kernel", "finalize_kernel" if full else "count_kernel", "backward_kernel"]
    assert operators.names <= {"new_empty", "empty_like", "unsafe_split_with_sizes", "unbind", "detach", "view"}


def test_fisher_alone_keeps_a_few_words_a_row(device):
    scores, sizes = torch.randn(6, 300, device=device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), lambda _: None):
        FisherRao()(scores, backend="triton")
    assert sum(sizes) - scores.nbytes == 6 * 4 * 8


def test_results_with_several_token_dimensions_are_not_views_and_can_be_changed_in_place(backend, device):
    logits = torch.randn(2, 3, 8, device=device, requires_grad=True)
    out = route(logits, 2, return_probs=True, backend=backend)
    assert out.weights._base is None and out.probs._base is None
    actual = out.weights.mul_(2)[..., 0].sum() + out.probs.mul_(3)[..., 0].sum()
    expected = 2 * logits.topk(2).values.softmax(-1)[..., 0].sum() + 3 * logits.softmax(-1)[..., 0].sum()
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (actual, expected)))
