"""`route`, and the variants of it that the modules and the integrations call."""

import math
from typing import Unpack

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moe_fused import checks
from moe_fused.inputs import (
    Accumulators,
    BalancerSource,
    Histogram,
    Projection,
    ProjectionSource,
    RouteConfig,
    RouteInputs,
    Tree,
    TreeSource,
)
from moe_fused.reference import router as reference
from moe_fused.routing.config import (
    RouteOptions,
    build_config,
    check_histogram,
    check_modules,
    check_quantile_balancing,
    check_tree,
    get_default_balance_weight,
    replace_config,
)
from moe_fused.runtime.autograd import require_grad
from moe_fused.types import Backend, FrameworkRouting, Routing

PROBS_ONLY_CONFIG = RouteConfig(0, return_counts=False, return_probs=True)
TREE_LOSS_CONFIG = RouteConfig(1, score="given", return_stats=True)
NO_ACCUMULATORS = Accumulators()
KERNEL_DTYPES = (*checks.HALF_DTYPES, torch.float32)


def route(
    logits: Tensor,
    top_k: int,
    *,
    fisher: ProjectionSource | None = None,
    takagi: TreeSource | None = None,
    bias: Tensor | BalancerSource | None = None,
    mask: Tensor | None = None,
    leaves: Tensor | None = None,
    indices: Tensor | None = None,
    loss_group: ProcessGroup | None = None,
    backend: Backend = "auto",
    **options: Unpack[RouteOptions],
) -> Routing:
    """Select `top_k` experts for each token, and compute the auxiliary losses in the same pass.

    Args:
        logits: `[..., E]` fp16, bf16, fp32 or float64, with any strides. A logit at or below -8192 masks its expert.
        top_k: k, the experts per token; at most min(E, 32).
        fisher: a `FisherRao`, which projects the scores before the selection.
        takagi: a `Takagi`, which adds the tree loss. `balance_weight` then defaults to the larger of 0.01 and its
            weight, unless `bias` is a balancer.
        bias: an `[E]` float tensor or a balancer. It is added to the scores for the selection, not for the weights.
        mask: `[...]` bool or integers, False for padding. Padding is routed, but enters no count or loss.
        leaves: `[...]` integers: each token's leaf of the Takagi tree. The default is its first expert's leaf.
        indices: `[..., k]` integers: a selection to replay.
        loss_group: a process group whose tokens are pooled for the losses.
        backend: "auto" is Triton on a GPU, and the reference elsewhere and for float64.
        **options: the keys of `RouteOptions`, such as `score`, `groups`, `balance_weight` and `weights_dtype`.
            docs/interface.md describes each.

    Returns:
        A `Routing`: `weights` `[..., k]` fp32, `indices` `[..., k]` int64, `counts` `[E]` int64, the fp32 scalar
        `aux_loss`, `stats` if a loss or `return_stats` is on, and `probs` `[..., E]` fp32 with `return_probs`.
    """
    config = _build_call_config(logits, top_k, options)
    projection = tree = None
    has_no_modules = fisher is None and takagi is None and (bias is None or type(bias) is Tensor)
    if not (has_no_modules and leaves is None and loss_group is None):
        logits, projection, tree = _read_modules(logits, fisher, takagi, bias, leaves, loss_group)
        if takagi is not None and "balance_weight" not in options:
            has_balancer = not (bias is None or isinstance(bias, Tensor))
            config = replace_config(config, balance_weight=get_default_balance_weight(takagi, has_balancer))
    out = _run_backend(logits, config, backend, projection, tree, bias, mask, leaves, indices, loss_group)
    return Routing(out.weights, out.indices, out.counts, out.aux_loss, out.stats, out.probs)


