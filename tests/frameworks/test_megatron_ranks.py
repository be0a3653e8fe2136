"""`FusedTopKRouter` on two ranks."""

import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist
from integration_helpers import run_on_two_ranks
from megatron_recipes import RECIPES, assert_trains_as_megatron
from megatron_routers import (
    EXPERTS,
    LOSS_SCALE,
    assert_matches_megatron,
    assert_results_close,
    init_model_parallel,
    make_inputs,
    make_router,
    run_router,
)

# isort: split
from megatron.core import parallel_state
from megatron.core.transformer.moe.router import TopKRouter

from moe_fused import Takagi, checks, route, step
from moe_fused.integrations.megatron import FusedTopKRouter

CPU = torch.device("cpu")
LOSSES = {
    "moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss", "global_aux_loss"],
    "moe_aux_loss_coeff": [0.3, 0.2, 0.4],
    "moe_z_loss_coeff": 0.1,
}


def check_takagi_against_one_process(rank):
    router = make_router(FusedTopKRouter, CPU, {}, takagi=Takagi(EXPERTS, 2.0))
    shards = [make_inputs(CPU, True, seed) for seed in range(2)]
    logits, grad_output, padding = shards[rank]
    actual = run_router(router, logits, 0 * grad_output, padding)
    step(router)

    all_logits = torch.stack([shard[0] for shard in shards]).requires_grad_()
    is_active = ~torch.stack([shard[2] for shard in shards])
    out = route(all_logits, 4, takagi=Takagi(EXPERTS, 2.0), balance_weight=2.0, mask=is_active, return_probs=True)
    (LOSS_SCALE * out.aux_loss).backward()
    torch.testing.assert_close(actual["gradient"], all_logits.grad[rank])
    torch.testing.assert_close(actual["logged"]["takagi_loss"], out.stats.takagi)
    torch.testing.assert_close(router.takagi.ema.sum(0), out.probs[is_active].mean(0))


def check_recipes():
    for variants in RECIPES.values():
        for options, late_options in variants:
            assert_trains_as_megatron(options, late_options, CPU, "reference", sequences=1)


def check_dynamic_context_parallelism(rank):
    """One packed batch is shared by two ranks that otherwise have sequences of their own."""
    pack = SimpleNamespace(local_cp_size=2, cp_group=dist.group.WORLD)
    for per_token in (False, True):
        options = LOSSES | {"calculate_per_token_loss": per_token}
        routers = [make_router(cls, CPU, options) for cls in (FusedTopKRouter, TopKRouter)]
        assert_results_close(
            *(run_router(router, *make_inputs(CPU, True, rank, 1), packed_seq_params=pack) for router in routers)
        )


def run_rank(rank, directory):
    with init_model_parallel(directory, rank, world_size=2):
        for extra in ({}, {"calculate_per_token_loss": True}, {"moe_router_score_function": "sigmoid"}):
            for padded in (False, True):
                for sequences in (1, 3):
                    assert_matches_megatron(LOSSES | extra, CPU, padded, "reference", rank, sequences)
        if checks.is_interpreter_enabled():  # the kernels sum each sequence over the ranks
            assert_matches_megatron(LOSSES, CPU, True, "triton", rank, sequences=3)
        check_takagi_against_one_process(rank)
        check_recipes()
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel()  # data parallelism, instead of context parallelism
        check_recipes()
        check_dynamic_context_parallelism(rank)


def test_two_ranks_equal_megatron_and_one_process(tmp_path):
    assert run_on_two_ranks(__file__, tmp_path) == [0, 0]


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
