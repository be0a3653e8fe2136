"""`apply_experts` on each grouped GEMM, against a float64 computation with no plan and no sorting."""

from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from dense_experts import nan_in_new_memory, run_with_gradients  # noqa: F401
from property_testing import given, settings, st
from torch.utils.checkpoint import checkpoint

from moe_fused import Activation, dispatch_plan
from moe_fused.experts import grouped_mm
from moe_fused.experts.forward import Experts, apply_experts, select_gemm
from moe_fused.reference.experts import grouped_matmul

pytestmark = pytest.mark.usefixtures("nan_in_new_memory")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
NAMES = ("output", "hidden", "up", "down", "weights", "up_bias", "down_bias")
LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: torch.cat([x, x[..., :1]], -1)[..., :-1],
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
}
LOADS = {
    "uniform": lambda shape, experts: torch.randint(experts, shape),
    "one expert": lambda shape, experts: torch.full(shape, experts // 2),
    "empty experts": lambda shape, experts: torch.randint(experts, shape) // 3 * 3,
    "other ranks": lambda shape, experts: torch.randint(-1, 2 * experts, shape),
    "no slot kept": lambda shape, experts: torch.full(shape, experts),
}
# The limits have a discontinuous derivative, so they are tested in fp32, where no rounded value crosses one.
SMOOTH = [
    Activation(),
    Activation("geglu"),
    Activation("relu2"),
    Activation(alpha=1.702, up_offset=1.0, interleaved=True),
    Activation(gate_softcap=2.0, up_softcap=1.5),
]
LIMITED = [Activation(limit=0.7, interleaved=True), Activation(limit=0.7, limit_after=True)]


class Case(NamedTuple):
    tokens: int = 21
    top_k: int = 2
    experts: int = 5
    hidden: int = 48
    inner: int = 24
    dtype: torch.dtype = BF16
    activation: Activation = SMOOTH[0]
    layout: str = "contiguous"
    load: str = "uniform"
    has_bias: bool = False
    is_fused: bool = True  # False passes the activation as a function, like a model's own code
    gemm: str | None = "triton"


def make_inputs(case, device):
    width = case.inner * (1 + case.activation.gated)
    floats = [
        torch.randn(case.tokens, case.hidden),
        torch.randn(case.experts, case.hidden, width) * case.hidden**-0.5,
        torch.randn(case.experts, case.inner, case.hidden) * case.inner**-0.5,
        torch.rand(case.tokens, case.top_k) + 0.1,
        *([torch.randn(case.experts, width), torch.randn(case.experts, case.hidden)] if case.has_bias else []),
    ]
    indices = LOADS[case.load]((case.tokens, case.top_k), case.experts).to(device)
    upstream = torch.randn(case.tokens, case.hidden).to(device, case.dtype)
    return [tensor.to(device, case.dtype) for tensor in floats], indices, upstream


def make_function(case, indices):
    backend = "reference" if case.gemm == "reference" else "triton"

    def apply(hidden, up, down, weights, *biases):
        activation = case.activation if case.is_fused else case.activation.__call__
        experts = Experts(LAYOUTS[case.layout](up), LAYOUTS[case.layout](down), activation, *biases)
        plan = dispatch_plan(indices, case.experts, backend="reference")
        return apply_experts(experts, hidden, plan, weights, case.dtype, backend, case.gemm)

    return apply


def compute_expected(case, floats, indices, upstream):
    kept, ids = (indices >= 0) & (indices < case.experts), indices.clamp(0, case.experts - 1)

    def apply(hidden, up, down, weights, up_bias=None, down_bias=None):
        rows = torch.einsum("ti,tkio->tko", hidden, up[ids]) + (0 if up_bias is None else up_bias[ids])
        rows = torch.einsum("tki,tkio->tko", case.activation(rows), down[ids])
        return ((rows + (0 if down_bias is None else down_bias[ids])) * (weights * kept)[..., None]).sum(1)

    return run_with_gradients(apply, [tensor.double() for tensor in floats], upstream)


def assert_matches_float64(case, device, wrap=lambda function: function):
    """A result passes through up to 5 roundings to the dtype. In fp32 the sums and the exponential add more."""
    floats, indices, upstream = make_inputs(case, device)
    actual = run_with_gradients(wrap(make_function(case, indices)), floats, upstream)
    tolerance = torch.finfo(case.dtype).eps * (32 if case.dtype == FP32 else 4)
    for name, got, expected in zip(NAMES, actual, compute_expected(case, floats, indices, upstream), strict=False):
        assert got.dtype == case.dtype and got.shape == expected.shape, name
        if expected.numel():
            scale = max(expected.abs().max().item(), 1.0) if expected.any() else 0.0
            assert (got - expected).abs().max() <= tolerance * scale, name


@st.composite
def draw_cases(draw, dtype):
    is_fused = draw(st.sampled_from([True, True, False]))
    return Case(
        tokens=draw(st.sampled_from([0, 1, 7, 40, 150])),
        top_k=draw(st.integers(1, 3)),
        experts=draw(st.sampled_from([1, 2, 3, 7])),
        hidden=draw(st.sampled_from([1, 16, 37, 72])),
        inner=draw(st.sampled_from([1, 8, 19, 80])),
        dtype=dtype,
        activation=draw(st.sampled_from(SMOOTH + (LIMITED if dtype == FP32 else []))),
        layout=draw(st.sampled_from(list(LAYOUTS))),
        load=draw(st.sampled_from(list(LOADS))),
        has_bias=is_fused and draw(st.booleans()),
        is_fused=is_fused,
    )


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@settings(max_examples=14, derandomize=True, deadline=None)
@given(data=st.data())
def test_any_sizes_loads_dtypes_and_activations(dtype, device, data):
    case = data.draw(draw_cases(dtype))
    torch.manual_seed(0)
    assert_matches_float64(case, device)


@pytest.mark.parametrize("activation", SMOOTH + LIMITED, ids=str)
def test_every_activation_with_biases(activation, device):
    assert_matches_float64(Case(dtype=FP32, activation=activation, has_bias=True), device)


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("gemm", ["triton", "reference"])
def test_every_load(load, gemm, device):
    assert_matches_float64(Case(load=load, gemm=gemm), device)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(Case(3, 2, 3, 64, 16, layout="transposed"), marks=pytest.mark.compiled, id="small"),
        pytest.param(
            Case(40, 2, 2, 32, 16, FP16, has_bias=True), marks=pytest.mark.compiled(every_gpu=True), id="medium"
        ),
        pytest.param(Case(70, 2, 1, 80, 32, load="one expert"), marks=pytest.mark.compiled, id="large"),
        pytest.param(Case(9, 2, 3, 37, 19, FP32, load="other ranks"), marks=pytest.mark.compiled, id="odd widths"),
    ],
)
def test_each_class_of_tile(case, device):
    assert_matches_float64(case, device)


