"""The gate's logits and gradients, against float64."""

import pytest
import torch
from property_testing import given, settings, st
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from moe_fused.gate import MAX_UPCAST_ROWS, compute_gate_logits

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
each_pair = pytest.mark.parametrize(("hidden_dtype", "weight_dtype"), [(a, b) for a in DTYPES for b in DTYPES], ids=str)
few_and_many = pytest.mark.parametrize("rows", [16, MAX_UPCAST_ROWS + 16])


@pytest.fixture(autouse=True)
def restore_precision():
    yield
    torch.set_float32_matmul_precision("highest")
    for switch in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        switch.fp32_precision = "none"


def make_operands(hidden_dtype, weight_dtype, device, tokens=(3, 7)):
    hidden = torch.randn(*tokens, 64, device=device).to(hidden_dtype)
    weight = (0.02 * torch.randn(10, 64, device=device)).to(weight_dtype)
    return hidden.requires_grad_(), weight.requires_grad_()


def compute_relative_error(actual, expected):
    return (actual.double() - expected).norm() / expected.norm()


@few_and_many
@each_pair
def test_logits_are_fp32_and_gradients_are_within_their_own_rounding(hidden_dtype, weight_dtype, rows, device):
    bias = torch.randn(10, device=device, requires_grad=True)
    inputs = (*make_operands(hidden_dtype, weight_dtype, device, (2, rows // 2)), bias)
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    logits, expected = compute_gate_logits(*inputs), torch.nn.functional.linear(*exact)
    assert logits.dtype == torch.float32
    assert compute_relative_error(logits - inputs[2], expected - exact[2]) < 1e-6
    grad_output = torch.randn_like(logits)
    logits.backward(grad_output)
    expected.backward(grad_output.double())
    for tensor, float64_input in zip(inputs, exact, strict=True):
        assert compute_relative_error(tensor.grad, float64_input.grad) < 2 * max(
            torch.finfo(hidden_dtype).eps, torch.finfo(tensor.dtype).eps
        )


@pytest.mark.parametrize("width", [16, MAX_UPCAST_ROWS + 8])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_fp32_weights_gradient_is_not_rounded_to_16_bits(dtype, width, device):
    hidden = torch.randn(40, width, device=device).to(dtype)
    weight = torch.randn(10, width, device=device, requires_grad=True)
    grad_output = 1e-9 * torch.randn(40, 10, device=device)  # below fp16's range
    compute_gate_logits(hidden, weight).backward(grad_output)
    assert compute_relative_error(weight.grad, grad_output.double().T @ hidden.double()) < 1e-6
    (empty,) = torch.autograd.grad(compute_gate_logits(hidden[:0], weight).sum(), weight)
    assert not empty.any()


@few_and_many
@settings(derandomize=True, max_examples=25, deadline=None)
@given(dtype=st.sampled_from(DTYPES[1:]), exponent=st.integers(-60, 60), seed=st.integers(0, 99))
def test_an_fp32_weight_keeps_every_bit_at_any_scale(rows, dtype, exponent, seed, device):
    torch.manual_seed(seed)
    weight = (torch.rand(5, 16, device=device) + 0.1) * torch.randn(5, 1, device=device) * 2.0**exponent
    weight[0] = 0
    assert torch.equal(compute_gate_logits(torch.eye(rows, 16, dtype=dtype, device=device), weight)[:16], weight.T)


@few_and_many
@each_pair
def test_autocast_and_tf32_change_no_bit(hidden_dtype, weight_dtype, rows, device):
    hidden, weight = make_operands(hidden_dtype, weight_dtype, device, (rows,))
    expected = compute_gate_logits(hidden, weight)
    torch.set_float32_matmul_precision("medium")
    with torch.autocast(device.type):
        assert torch.equal(compute_gate_logits(hidden, weight), expected)
    assert torch.get_float32_matmul_precision() == "medium"


class MatmulRecorder(TorchDispatchMode):
    """Records each matmul's dtypes and TF32 setting, and the shapes of all fp32 results."""

    def __init__(self):
        super().__init__()
        self.matmuls, self.fp32_shapes = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if func.overloadpacket is torch.ops.aten.mm:
            self.matmuls.append((args[0].dtype, args[1].dtype, out.dtype, torch.backends.cuda.matmul.fp32_precision))
        if isinstance(out, torch.Tensor) and out.dtype == torch.float32:
            self.fp32_shapes.append(out.shape)
        return out


def record_fake_gpu_call(hidden_dtype, weight_dtype, rows=4096):
    with FakeTensorMode():
        hidden = torch.empty(rows, 64, dtype=hidden_dtype, device="cuda")
        weight = torch.empty(10, 64, dtype=weight_dtype, device="cuda")
        with MatmulRecorder() as recorder:
            logits = compute_gate_logits(hidden, weight)
    assert (logits.shape, logits.dtype) == ((rows, 10), torch.float32)
    return recorder


@pytest.mark.parametrize("weight_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_a_gpu_takes_one_16_bit_matmul_and_does_not_upcast_a_training_batch(dtype, weight_dtype):
    recorder = record_fake_gpu_call(dtype, weight_dtype)
    assert [matmul[:3] for matmul in recorder.matmuls] == [(dtype, dtype, torch.float32)]
    assert (4096, 64) not in recorder.fp32_shapes


@pytest.mark.parametrize("rows", [1, 256])
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_a_gpu_upcasts_a_decoding_batch_for_an_fp32_weight_and_keeps_tf32_out(dtype, rows):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    recorder = record_fake_gpu_call(dtype, torch.float32, rows)
    assert recorder.matmuls == [(*[torch.float32] * 3, "ieee")]
    assert (10, 64) not in recorder.fp32_shapes
    assert [matmul[:3] for matmul in record_fake_gpu_call(dtype, dtype, rows).matmuls] == [
        (dtype, dtype, torch.float32)
    ]


@pytest.mark.parametrize("switch", [torch.backends, torch.backends.cuda.matmul], ids=["inherited", "own"])
def test_a_gpu_takes_an_fp32_matmul_without_tf32_and_the_setting_is_put_back(switch):
    switch.fp32_precision = "tf32"
    assert record_fake_gpu_call(torch.float32, torch.float32).matmuls == [(*[torch.float32] * 3, "ieee")]
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    switch.fp32_precision = "ieee"
    assert torch.backends.cuda.matmul.fp32_precision == "ieee"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_no_token_returns_no_logits_and_a_gradient_of_zero(dtype, device):
    hidden, weight = make_operands(dtype, torch.float32, device, (2, 0))
    logits = compute_gate_logits(hidden, weight)
    logits.sum().backward()
    assert logits.shape == (2, 0, 10)
    assert torch.equal(weight.grad, torch.zeros_like(weight))


def test_a_float64_gate_passes_gradcheck():
    assert torch.autograd.gradcheck(
        compute_gate_logits, make_operands(torch.float64, torch.float64, "cpu", (2,)), fast_mode=True
    )


@pytest.mark.parametrize(
    ("hidden_dtype", "weight_dtype"),
    [(torch.bfloat16, torch.bfloat16), (torch.float16, torch.float32), (torch.float32, torch.float32)],
    ids=str,
)
def test_compiled_under_autocast_equals_eager(hidden_dtype, weight_dtype, device):
    torch.compiler.reset()
    inputs = make_operands(hidden_dtype, weight_dtype, device)
    with torch.autocast(device.type):
        compiled = torch.compile(compute_gate_logits, backend="aot_eager", fullgraph=True)(*inputs)
    eager = compute_gate_logits(*inputs)
    results = [(logits, torch.autograd.grad(logits.square().sum(), inputs)) for logits in (compiled, eager)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_the_operator_passes_opcheck(dtype, device):
    inputs = tuple(tensor.detach() for tensor in make_operands(dtype, torch.float32, device, (5,)))
    assert set(torch.library.opcheck(torch.ops.moe_fused.gate.default, inputs).values()) == {"SUCCESS"}
