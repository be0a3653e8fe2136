"""The overrides against torchtitan's own layer, on two ranks."""

import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
from integration_helpers import run_on_two_ranks

pytest.importorskip("torchtitan", reason="torchtitan is not installed: see docs/torchtitan.md")

import torch_remat as remat
from torch.distributed.fsdp import fully_shard
from torchtitan.distributed import parallelism_context
from torchtitan.distributed.fsdp import resolve_fsdp_mesh
from torchtitan_layers import (
    BF16_EPSILON,
    EXPERTS,
    METHODS,
    TOP_K,
    apply_fused_overrides,
    assert_results_close,
    build_layer,
    build_original_and_fused,
    compute_expected_losses,
    make_config,
    make_context,
    make_inputs,
    run_layer,
    run_router,
)
from torchtitan_models import RECIPES, assert_trains_as_torchtitan

from moe_fused import track
from moe_fused.integrations.torchtitan import FusedTokenDispatcher

CPU = torch.device("cpu")
BALANCED = {"load_balance_coeff": 1e-3, "aux_loss_coeff": 0.3}


def parallelize(context, layer):
    """As a torchtitan model does, but FSDP takes only the router, so that each layout's experts need no mesh."""
    layer._parallelize(context)
    mesh, dims = resolve_fsdp_mesh(context)
    fully_shard(layer.router, mesh=mesh, dp_mesh_dims=dims).set_force_sum_reduction_for_comms(True)
    layer.router.set_gradient_divide_factor(1.0)


def run_uneven_all_to_all(outputs, inputs, group):
    """gloo supports unequal split sizes only in `all_to_all_single`."""
    joined, sizes = torch.cat(outputs), [len(piece) for piece in outputs]
    dist.all_to_all_single(joined, torch.cat(inputs), sizes, [len(piece) for piece in inputs], group)
    for output, piece in zip(outputs, joined.split(sizes), strict=True):
        output.copy_(piece)


def check_takagi_against_one_process(context, shard, rank):
    expected, load = compute_expected_losses([1, 2], CPU, balance_weight=0.0)
    layer = build_layer(
        apply_fused_overrides(make_config(expert_parallel=context.ep_enabled, aux_loss_coeff=0.0), **METHODS),
        CPU,
        shard,
    )
    optimizer = torch.optim.SGD(layer.router.parameters(), lr=0.1)
    track(layer, optimizer)
    hidden, grad_output, keywords = make_inputs(CPU, seed=1 + rank)
    actual = run_router(layer, hidden, 0 * grad_output, keywords)
    optimizer.step()
    if context.dp_enabled:
        dist.all_reduce(actual["takagi_loss"])  # as `collect_aux_loss_metrics` does
    assert_results_close({name: actual[name] for name in expected}, expected)
    torch.testing.assert_close(layer.router.gate.takagi.ema.sum(0), load)


def check_dispatch(shard, rank):
    """With padding and without, with each region saved and recomputed, and with a rank that receives no token."""
    cases = [("triton", None, None, 0), ("triton", 4, None, 6), ("triton", None, None, 6), ("reference", 4, None, 6)]
    cases += [("reference", None, saved_regions, 0) for saved_regions in ([], ["*.dispatch"], ["*.combine"], ["*"])]
    for backend, multiple, saved_regions, empty_count in cases:
        original = build_layer(make_config(expert_parallel=True, **BALANCED), CPU, shard)
        fused = build_layer(
            apply_fused_overrides(make_config(expert_parallel=True, pad_multiple=multiple, **BALANCED), backend),
            CPU,
            shard,
        )
        original.expert_bias_E[:empty_count] = fused.expert_bias_E[:empty_count] = -9.0
        if saved_regions is not None:
            fused.configure_remat_regions(saved_regions)
            fused.forward = remat.checkpoint(region_name="layer")(fused.forward)
        assert_results_close(
            *(run_layer(layer, *make_inputs(CPU, seed=1 + rank)) for layer in (fused, original)), BF16_EPSILON
        )


def check_compiled_dispatch(rank):
    config = FusedTokenDispatcher.Config(num_experts=EXPERTS, top_k=TOP_K, pad_multiple=4, backend="triton")
    dispatcher, (hidden, grad_output, _) = config.build(), make_inputs(CPU, seed=rank)
    weights, ids = grad_output[:, :EXPERTS].topk(TOP_K)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def dispatch_and_combine(hidden):
        rows, _, metadata = dispatcher.dispatch(hidden, weights, ids, None)
        return dispatcher.combine(2 * rows, metadata, hidden)

    output, factor = dispatch_and_combine(hidden), 2 * weights.sum(1, keepdim=True)
    torch.testing.assert_close(
        [output, *torch.autograd.grad(output, hidden, grad_output)], [factor * hidden, factor * grad_output]
    )


def run_rank(rank, directory):
    dist.init_process_group("gloo", init_method=f"file://{directory}/store", rank=rank, world_size=2)
    parallelism_context.device_type = "cpu"  # it is "cuda" even where there is no GPU
    dist.all_to_all = run_uneven_all_to_all
    for degrees in ({"dp_shard": 2, "ep": 2}, {"cp": 2}, {"tp": 2, "ep": 2}):
        context = make_context(**degrees)
        shard = partial(parallelize, context)
        run = run_router if context.tp_enabled else run_layer  # with TP the layer would shard the mask again
        with context.activate_spmd():
            layers = build_original_and_fused({"expert_parallel": context.ep_enabled} | BALANCED, CPU, shard)
            assert_results_close(*(run(layer, *make_inputs(CPU, seed=1 + rank)) for layer in layers), BF16_EPSILON)
            check_takagi_against_one_process(context, shard, rank)
            for recipes in RECIPES.values():
                assert_trains_as_torchtitan(recipes[0], CPU, context, parallelize=shard, seed=rank)
            if context.dp_enabled:
                check_dispatch(shard, rank)
                check_compiled_dispatch(rank)
    dist.destroy_process_group()


def test_two_ranks_equal_torchtitan_and_one_process_under_each_parallelism(tmp_path):
    assert run_on_two_ranks(__file__, tmp_path) == [0, 0]


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
