"""Other libraries' kernels for the same jobs. A library that cannot be imported is skipped."""

import importlib
import os
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from moe_fused import Groups

from .case import Call, UnavailableError
from .implementations import Workload, make_call

TRANSFORMER_ENGINE, SGLANG = "Transformer Engine", "SGLang"
LIGER, SONIC_MOE = "Liger", "SonicMoE"

# (hidden, indices, weights, gate_up_proj, down_proj) -> output, with the tensors of transformers' experts
ExpertsFunction = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]

# Liger autotunes 240 kernel variants, which take minutes to compile. These filters keep its largest tiles: 2 to 4 of
# each kernel's configurations.
LIGER_GEMM_FILTER = {"BLOCK_N": [128], "BLOCK_K": [64], "num_stages": [3, 4]}
LIGER_WEIGHT_GRAD_FILTER = {"BLOCK_M": [128], "BLOCK_N": [128], "BLOCK_K": [32]}
LIGER_FILTERS = {
    "_fused_up_proj_swiglu_kernel": LIGER_GEMM_FILTER,
    "_fused_down_proj_kernel": LIGER_GEMM_FILTER,
    "_moe_bwd_down_proj_kernel": LIGER_GEMM_FILTER,
    "_moe_bwd_dX_expanded_kernel": LIGER_GEMM_FILTER,
    "_moe_bwd_dW1_kernel": LIGER_WEIGHT_GRAD_FILTER,
    "_moe_bwd_dW2_kernel": LIGER_WEIGHT_GRAD_FILTER,
    "_token_gather_weighted_sum_kernel": {"BLOCK_H": [512], "BLOCK_K": [1, 8], "num_warps": [4]},
}


def _import_peer(module: str, tensor: Tensor) -> Any:
    if not tensor.is_cuda:
        raise UnavailableError("needs a GPU")
    try:
        return importlib.import_module(module)
    except Exception as error:  # Transformer Engine without its compiled libraries raises no ImportError
        raise UnavailableError(str(error).partition("\n")[0]) from error


def build_triton_kernels_topk(logits: Tensor, top_k: int, sort: bool) -> Call:
    """Top-k and a softmax over the selected logits, in their dtype. With `sort`, also sort the slots by expert.

    In older releases `topk` does the first and `routing` both. In newer ones `topk` does both and returns a
    `SparseMatrix`. Some releases list a token's experts by id, not by score.
    """
    module = _import_peer("triton_kernels.topk", logits)
    if top_k == 1 or top_k & (top_k - 1):
        raise UnavailableError(f"does not compute this job for k={top_k}")
    if hasattr(module, "SparseMatrix"):
        if not sort:
            raise UnavailableError("this release always sorts by expert, so see the job `plain with dispatch_plan`")
        return make_call(Workload(lambda x: (module.topk(x, top_k).vals,), [logits]))
    if sort:
        routing = _import_peer("triton_kernels.routing", logits).routing
        return make_call(Workload(lambda x: (routing(x, top_k)[0].gate_scal,), [logits]))
    return make_call(Workload(lambda x: module.topk(x, top_k)[:1], [logits]))


def build_sglang_router(
    logits: Tensor, top_k: int, bias: Tensor | None = None, groups: Groups | None = None, scale: float = 1.0
) -> Call:
    """Normalised top-k, forward only: of a softmax or, with a bias, of a sigmoid. A group's score is its top two."""
    options = {"routed_scaling_factor": scale, "apply_routed_scaling_factor_on_output": scale != 1}
    if groups is not None:
        options |= {"num_expert_group": groups.count, "topk_group": groups.kept}
    gate = _import_sglang_router(logits).moe_fused_gate
    return partial(gate, logits, bias, top_k, "softmax" if bias is None else "sigmoid", **options)


def _import_sglang_router(tensor: Tensor) -> Any:
    """Import only the router's file: the whole package has many dependencies and changes Triton's cache directory.

    The file's imports from the package are stubbed so that it selects its Triton kernel and not a CUDA one.
    """
    no_cuda_kernel = SimpleNamespace(covered=lambda *_: False)
    has_dependent_launch = tensor.is_cuda and not torch.version.hip and torch.cuda.get_device_capability() >= (9, 0)
    stubs: dict[str, Any] = {
        "sglang.kernels.arch": SimpleNamespace(current_arch=lambda: SimpleNamespace(cuda=None)),
        "sglang.kernels.jit.utils": SimpleNamespace(is_arch_support_pdl=lambda: has_dependent_launch),
        "sglang.kernels.kernel_api_logging": SimpleNamespace(debug_kernel_api=lambda function: function),
        "sglang.kernels.ops.moe": SimpleNamespace(moe_route_radix=no_cuda_kernel, moe_route_warp=no_cuda_kernel),
        "sglang.kernels.ops.moe.fill_padded_rows": SimpleNamespace(_fill_dp_pad_rows=None),
    }
    sys.modules.update(stubs)
    try:
        return _import_peer("moe_fused_gate", tensor)
    finally:
        for name in stubs:
            del sys.modules[name]