def route_for_framework(
    logits: Tensor,
    top_k: int,
    *,
    dense_weights: bool = False,
    return_map: bool = False,
    count_plain: bool = False,
    return_sums: bool = False,
    return_loss_map: bool = False,
    interleaved_sequences: int = 1,
    histogram: Histogram | None = None,
    padding: Tensor | None = None,
    fisher: ProjectionSource | None = None,
    takagi: TreeSource | None = None,
    bias: Tensor | None = None,
    indices: Tensor | None = None,
    loss_group: ProcessGroup | None = None,
    backend: Backend = "auto",
    **options: Unpack[RouteOptions],
) -> FrameworkRouting:
    """`route` on logits `[T, E]`, with the outputs that Megatron and torchtitan would compute in further launches.

    Args:
        dense_weights: return `weights` as `[T, E]`, with 0 for unselected experts. No token may repeat an expert.
        return_map: return `routing_map`.
        count_plain: the balance loss counts the top-k of q, ignoring `bias`, `groups` and `indices`.
        return_sums: return `prob_sums` and `loss_counts`.
        return_loss_map: return `loss_map`.
        interleaved_sequences: B, which must divide T. Above 1, token t is in sequence t % B, and the balance loss is
            Megatron's `seq_aux_loss`: the mean over the sequences, each normalized by ⌊active tokens / B⌋. The ranks
            of `loss_group` have different tokens of the same B sequences.
        histogram: the backward pass adds the margins to it. It skips only the invalid tokens where a balancer skips
            the whole batch, because a framework's solver may not accept an empty histogram.
        padding: `[T]` bool or integers, True for padding.

    Returns:
        A `FrameworkRouting`, whose fields have the shapes and dtypes. The other arguments are as in `route`.
    """
    config = _build_call_config(logits, top_k, options)
    if (count_plain or interleaved_sequences > 1) and config.balance_scope != "batch":
        raise ValueError(
            f"count_plain and interleaved_sequences need balance_scope='batch', got {config.balance_scope!r}"
        )
    if interleaved_sequences < 1 or logits.shape[0] % interleaved_sequences:
        raise ValueError(f"interleaved_sequences must divide the {logits.shape[0]} tokens, got {interleaved_sequences}")
    return_stats = config.return_stats or return_sums or return_loss_map
    is_unbiased = bias is None and config.groups is None and indices is None
    config = replace_config(
        config,
        dense_weights=dense_weights,
        return_map=return_map,
        count_plain=count_plain and not is_unbiased and (return_stats or takagi is not None),
        return_sums=return_sums,
        return_loss_map=return_loss_map,
        return_stats=return_stats,
        mask_is_padding=padding is not None,
    )
    if interleaved_sequences > 1 and return_stats:
        length = max(logits.shape[0] // interleaved_sequences, 1)
        config = replace_config(config, balance_scope="interleaved", sequence_length=length)
    if histogram is not None and torch.is_grad_enabled():
        logits = require_grad(logits)
    logits, projection, tree = _read_modules(logits, fisher, takagi, bias, None, loss_group)
    return _run_backend(logits, config, backend, projection, tree, bias, padding, None, indices, loss_group, histogram)


def select_experts(
    logits: Tensor,
    top_k: int,
    *,
    fisher: ProjectionSource | None = None,
    bias: Tensor | None = None,
    indices: Tensor | None = None,
    backend: Backend = "auto",
    **options: Unpack[RouteOptions],
) -> tuple[Tensor, Tensor]:
    """Return only the `weights` and `indices` of `route`, both `[..., k]`. Without counts that takes one launch."""
    config = replace_config(_build_call_config(logits, top_k, options), return_counts=False)
    projection = None if fisher is None else fisher.get_fisher_inputs()
    out = _run_backend(logits, config, backend, projection, bias=bias, replay=indices)
    return out.weights, out.indices


def compute_projected_softmax(logits: Tensor, projection: Projection, backend: Backend = "auto") -> Tensor:
    """Return q in the shape and dtype of `logits`, for `FisherRao.forward`. Without a basis, E has no limit."""
    checks.check_rows("logits", logits)
    if logits.shape[-1] == 0:
        raise ValueError(f"logits must have at least one column, got shape {list(logits.shape)}")
    config = replace_config(PROBS_ONLY_CONFIG, output_dtype=logits.dtype)
    probs = _run_backend(logits, config, backend, projection).probs
    assert probs is not None
    return probs


def compute_tree_loss(
    probs: Tensor, tree: Tree, leaves: Tensor | None = None, mask: Tensor | None = None, backend: Backend = "auto"
) -> Tensor:
    """Return the scalar weight·R for any router's probabilities `[..., E]`, for `Takagi.forward`."""
    checks.check_rows("probs", probs)
    return _run_backend(probs, TREE_LOSS_CONFIG, backend, tree=tree, mask=mask, leaves=leaves).aux_loss


def _build_call_config(logits: Tensor, top_k: int, options: RouteOptions) -> RouteConfig:
    if not (type(logits) is Tensor and logits.dtype in KERNEL_DTYPES and logits.ndim):  # else skipped, for host time
        checks.check_rows("logits", logits)
        if logits.dtype == torch.float64 and options.get("weights_dtype") is None:
            options["weights_dtype"] = torch.float64
    return build_config(logits.shape[-1], top_k, **options)


def _read_modules(
    logits: Tensor,
    fisher: ProjectionSource | None,
    takagi: TreeSource | None,
    bias: Tensor | BalancerSource | None,
    leaves: Tensor | None,
    loss_group: ProcessGroup | None,
) -> tuple[Tensor, Projection | None, Tree | None]:
    """Check the modules, and return the logits to route with the inputs from `fisher` and `takagi`."""
    check_modules(logits.shape[-1], fisher, takagi, bias, loss_group)
    if leaves is not None and takagi is None:
        raise ValueError("leaves assigns tokens to the Takagi tree, so it needs `takagi`, got takagi=None")
    for module in takagi, bias:
        if module is not None and hasattr(module, "monitor_logits"):  # a stateful module counts its training passes
            logits = module.monitor_logits(logits)
    projection = None if fisher is None else fisher.get_fisher_inputs()
    return logits, projection, None if takagi is None else takagi.get_takagi_inputs()


def _run_backend(
    logits: Tensor,
    config: RouteConfig,
    backend: str,
    projection: Projection | None = None,
    tree: Tree | None = None,
    bias: Tensor | BalancerSource | None = None,
    mask: Tensor | None = None,
    leaves: Tensor | None = None,
    replay: Tensor | None = None,
    loss_group: ProcessGroup | None = None,
    histogram: Histogram | None = None,
) -> FrameworkRouting:
    """Check the remaining tensors, complete `config`, flatten the token dimensions, and call the backend."""
    shape = logits.shape
    num_experts = shape[-1]
    basis = frame = ema = steps = bounds = leaf_accumulator = count_accumulator = margin_accumulator = None
    fields: dict[str, object] = {}  # replaced in `config` in one call, to save host time
    is_eval = False  # a module in eval() has no accumulator
    if projection is not None:
        fields = {"fisher": True, "eps": float(projection.eps), "floor": float(projection.floor)}
        if (basis := projection.basis) is not None:
            device = logits.device
            checks.check_tensor("fisher.basis", basis, checks.FLOAT_DTYPES, (num_experts, basis.shape[1]), device)
            basis, frame = basis.contiguous(), projection.frame
            if frame is not None and (basis.requires_grad or frame.shape[0] != num_experts or frame.device != device):
                frame = None  # the caller has replaced `fisher.basis` with a tensor that `frame` does not complete
    if tree is not None:
        check_tree(tree, num_experts, logits.device, leaves is not None)
        ema, steps, leaf_accumulator = tree.ema.contiguous(), tree.steps, tree.accumulator
        is_eval = leaf_accumulator is None
        fields |= {
            "return_stats": True,
            "takagi_weight": float(tree.weight),
            "depth": tree.depth,
            "squared": tree.squared,
            "ema_decay": 0.0 if is_eval else float(tree.ema_decay),
            "warmup_steps": tree.warmup_steps,
        }
    if bias is not None:
        if not isinstance(bias, Tensor):
            balancer = bias.get_balancer_inputs()
            bias, is_eval = balancer.bias, is_eval or balancer.accumulator is None
            if balancer.bins:
                check_quantile_balancing(config, num_experts, replay is not None)
                if (margin_accumulator := balancer.accumulator) is not None:
                    fields |= {"bins": balancer.bins, "has_balancer": True}
            else:
                count_accumulator = balancer.accumulator
        checks.check_tensor("bias", bias, checks.FLOAT_DTYPES, (num_experts,), logits.device)
        bias = (bias.detach() if bias.requires_grad else bias).contiguous()
    if histogram is not None:
        check_histogram(histogram, num_experts, logits.device, bias is not None)
        check_quantile_balancing(config, num_experts, replay is not None)
        margin_accumulator, bounds = histogram.counts, histogram.bounds
        fields["bins"] = int(histogram.counts.shape[1])
    if mask is not None:
        mask = _flatten_tokens("mask", mask, checks.MASK_DTYPES, logits)
    if leaves is not None:
        leaves = _flatten_tokens("leaves", leaves, checks.INTEGER_DTYPES, logits)
    if replay is not None:
        replay = _flatten_tokens("indices", replay, checks.INTEGER_DTYPES, logits, config.top_k)
        fields["groups"] = None
    if config.return_stats or tree is not None:
        if config.balance_scope == "sequence" and len(shape) > 1:
            fields["sequence_length"] = max(shape[-2], 1)
        if loss_group is not None and not is_eval:
            fields |= {"loss_group": loss_group.group_name, "ranks": loss_group.size()}
    if fields:
        config = replace_config(config, **fields)

    rows = logits if len(shape) == 2 else logits.reshape(math.prod(shape[:-1]), num_experts)
    inputs = RouteInputs(rows, basis, bias, mask, leaves, replay, ema, steps, frame, bounds)
    accumulators = NO_ACCUMULATORS  # building a named tuple takes 2% of a small call's host time
    if not (leaf_accumulator is count_accumulator is margin_accumulator is None):
        accumulators = Accumulators(leaf_accumulator, count_accumulator, margin_accumulator)
    if checks.select_backend(backend, logits) == "triton":
        from moe_fused.routing.autograd import route_fused  # imports Triton, which the reference does not need

        out = route_fused(inputs, config, accumulators)
    else:
        out = reference.route(inputs, config, accumulators)
    if len(shape) == 2:
        return out
    # As in `nn.Linear`, the results are not marked as views, which FSDP2 warns about. The backward pass reads neither.
    unflatten, slot_shape = torch.ops.aten._unsafe_view.default, (*shape[:-1], config.top_k)
    weights, probs = unflatten(out.weights, slot_shape), None if out.probs is None else unflatten(out.probs, shape)
    return FrameworkRouting(weights, out.indices.view(slot_shape), out.counts, out.aux_loss, out.stats, probs)


def _flatten_tokens(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], logits: Tensor, *last: int) -> Tensor:
    """Check that `tensor` has shape `[*logits.shape[:-1], *last]`, and return it contiguous as `[T, *last]`."""
    token_shape = logits.shape[:-1]
    checks.check_tensor(name, tensor, dtypes, (*token_shape, *last), logits.device)
    return (tensor if len(token_shape) == 1 else tensor.reshape(math.prod(token_shape), *last)).contiguous()
