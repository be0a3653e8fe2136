"""The options of `route`, and the checks that turn its arguments into a `RouteConfig`."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Annotated, TypedDict, Unpack, get_args, get_type_hints

import torch
import torch.distributed as dist
from torch import Tensor

from moe_fused import checks
from moe_fused.inputs import Histogram, RouteConfig, Tree, TreeSource
from moe_fused.limits import MAX_BINS, MAX_EXPERTS, MAX_GROUPS, MAX_TOP_K
from moe_fused.types import BalanceScope, Groups, Score


def _check_groups_type(name: str, groups: object) -> None:
    if groups is not None and not isinstance(groups, Groups):
        raise TypeError(f"{name} must be a Groups or None, got {groups!r}")


class RouteOptions(TypedDict, total=False):
    """The keyword options of `route`, each with its type and its check. `RouteConfig` has the defaults."""

    score: Annotated[Score, partial(checks.check_choice, allowed=get_args(Score))]
    normalize: Annotated[bool | None, checks.check_flag]
    scale: Annotated[float, partial(checks.check_float, above=True)]
    groups: Annotated[Groups | None, _check_groups_type]
    balance_weight: Annotated[float, checks.check_float]
    z_weight: Annotated[float, checks.check_float]
    entropy_weight: Annotated[float, checks.check_float]
    balance_scope: Annotated[BalanceScope, partial(checks.check_choice, allowed=get_args(BalanceScope))]
    weights_dtype: Annotated[torch.dtype | None, partial(checks.check_choice, allowed=(None, *checks.FLOAT_DTYPES))]
    index_dtype: Annotated[torch.dtype, partial(checks.check_choice, allowed=checks.INDEX_DTYPES)]
    return_probs: Annotated[bool, checks.check_flag]
    return_stats: Annotated[bool, checks.check_flag]


OPTION_CHECKS = {name: hint.__metadata__[0] for name, hint in get_type_hints(RouteOptions, include_extras=True).items()}
FLOAT_OPTIONS = tuple(name for name, hint in get_type_hints(RouteOptions).items() if hint is float)


def _memoize_eager_calls[**P](function: Callable[P, RouteConfig]) -> Callable[P, RouteConfig]:
    """A model passes the same options at every call, and checking them would be much of a small call's host time."""
    cached: Callable[..., RouteConfig] = lru_cache(maxsize=256, typed=True)(function)

    def call_memoized(*args: P.args, **kwargs: P.kwargs) -> RouteConfig:
        if not torch.compiler.is_compiling():
            try:
                return cached(*args, **kwargs)
            except TypeError:
                pass  # for an unhashable argument, `function` raises a clearer error
        return function(*args, **kwargs)

    return call_memoized


@_memoize_eager_calls
def build_config(num_experts: int, top_k: int, /, **options: Unpack[RouteOptions]) -> RouteConfig:
    """Check the options of `route`, and normalize them so that equivalent calls get equal configs."""
    checks.check_int("the number of experts", num_experts, 2, MAX_EXPERTS)
    checks.check_int("top_k", top_k, 1, min(num_experts, MAX_TOP_K))
    if options.get("normalize") is None:
        options["normalize"] = top_k > 1
    fields: dict = {}
    for name, value in options.items():
        if name not in OPTION_CHECKS:
            raise TypeError(f"there is no option {name!r}; the options of route are {', '.join(OPTION_CHECKS)}")
        OPTION_CHECKS[name](name, value)
        fields[name] = float(value) if name in FLOAT_OPTIONS else value  # type: ignore[arg-type]
    if (weights_dtype := fields.pop("weights_dtype", None)) is not None:
        fields["output_dtype"] = weights_dtype
    if (groups := fields.get("groups")) is not None:
        _check_group_sizes(groups, num_experts, top_k)
        fields["groups"] = None if groups.kept == groups.count else groups
    if RouteConfig(top_k, **fields).has_loss:
        fields["return_stats"] = True
    return RouteConfig(top_k, **fields)


@_memoize_eager_calls
def replace_config(config: RouteConfig, /, **fields: object) -> RouteConfig:
    """`config._replace(**fields)`, memoized, and in a form that `torch.compile` can trace."""
    return RouteConfig(**(config._asdict() | fields))  # type: ignore[arg-type]


def get_default_balance_weight(takagi: TreeSource | None, has_balancer: bool) -> float:
    """Return 0 with a balancer, and otherwise the larger of 0.01 and Takagi's weight.

    The Takagi loss is 0 when every token selects one expert. In the studies it unbalanced the load beside a balance
    weight ten times smaller than its own.
    """
    if has_balancer:
        return 0.0
    return 0.01 if takagi is None else max(0.01, float(takagi.weight))


