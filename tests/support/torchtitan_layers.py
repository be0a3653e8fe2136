"""torchtitan's MoE layer at a tiny size, with and without the overrides."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, distribute_tensor
from torchtitan.config import OverrideConfig, apply_overrides, derive
from torchtitan.distributed import parallelism_context
from torchtitan.models.common import config_utils
from torchtitan.models.common.activation import Softmax
from torchtitan.models.common.aux_loss import AuxLoss
from torchtitan.models.common.moe.token_dispatcher import TorchAOTokenDispatcher
from torchtitan.models.deepseek_v3.moe import DeepSeekV3Router

from moe_fused import FisherRao, Takagi, neutral_basis, route, track

EXPERTS, TOP_K, WIDTH, TOKENS = 12, 4, 16, 10
STEP_TOKENS = 40  # the token count of the whole optimizer step, by which torchtitan divides its losses
BF16_EPSILON = torch.finfo(torch.bfloat16).eps  # torchtitan's experts work in bf16
METHODS = {"fisher": {"rank": 9, "learn": True}, "takagi": {"weight": 2.0}}


def init_parameter(parameter):
    """Writes the same values on every call, for any sharding of the parameter."""
    values = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0)).to(parameter.device) / 4
    if isinstance(parameter, DTensor):
        values = distribute_tensor(values, parameter.device_mesh, parameter.placements, src_data_rank=None)
    parameter.detach().copy_(values)


def make_context(**degrees):
    degrees = dict.fromkeys(("dp_replicate", "dp_shard", "cp", "tp", "pp", "ep"), 1) | degrees
    return parallelism_context.ParallelismContext(
        **degrees, world_size=dist.get_world_size(), enable_sequence_parallel=True
    )


def make_config(router=None, expert_parallel=False, pad_multiple=None, **options):
    """`router` has fields of the router's config, and `options` are those of `make_moe_config`."""
    sizes = {"dim": WIDTH, "num_experts": EXPERTS, "top_k": TOP_K}
    base = config_utils.make_router_config(
        gate_param_init={"weight": init_parameter}, score_func=Softmax.Config(), **sizes
    )
    config_type = DeepSeekV3Router.Config if "num_expert_groups" in (router or {}) else type(base)
    initializers = dict.fromkeys(("w1_EFD", "w2_EDF", "w3_EFD"), init_parameter)
    experts = config_utils.make_routed_experts_config(
        hidden_dim=8, param_init=initializers, enable_ep=expert_parallel, **sizes
    )
    if pad_multiple is not None:
        padding = TorchAOTokenDispatcher.Config
        experts.token_dispatcher = derive(experts.token_dispatcher, padding, pad_multiple=pad_multiple)
    return config_utils.make_moe_config(
        num_experts=EXPERTS,
        router=derive(base, config_type, **router or {}),
        routed_experts=experts,
        enable_sp=True,
        **options,
    )


def apply_fused_overrides(config, backend="auto", dispatch=True, **methods):
    imports = [("moe_fused.integrations.torchtitan.fused_router", {"backend": backend, **methods})]
    imports += [("moe_fused.integrations.torchtitan.fused_dispatch", {"backend": backend})] * dispatch
    assert len(apply_overrides(OverrideConfig(imports=imports), config)) == len(imports)
    return config


def build_layer(config, device, parallelize=None):
    """In the trainer's order: on the meta device, then sharded, then allocated and initialized."""
    with torch.device("meta"):
        layer = config.build()
    if parallelize is not None:
        parallelize(layer)
    layer.to_empty(device=device)
    with torch.no_grad():
        layer.init_states()
    if layer.expert_bias_E is not None:
        layer.expert_bias_E.copy_(torch.linspace(-0.05, 0.05, EXPERTS))
    return layer


def make_inputs(device, padded=True, seed=1):
    """Hidden states, the output's gradient, and the keyword arguments of a layer or a router."""
    hidden, grad_output = torch.randn(2, TOKENS, WIDTH, generator=torch.Generator().manual_seed(seed)).to(device)
    padding = torch.arange(TOKENS, device=device) >= TOKENS - 1 - seed if padded else None
    keywords = {"padding_mask_T": padding, "aux_loss_denominator": torch.tensor(STEP_TOKENS, device=device)}
    return hidden.requires_grad_(), grad_output, keywords


def collect_results(layer, output, hidden):
    """After a backward pass: the gradients, the counts and the logged losses."""
    results = {name: parameter.grad for name, parameter in layer.named_parameters() if parameter.grad is not None}
    results = {name: grad.full_tensor() if isinstance(grad, DTensor) else grad for name, grad in results.items()}
    results |= {loss.metric_name: loss.instance_acc.clone() for loss in layer.modules() if isinstance(loss, AuxLoss)}
    return results | {
        "output": output.detach(),
        "hidden": hidden.grad,
        "counts": layer.router.tokens_per_expert_E.clone(),
    }


def run_router(layer, hidden, grad_output, keywords):
    """Runs only the router, in fp32. The weights are scattered to `[T, E]`, since their order is unspecified."""
    weights, indices, routing_map = layer.router(hidden, layer.expert_bias_E, **keywords)
    dense = torch.zeros_like(routing_map, dtype=weights.dtype).scatter(1, indices, weights)
    (dense * grad_output[:, :EXPERTS]).sum().backward()
    return collect_results(layer, dense, hidden) | {"map": routing_map.float()}


def run_layer(layer, hidden, grad_output, keywords):
    output = layer(hidden, **keywords)
    (output * grad_output).sum().backward()
    return collect_results(layer, output, hidden)


def assert_results_close(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name, expected_tensor in expected.items():
        assert (actual[name] - expected_tensor).norm() <= tolerance * expected_tensor.norm(), name


def build_original_and_fused(options, device, parallelize=None, **fused):
    configs = make_config(**options), apply_fused_overrides(make_config(**options), **fused)
    return [build_layer(config, device, parallelize) for config in configs]


def compute_expected_losses(seeds, device, balance_weight, bias=None):
    """The gate's gradient from the auxiliary losses of some micro-batches, and the sum of the logged Takagi losses."""
    gate = build_layer(make_config(), device).router.gate
    methods = {"fisher": FisherRao(neutral_basis(EXPERTS, 9)).to(device), "takagi": Takagi(EXPERTS, 2.0).to(device)}
    track(methods["takagi"])
    logged, prob_sums = 0, 0
    for seed in seeds:
        hidden, _, keywords = make_inputs(device, seed=seed)
        is_active = ~keywords["padding_mask_T"]
        out = route(gate(hidden), TOP_K, balance_weight=balance_weight, bias=bias, mask=is_active, **methods)
        (out.aux_loss * is_active.sum() / STEP_TOKENS).backward()
        logged += out.stats.takagi * is_active.sum() / STEP_TOKENS
        prob_sums += methods["fisher"](gate(hidden))[is_active].sum(0).detach()
    return {"router.gate.weight": gate.weight.grad, "takagi_loss": logged}, prob_sums / prob_sums.sum()
