"""The router settings of Megatron-Bridge 0.8's recipes, with fewer experts, and a few steps of training with each."""

import importlib
from unittest import mock

import torch
import torch.distributed as dist
from megatron_routers import (
    EXPERTS,
    HIDDEN,
    LENGTH,
    get_logged_losses,
    make_router,
    patch_current_device,
    start_logging,
)

# isort: split
from megatron.core.transformer.moe import router as megatron_router

from moe_fused.integrations.megatron import FusedTopKRouter

finalize_model_grads = importlib.import_module("megatron.core.distributed.finalize_model_grads")
VOCABULARY = 50


def make_loss_options(loss_type, coefficient):
    return {"moe_router_load_balancing_type": loss_type, "moe_aux_loss_coeff": coefficient}


def make_bias_options(score="sigmoid", scale=2.5):
    options = {"moe_router_score_function": score, "moe_router_topk_scaling_factor": scale}
    return options | {"moe_router_enable_expert_bias": True, "moe_router_dtype": "fp32"}


def make_group_options(count, kept):
    return {"moe_router_num_groups": count, "moe_router_group_topk": kept, "moe_router_pre_softmax": True}


def make_flex_options(dispatcher="hybridep"):
    return {"moe_router_fusion": True, "moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": dispatcher}


HASH = {"moe_num_hash_layers": 1, "hash_moe_vocab_size": VOCABULARY}
QUANTILES = make_loss_options("quantile_balancing", 0.0) | {"moe_router_score_function": "sigmoid"}
GLOBAL_BATCH = {"moe_router_quantile_balancing_estimation_scope": "global_batch", "moe_router_qb_num_bins": 1000}
MEGAKERNEL = {"moe_megakernel_backend": "mok"}
CAPACITY = {"moe_expert_capacity_factor": 1.1, "moe_pad_expert_input_to_capacity": True}
V4 = make_bias_options("sqrtsoftplus", 1.5)

# Each row of the docs' table has one or more pairs: the model's options, and those that its recipe sets afterwards.
RECIPES = {
    "DeepSeek V3": [
        (make_bias_options() | make_group_options(4, 2) | make_loss_options("seq_aux_loss", 1e-4), make_flex_options()),
        (
            make_bias_options() | make_group_options(4, 2) | make_loss_options("seq_aux_loss", 1e-4),
            make_flex_options("deepep") | {"moe_router_dtype": "bf16"},
        ),
    ],
    "DeepSeek V4": [
        (V4 | make_loss_options("noaux_tc", 0.0), {}),
        (V4 | HASH | make_loss_options("seq_aux_loss", 1e-4), make_flex_options()),
        (V4 | make_loss_options("seq_aux_loss", 1e-4), make_flex_options() | MEGAKERNEL),
    ],
    "Qwen3": [(make_loss_options("aux_loss", 1e-3), make_flex_options() | {"moe_router_dtype": torch.float32})],
    "Qwen3-Next, Qwen3.5": [
        (make_loss_options("global_aux_loss", 1e-3) | {"moe_router_dtype": "fp32"}, make_flex_options("deepep"))
    ],
    "GPT-OSS": [(make_loss_options("none", 0.0) | {"add_bias_linear": True}, make_flex_options())],
    "Kimi K2": [
        (
            make_bias_options(scale=2.827) | make_group_options(1, 1) | make_loss_options("seq_aux_loss", 1e-3),
            make_flex_options(),
        )
    ],
    "Kimi K3": [(QUANTILES | GLOBAL_BATCH, make_flex_options() | MEGAKERNEL)],
    "GLM-4.5": [
        (make_bias_options() | make_loss_options("seq_aux_loss", 1e-3) | {"moe_router_bias_update_rate": 0}, {})
    ],
    "Nemotron 3": [
        (make_bias_options() | make_loss_options("seq_aux_loss", 1e-4), make_flex_options()),
        (make_bias_options() | make_loss_options("seq_aux_loss", 1e-4), CAPACITY),
    ],
}


def enable_compact_indices():
    """Megatron returns indices for a flex dispatcher only if it finds a recent Transformer Engine and DeepEP."""
    flags = {"fused_topk_with_score_function_supports_topk_indices": True, "HAVE_HYBRIDEP_DENSE_ROUTING": True}
    return mock.patch.multiple(megatron_router, **flags)


def to_routing_map(selection):
    if selection.dtype == torch.bool:
        return selection
    return selection.new_zeros(len(selection), EXPERTS, dtype=torch.bool).scatter(1, selection.long(), True)


def finish_step(router):
    """Runs the router updates of `finalize_model_grads`."""
    if router.enable_expert_bias:
        finalize_model_grads._update_router_expert_bias([router], router.config)
    if router.qb_histogram is not None:
        finalize_model_grads._update_router_expert_bias_with_quantile([router], router.config, (dist.group.WORLD,))
    if router.qb_beta is not None:
        finalize_model_grads._update_router_qb_beta([router], router.config)
    finalize_model_grads.reset_model_temporary_tensors(router.config, [router])


def train_router(cls, device, options, late_options, sequences, **arguments):
    """Returns the results of three steps of two micro-batches. The loss scale makes the losses affect the gradients."""
    torch.manual_seed(0)
    router = make_router(cls, device, options | {"init_method_std": 0.3}, late_options, **arguments)
    generator, steps = torch.Generator().manual_seed(dist.get_rank()), []
    for _ in range(3):
        start_logging(device, loss_scale=1e4)
        results = {}
        for batch in range(2):
            hidden, grad_output = torch.randn(2, LENGTH, sequences, HIDDEN, generator=generator).to(device)
            ids = {"input_ids": torch.randint(VOCABULARY, (sequences, LENGTH), generator=generator).to(device)}
            weights, selection = router(hidden, **ids)
            (weights * grad_output.flatten(0, 1)[:, :EXPERTS]).sum().backward()
            results |= {f"weights {batch}": weights.detach(), f"map {batch}": to_routing_map(selection)}
        finish_step(router)
        for name, parameter in router.named_parameters():
            results[f"gradient of {name}"], parameter.grad = parameter.grad, None
            parameter.data -= 0.05 * results[f"gradient of {name}"] / results[f"gradient of {name}"].norm()
        steps.append(
            results | get_logged_losses() | {name: value.clone() for name, value in router.state_dict().items()}
        )
    return steps


def assert_trains_as_megatron(options, late_options, device, backend, sequences):
    """Megatron's router runs without Transformer Engine, which computes the same with `moe_router_fusion` on."""
    fusion = {"moe_router_aux_loss_fusion": late_options.get("moe_router_fusion", False)}
    with patch_current_device(device), enable_compact_indices():
        expected = train_router(
            megatron_router.TopKRouter, device, options, late_options | {"moe_router_fusion": False}, sequences
        )
        actual = train_router(FusedTopKRouter, device, options, late_options | fusion, sequences, backend=backend)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)
