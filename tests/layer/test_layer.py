"""`MoE` on one rank, against experts that are dense and in float64."""

import copy
import math
from fractions import Fraction

import pytest
import torch
import torch.nn.functional as F
from dense_experts import apply_dense_experts, nan_in_new_memory  # noqa: F401
from property_testing import given, settings, st
from torch.utils.checkpoint import checkpoint

from moe_fused import Activation, BiasBalancer, MoE, dispatch_plan, track
from moe_fused.layer import compute_capacity

pytestmark = pytest.mark.usefixtures("nan_in_new_memory")


def split_gate_and_up(function):
    return lambda rows: function(*rows.chunk(2, -1))


FORMULAS = {
    "swiglu": split_gate_and_up(lambda gate, up: gate * gate.sigmoid() * up),
    "geglu": split_gate_and_up(lambda gate, up: F.gelu(gate, approximate="tanh") * up),
    "relu2": lambda rows: rows.clamp(min=0) ** 2,
    Activation(limit=0.5): split_gate_and_up(lambda gate, up: F.silu(gate.clamp(max=0.5)) * up.clamp(-0.5, 0.5)),
}


def make_padded_batch(shape, device, dtype=torch.float32):
    """Every fourth token is padding, and contains NaN."""
    mask = (torch.arange(math.prod(shape[:-1]), device=device) % 4 < 3).view(shape[:-1])
    return torch.randn(shape, device=device).masked_fill(~mask[..., None], torch.nan).to(dtype), mask


def compute_dense_output(layer, hidden, mask, routing, formula, capacity=None):
    kept = mask[..., None].expand(routing.indices.shape)
    if capacity is not None:
        options = {"mask": mask, "capacity": capacity, "priority": routing.weights, "backend": "reference"}
        kept = dispatch_plan(routing.indices, layer.router.num_experts, **options).kept
        assert kept.sum() < mask.sum() * layer.router.top_k
    inputs = [tensor.double() for tensor in (hidden, routing.weights, layer.gate_up, layer.down)]
    output = apply_dense_experts(*inputs, routing.indices, kept, formula)
    if layer.shared is not None:
        gate_up, down = (linear.weight.double().T for linear in (layer.shared.gate_up, layer.shared.down))
        output = output + formula(inputs[0].where(mask[..., None], 0) @ gate_up) @ down
    return output


def assert_is_dense(layer, hidden, mask, formula=FORMULAS["swiglu"], capacity=None, precision=torch.float32):
    leaves = [hidden.requires_grad_(), *layer.parameters()]
    output, routing = layer(hidden, mask)
    assert (output.shape, output.dtype) == (hidden.shape, hidden.dtype)
    expected, upstream = compute_dense_output(layer, hidden, mask, routing, formula, capacity), torch.randn_like(output)
    results, dense = ([y, *torch.autograd.grad(y, leaves, upstream, retain_graph=True)] for y in (output, expected))
    # A result passes through four roundings, and fp32 also loses a few bits in each sum.
    tolerance = torch.finfo(precision).eps * (16 if precision.itemsize > 2 else 2)
    for actual, reference in zip(results, dense, strict=True):
        assert (actual.double() - reference).norm() <= tolerance * reference.double().norm()
    assert not output[~mask].any() and not results[1][~mask].any()


@pytest.mark.parametrize("activation", FORMULAS, ids=["swiglu", "geglu", "relu2", "limit"])
def test_each_activation_with_a_shared_expert_and_padding(activation, backend, device):
    layer = MoE(16, 8, 5, 2, activation, shared_size=12, device=device, backend=backend)
    assert_is_dense(layer, *make_padded_batch((2, 6, 16), device), FORMULAS[activation])


def test_a_full_expert_drops_the_lowest_weights(backend, device):
    layer = MoE(16, 8, 5, 2, capacity_factor=0.5, device=device, backend=backend)
    assert_is_dense(layer, *make_padded_batch((24, 16), device), capacity=5)  # 0.5 · 48 slots / 5 experts, rounded up


