"""The functions of an `Activation`, in fp32. Each returns its value and derivative; unused results cost nothing."""

import triton
import triton.language as tl

from moe_fused.kernels.numerics import exp

# GELU's tanh form is g · sigmoid(GELU_LINEAR · g + GELU_CUBIC · g³), since (1 + tanh(z)) / 2 = sigmoid(2z).
GELU_LINEAR = tl.constexpr(1.5957691216057308)
GELU_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Use the Taylor series near 0, where the quotient would lose precision by cancellation."""
    decay, square = exp(-2 * tl.abs(x)), x * x
    quotient = (1 - decay) / (1 + decay)
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(tl.abs(x) < 0.25, series, tl.where(x < 0, -quotient, quotient))


@triton.jit
def apply_softcap(x: tl.tensor, CAP: tl.constexpr) -> tuple:
    if CAP is None:
        return x, 1.0
    else:
        tanh_value = tanh(x * (1 / CAP))
        return tanh_value * CAP, 1 - tanh_value * tanh_value


@triton.jit
def compute_gate_factor(gate: tl.tensor, activation: tl.constexpr) -> tuple:
    """Every gate is a linear part times a sigmoid. The clamp uses `tl.where`, since `tl.minimum` would drop a NaN."""
    if activation.limit is not None and not activation.limit_after:
        clamped = gate >= activation.limit
        gate = tl.where(clamped, activation.limit, gate)
    if activation.kind == "geglu":
        logit, d_logit = gate * (gate * gate * GELU_CUBIC + GELU_LINEAR), gate * gate * 3 * GELU_CUBIC + GELU_LINEAR
    else:
        logit, d_logit = gate * activation.alpha, activation.alpha
    sigmoid = 1 / (1 + exp(-logit))
    linear, d_linear = apply_softcap(gate, activation.gate_softcap)
    value = linear * sigmoid
    derivative = sigmoid * d_linear + value * (1 - sigmoid) * d_logit
    if activation.limit_after:
        clamped = value >= activation.limit
        value = tl.where(clamped, activation.limit, value)
    if activation.limit is not None:
        derivative = tl.where(clamped, 0.0, derivative)
    return value, derivative


@triton.jit
def compute_up_factor(up: tl.tensor, activation: tl.constexpr) -> tuple:
    if activation.limit is not None:
        clamped = tl.abs(up) >= activation.limit
        up = tl.where(clamped, tl.where(up < 0, -activation.limit, activation.limit), up)
    value, derivative = apply_softcap(up, activation.up_softcap)
    if activation.limit is not None:
        derivative = tl.where(clamped, 0.0, derivative)
    if activation.up_offset != 0:
        value += activation.up_offset
    return value, derivative


@triton.jit
def apply_activation(gate: tl.tensor, up: tl.tensor, activation: tl.constexpr) -> tuple:
    """Return the activation and its derivatives with respect to `gate` and `up`. Without a gate, both are the row."""
    if activation.gated:
        left, d_left = compute_gate_factor(gate, activation)
        right, d_right = compute_up_factor(up, activation)
        return left * right, d_left * right, left * d_right
    else:
        positive = tl.where(up < 0, 0.0, up)
        return positive * positive, 2 * positive, 2 * positive
