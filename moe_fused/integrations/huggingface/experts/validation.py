"""Validates the fused experts against the model's own code, on an fp32 CPU clone with random weights."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import _disable_current_modes
from transformers.integrations import moe

from moe_fused.activation import Activation
from moe_fused.integrations.huggingface.models.cloning import clone_on_cpu

NUM_TOKENS = 4


class ExpertsModule(nn.Module):
    """For annotations: the members of a module whose class `use_experts_implementation` decorates."""

    num_experts: int
    has_gate: bool
    has_bias: bool
    is_transposed: bool  # the weights are [E, in, out], as `MoE` stores them
    is_concatenated: bool  # all gate columns and then all up columns, not interleaved
    gate_up_proj: Tensor  # with `has_gate`
    up_proj: Tensor  # without it
    down_proj: Tensor
    act_fn: Callable[[Tensor], Tensor]
    _apply_gate: Callable[[Tensor], Tensor]
    _apply_post_expert_norm: Callable[[Tensor, Tensor], Tensor]


def apply_model_activation(experts: ExpertsModule, rows: Tensor) -> Tensor:
    return experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)


@contextlib.contextmanager
def _suspend_caller_modes() -> Iterator[None]:
    """The check runs inside a user's forward pass, and must neither depend on its modes nor be visible to them."""
    with (
        _disable_current_modes(),  # selective checkpointing, fake tensors
        torch._C.DisableTorchFunction(),  # a default device
        temporarily_clear_interpreter_stack(),  # torch.func transforms
        torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing(),  # checkpointing, offloading
        torch.autocast("cpu", enabled=False),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield


@torch.compiler.disable
def check_experts(experts: ExpertsModule, forward: Callable[..., Tensor]) -> Activation | None:
    """Return the fused activation that matches `experts`, or None. Raise if `forward` differs from the eager loop."""
    with _suspend_caller_modes():
        return _check_clone(experts, forward)


def _check_clone(experts: ExpertsModule, forward: Callable[..., Tensor]) -> Activation | None:
    generator = torch.Generator().manual_seed(0)
    clone = clone_on_cpu(experts, lambda shape, _: sample_tensor(shape, generator)).eval()
    name = f"{type(clone).__name__} of transformers {transformers.__version__}"
    activation = find_activation(clone, generator)

    width = clone.down_proj.shape[2 if clone.is_transposed else 1]
    hidden = torch.randn(NUM_TOKENS, width, generator=generator, dtype=torch.float32)
    weights = torch.rand(NUM_TOKENS, 2, generator=generator, dtype=torch.float32)
    indices = torch.tensor([[0, min(1, clone.num_experts - 1)]]).expand(NUM_TOKENS, 2)
    expected = _get_eager_forward(type(clone))(clone, hidden, indices, weights)
    actual = forward(clone, activation, hidden, indices, weights, "reference")
    if not _is_close(actual, expected, get_matmul_tolerance()):
        raise NotImplementedError(
            f'experts_implementation="moe_fused" does not compute what {name} does. Use "eager" for this model'
        )
    if activation is None:
        warnings.warn(f"moe_fused has no kernel for the activation of {name}, so the model's code runs", stacklevel=1)
    return activation


def get_matmul_tolerance() -> float:
    """Return the relative tolerance for fp32 matmuls on the CPU, which may be set to run in bf16."""
    return 1e-4 if torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee") else 0.05  # type: ignore[attr-defined]


def _get_eager_forward(cls: type) -> Callable[..., Tensor]:
    """Return the `forward` that transformers' decorator wraps. A subclass's `forward` may call the fused one."""

    def is_decorator_wrapper(function: Callable[..., Tensor]) -> bool:
        return getattr(function, "__globals__", None) is vars(moe)

    forwards = (vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base))
    return inspect.unwrap(
        next(each for each in forwards if is_decorator_wrapper(inspect.unwrap(each, stop=is_decorator_wrapper)))
    )


def sample_tensor(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Sample a tensor whose elements overlap in memory, so a layer of any size allocates O(sum of `shape`)."""
    strides = range(1, len(shape) + 1)
    length = 1 + sum(size * stride for size, stride in zip(shape, strides, strict=True))
    values = torch.randn(length, generator=generator, dtype=torch.float32)
    return (values / (max(shape[1:]) ** 0.5 if len(shape) == 3 else 1)).as_strided(shape, tuple(strides))


def find_activation(experts: ExpertsModule, generator: torch.Generator) -> Activation | None:
    """Return the first candidate whose value and gradient match the model's, on inputs from 0.01 to 10,000."""
    up = experts.gate_up_proj if experts.has_gate else experts.up_proj
    width = up.shape[2 if experts.is_transposed else 1]
    magnitudes = torch.logspace(-2, 4, max(32, 8192 // width), dtype=torch.float32).unsqueeze(1)
    rows = (magnitudes * torch.randn(len(magnitudes), width, generator=generator, dtype=torch.float32)).requires_grad_()

    def compute_value_and_gradient(function: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
        value = function(rows.clone())
        return value.detach(), *torch.autograd.grad(value.sum(), rows)

    expected = compute_value_and_gradient(lambda rows: apply_model_activation(experts, rows))
    matches = (
        each for each in _list_candidates(experts) if all(map(_is_close, compute_value_and_gradient(each), expected))
    )
    return next(matches, None)


def _is_close(actual: Tensor, expected: Tensor, tolerance: float = 1e-5) -> bool:
    """Compare relative to each row's maximum, since the rows differ in magnitude."""
    allowed = tolerance * expected.abs().amax(1, keepdim=True)
    return actual.shape == expected.shape and bool(((actual - expected).abs() <= allowed).all())


def _list_candidates(experts: ExpertsModule) -> Iterator[Activation]:
    """Yield the fused activations, with constants read from the attribute names that transformers' models use."""
    if not experts.has_gate:
        yield Activation("relu2")
        return
    yield from (Activation("swiglu"), Activation("geglu"))
    alpha: Any = getattr(experts, "swiglu_alpha", getattr(experts, "alpha", None))
    limit = getattr(experts, "swiglu_limit", getattr(experts, "limit", None))
    limit = limit if _is_positive_float(limit) else None
    if limit is not None:
        yield from (Activation(limit=limit), Activation(limit=limit, limit_after=True))
    if _is_positive_float(alpha):
        yield Activation(alpha=alpha, limit=limit, up_offset=1.0, interleaved=not experts.is_concatenated)
    act_fn = getattr(experts, "act_fn", None)
    gate_cap, up_cap = (getattr(getattr(act_fn, f"{half}_softcap", None), "softcap", None) for half in ("gate", "up"))
    if _is_positive_float(gate_cap) and _is_positive_float(up_cap):
        yield Activation(gate_softcap=gate_cap, up_softcap=up_cap)


def _is_positive_float(number: object) -> bool:
    return isinstance(number, int | float) and 0 < number <= torch.finfo(torch.float32).max