def test_eval_drops_nothing_so_a_token_does_not_depend_on_later_tokens(device):
    layer, hidden = MoE(64, 32, 64, 8, capacity_factor=1.25, device=device).eval(), torch.randn(4, 64, device=device)
    assert_is_dense(layer, hidden, torch.ones(4, dtype=torch.bool, device=device))
    torch.testing.assert_close(layer(hidden)[0][:1], layer(hidden[:1])[0])


def test_a_capacity_factor_of_1_1_gives_each_of_10_experts_11_of_100_tokens(device):
    layer, indices = MoE(8, 8, 10, 1, capacity_factor=1.1, device=device), torch.zeros(100, 1, device=device).long()
    assert layer(torch.randn(100, 8, device=device), indices=indices)[0].any(1).sum() == 11


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.integers(1, 4000), st.integers(0, 10_000), st.integers(2, 4096), st.sampled_from([0, 1]))
def test_the_capacity_is_the_exact_ceiling(thousandths, multiple, num_experts, remainder):
    num_slots = 10 * multiple * num_experts + remainder
    expected = math.ceil(Fraction(thousandths, 1000) * num_slots / num_experts)
    assert compute_capacity(thousandths / 1000, num_slots, num_experts) == expected


class QuantizedLinear(torch.nn.Module):
    """Stores its weight in 8 bits, and computes in the dtype of its input."""

    def __init__(self, linear, dtype):
        super().__init__()
        self.scale = linear.weight.abs().max().item() / 127
        self.weight = torch.nn.Buffer((linear.weight.detach() / self.scale).round().to(dtype))

    def forward(self, rows):
        return F.linear(rows, self.weight.to(rows.dtype) * self.scale)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_the_shared_experts_linear_layers_may_be_quantized(dtype, device):
    layer, hidden = MoE(16, 8, 4, 2, shared_size=8, device=device), torch.randn(5, 16, device=device)
    dequantized = copy.deepcopy(layer)
    for name, linear in dequantized.shared.named_children():
        quantized = QuantizedLinear(linear, dtype)
        setattr(layer.shared, name, quantized)
        linear.weight.data = quantized.weight.float() * quantized.scale
    torch.testing.assert_close(layer(hidden)[0], dequantized(hidden)[0])


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(1, 12), st.integers(1, 12), st.integers(2, 7), st.integers(0, 20), st.booleans())
def test_any_sizes(device, hidden_size, inner_size, num_experts, tokens, shared):
    torch.manual_seed(0)
    layer = MoE(hidden_size, inner_size, num_experts, 2, shared_size=3 * shared, device=device, dtype=torch.float64)
    assert_is_dense(layer, *make_padded_batch((tokens, hidden_size), device, torch.float64))


@pytest.mark.parametrize(
    ("weights", "hidden", "autocast"),
    [
        (torch.bfloat16, torch.bfloat16, None),
        (torch.float16, torch.float16, None),
        (torch.bfloat16, torch.float32, None),
        (torch.float32, torch.float32, torch.bfloat16),
    ],
)
def test_it_computes_in_its_weights_dtype_or_in_autocasts(weights, hidden, autocast, device):
    layer, saved_dtypes = MoE(32, 24, 4, 2, shared_size=8, device=device, dtype=weights), {}
    hidden, mask = make_padded_batch((64, 32), device, hidden)
    with torch.autocast(device.type, autocast, enabled=autocast is not None):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: saved_dtypes.update({x.shape: x.dtype}) or x, lambda x: x
        ):
            layer(hidden, mask)
        assert (
            saved_dtypes[128, 24] == saved_dtypes[64, 8] == (autocast or weights)
        )  # the inputs of the two down projections
        assert_is_dense(layer, hidden, mask, precision=autocast or weights)