@pytest.mark.compiled
def test_cached_launches_follow_new_data_and_loads(device):
    for load in ("one expert", "uniform", "other ranks"):
        assert_matches_float64(Case(3, 2, 3, 64, 16, layout="transposed", load=load), device)


@pytest.mark.parametrize(("tokens", "layout"), [(4, "contiguous"), (90, "transposed"), (290, "contiguous")])
def test_matrices_of_several_tiles(tokens, layout, device):
    assert_matches_float64(Case(tokens, 1, 2, 272, 144, layout=layout), device)


def test_4096_experts(device):
    case = Case(experts=4096, hidden=8, inner=4, dtype=FP32, tokens=9)
    floats, indices, upstream = make_inputs(case, device)
    indices[0] = torch.tensor([0, 4095])
    _, up, down, weights = floats
    apply = make_function(case, indices)
    actual = run_with_gradients(lambda hidden: apply(hidden, up, down, weights), floats[:1], upstream)
    torch.testing.assert_close(
        actual, compute_expected(case, floats, indices, upstream)[:2], check_dtype=False, atol=1e-5, rtol=1e-5
    )


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize("load", ["uniform", "empty experts", "other ranks"])
def test_the_grouped_mm_path(layout, load, device):
    assert_matches_float64(Case(layout=layout, load=load, has_bias=load == "uniform", gemm="grouped_mm"), device)


