"""Installs a `RouterStack` on each backbone, and hooks on its heads that add the routers' loss to `output.loss`."""

import inspect
from collections import defaultdict

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import ModelOutput

from moe_fused.integrations.huggingface.model_hooks.router_stack import RouterStack, bind_inputs, hook_layer_output
from moe_fused.integrations.huggingface.models.discovery import find_ancestors
from moe_fused.integrations.huggingface.models.types import ModelInputs
from moe_fused.integrations.huggingface.routers.forward_context import sum_losses
from moe_fused.integrations.huggingface.routers.padding import IGNORED_LABEL
from moe_fused.integrations.huggingface.routers.swapped_router import find_swapped_routers

LOAD_HINT = "Load a swapped model's checkpoint with moe_fused.integrations.huggingface.from_pretrained"

HeadOutput = ModelOutput | tuple  # a tuple with `return_dict=False`


def find_stacks(model: nn.Module) -> dict[nn.Module, RouterStack]:
    """Return each backbone that has its hooks, with its stack."""
    return {module: vars(module)["moe_fused_stack"] for module in model.modules() if "moe_fused_stack" in vars(module)}


def get_head_stacks(head: nn.Module) -> list[RouterStack]:
    return getattr(head, "moe_fused_stacks", [])


def install_hooks(model: nn.Module) -> dict[nn.Module, RouterStack]:
    """Add the hooks that `model` lacks, and return `find_stacks(model)`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    routers = find_swapped_routers(model)
    names_by_backbone = defaultdict(list)
    for name in routers:
        for backbone in find_ancestors(model, name, PreTrainedModel)[-1:]:
            names_by_backbone[backbone].append(name)
    if not names_by_backbone:
        raise ValueError(
            f"model must be a transformers model that has been through swap_routers, got a {type(model).__name__} "
            f"with no swapped router. {LOAD_HINT}"
        )
    for backbone, names in names_by_backbone.items():
        for name in names:
            routers[name].has_hooks = True
        is_new = "moe_fused_stack" not in vars(backbone)
        stack = vars(backbone).setdefault("moe_fused_stack", RouterStack([routers[name] for name in names]))
        heads = find_ancestors(model, names[0], PreTrainedModel)[:-1]
        if "labels" in inspect.signature(type(backbone).forward).parameters:
            heads.append(backbone)  # a head with its own routers, as in a multi-token prediction layer
        for head in heads:
            _install_head_hooks(head, stack)
        if is_new:  # these two run inside the head's hooks, where one module has both
            backbone.register_forward_pre_hook(stack.begin, with_kwargs=True)
            backbone.register_forward_hook(stack.end, prepend=True)
        for layer in {each for name in names for each in find_ancestors(model, name, GradientCheckpointingLayer)[-1:]}:
            vars(layer)["moe_fused_has_router"] = True
            if is_new:
                layer.register_forward_hook(hook_layer_output)
    return find_stacks(model)


def _install_head_hooks(head: nn.Module, stack: RouterStack) -> None:
    if "moe_fused_stacks" not in vars(head):
        vars(head)["moe_fused_stacks"] = []
        head.register_forward_pre_hook(capture_head_inputs, with_kwargs=True)
        head.register_forward_hook(add_losses_to_output, with_kwargs=True, always_call=True)
    if stack not in get_head_stacks(head):
        get_head_stacks(head).append(stack)


def capture_head_inputs(head: nn.Module, args: tuple, kwargs: ModelInputs) -> tuple[tuple, ModelInputs]:
    inputs = bind_inputs(head, args, kwargs)
    for stack in get_head_stacks(head):
        stack.clear_results()  # a call need not run every stack
        stack.outer_inputs |= {name: inputs[name] for name in ("labels", "router_mask") if name in inputs}
    return args, {name: value for name, value in kwargs.items() if name != "router_mask"}


def add_losses_to_output(head: nn.Module, args: tuple, kwargs: ModelInputs, output: HeadOutput) -> HeadOutput:
    """`output` is None if the call raised."""
    for stack in get_head_stacks(head):
        stack.outer_inputs = {}
    results = [(stack, stack.latest) for stack in get_head_stacks(head) if stack.latest is not None]
    if output is None or not results:
        return output
    labels = bind_inputs(head, args, kwargs).get("labels")
    if any(router.replaces_original_loss for stack, _ in results for router in stack.routers):
        index = int(labels is not None)
        if (original := _get_scalar_field(output, "aux_loss", index)) is not None:
            total = sum_losses([result.loss for _, result in results], original.device)
            output = _set_field(output, "aux_loss", index, total)
    if labels is None or not (isinstance(output, tuple) or "loss" in output):
        return output
    # Where heads are nested, the innermost one that computes a loss adds the routers' loss.
    losses = [
        result.get_loss_proxy("output.loss")
        for stack, result in results
        if stack.adds_to_output_loss and result.has_loss and "output.loss" not in result.consumers
    ]
    if not losses:
        return output
    device = output[0].device
    loss = output[0] + sum_losses(losses, device) * _compute_step_fraction(head, labels, kwargs, device)
    return _set_field(output, "loss", 0, loss)


def _get_scalar_field(output: HeadOutput, name: str, index: int) -> Tensor | None:
    value = output.get(name) if isinstance(output, dict) else output[index] if index < len(output) else None
    return value if isinstance(value, Tensor) and value.dim() == 0 else None


def _set_field(output: HeadOutput, name: str, index: int, value: Tensor) -> HeadOutput:
    if isinstance(output, tuple):
        return (*output[:index], value, *output[index + 1 :])
    output[name] = value
    return output


def _compute_step_fraction(
    head: nn.Module, labels: Tensor, kwargs: ModelInputs, device: torch.device
) -> Tensor | float:
    """Return this micro-batch's fraction of the optimizer step's labels, as the language-model loss counts them."""
    step_count = kwargs.get("num_items_in_batch")
    if step_count is None or not isinstance(head, GenerationMixin):  # the classification losses ignore the count
        return 1.0
    targets = kwargs.get("shift_labels")
    if targets is None:
        targets = labels[..., 1:]
    count = (targets != IGNORED_LABEL).sum().to(device)
    return torch.where(count > 0, count / torch.as_tensor(step_count, device=device), 0)  # `step_count` may be 0
