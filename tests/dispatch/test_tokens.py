"""`dispatch_tokens`, `weighted_swiglu` and `combine_tokens`, against their definitions and a dense layer in float64."""

import contextlib
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from dense_experts import apply_dense_experts, nan_in_new_memory, run_with_gradients  # noqa: F401
from integration_helpers import run_snippets
from property_testing import given, settings, st
from torch.autograd import forward_ad
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from moe_fused import Activation, combine_tokens, dispatch_plan, dispatch_tokens, weighted_activation, weighted_swiglu
from moe_fused.dispatch.launch import get_tile_shape

pytestmark = pytest.mark.usefixtures("nan_in_new_memory")


class GroupedMatmul(torch.autograd.Function):
    """`grouped_mm` for any width and dtype, which leaves NaN in every row without a slot, in both passes."""

    @staticmethod
    def forward(ctx, rows, matrices, plan):
        positions = torch.arange(len(rows), device=rows.device)
        experts = torch.searchsorted(plan.offsets, positions, right=True)
        ctx.member = F.one_hot(experts, len(matrices) + 1)[:, :-1].double()
        ctx.unused = ((plan.order < 0) | (positions >= plan.offsets[-1]))[:, None]
        ctx.save_for_backward(rows, matrices)
        out = torch.einsum("ri,re,eio->ro", rows.double(), ctx.member, matrices.double())
        return out.to(rows.dtype).masked_fill(ctx.unused, torch.nan)

    @staticmethod
    def backward(ctx, grad):
        rows, matrices = (saved.double() for saved in ctx.saved_tensors)
        assert not (rows * ctx.unused).any() and not (grad * ctx.unused).any()
        grad_rows = torch.einsum("ro,re,eio->ri", grad.double(), ctx.member, matrices)
        grad_matrices = torch.einsum("ri,re,ro->eio", rows, ctx.member, grad.double())
        return grad_rows.masked_fill(ctx.unused, torch.nan), grad_matrices, None


def run_layer(hidden, weights, gate_up, down, plan, weight_first, backend):
    matmul = GroupedMatmul.apply
    rows = matmul(dispatch_tokens(hidden, plan, backend=backend), gate_up, plan)
    rows = matmul(weighted_swiglu(rows, plan, weights if weight_first else None, backend=backend), down, plan)
    return combine_tokens(rows, plan, None if weight_first else weights, backend=backend)


@pytest.mark.parametrize("weight_first", [True, False], ids=["weighted activation", "weighted sum"])
@pytest.mark.parametrize(("dtype", "align"), [(torch.float32, 1), (torch.bfloat16, 8), (torch.float16, 3)], ids=str)
def test_a_whole_layer_agrees_with_a_dense_one(dtype, align, weight_first, backend, device):
    """With padding tokens that hold NaN, full experts, an empty one, and NaN in every unused row."""
    tokens, top_k, experts, width, inner = (3, 7), 3, 5, 40, 12
    indices = torch.tensor([0, 1, 3, 4])[torch.rand(*tokens, 4).argsort()[..., :top_k]].to(device)
    mask, weights = torch.rand(tokens).to(device) < 0.8, torch.rand(*tokens, top_k).to(device)
    plan = dispatch_plan(indices, experts, mask=mask, capacity=11, priority=weights, align=align, backend=backend)
    assert plan.counts[2] == 0 and plan.kept.sum() < top_k * mask.sum() < indices.numel()
    inputs = [
        torch.randn(*tokens, width).to(device, dtype).masked_fill(~mask[..., None], torch.nan),
        weights.masked_fill(~plan.kept, torch.nan),
        (torch.randn(experts, width, 2 * inner) / width**0.5).to(device, dtype),
        (torch.randn(experts, inner, width) / inner**0.5).to(device, dtype),
    ]
    grad_output = torch.randn(*tokens, width).to(device, dtype)

    fused = run_with_gradients(lambda *x: run_layer(*x, plan, weight_first, backend), inputs, grad_output)
    dense = run_with_gradients(
        lambda *x: apply_dense_experts(*x, indices, plan.kept), [x.double() for x in inputs], grad_output
    )
    for actual, expected in zip(fused, dense, strict=True):
        assert (actual - expected).norm() < 2 * torch.finfo(dtype).eps * expected.norm()
        assert not actual[expected == 0].any()


def test_the_example_in_the_docs_is_a_dense_layer():
    page = SimpleNamespace(**run_snippets("dispatch.md"))
    inputs = [tensor.double() for tensor in (page.hidden, page.out.weights, page.gate_up, page.down)]
    expected = apply_dense_experts(*inputs, page.out.indices.clamp(min=0), page.plan.kept)
    assert (page.output - expected).norm() < torch.finfo(torch.bfloat16).eps * expected.norm()