@pytest.mark.parametrize(
    "case", [Case(has_bias=True), Case(is_fused=False, layout="transposed"), Case(gemm="grouped_mm")], ids=range(3)
)
def test_a_full_graph(case, device):
    assert_matches_float64(case, device, lambda function: torch.compile(function, fullgraph=True, backend="aot_eager"))


def test_inductor_with_a_dynamic_token_count(device):
    case = Case()
    compiled = torch.compile(apply_experts, fullgraph=True)
    for tokens in (21, 9, 40):
        (hidden, up, down, weights), indices, upstream = make_inputs(case._replace(tokens=tokens), device)
        plan, inputs = dispatch_plan(indices, case.experts), [hidden, up.mT.contiguous(), down, weights]

        def apply(function, hidden, up, down, weights, plan=plan):
            return function(Experts(up.mT, down, case.activation), hidden, plan, weights, BF16, "triton")

        actual, expected = (run_with_gradients(partial(apply, f), inputs, upstream) for f in (compiled, apply_experts))
        torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_and_repeats_give_the_same_bits(use_reentrant, device):
    floats, indices, upstream = make_inputs(Case(), device)
    apply = make_function(Case(), indices)
    expected = run_with_gradients(apply, floats, upstream)
    inputs = [tensor.requires_grad_() for tensor in floats]
    output = checkpoint(apply, *inputs, use_reentrant=use_reentrant)
    output.backward(upstream)
    torch.testing.assert_close([output, *(tensor.grad for tensor in inputs)], list(expected), atol=0, rtol=0)


def test_a_program_exported_without_gradients_trains(device):
    floats, indices, upstream = make_inputs(Case(), device)
    module = torch.nn.Module()
    module.forward = apply = make_function(Case(), indices)
    with torch.no_grad():
        program = torch.export.export(module, tuple(floats)).module()
    expected = run_with_gradients(apply, floats, upstream)
    torch.testing.assert_close(run_with_gradients(program, floats, upstream), expected, atol=0, rtol=0)


@pytest.mark.parametrize("trained", range(6), ids=NAMES[1:])
def test_each_gradient_alone_has_the_same_bits(trained, device):
    case = Case(tokens=5, hidden=16, inner=8, has_bias=True)
    floats, indices, upstream = make_inputs(case, device)
    apply = make_function(case, indices)
    expected = run_with_gradients(apply, floats, upstream)[1 + trained]
    (actual,) = torch.autograd.grad(
        apply(*floats[:trained], floats[trained].requires_grad_(), *floats[trained + 1 :]), floats[trained], upstream
    )
    assert torch.equal(actual, expected)


@pytest.mark.parametrize(("gemm", "widths"), [("triton", [48]), ("grouped_mm", [24, 48])])
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_no_copy_of_the_input_is_saved(gemm, widths, dtype, device):
    case, shapes = Case(hidden=32, dtype=dtype, gemm=gemm), []
    floats, indices, _ = make_inputs(case, device)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape) or x, lambda x: x):
        make_function(case, indices)(*(tensor.requires_grad_() for tensor in floats))
    outputs = [32] if (gemm, dtype) == ("grouped_mm", FP16) else []  # for the gradient of weights that are applied last
    assert sorted(shape[1] for shape in shapes if len(shape) == 2 and shape[0] == 42) == sorted(widths + outputs)


