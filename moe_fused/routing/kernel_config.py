"""Builds the kernels' compile-time `KernelConfig` from a call's options and tensors."""

from dataclasses import replace
from functools import cache, lru_cache

from torch import Tensor

from moe_fused.inputs import LOSS_WEIGHTS, RouteConfig, RouteInputs
from moe_fused.kernels.buffers import SavedLayout, SumsLayout
from moe_fused.kernels.config import InputSpec, KernelConfig, Tiling, TopKConfig
from moe_fused.kernels.numerics import ceil_power_of_2
from moe_fused.kernels.topk.merge import FIXED_SPAN
from moe_fused.kernels.tuning.backward import choose_backward_tiling
from moe_fused.kernels.tuning.gpu import Gpu
from moe_fused.kernels.tuning.matmul import choose_basis_columns, choose_matmul_tiling, get_rank_block
from moe_fused.kernels.tuning.rows import SINGLE_PROGRAM_TOKENS, Workload, choose_group_tiling, choose_row_tiling
from moe_fused.runtime import device
from moe_fused.runtime.device import cdiv

# Run-time arguments of the kernels, so that a new value compiles nothing. A kernel config has only whether each is 0.
FLAG_FIELDS = (*LOSS_WEIGHTS, "sequence_length")
# These do not affect the kernels' code.
IGNORED_FIELDS = ("scale", "takagi_weight", "ema_decay", "warmup_steps", "loss_group", "ranks")


def get_basis_columns(basis: Tensor | None, frame: Tensor | None) -> tuple[int, bool, bool]:
    """Return the fields `rank`, `complement` and `prepared` of an `InputSpec`."""
    if basis is None:
        return 0, False, False
    return choose_basis_columns(int(basis.shape[0]), int(basis.shape[1]), frame is not None)


def build_input_spec(inputs: RouteInputs, config: RouteConfig, has_invalid_flag: bool) -> InputSpec:
    logits = inputs.logits
    num_tokens, num_experts = logits.shape
    has_dynamic_width = config.top_k == 0 and inputs.basis is None  # `FisherRao()(scores)`, as in attention
    rank, complement, prepared = get_basis_columns(inputs.basis, inputs.frame)
    return InputSpec(
        experts=max(ceil_power_of_2(num_experts), 64) if has_dynamic_width else num_experts,
        item_size=logits.element_size(),
        contiguous=logits.is_contiguous() and logits.data_ptr() % 16 == 0 and not has_dynamic_width,
        rank=rank,
        complement=complement,
        prepared=prepared,
        has_bias=inputs.bias is not None,
        has_replay=inputs.replay is not None,
        has_invalid_flag=has_invalid_flag,
        has_mask=inputs.mask is not None,
        has_leaves=inputs.leaves is not None,
        batch=classify_batch_size(num_tokens, num_experts, rank, config, device.get_num_sms(logits.device)),
    )