# Each function alone. All three are called as function(matrix, weights, plan, backend).


def run_dispatch(hidden, weights, plan, backend):
    return dispatch_tokens(hidden, plan, backend=backend)


def run_swiglu(rows, weights, plan, backend):
    return weighted_swiglu(rows, plan, weights, backend=backend)


def run_combine(rows, weights, plan, backend):
    return combine_tokens(rows, plan, weights, backend=backend)


each_function = pytest.mark.parametrize("function", [run_dispatch, run_swiglu, run_combine])


def compute_expected(function, matrix, weights, plan):
    """One kept slot at a time. Adding the empty sums gives a gradient of 0 where nothing is kept."""
    slots, top_k = plan.kept.flatten().nonzero().flatten().tolist(), plan.kept.shape[-1]
    matrix, weights = matrix.reshape(-1, matrix.shape[-1]), weights.flatten()
    out = matrix.new_zeros(get_output_shape(function, plan, matrix.shape[1])) + matrix[:0].sum() + weights[:0].sum()
    flat = out.view(-1, out.shape[-1])
    for slot, row in zip(slots, plan.inverse[slots].tolist(), strict=True):
        if function is run_dispatch:
            flat[row] = matrix[slot // top_k]
        elif function is run_swiglu:
            gate, up = matrix[row].chunk(2)
            flat[row] = gate / (1 + torch.exp(-gate)) * up * weights[slot]
        else:
            flat[slot // top_k] += weights[slot] * matrix[row]
    return out


def get_input_shape(function, plan, width):
    return (*plan.kept.shape[:-1], width) if function is run_dispatch else (len(plan.order), width)


def get_output_shape(function, plan, width):
    if function is run_combine:
        return (*plan.kept.shape[:-1], width)
    return (len(plan.order), width // 2 if function is run_swiglu else width)


def make_small_case(function, device, width=16):
    """A matrix, weights and a padded plan that drops some slots."""
    plan = dispatch_plan(torch.randint(3, (6, 2)).to(device), 3, capacity=3, align=2, backend="reference")
    return torch.randn(get_input_shape(function, plan, width)).to(device), torch.rand(6, 2).to(device), plan


def run_forward_backward(function, matrix, weights, plan, backend, grad_output):
    return run_with_gradients(lambda *inputs: function(*inputs, plan, backend), [matrix, weights], grad_output)


def check_against_float64(function, matrix, weights, plan, backend, grad_output, weighted=True):
    """Each element is the exact one, rounded once, but for the error of fp32 arithmetic."""
    call = function if weighted else lambda matrix, _, *rest: function(matrix, None, *rest)
    fused = run_forward_backward(call, matrix, weights, plan, backend, grad_output)
    inputs = [matrix.double(), weights.double() if weighted else torch.ones_like(weights).double()]
    exact = run_with_gradients(lambda *inputs: compute_expected(function, *inputs, plan), inputs, grad_output)
    for actual, expected, dtype in zip(fused, exact, (matrix.dtype, matrix.dtype, weights.dtype), strict=True):
        if actual is not None:  # the weights' gradient, where the function was given none
            assert actual.dtype == dtype and not actual[expected == 0].any()
            fp32_error = 2e-6 * (expected.abs().max().item() + 10) if expected.numel() else 0
            torch.testing.assert_close(actual.double(), expected, rtol=torch.finfo(dtype).eps / 2, atol=fp32_error)
    assert (fused[2] is None) == (function is run_dispatch or not weighted)


LAYOUTS = {
    "contiguous": lambda x: x,
    "padded rows": lambda x: F.pad(x, (0, 16))[..., :-16],
    "misaligned": lambda x: F.pad(x, (1, 0))[..., 1:],
    "every other": lambda x: torch.stack([x, x], -1)[..., 1],
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "negated": lambda x: torch.complex(x, -x).conj().imag if x.dtype == torch.float32 else x,
}


@each_function
@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(data=st.data())
def test_any_shape_dtype_and_strides(function, data, device):
    def sample_from(*choices):
        return data.draw(st.sampled_from(choices))

    def make_tensor(shape, dtype):
        layout = sample_from(*LAYOUTS.values(), lambda x: x[:1].expand(x.shape))
        return layout(torch.randn(shape).to(device, dtype))

    torch.manual_seed(data.draw(st.integers(0, 1000)))
    shape, experts = (
        (*sample_from((5,), (19,), (2, 3), (), (0,), (2, 0)), sample_from(2, 1, 3, 10)),
        sample_from(3, 1, 6),
    )
    indices = torch.randint(-1, experts, shape).to(device)
    plan = dispatch_plan(
        indices, experts, capacity=sample_from(None, 3, 0), align=sample_from(1, 4, 5), backend="reference"
    )
    width = sample_from(24, 1, 7, 64, 150) * (2 if function is run_swiglu else 1)
    dtype = sample_from(torch.float32, torch.bfloat16, torch.float16)
    matrix, grad_output = (
        make_tensor(get_shape(function, plan, width), dtype) for get_shape in (get_input_shape, get_output_shape)
    )
    weights, weighted = (
        make_tensor(shape, sample_from(torch.float32, torch.bfloat16, torch.float64)),
        sample_from(True, False),
    )
    for backend in ("reference", "triton"):
        check_against_float64(function, matrix, weights, plan, backend, grad_output, weighted)


@each_function
@pytest.mark.parametrize("width", [pytest.param(1536, marks=pytest.mark.compiled(every_gpu=True)), 2 * 2120])
def test_rows_of_several_tiles(function, width, device):
    matrix, weights, plan = make_small_case(function, device, width)
    assert get_tile_shape(width // 2, torch.bfloat16)[2] > 1
    grad_output = torch.randn(get_output_shape(function, plan, width)).to(device, torch.bfloat16)
    check_against_float64(function, matrix.bfloat16(), weights, plan, "triton", grad_output)


@pytest.mark.compiled
@each_function
def test_nan_where_nothing_is_kept_reaches_nothing(function, backend, device):
    indices, mask = torch.tensor([[0, 1], [1, 0], [0, 5], [0, 1]]), torch.tensor([True, False, True, True])
    plan = dispatch_plan(indices.to(device), 2, mask=mask.to(device), capacity=2, align=4, backend="reference")
    assert plan.order.tolist() == [0, 4, -1, -1, 1, 7, -1, -1, 2, 3, 5, 6, -1, -1, -1, -1]
    rows, tokens = torch.full((16, 8), torch.nan), torch.randn(4, 8).masked_fill(~mask[:, None], torch.nan)
    rows[[0, 1, 4, 5]] = torch.randn(4, 8)
    matrix, grad_output = {run_dispatch: (tokens, rows), run_swiglu: (rows, rows[:, 4:]), run_combine: (rows, tokens)}[
        function
    ]
    weights = torch.rand(4, 2).to(device).masked_fill(~plan.kept, torch.nan)
    check_against_float64(function, matrix.to(device), weights, plan, backend, grad_output.to(device))


@pytest.mark.compiled
@each_function
def test_an_empty_batch(function, device):
    plan = dispatch_plan(torch.zeros(0, 2, dtype=torch.int64, device=device), 3, align=8, backend="reference")
    matrix, grad_output = (
        torch.empty(get_shape(function, plan, 16), device=device) for get_shape in (get_input_shape, get_output_shape)
    )
    check_against_float64(function, matrix, torch.empty(0, 2, device=device), plan, "triton", grad_output)


@each_function
def test_a_plan_of_nothing_but_padding(function, backend, device):
    """As torchtitan has on a rank that is sent no tokens, since it pads an empty segment too."""
    plan = dispatch_plan(torch.zeros(0, 2, dtype=torch.int64, device=device), 2, backend="reference")
    plan = plan._replace(order=plan.order.new_full((8,), -1), offsets=plan.offsets.new_tensor([4, 8]))
    matrix, grad_output = (
        torch.ones(get_shape(function, plan, 16), device=device) for get_shape in (get_input_shape, get_output_shape)
    )
    check_against_float64(function, matrix, torch.empty(0, 2, device=device), plan, backend, grad_output)


@pytest.mark.compiled
def test_a_saturated_gate_has_finite_gradients(backend, device):
    plan = dispatch_plan(torch.zeros(1, 1, dtype=torch.int64, device=device), 1, backend="reference")
    rows, weights = (
        torch.tensor([[-1e4, -100.0, 100.0, 1e4, 2.0, 2.0, 2.0, 2.0]]).to(device),
        torch.ones(1, 1).to(device),
    )
    out, grad_rows, grad_weights = run_forward_backward(
        run_swiglu, rows, weights, plan, backend, torch.ones(1, 4).to(device)
    )
    assert out[0].tolist() == pytest.approx([0, 0, 200, 2e4])
    assert grad_rows[0].tolist() == pytest.approx([0, 0, 2, 2, 0, 0, 100, 1e4])
    assert grad_weights.item() == pytest.approx(20200)


def allocate_untouched(*shape, device):
    if device.type == "cuda" and torch.cuda.mem_get_info()[0] < 2**33:
        pytest.skip("needs 8 GB of free memory")
    torch.use_deterministic_algorithms(False)  # on the CPU, pages that nothing fills cost nothing
    return torch.empty(shape, dtype=torch.bfloat16, device=device)


def test_contiguous_rows_past_32_bits(device):
    plan = dispatch_plan(torch.tensor([[1, 0]], device=device), 2, align=2**18, backend="reference")
    plan = plan._replace(order=plan.order[: 2**18 + 1])  # the last segment's padding is never read
    rows = allocate_untouched(2**18 + 1, 2**13, device=device)
    rows[0], rows[-1] = 1, 2
    assert (combine_tokens(rows, plan, backend="triton") == 3).all()


@each_function
def test_strides_past_32_bits(function, device):
    plan = dispatch_plan(torch.tensor([[1], [2], [0]], device=device), 3, backend="reference")
    matrix = allocate_untouched(2**31 + 16, device=device).as_strided((3, 16), (2**30, 1)).copy_(torch.randn(3, 16))
    grad_output = torch.randn(get_output_shape(function, plan, 16)).to(device, torch.bfloat16)
    check_against_float64(function, matrix, torch.rand(3, 1).to(device), plan, "triton", grad_output)


@each_function
@pytest.mark.parametrize("layout", [*LAYOUTS][1:])
def test_a_saved_tensor_hook_may_change_the_layout(function, layout, device):
    matrix, weights, plan = make_small_case(function, device)
    grad_output = torch.randn(get_output_shape(function, plan, 16)).to(device)
    with torch.autograd.graph.saved_tensors_hooks(LAYOUTS[layout], lambda saved: saved):
        hooked = run_forward_backward(function, matrix, weights, plan, "triton", grad_output)
    torch.testing.assert_close(hooked, run_forward_backward(function, matrix, weights, plan, "reference", grad_output))


@each_function
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_returns_the_same_bits(function, reentrant, device):
    matrix, weights, plan = make_small_case(function, device)
    expected = run_forward_backward(
        function, matrix, weights, plan, "triton", torch.ones(get_output_shape(function, plan, 16)).to(device)
    )
    out = checkpoint(
        function, matrix.requires_grad_(), weights.requires_grad_(), plan, "triton", use_reentrant=reentrant
    )
    out.sum().backward()
    torch.testing.assert_close((out, matrix.grad, weights.grad), expected, rtol=0, atol=0)


def test_the_experts_outputs_are_saved_only_for_the_gradient_of_the_weights(device):
    rows, weights, plan = make_small_case(run_combine, device)
    for given_weights, saves_rows in [(None, False), (weights, False), (weights.clone().requires_grad_(), True)]:
        out = run_combine(rows.requires_grad_(), given_weights, plan, "triton")
        assert any(saved is rows for saved in out.grad_fn.saved_tensors) == saves_rows


def compute_tangent(function, matrix):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(matrix, torch.ones_like(matrix)))).tangent


def compute_second_derivative(function, matrix):
    matrix = matrix.clone().requires_grad_()
    (first,) = torch.autograd.grad(function(matrix).square().sum(), matrix, create_graph=True)
    return torch.autograd.grad(first.sum(), matrix)[0]


@each_function
@pytest.mark.parametrize(
    ("use", "named"),
    [
        (compute_tangent, "forward-mode"),
        (compute_second_derivative, "second derivative"),
        (lambda function, matrix: torch.func.grad(lambda x: function(x).sum())(matrix), "torch.func"),
        (lambda function, matrix: torch.func.vmap(function)(matrix.expand(2, -1, -1)), "torch.func"),
    ],
    ids=["tangent", "second derivative", "grad", "vmap"],
)
def test_what_only_the_reference_can_do_is_named(function, use, named, backend, device):
    matrix, weights, plan = make_small_case(function, device)
    with pytest.raises(RuntimeError, match=named) if backend == "triton" else contextlib.nullcontext():
        actual = use(lambda x: function(x, weights, plan, backend), matrix)
        assert actual.isfinite().all() and actual.any()


@pytest.mark.parametrize("function", [run_swiglu, run_combine])
def test_a_tangent_of_the_weights_is_not_dropped(function, device):
    rows, weights, plan = make_small_case(function, device)
    with pytest.raises(RuntimeError, match="forward-mode"), torch.no_grad():
        compute_tangent(lambda x: function(rows, x, plan, "triton"), weights)


@each_function
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x, plan: (x[1:], plan), ValueError, r"must have shape \[\d+, width\]"),
        (lambda x, plan: (x[None], plan), ValueError, "must have shape"),
        (lambda x, plan: (x[:, :0], plan), ValueError, "width > 0"),
        (lambda x, plan: (x.bool(), plan), TypeError, "must have one of the dtypes"),
        (lambda x, plan: (x.double(), plan), TypeError, "got torch.float64"),
        (lambda x, plan: (x.tolist(), plan), TypeError, "must be a tensor"),
        (lambda x, plan: (x.to("meta"), plan), ValueError, "must be on the plan's device"),
        (lambda x, plan: (x, tuple(plan)), TypeError, "plan must be the DispatchPlan"),
        (lambda x, plan: (x, plan._replace(inverse=plan.inverse.int())), TypeError, "plan.inverse must have one of"),
        (lambda x, plan: (x, plan._replace(order=plan.order[:3])), ValueError, "plan.order must have shape"),
        (lambda x, plan: (x, plan._replace(offsets=plan.offsets[:0])), ValueError, "plan.offsets must have shape"),
        (lambda x, plan: (x, plan._replace(offsets=plan.offsets.to("meta"))), ValueError, "plan.offsets must be on"),
    ],
)
def test_a_bad_matrix_or_plan_is_named(function, change, error, message, device):
    matrix, weights, plan = make_small_case(function, device)
    matrix, plan = change(matrix, plan)
    with pytest.raises(error, match=message):
        function(matrix, weights, plan, "triton")


