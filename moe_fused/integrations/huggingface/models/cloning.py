"""Creates instances without calling `__init__`: for validation on the CPU, and for unpickling."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

# The attributes of every module, and those that accelerate, `kernelize` and `compile` set to replace `forward`.
MODULE_INTERNALS = frozenset([*vars(nn.Module()), "forward", "_compiled_call_impl"])
ORIGINAL_PACKAGES = ("torch.nn.modules.", "transformers.models.")

Sampler = Callable[[Sequence[int], torch.dtype], Tensor]  # (shape, dtype of the tensor that it replaces) -> values


def create_instance(build_class: Callable[..., type], *args: object) -> object:
    """Return an empty instance of `build_class(*args)`. pickle cannot look up a class that was built at run time."""
    return object.__new__(build_class(*args))


def clone_on_cpu(module: nn.Module, sample: Sampler, cls: type | None = None) -> Any:
    """Return an instance of `cls` with `module`'s settings, no hooks, and floating-point tensors from `sample`.

    The weights of `module` may be on the meta device, sharded or offloaded. `cls` defaults to the class of `module`.
    """
    clone: Any = object.__new__(cls or type_before_parametrizations(module))
    nn.Module.__init__(clone)
    members = {name: value for name, value in vars(module).items() if name not in MODULE_INTERNALS}
    members |= module._parameters | module._buffers | module._modules
    members |= {name: getattr(module, name) for name in members.pop("parametrizations", ())}
    for name, value in members.items():
        if isinstance(value, Tensor):
            shape = getattr(value, "ds_shape", value.shape)  # DeepSpeed replaces a sharded tensor by an empty one
            clone._parameters[name] = sample(shape, value.dtype) if value.is_floating_point() else value.cpu()
        else:
            setattr(clone, name, _clone_child(value, sample) if isinstance(value, nn.Module) else value)
    return clone


def _clone_child(child: Any, sample: Sampler) -> nn.Module:
    """A quantized, adapted or sharded linear layer becomes an `nn.Linear`: both forward passes call the same layer."""
    if not hasattr(child, "in_features") or type(child).__module__.startswith(ORIGINAL_PACKAGES):
        return clone_on_cpu(child, sample)
    linear: Any = nn.Linear(child.in_features, child.out_features, bias=False, device="meta")
    linear._parameters["weight"] = sample([child.out_features, child.in_features], child.weight.dtype)
    return linear