def classify_batch_size(num_tokens: int, num_experts: int, rank: int, config: RouteConfig, num_sms: int) -> str:
    """Return the batch-size class, which selects the tiles. One config has three, so at most three kernels compile."""
    needs_only_counts = config.return_counts and not (config.return_stats or rank)
    if needs_only_counts and 1 < num_tokens <= SINGLE_PROGRAM_TOKENS:
        return "single"
    # One warp per token is fastest until programs queue for an SM, which happens later for long rows. The last bound
    # applies only to the interpreter's two SMs, where such programs are slow.
    if num_tokens <= num_sms * min(max(num_experts // 16, 2), 16, num_sms):
        return "small"
    return "medium" if num_tokens <= 64 * num_sms and not needs_only_counts else "large"


def choose_ranking(config: RouteConfig, rank: int, has_bias: bool, has_replay: bool) -> str:
    """Return `TopKConfig.rank_by`: the cheapest quantity that orders the experts as s + bias does."""
    if has_replay or config.top_k == 0:
        return "none"
    if has_bias or (config.groups is not None and (rank > 0 or config.groups.top > 1)):
        return "score"
    return choose_unbiased_ranking(rank)


def choose_unbiased_ranking(rank: int) -> str:
    """Without a basis, q is monotonic in the logit, and so is a group's largest q."""
    return "v" if rank else "logit"


def needs_total(config: RouteConfig, ranking: str) -> bool:
    """Return whether any stage reads Σs."""
    if config.fisher or config.return_stats or config.return_probs:
        return True
    return config.score == "softmax" and (ranking == "score" or not config.normalize)


def choose_key_format(config: RouteConfig, inputs: InputSpec, ranking: str) -> str:
    """Return `TopKConfig.keys`: how a selection score and an expert id are packed into 32 bits."""
    if ranking == "logit" and inputs.item_size == 2:
        return "lossless"
    if config.top_k <= 2 or ranking == "none":
        return "none"
    if ranking == "v" and config.score == "softmax" and inputs.experts <= FIXED_SPAN.value:
        return "fixed"
    max_keys = 32 if inputs.rank > 64 else inputs.experts  # above rank 64, a wider chunk spills registers
    return "truncated" if config.top_k + 2 <= max_keys else "none"


def count_key_slots(top_k: int, key_format: str) -> int:
    return ceil_power_of_2(top_k + 2 if key_format == "truncated" else top_k)


def choose_tiling(config: RouteConfig, inputs: InputSpec, gpu: Gpu, backward: bool) -> Tiling:
    ranking = choose_ranking(config, inputs.rank, inputs.has_bias, inputs.has_replay)
    key_format = "none" if backward else choose_key_format(config, inputs, ranking)
    slots = count_key_slots(config.top_k, key_format)
    if config.count_plain and not backward:
        unbiased_format = choose_key_format(config, inputs, choose_unbiased_ranking(inputs.rank))
        slots = max(slots, count_key_slots(config.top_k, unbiased_format))
    if inputs.rank or (config.depth and not backward):
        return choose_matmul_tiling(inputs, gpu, config.top_k, slots, ceil_power_of_2(3**config.depth), backward)
    has_costly_score = config.score not in ("softmax", "sigmoid")
    if backward:
        return choose_backward_tiling(inputs, gpu, slots, has_costly_score)
    group_size = inputs.experts // config.groups.count if config.groups else 0
    workload = Workload(config.top_k, slots, group_size, ranking, key_format, config.return_stats, has_costly_score)
    return choose_row_tiling(inputs, gpu, workload)


@lru_cache(maxsize=1024)
def build_kernel_config(config: RouteConfig, inputs: InputSpec, gpu: Gpu, backward: bool = False) -> KernelConfig:
    """Calls that differ only in what the kernel's code does not depend on get the same object, and so one binary."""
    flags = {name: getattr(config, name) != 0 for name in FLAG_FIELDS}
    config = config._replace(**flags, **{name: RouteConfig._field_defaults[name] for name in IGNORED_FIELDS})
    if backward:  # the saved tensors already reflect these inputs
        inputs = inputs._replace(has_mask=False, has_leaves=False, prepared=inputs.rank > 0)
    tiling = choose_tiling(config, inputs, gpu, backward)
    return _build_canonical_config(config, inputs._replace(batch=""), tiling, gpu.nvidia, backward)


@cache
def _build_canonical_config(
    config: RouteConfig, inputs: InputSpec, tiling: Tiling, nvidia: bool, backward: bool
) -> KernelConfig:
    num_experts, rank, top_k = inputs.experts, inputs.rank, config.top_k
    ranking = choose_ranking(config, rank, inputs.has_bias, inputs.has_replay)
    # With fewer slots than lanes, Triton would gather the selected experts in a subset of the warps.
    slots = max(ceil_power_of_2(top_k), tiling.chunk.lanes if tiling.warps > 1 and tiling.chunk.lanes > 8 else 1)
    group_size = num_experts // config.groups.count if config.groups else 0
    group_lanes, group_chunk = choose_group_tiling(inputs, tiling.chunk, group_size)

    def build_top_k_config(ranking: str, group_size: int) -> TopKConfig:
        key_format = "none" if backward else choose_key_format(config, inputs, ranking)
        key_slots = max(count_key_slots(top_k, key_format), slots)
        groups = (group_size, group_lanes, group_chunk.width // group_lanes, group_chunk)
        return TopKConfig(ranking, key_format, key_slots, tiling.block_size > 0 and ranking == "score", *groups)

    topk, has_total = build_top_k_config(ranking, group_size), needs_total(config, ranking)
    kernel_config = KernelConfig(
        config,
        inputs,
        tiling,
        topk,
        SavedLayout.from_sizes(rank, top_k, has_total),
        SumsLayout.from_sizes(num_experts, config.depth),
        experts=0 if top_k == 0 and not rank else num_experts,
        expert_block=max(ceil_power_of_2(num_experts), tiling.chunk.width),
        rank=rank,
        rank_block=get_rank_block(rank),
        top_k=top_k,
        slots=slots,
        rows=tiling.chunk.rows,
        nvidia=nvidia,
        has_loss=config.has_loss,
        needs_total=has_total,
        detects_masked_logits=rank > 0 or topk.defers_mask_check,
    )
    if config.count_plain and not backward:
        unbiased_topk = build_top_k_config(choose_unbiased_ranking(rank), 0)
        return replace(
            kernel_config, unbiased=replace(kernel_config, inputs=inputs._replace(has_bias=False), topk=unbiased_topk)
        )
    return kernel_config


def count_tiles(num_tokens: int, config: RouteConfig, kernel_config: KernelConfig) -> int:
    length = config.sequence_length  # no tile spans two sequences
    return num_tokens // length * cdiv(length, kernel_config.rows) if length else cdiv(num_tokens, kernel_config.rows)


def get_row_geometry(logits: Tensor, kernel_config: KernelConfig) -> tuple[int | None, ...]:
    """Return the two strides and the width of `logits`, or None for each if they are compile-time constants."""
    return (None, None, None) if kernel_config.inputs.contiguous else (*logits.stride(), logits.shape[1])
