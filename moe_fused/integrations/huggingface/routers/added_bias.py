"""The balancer's bias in a router that has no expert bias, or whose own bias cannot be updated in place.

A router's own buffer is updated in place: see `SwappedRouter.share_bias`. Any other bias of the model (a parameter, or
one that the block owns) is left unchanged. A `BiasBalancer` then stores the offset that is added to it.
A `QuantileBalancer` stores the total, since it solves for the whole bias.
"""

from typing import NamedTuple

from torch import Tensor, nn

from moe_fused.balancer import Balancer, QuantileBalancer
from moe_fused.inputs import BalancerInputs, BalancerSource
from moe_fused.integrations.huggingface.models.accessors import get_num_experts, get_router_family
from moe_fused.integrations.huggingface.models.discovery import PEFT_NAME_PARTS


class _OffsetBalancer(NamedTuple):
    balancer: Balancer
    model_bias: Tensor

    def monitor_logits(self, logits: Tensor) -> Tensor:
        return self.balancer.monitor_logits(logits)

    def get_balancer_inputs(self) -> BalancerInputs:
        inputs = self.balancer.get_balancer_inputs()
        return inputs._replace(bias=inputs.bias + self.model_bias)


def combine_biases(model_bias: Tensor | None, balancer: Balancer) -> BalancerSource:
    """Return the `bias` argument of `route`."""
    return balancer if model_bias is None or stores_total_bias(balancer) else _OffsetBalancer(balancer, model_bias)


def stores_total_bias(balancer: Balancer | None) -> bool:
    return isinstance(balancer, QuantileBalancer)


def get_model_bias(model: nn.Module, name: str) -> Tensor | None:
    """Return the original model's expert bias for the router `name`, if it has one."""
    family = get_router_family(model.get_submodule(name))
    if family.argument_is_bias:
        owner, attribute = PEFT_NAME_PARTS.sub("", name).rpartition(".")[0], family.argument_name
    else:
        owner, _, attribute = f"{name}.{family.bias_name}".lstrip(".").rpartition(".")
    return getattr(model.get_submodule(owner), attribute or "", None)


def check_bias_is_in_memory(model_bias: Tensor, name: str, num_experts: int) -> None:
    if model_bias.is_meta or model_bias.numel() != num_experts or hasattr(model_bias, "to_local"):
        raise ValueError(
            f"the expert bias of {name} must be in memory, but is sharded, offloaded or not yet loaded. "
            "Load the model without sharding or offloading for this call"
        )


def check_can_transfer_bias(model: nn.Module, name: str, balancer: Balancer | None) -> None:
    """Raise if changing to `balancer` needs the values of the model's bias, and they cannot be read."""
    router, model_bias = model.get_submodule(name), get_model_bias(model, name)
    if model_bias is None or balancer is None or any(model_bias is buffer for buffer in router.buffers(recurse=False)):
        return
    if stores_total_bias(balancer) != stores_total_bias(getattr(router, "balancer", None)):
        check_bias_is_in_memory(model_bias, name, get_num_experts(router))