@pytest.mark.parametrize("function", [run_swiglu, run_combine])
def test_bad_weights_are_named(function, device):
    rows, weights, plan = make_small_case(function, device)
    for bad, message in [(weights.T, r"shape \[6, 2\]"), (weights.long(), "dtypes"), (weights.to("meta"), "device")]:
        with pytest.raises((TypeError, ValueError), match=f"weights must .*{message}"):
            function(rows, bad, plan, "triton")


def test_swiglu_needs_two_halves(device):
    with pytest.raises(ValueError, match="even width"):
        run_swiglu(*make_small_case(run_swiglu, device, width=7), "triton")


@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(torch.float8_e4m3fn, marks=pytest.mark.compiled),
        *(torch.float8_e5m2, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2, torch.uint8, torch.int32, torch.uint64),
    ],
    ids=str,
)
def test_quantised_rows_and_scales_are_moved_bit_for_bit(dtype, backend, device):
    """Every byte is there, so every NaN of FP8 too."""
    _, _, plan = make_small_case(run_dispatch, device)
    data = (torch.randperm(6 * 256) % 256).to(device, torch.uint8).view(6, 256)
    rows = dispatch_tokens(data.view(dtype), plan, backend=backend)
    has_slot = (plan.order >= 0) & plan.kept.flatten()[plan.order]
    assert rows.dtype == dtype and torch.equal(rows.view(torch.uint8), data[plan.order // 2] * has_slot[:, None])


def test_the_gradient_of_fp8_rows_is_not_dropped_in_silence(backend, device):
    hidden, _, plan = make_small_case(run_dispatch, device)
    with pytest.raises(ValueError, match=r"pass hidden\.detach\(\)"):
        dispatch_tokens(hidden.requires_grad_().to(torch.float8_e4m3fn), plan, backend=backend)


@pytest.mark.parametrize(
    ("tokens", "align", "capacity"), [pytest.param(6, 4, None, marks=pytest.mark.compiled), (6, 1, 3), (150, 4, 60)]
)
def test_selective_checkpointing_may_save_everything(tokens, align, capacity, backend, device):
    """The second pass then gets the first one's buffers back, so no kernel may rely on initial contents."""
    indices = torch.randint(-1, 3, (tokens, 2), device=device)
    inputs = [torch.randn(shape, device=device) for shape in [(tokens, 8), (tokens, 2), (3, 8)]]

    def run_layer_step(hidden, weights, bias):
        priority = weights if capacity else None
        plan = dispatch_plan(indices, 3, capacity=capacity, priority=priority, align=align, backend=backend)
        rows = dispatch_tokens(hidden, plan, backend=backend)
        rows = weighted_activation(rows, plan, weights, activation=Activation(limit=1.0), bias=bias, backend=backend)
        return combine_tokens(rows, plan, weights, bias=bias[:, :4], backend=backend).square()

    def run_checkpointed(*inputs):
        contexts = partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE)
        return checkpoint(run_layer_step, *inputs, use_reentrant=False, context_fn=contexts)

    grad_output = torch.randn(tokens, 4, device=device)
    run_forward_backward = [
        run_with_gradients(function, inputs, grad_output) for function in (run_checkpointed, run_layer_step)
    ]
    torch.testing.assert_close(*run_forward_backward, rtol=0, atol=0)