def check_settings(
    num_experts: int,
    top_k: int,
    /,
    fisher: object = None,
    takagi: object = None,
    bias: object = None,
    loss_group: object = None,
    backend: str = "auto",
    **options: Unpack[RouteOptions],
) -> None:
    """Check the arguments of `route` that do not depend on the batch, for a module that calls it later."""
    config = build_config(num_experts, top_k, **options)
    check_modules(num_experts, fisher, takagi, bias, loss_group)
    if getattr(bias, "bins", 0):  # a `QuantileBalancer`
        check_quantile_balancing(config, num_experts, False)
    checks.check_choice("backend", backend, checks.BACKENDS)


def check_modules(num_experts: int, fisher: object, takagi: object, bias: object, loss_group: object) -> None:
    if fisher is not None and (isinstance(fisher, type) or not hasattr(fisher, "get_fisher_inputs")):
        raise _build_module_error("fisher", fisher, "a FisherRao", num_experts)
    if takagi is not None and (isinstance(takagi, type) or not hasattr(takagi, "get_takagi_inputs")):
        raise _build_module_error("takagi", takagi, "a Takagi", num_experts)
    if (
        bias is not None
        and not isinstance(bias, Tensor)
        and (isinstance(bias, type) or not hasattr(bias, "get_balancer_inputs"))
    ):
        raise _build_module_error("bias", bias, "a tensor, a BiasBalancer, a QuantileBalancer", num_experts)
    if loss_group is not None and not isinstance(loss_group, dist.ProcessGroup):
        raise TypeError(f"loss_group must be a process group that contains this rank, or None, got {loss_group!r}")


def _build_module_error(name: str, value: object, allowed: str, num_experts: int) -> TypeError:
    return TypeError(checks.format_module_error(name, value, allowed, num_experts) + ".to(logits.device)")


def _check_group_sizes(groups: Groups, num_experts: int, top_k: int) -> None:
    checks.check_int("groups.count", groups.count, 1, min(num_experts, MAX_GROUPS))
    if num_experts % groups.count:
        raise ValueError(f"groups.count must divide the {num_experts} experts, got {groups.count}")
    size = num_experts // groups.count
    checks.check_int("groups.kept", groups.kept, 1, groups.count)
    checks.check_int(f"groups.top, for groups of {size},", groups.top, 1, min(size, MAX_TOP_K))
    if top_k > groups.kept * size:
        raise ValueError(f"top_k must be at most the {groups.kept * size} experts of the kept groups, got {top_k}")


def check_tree(tree: Tree, num_experts: int, device: torch.device, has_leaves: bool) -> None:
    if (tree_experts := tree.ema.shape[1]) != num_experts:
        raise ValueError(f"takagi must be built for the input's {num_experts} experts, got {tree_experts}")
    checks.check_tensor("takagi.ema", tree.ema, checks.FLOAT_DTYPES, (3**tree.depth, num_experts), device)
    if not has_leaves and 3 ** (tree.depth - 1) >= num_experts:
        max_depth = next(depth for depth in range(1, tree.depth) if 3**depth >= num_experts)
        raise ValueError(
            f"takagi's depth must be at most {max_depth} for {num_experts} experts without `leaves`, got {tree.depth}"
        )


def check_quantile_balancing(config: RouteConfig, num_experts: int, has_replay: bool) -> None:
    """Quantile balancing needs bounded scores, and a selection that one cutoff per token determines."""
    if config.score not in ("softmax", "sigmoid"):
        raise ValueError(f"quantile balancing needs score='sigmoid' or 'softmax', got score={config.score!r}")
    if config.groups is not None:
        raise ValueError(f"quantile balancing does not work with groups, got {config.groups}; use a BiasBalancer")
    if has_replay:
        raise ValueError("quantile balancing does not work with a replayed selection; pass indices=None")
    if config.top_k == num_experts:
        raise ValueError(f"quantile balancing needs top_k below the {num_experts} experts, got {config.top_k}")


def check_histogram(histogram: Histogram, num_experts: int, device: torch.device, has_bias: bool) -> None:
    counts, bounds = histogram.counts, histogram.bounds
    checks.check_tensor("histogram.counts", counts, (torch.int32, torch.int64), (num_experts, counts.shape[-1]), device)
    checks.check_int("the histogram's number of bins", int(counts.shape[1]), 1, MAX_BINS)
    if bounds is not None:
        checks.check_tensor("histogram.bounds", bounds, (torch.float32,), (2,), device)
    if not (has_bias and counts.is_contiguous() and (bounds is None or bounds.is_contiguous())):
        raise ValueError("histogram needs a `bias`, and contiguous counts and bounds")