def test_the_same_seed_gives_the_same_layer_from_the_meta_device():
    def build_layer(**options):
        return MoE(64, 48, 4, 2, shared_size=8, bias=BiasBalancer(4), **options)

    materialized = build_layer(device="meta").to_empty(device="cpu")
    torch.manual_seed(0)
    materialized.reset_parameters()
    torch.manual_seed(0)
    torch.testing.assert_close(materialized.state_dict(), build_layer().state_dict(), rtol=0, atol=0)
    assert (materialized.gate_up.shape, materialized.down.shape) == ((4, 64, 96), (4, 48, 64))
    assert [materialized.gate_up.var().item(), materialized.down.var().item()] == pytest.approx(
        [1 / 64, 1 / 48], rel=0.05
    )


def test_replayed_indices_select_the_experts(device):
    layer, indices = MoE(8, 8, 4, 2, device=device), torch.tensor([[3, 1]] * 5, device=device)
    layer(torch.randn(5, 8, device=device), indices=indices)[0].sum().backward()
    assert layer.down.grad.flatten(1).any(1).tolist() == [False, True, False, True]


@pytest.mark.parametrize(("dtype", "inner_size"), [(torch.float32, 10), (torch.bfloat16, 8)])
def test_it_compiles_as_one_graph_for_any_number_of_tokens(dtype, inner_size, device):
    torch.compiler.reset()
    layer = MoE(16, inner_size, 4, 2, shared_size=8, capacity_factor=0.8, device=device, dtype=dtype)
    compiled = copy.deepcopy(layer)
    compiled.compile(fullgraph=True, dynamic=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    for tokens, stance in [(11, "default"), (27, "fail_on_recompile")]:
        hidden, mask = make_padded_batch((tokens, 16), device, dtype)
        with torch.compiler.set_stance(stance):
            outputs = [each(hidden, mask)[0] for each in (compiled, layer)]
        grads = [
            torch.autograd.grad(y.sum(), each.parameters()) for y, each in zip(outputs, (compiled, layer), strict=True)
        ]
        torch.testing.assert_close([outputs[0], *grads[0]], [outputs[1], *grads[1]])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_neither_the_gradients_nor_the_state(reentrant, device):
    baseline = MoE(8, 8, 4, 2, shared_size=8, bias=BiasBalancer(4, 0.1), device=device)
    checkpointed, hidden = copy.deepcopy(baseline), torch.randn(9, 8, device=device, requires_grad=True)
    for layer in (baseline, checkpointed):
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)
        track(layer, optimizer)

        def run_layer(hidden, layer=layer):
            return layer(hidden)[0]

        (
            run_layer(hidden) if layer is baseline else checkpoint(run_layer, hidden, use_reentrant=reentrant)
        ).sum().backward()
        optimizer.step()
    torch.testing.assert_close(checkpointed.state_dict(), baseline.state_dict())
    assert baseline.router.balancer.bias.any()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"inner_size": 0}, ValueError, "inner_size"),
        ({"shared_size": -1}, ValueError, "shared_size"),
        ({"capacity_factor": 0}, ValueError, "capacity_factor"),
        ({"activation": "gelu"}, ValueError, "activation must be one of"),
        ({"group": 2}, TypeError, "group must be a process group"),
        ({"top_k": 5}, ValueError, "top_k"),
        ({"balance_wieght": 0.1}, TypeError, "balance_wieght"),
    ],
)
def test_a_bad_argument_is_rejected_by_name(options, error, message):
    with pytest.raises(error, match=message):
        MoE(**{"hidden_size": 8, "inner_size": 8, "num_experts": 4, "top_k": 2} | options)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_batch_of_only_padding_causes_no_warning_in_the_interpreter(device):
    layer, hidden = MoE(16, 8, 4, 2, backend="triton", device=device), torch.randn(3, 16, device=device)
    output, routing = layer(hidden, torch.zeros(3, dtype=torch.bool, device=device))
    (output.sum() + routing.aux_loss).backward()
    assert routing.aux_loss == 0
    assert not layer.router.weight.grad.any()