def test_fp16_weights_are_applied_after_the_down_projection(device):
    """silu(200) · 200 = 40,000 fits in fp16, but not when multiplied by the weight 2.5."""
    hidden, up = torch.ones(1, 1, device=device).half(), torch.full((1, 1, 2), 200.0, device=device).half()
    down, weights = torch.full((1, 1, 1), 0.25, device=device).half(), torch.full((1, 1), 2.5, device=device)
    apply = make_function(Case(experts=1, dtype=FP16), torch.zeros(1, 1, dtype=torch.int64, device=device))
    output, _, _, grad_down, _ = run_with_gradients(apply, [hidden, up, down, weights], torch.full_like(hidden, 0.125))
    assert (output.item(), grad_down.item()) == (
        torch.tensor(25000.0).half().item(),
        torch.tensor(12500.0).half().item(),
    )


@pytest.mark.parametrize("index", range(6), ids=NAMES[1:])
def test_a_tensor_of_another_shape_is_rejected(index, device):
    case = Case(has_bias=True)
    floats, indices, _ = make_inputs(case, device)
    floats[index] = floats[index][:, :-1]
    with pytest.raises(ValueError, match="must have shape"):
        make_function(case, indices)(*floats)


def test_export_does_not_constrain_the_token_count_to_one_gemm(device, monkeypatch):
    monkeypatch.setattr(grouped_mm, "has_native_kernel", grouped_mm.accepts_matrices)
    case, module = Case(gemm=None), torch.nn.Module()
    (hidden, up, down, weights), indices, _ = make_inputs(case, device)
    module.forward = lambda hidden, weights, indices: make_function(case, indices)(hidden, up, down, weights)
    inputs, tokens = (hidden, weights, indices), {0: torch.export.Dim("tokens", max=4096)}
    program = torch.export.export(module, inputs, dynamic_shapes=[tokens] * 3).module()
    assert torch.equal(program(*(tensor[:7] for tensor in inputs)), module(*(tensor[:7] for tensor in inputs)))


def test_the_rule_selects_grouped_mm_only_for_many_rows_on_its_native_kernel(monkeypatch):
    monkeypatch.setattr("moe_fused.checks.is_interpreter_enabled", lambda: True)
    up, down = torch.empty(4, 16, 16), torch.empty(4, 8, 16)
    assert select_gemm(up, down, 10**6, "auto") == "reference"
    assert select_gemm(up, down, 10**6, "triton") == "triton"
    monkeypatch.setattr(grouped_mm, "has_native_kernel", grouped_mm.accepts_matrices)
    assert select_gemm(up, down, 10**6, "triton") == "grouped_mm"
    assert select_gemm(up, down, 8, "triton") == "triton"
    assert select_gemm(up, LAYOUTS["sliced"](down), 10**6, "triton") == "triton"
    assert select_gemm(torch.empty(1024, 16, 16), torch.empty(1024, 8, 16), 10**7, "triton") == "triton"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(3, 8, 16), (3, 8, 10), (3, 6, 8)], ids=str)
def test_grouped_mm_takes_the_matrices_that_are_accepted(layout, shape):
    matrices, offsets = LAYOUTS[layout](torch.randn(shape)), torch.tensor([1, 1, 4], dtype=torch.int32)
    assert grouped_mm.accepts_matrices(matrices) == (shape == (3, 8, 16) and layout in ("contiguous", "transposed"))
    if grouped_mm.accepts_matrices(matrices):
        rows = torch.randn(4, shape[1])
        torch.testing.assert_close(F.grouped_mm(rows, matrices, offs=offsets), grouped_matmul(rows, matrices, offsets))


def test_the_reference_has_a_second_derivative(device):
    offsets = torch.tensor([2, 2, 5], dtype=torch.int32, device=device)
    inputs = [
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in [(5, 3), (3, 3, 2)]
    ]
    assert torch.autograd.gradgradcheck(lambda *x: grouped_matmul(*x, offsets), inputs)
