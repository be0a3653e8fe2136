"""Each activation and both biases, against the models' formulas in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from dense_experts import nan_in_new_memory, run_with_gradients  # noqa: F401
from property_testing import given, settings, st

from moe_fused import Activation, combine_tokens, dispatch_plan, weighted_activation

pytestmark = pytest.mark.usefixtures("nan_in_new_memory")

LIMIT = 7.0


def clamp_to_limit(x, low=-math.inf):
    """`clamp`, with the gradient at the limit fixed at 0."""
    return x.where((x > low) & (x < LIMIT), x.detach().clamp(low, LIMIT))


def apply_gpt_oss(gate, up):
    return clamp_to_limit(gate) * torch.sigmoid(1.702 * clamp_to_limit(gate)) * (clamp_to_limit(up, -LIMIT) + 1)


def apply_gelu(x):
    return x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def wrap_gated(formula):
    return lambda rows: formula(*rows.chunk(2, -1))


MODELS = {
    "Qwen3": ("swiglu", wrap_gated(lambda g, u: F.silu(g) * u)),
    "DeepSeek V4": (
        Activation(limit=7),
        wrap_gated(lambda g, u: F.silu(clamp_to_limit(g)) * clamp_to_limit(u, -LIMIT)),
    ),
    "GPT-OSS": (
        Activation(alpha=1.702, limit=LIMIT, up_offset=1.0, interleaved=True),
        lambda rows: apply_gpt_oss(rows[:, ::2], rows[:, 1::2]),
    ),
    "MiniMax M3": (Activation(alpha=1.702, limit=LIMIT, up_offset=1.0), wrap_gated(apply_gpt_oss)),
    "Step 3.7": (
        Activation(limit=LIMIT, limit_after=True),
        wrap_gated(lambda g, u: clamp_to_limit(F.silu(g)) * clamp_to_limit(u, -LIMIT)),
    ),
    "Kimi K3": (
        Activation(gate_softcap=4.0, up_softcap=25.0),
        wrap_gated(lambda g, u: 4 * torch.tanh(g / 4) * torch.sigmoid(g) * 25 * torch.tanh(u / 25)),
    ),
    "Gemma 4": ("geglu", wrap_gated(lambda g, u: apply_gelu(g) * u)),
    "Nemotron": ("relu2", lambda rows: F.relu(rows) ** 2),
}
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def make_single_expert_plan(rows, device):
    return dispatch_plan(torch.zeros(rows, 1, dtype=torch.int64, device=device), 1, backend="reference")


def make_value_pairs(values, activation):
    """Rows in which each value meets each other one, as the gate and as the other half."""
    halves = torch.meshgrid(values, values, indexing="ij")
    return (
        torch.stack(halves, -1).flatten(1) if Activation.from_value(activation).interleaved else torch.cat(halves, -1)
    )


@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        pytest.param(model, dtype, marks=[pytest.mark.compiled] * (dtype == torch.bfloat16 and model == "Kimi K3"))
        for model in MODELS
        for dtype in DTYPES
    ],
    ids=str,
)
def test_below_at_and_beyond_the_limits(model, dtype, backend, device):
    activation, formula = MODELS[model]
    step = 4 * torch.finfo(dtype).eps  # from 7 to its neighbours
    sizes = torch.tensor([1e-3, 0.3, 0.99, 1.01, 2.5, 6.3, LIMIT - step, LIMIT, LIMIT + step, 7.125, 30, 120])
    rows = make_value_pairs(torch.cat([-sizes, torch.zeros(1), sizes]), activation).to(device, dtype)
    plan, weights = make_single_expert_plan(len(rows), device), torch.rand(len(rows), 1).to(device)
    grad_output = torch.rand(formula(rows).shape).to(device, dtype)

    def call(rows, weights):
        return weighted_activation(rows, plan, weights, activation=activation, backend=backend)

    out, grad_rows, grad_weights = run_with_gradients(call, [rows, weights], grad_output)
    exact = run_with_gradients(
        lambda rows, weights: formula(rows) * weights, [rows.double(), weights.double()], grad_output
    )
    assert out.dtype == grad_rows.dtype == dtype
    # One rounding, and the error of fp32, which a saturated gate's partner of 120 multiplies.
    rounding, underflow = torch.finfo(dtype).eps / 2, torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    size = rows.double().abs().amax(1, keepdim=True)
    for actual, expected in zip((out, grad_rows), exact, strict=False):
        assert ((actual - expected).abs() <= (rounding + 2e-6) * expected.abs() + underflow + 1e-6 * size).all()
    assert ((grad_weights - exact[2]).abs() <= 1e-6 * (formula(rows.double()).abs().sum(1, keepdim=True) + size)).all()
    if Activation.from_value(activation).limit:
        assert not grad_rows[(rows.abs() > LIMIT) & (exact[1] == 0)].any()


@pytest.mark.parametrize("model", MODELS)
def test_small_values_keep_their_digits(model, backend, device):
    activation, formula = MODELS[model]
    rows = make_value_pairs(torch.tensor([1e-12, -1e-6, 1e-3, 0.1]), activation).to(device)
    out = weighted_activation(rows, make_single_expert_plan(4, device), activation=activation, backend=backend)
    torch.testing.assert_close(out.double(), formula(rows.double()), rtol=1e-6, atol=0)


@pytest.mark.parametrize("model", MODELS)
def test_a_limit_clamps_infinity_and_hides_no_nan(model, backend, device):
    activation, formula = MODELS[model]
    rows = make_value_pairs(torch.tensor([math.nan, math.inf, 1.0]), activation).to(device)
    out = weighted_activation(rows, make_single_expert_plan(3, device), activation=activation, backend=backend)
    torch.testing.assert_close(out, formula(rows), equal_nan=True)


def check_with_bias(model, indices, experts, width, dtype, bias_dtype, backend, weighted=True, **options):
    """`model` is None for `combine_tokens`. Rows without a slot and unused biases are NaN."""
    plan = dispatch_plan(indices, experts, backend="reference", **options)
    slots = plan.kept.flatten().nonzero().flatten()
    used, ids, device = plan.inverse[slots], indices.flatten()[slots], indices.device
    rows = torch.full((len(plan.order), width), math.nan, device=device)
    bias = torch.full((width, experts), math.nan, device=device).T
    rows[used], bias[ids.unique()] = (3 * torch.randn(len(each), width).to(device) for each in (used, ids.unique()))
    inputs = [rows.to(dtype), torch.rand(indices.shape).to(device), bias.to(bias_dtype)]

    def run_backend(rows, weights, bias):
        weights = weights if weighted else None
        if model is None:
            return combine_tokens(rows, plan, weights, bias=bias, backend=backend)
        return weighted_activation(rows, plan, weights, activation=MODELS[model][0], bias=bias, backend=backend)

    def compute_expected(rows, weights, bias):
        values = rows[used] + bias[ids]
        values = (values if model is None else MODELS[model][1](values)) * weights.flatten()[slots, None] ** weighted
        output_rows, length = (slots // indices.shape[1], len(indices)) if model is None else (used, len(rows))
        return values.new_zeros(length, values.shape[1]).index_add(0, output_rows, values)

    grad_output = torch.randn_like(compute_expected(*inputs)).to(dtype)
    exact = run_with_gradients(compute_expected, [tensor.double() for tensor in inputs], grad_output)
    for actual, expected, like in zip(
        run_with_gradients(run_backend, inputs, grad_output), exact, [inputs[0], *inputs], strict=True
    ):
        if actual is not None or weighted:
            assert actual.dtype == like.dtype and actual.shape == expected.shape
            error = max(torch.finfo(dtype).eps, torch.finfo(like.dtype).eps, 2e-6)
            assert (actual - expected).norm() <= error * expected.norm() + 1e-6


@pytest.mark.parametrize(
    ("model", "width"),
    [
        pytest.param(None, 640, marks=pytest.mark.compiled),
        pytest.param("GPT-OSS", 1280, marks=pytest.mark.compiled),
        ("MiniMax M3", 1280),
        ("Nemotron", 641),
    ],
)
def test_biases_of_rows_of_several_tiles(model, width, backend, device):
    indices = torch.tensor([[2, 0], [2, 4], [-1, 2], [2, 0]], device=device)
    check_with_bias(model, indices, 5, width, torch.bfloat16, torch.bfloat16, backend, capacity=3, align=2)


def test_the_bias_of_an_expert_with_a_long_segment(backend, device):
    indices = (torch.rand(300, 1, device=device) < 0.9).long()
    check_with_bias(None, indices, 2, 8, torch.float32, torch.float32, backend)


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(data=st.data())
def test_biases_with_any_plan_and_dtype(data, device):
    def sample_from(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(data.draw(st.integers(0, 1000)))
    experts = sample_from(3, 1, 2, 8, 13)
    indices = torch.randint(-1, experts, (sample_from(9, 1, 0), sample_from(2, 1, 3))).to(device)
    call = (
        sample_from(None, None, *MODELS),
        indices,
        experts,
        sample_from(24, 2, 70),
        sample_from(*DTYPES),
        sample_from(*DTYPES),
    )
    options = {"weighted": sample_from(True, False), "capacity": sample_from(None, 2), "align": sample_from(1, 4)}
    for backend in ("reference", "triton"):
        check_with_bias(*call, backend, **options)


def test_in_fp16_a_weight_given_to_the_sum_does_not_overflow(backend, device):
    """The weighted activation would be 131,072, and the down projection brings it back to 128."""
    plan, weights = make_single_expert_plan(1, device), torch.tensor([[8.0]], device=device)
    rows = weighted_activation(torch.full((1, 2), 128.0, device=device).half(), plan, backend=backend)
    assert rows.item() == 16384
    assert combine_tokens(rows / 1024, plan, weights, backend=backend).item() == 128


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"kind": "gelu"}, ValueError, "activation must be one of 'swiglu', 'geglu', 'relu2'"),
        ({"limit": 0}, ValueError, "limit must be above 0"),
        ({"limit": math.nan}, ValueError, "limit must be"),
        ({"up_softcap": "25"}, TypeError, "up_softcap must be a number"),
        ({"limit_after": True}, ValueError, "needs `limit`"),
        ({"kind": "geglu", "alpha": 1.702}, ValueError, "need the kind 'swiglu'"),
        ({"kind": "relu2", "limit": 7.0}, ValueError, "takes no settings"),
        ({"interleaved": 1}, TypeError, "interleaved must be True or False"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_named(settings, error, message):
    with pytest.raises(error, match=message):
        Activation(**settings)


def test_a_bad_activation_or_bias_is_named(device):
    rows, plan = torch.ones(2, 4, device=device), make_single_expert_plan(2, device)
    with pytest.raises(TypeError, match="activation must be a name or an Activation"):
        weighted_activation(rows, plan, activation=F.silu)
    with pytest.raises(ValueError, match="activation must be one of"):
        weighted_activation(rows, plan, activation="silu")
    for function in (weighted_activation, combine_tokens):
        with pytest.raises(ValueError, match=r"bias must have shape \[1, 4\]"):
            function(rows, plan, bias=rows[:1, :2])
