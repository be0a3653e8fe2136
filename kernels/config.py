"""The compile-time configuration of the routing kernels, which take it as the `tl.constexpr` argument `meta`.

A disabled option generates no code. The host builds one `KernelConfig` for each combination of options and inputs.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl

from moe_fused.inputs import RouteConfig
from moe_fused.kernels.buffers import SavedLayout, SumsLayout


class InputSpec(NamedTuple):
    """The properties of a call's tensors that the generated code depends on."""

    experts: int  # an upper bound if the row length is a run-time value
    item_size: int  # of the logits
    contiguous: bool  # whether the logits are contiguous and aligned, so loads have the planned width
    rank: int  # the columns that the kernels multiply by; 0 without a basis
    complement: bool  # whether those are the complement of the basis: see route/prepare_basis.py
    prepared: bool  # whether they are already split into fp16 parts: see memory/basis.py
    has_bias: bool
    has_replay: bool
    has_invalid_flag: bool  # `counts` then has an extra element, which flags an invalid batch
    has_mask: bool = False
    has_leaves: bool = False
    batch: str = ""  # "single", "small", "medium" or "large". It selects the tiling, and is "" in a `KernelConfig`


class Layout(NamedTuple):
    """The assignment of a [rows, width] tensor to threads: see memory/layout.py."""

    rows: int
    width: int
    lanes: int  # that share a row
    vector: int  # consecutive values in one lane
    fragments: bool  # whether the layout matches the tensor cores' fragments
    lane_rows: int = 2  # with `fragments`: rows per lane. With 1, a warp has 8 tokens: see stages/matmul.py


class Tiling(NamedTuple):
    """Tile sizes. Each program processes `chunk.rows` tokens, and `chunk.width` of their experts per step."""

    warps: int
    chunk: Layout
    stats_chunk: Layout  # for the pass that sums the scores
    narrow_chunk: Layout  # for the exact top-k rounds, which need more registers
    sum_chunk: Layout  # for the pass that sums q over the tokens
    block_size: int = 0  # experts per candidate block; 0 disables candidate blocks: see topk/candidates.py
    leaf_sums: Layout | None = None  # with a tree: a row of leaves for each expert of `sum_chunk`
    slots_per_step: int = 0  # with a basis: selected experts whose basis rows the backward pass loads per step
    prepared_rows: int = 0  # with a basis: rows that a program splits per step
    auxiliary_programs: int = 0  # of the forward kernel: see route/auxiliary.py


class TopKConfig(NamedTuple):
    """The top-k algorithm and its sizes: see topk/."""

    rank_by: str  # the selection score: "logit", "v" or "score" (s + bias); "none" skips the selection
    keys: str  # how that score is packed with the expert id: see topk/select.py
    key_slots: int  # a power of two, at least the number of ranked keys
    defers_mask_check: bool  # whether to rank without testing for masked logits, and again if the tile has one
    group_size: int  # 0 without groups
    group_lanes: int  # experts of one group that are scored per step
    groups_per_step: int
    group_chunk: Layout  # of those experts


@dataclass(frozen=True, eq=False)  # instances are cached, so the fast identity hash is enough
class KernelConfig:
    config: RouteConfig  # each run-time number in it is replaced by a flag: whether it is non-zero
    inputs: InputSpec
    tiling: Tiling
    topk: TopKConfig
    saved: SavedLayout
    sums: SumsLayout

    # Common sizes. Triton's blocks are powers of two, so each count also has a padded version.
    experts: int  # 0 if the row length is a run-time value
    expert_block: int  # greater than every expert id of a chunk, including padding
    rank: int
    rank_block: int
    top_k: int
    slots: int
    rows: int  # tokens in a tile

    # Flags that remove code.
    nvidia: bool  # whether inline PTX is available
    has_loss: bool
    needs_total: bool  # whether anything reads Σs
    detects_masked_logits: bool  # whether the first pass looks for masked logits, so that most tiles skip the tests

    unbiased: "KernelConfig | None" = (
        None  # with `config.count_plain`: the same tiles, ranked with no bias, groups or replay
    )


class ConstexprRecord(str):
    """A record as a kernel argument: a string that contains the record's `repr`, with the fields as attributes.

    Triton hashes and compares each constexpr at every launch, keys its disk cache on the text, and passes it to compile
    hooks as JSON. A `str` supports all three at a low cost.
    """


@cache
def to_constexpr(description: Any) -> ConstexprRecord:
    result = ConstexprRecord(repr(description))
    for name, value in (description._asdict() if hasattr(description, "_asdict") else vars(description)).items():
        value = to_constexpr.__wrapped__(value) if isinstance(value, tuple | KernelConfig) else value
        setattr(result, name, value if triton.knobs.runtime.interpret else tl.constexpr(value))
    return result
