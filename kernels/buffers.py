"""The layouts of the buffers that one launch writes for another launch or for the host. Offsets are in 32-bit words."""

from typing import NamedTuple

import triton.language as tl

from moe_fused.kernels.numerics import ceil_power_of_2, round_up

# `stats` contains these four scalars, then the occupancy [experts], and with a tree B and T [experts].
STAT_BALANCE, STAT_Z, STAT_ENTROPY, STAT_TAKAGI, STAT_SCALARS = map(tl.constexpr, range(5))

# `loss_grads` starts with these gradient factors. dLoss/dq [leaves, experts] follows at GRAD_TABLE, a cache-line
# boundary. For `takagi(probs)` a second table contains the derivatives with respect to the leaf masses.
GRAD_Z, GRAD_SEQUENCE, GRAD_ENTROPY = map(tl.constexpr, range(3))
GRAD_TABLE = tl.constexpr(32)

# Indices of a program's sums of per-token scalars. The mass of each leaf follows them.
SUM_TOKENS, SUM_SELECTIONS, SUM_INVALID, SUM_Z, SUM_ENTROPY, SUM_SCALARS = map(tl.constexpr, range(6))

# Indices of a token's saved score statistics and projection norm.
SAVED_MAX, SAVED_TOTAL, SAVED_EXP_TOTAL, SAVED_NORM, SAVED_SCALARS = map(tl.constexpr, range(5))


class SavedLayout(NamedTuple):
    """One token's row of `saved`, for the backward pass. The row starts with the coordinates Uᵀx [rank]."""

    raw: int  # [k] the selected experts' raw scores
    ids: int  # [k] their ids, each with the token's flags: see route/saved.py
    scalars: int  # the SAVED_ values, if any pass needs Σs
    width: int

    @classmethod
    def from_sizes(cls, rank: int, top_k: int, needs_total: bool) -> "SavedLayout":
        raw = round_up(rank, 4)
        end = raw + top_k + max(top_k, 1)  # the flags need a word, even for k = 0
        scalars = round_up(end, 4)
        return cls(raw, raw + top_k, scalars, scalars + SAVED_SCALARS.value if needs_total else end)


class SumsLayout(NamedTuple):
    """The scratch buffer of a call with losses: a header, followed by one row of partial sums per program.

    The header starts with the counter that identifies the last program of `finalize_kernel` to finish. A row starts
    with Σq [experts, leaf_block].
    """

    leaves: int  # 3^depth
    leaf_block: int

    totals: int  # the batch's SUM_ values
    ema_masses: int  # [leaf_block] the moving average's mass in each leaf
    loss_terms: int  # [2, experts] each expert's term of the balance loss, and of R
    header: int

    scalars: int  # [scalar_block] the SUM_ values, and the leaves' masses
    scalar_block: int
    counts: int  # [experts] int32
    plain_counts: int  # [experts] int32, with `count_plain`
    width: int

    tile: "SumsLayout | None" = None  # the layout of the per-tile rows (one leaf) of a per-sequence balance loss

    @classmethod
    def from_sizes(cls, experts: int, depth: int) -> "SumsLayout":
        return cls._from_leaves(experts, 3**depth)._replace(tile=cls._from_leaves(experts, 1))

    @classmethod
    def _from_leaves(cls, experts: int, leaves: int) -> "SumsLayout":
        leaf_block, totals, ema_masses = ceil_power_of_2(leaves), 4, 12
        loss_terms = round_up(ema_masses + leaf_block, 4)
        scalars, scalar_block = round_up(experts * leaf_block, 8), ceil_power_of_2(SUM_SCALARS.value + leaves)
        counts = scalars + scalar_block
        plain = counts + round_up(experts, 8)
        header, width = round_up(loss_terms + 2 * experts, 32), round_up(plain + experts, 32)
        in_header = (totals, ema_masses, loss_terms, header)
        return cls(leaves, leaf_block, *in_header, scalars, scalar_block, counts, plain, width)