def build_te_router(logits: Tensor, top_k: int, bias: Tensor, groups: Groups, scale: float) -> Call:
    """DeepSeek-V3's router. It returns dense [T, E] weights, and scores a group by its top k // kept."""
    if groups.top != top_k // groups.kept:
        raise UnavailableError(f"does not compute this job for k={top_k} and {groups}")
    fused = _import_peer("transformer_engine.pytorch.router", logits).fused_topk_with_score_function

    def compute_weights(logits: Tensor) -> tuple[Tensor]:
        return fused(
            logits=logits,
            topk=top_k,
            use_pre_softmax=False,
            num_groups=groups.count,
            group_topk=groups.kept,
            scaling_factor=scale,
            score_function="sigmoid",
            expert_bias=bias,
        )[:1]

    return make_call(Workload(compute_weights, [logits]))


def build_te_permute(hidden: Tensor, indices: Tensor, num_experts: int, dense: bool) -> Call:
    permute = _bind_te_permute(hidden, indices, num_experts, dense)
    return make_call(Workload(lambda x: permute(x)[:1], [hidden]))


def build_te_unpermute(rows: Tensor, weights: Tensor, indices: Tensor, num_experts: int, dense: bool) -> Call:
    unpermute = _import_peer("transformer_engine.pytorch", rows).moe_unpermute
    hidden = rows.new_zeros(len(indices), rows.shape[1])
    _, row_map = _bind_te_permute(hidden, indices, num_experts, dense)(hidden)
    options = {"restore_shape": hidden.shape, "map_type": "mask" if dense else "index"}
    if dense:
        weights = _scatter_to_dense(weights.detach(), indices, num_experts).requires_grad_(weights.requires_grad)
    return make_call(
        Workload(lambda x, probs: (unpermute(x, row_map, merging_probs=probs, **options),), [rows, weights])
    )


def build_te_swiglu(rows: Tensor, row_weights: Tensor) -> Call:
    """`ScaledSwiGLU` takes one weight for each row, whereas ours gathers the weights itself."""
    operations = _import_peer("transformer_engine.pytorch.ops", rows)
    if not hasattr(operations, "ScaledSwiGLU"):
        raise UnavailableError("this release has no ScaledSwiGLU")
    swiglu = operations.ScaledSwiGLU()
    return make_call(
        Workload(lambda *inputs: (swiglu(*inputs),), [rows, row_weights.requires_grad_(rows.requires_grad)])
    )


def load_liger_experts(tensor: Tensor) -> ExpertsFunction:
    """Setting Liger's own `LIGER_FUSED_MOE_AUTOTUNE` turns `LIGER_FILTERS` off, and 1 gives its full search."""
    module = _import_peer("liger_kernel.ops.fused_moe", tensor)
    if "LIGER_FUSED_MOE_AUTOTUNE" not in os.environ:
        for name, allowed in LIGER_FILTERS.items():
            kernel = getattr(module, name)
            kernel.configs = [
                config
                for config in kernel.configs
                if all(config.all_kwargs()[key] in values for key, values in allowed.items())
            ]

    def forward(hidden: Tensor, indices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        return module.LigerFusedMoEFunction.apply(hidden, gate_up, down, indices.int(), weights)

    return forward


def load_sonic_experts(tensor: Tensor) -> ExpertsFunction:
    module = _import_peer("sonicmoe", tensor)
    if tensor.is_cuda and (torch.version.hip or torch.cuda.get_device_capability() < (9, 0)):
        raise UnavailableError("needs an NVIDIA GPU of compute capability 9.0 or later")

    def forward(hidden: Tensor, indices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        slots = torch.arange(indices.numel(), dtype=torch.int32, device=indices.device)
        return module.moe_general_routing_inputs(
            x=hidden,
            router_scores=weights.flatten(),
            token_indices=slots // indices.shape[1],
            expert_indices=indices.flatten().int(),
            w1=gate_up.permute(1, 2, 0),
            b1=None,
            w2=down.permute(1, 2, 0),
            b2=None,
            E=len(down),
            stream_id=None,  # unused
            activation_type=module.enums.ActivationType.SWIGLU,
            is_inference_mode_enabled=not torch.is_grad_enabled(),
            concat_layout=True,  # the gate's rows precede the up projection's
        )[0]

    return forward


EXPERTS_PEERS = {LIGER: load_liger_experts, SONIC_MOE: load_sonic_experts}


def _bind_te_permute(hidden: Tensor, indices: Tensor, num_experts: int, dense: bool) -> Any:
    permute = _import_peer("transformer_engine.pytorch", hidden).moe_permute
    routing = (
        _scatter_to_dense(torch.ones_like(indices, dtype=torch.bool), indices, num_experts) if dense else indices.int()
    )
    return lambda x: permute(x, routing, num_out_tokens=indices.numel(), map_type="mask" if dense else "index")


def _scatter_to_dense(values: Tensor, indices: Tensor, num_experts: int) -> Tensor:
    return values.new_zeros(len(indices), num_experts).scatter_(1, indices, values)
