"""Compares a router's original forward pass with the fused one, which a new release of transformers can outdate.

Both run on a CPU clone of the router with random weights, so no hook or random generator observes the check.
"""

import inspect
from collections.abc import Mapping, Sequence

import torch
import transformers
from torch import Tensor, nn

from moe_fused.checks import HALF_DTYPES
from moe_fused.integrations.huggingface.models.accessors import get_num_experts, get_router_family
from moe_fused.integrations.huggingface.models.cloning import clone_on_cpu
from moe_fused.integrations.huggingface.models.forward import FusedForward, get_class_variables
from moe_fused.integrations.huggingface.models.types import RouterOutputs, RouteSettings
from moe_fused.routing.api import select_experts

NUM_TOKENS = 32
MAX_NEAR_TIES = 1  # tokens whose selection may differ, since scores within rounding of each other can swap
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-4, 1e-5


def check_matches_original(model: nn.Module, routers: Mapping[str, nn.Module]) -> None:
    """Raise unless the fused forward pass of each router returns what its original forward pass does."""
    half_dtype = next((weight.dtype for weight in model.parameters() if weight.dtype in HALF_DTYPES), None)
    unswapped = [name for name, router in routers.items() if not isinstance(router, FusedForward)]
    for name in {_get_settings_key(routers[name]): name for name in reversed(unswapped)}.values():
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            mismatch = _find_mismatch(routers[name], half_dtype)
        if mismatch is not None:
            raise ValueError(
                f"{name} cannot be swapped: in transformers {transformers.__version__}, "
                f"{type(routers[name]).__name__} {mismatch}. Use a release that docs/models.md lists"
            )


def _get_settings_key(router: nn.Module) -> tuple[type, str, int]:
    """Equal for routers of one class with the same settings, of which only the first is compared."""
    settings = {name: value for name, value in vars(router).items() if isinstance(value, int | float | str | None)}
    settings.pop("layer_idx", None)
    return type(router), repr(settings), id(getattr(router, "config", None))


@torch.no_grad()
def _find_mismatch(router: nn.Module, half_dtype: torch.dtype | None) -> str | None:
    """Describe how the original forward pass differs from the fused one, or return None."""
    argument_name, original_class = get_router_family(router).argument_name, type(router)
    fused_class = type(
        original_class.__name__, (_ReferenceForward, original_class), get_class_variables(original_class)
    )
    parameters = list(inspect.signature(original_class.forward).parameters)[2:]
    if parameters != ([] if argument_name is None else [argument_name]):
        return f"takes the arguments {parameters} after the hidden states, which the fused router does not expect"
    try:
        for training in (False, True):
            original, fused = (_run_clone(router, cls, training) for cls in (original_class, fused_class))
            if mismatch := _compare_formats(original, fused) or _compare_values(router, original, fused):
                return mismatch
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError) as error:
        return f"could not be compared with the fused router ({type(error).__name__}: {error})"
    if half_dtype is None:
        return None
    try:
        original = _run_clone(router, original_class, False, half_dtype)
    except RuntimeError:  # its mixed dtypes run only under autocast
        return None
    return _compare_formats(original, _run_clone(router, fused_class, False, half_dtype))


def _compare_formats(original: object, fused: RouterOutputs) -> str | None:
    actual, expected = _describe_format(original), _describe_format(fused)
    return None if actual == expected else f"returns {actual}, where the fused router returns {expected}"


def _describe_format(value: object) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_describe_format, value))})"
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def _compare_values(router: nn.Module, original: RouterOutputs, fused: RouterOutputs) -> str | None:
    output_format = get_router_family(router).output_format
    actual, expected = (output_format.unpack_outputs(router, outputs) for outputs in (original, fused))
    pairs = zip((actual.logits, *actual.extras), (expected.logits, *expected.extras), strict=True)
    if not all(_is_close(*pair).all() for pair in pairs):
        return "computes other logits than the fused router"
    (indices, order), (expected_indices, expected_order) = actual.indices.sort(), expected.indices.sort()
    is_same = (indices == expected_indices).all(1)
    if (mismatch_count := NUM_TOKENS - int(is_same.sum())) > MAX_NEAR_TIES:
        return f"selects other experts than the fused router for {mismatch_count} of {NUM_TOKENS} tokens"
    if not _is_close(actual.weights.gather(1, order), expected.weights.gather(1, expected_order))[is_same].all():
        return "computes other weights than the fused router"
    return None


def _is_close(left: Tensor, right: Tensor) -> Tensor:
    return torch.isclose(left, right, rtol=RELATIVE_TOLERANCE, atol=ABSOLUTE_TOLERANCE)


class _ReferenceForward(FusedForward):
    backend = "reference"

    def select_experts(self, logits: Tensor, settings: RouteSettings, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return select_experts(logits, weights_dtype=dtype, backend="reference", **settings)


def _run_clone(router: nn.Module, cls: type, training: bool, half_dtype: torch.dtype | None = None) -> RouterOutputs:
    """Run a clone of class `cls`: all in fp32, or with the router's own dtypes and hidden states in `half_dtype`."""
    generator = torch.Generator().manual_seed(0)

    def sample_tensor(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Matrices preserve the magnitude of their input, and vectors (scales and biases) are near 1."""
        values = torch.randn(*shape, generator=generator, dtype=torch.float32)
        values = values * shape[-1] ** -0.5 if len(shape) == 2 else 1 + 0.1 * values
        # bf16 values multiply exactly at any setting of `torch.set_float32_matmul_precision`.
        return values.bfloat16().to(dtype if half_dtype is not None and dtype in HALF_DTYPES else torch.float32)

    clone, family = clone_on_cpu(router, sample_tensor, cls).train(training), get_router_family(router)
    width = getattr(clone, "hidden_size", None) or next(x for x in clone.parameters() if x.dim() == 2).shape[1]
    hidden = 2 * torch.randn(NUM_TOKENS, width, generator=generator, dtype=torch.float32)
    hidden = hidden.bfloat16().to(half_dtype or torch.float32)
    arguments = [hidden[None] if family.takes_sequences else hidden]
    if family.argument_is_bias:
        arguments.append(sample_tensor([get_num_experts(router)], torch.float32))
    elif family.argument_name is not None:  # the gate input of the previous layer
        arguments.append(family.prepare_input(clone, arguments[0], None).flip(1))
    return clone.forward(*arguments)
