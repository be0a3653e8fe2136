"""Builds and compares Megatron's router and the fused one. Import this before Megatron, to skip if it is absent."""

import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from integration_helpers import LOOPBACK

pytest.importorskip("megatron.core")

from megatron.core import parallel_state
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.transformer_config import TransformerConfig

from moe_fused.integrations.megatron import FusedTopKRouter

EXPERTS, HIDDEN, LENGTH, BATCH = 12, 16, 6, 3
LOSS_SCALE = 8.0


@contextmanager
def init_model_parallel(directory, rank=0, world_size=1, backend="gloo"):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", LOOPBACK)
    dist.init_process_group(backend, init_method=f"file://{directory}/store", rank=rank, world_size=world_size)
    try:
        parallel_state.initialize_model_parallel(context_parallel_size=world_size)
        yield
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


@pytest.fixture(scope="module", autouse=True)
def single_rank(tmp_path_factory, device):
    with init_model_parallel(tmp_path_factory.mktemp("megatron"), backend="nccl" if device.type == "cuda" else "gloo"):
        if device.type == "cuda":
            model_parallel_cuda_manual_seed(0)
        yield


def make_config(**options):
    defaults = {
        "num_layers": 1,
        "hidden_size": HIDDEN,
        "num_attention_heads": 2,
        "num_moe_experts": EXPERTS,
        "moe_ffn_hidden_size": 8,
        "moe_router_topk": 4,
        "moe_token_dispatcher_type": "allgather",  # the others need CUDA
        "add_bias_linear": False,
        "use_cpu_initialization": True,
    }
    return TransformerConfig(**defaults | options)


@contextmanager
def patch_current_device(device):
    """Megatron allocates its buffers on the current CUDA device, and would compile its token count."""
    current = torch.cuda.current_device if device.type == "cuda" else lambda: "cpu"
    with mock.patch("torch.cuda.current_device", current), torch.compiler.set_stance("force_eager"):
        yield


def make_router(cls, device, options, late_options=None, **methods):
    """The `late_options` are set after the config is constructed, as Megatron-Bridge's recipes set theirs."""
    config = make_config(**options)
    vars(config).update(late_options or {})
    with patch_current_device(device):
        router = cls(config, moe_utils.get_default_pg_collection(), **methods)
    router.set_layer_number(1)
    if router.expert_bias is not None:
        router.expert_bias.copy_(torch.linspace(-0.2, 0.2, EXPERTS))
    return router.to(device)


def make_inputs(device, padded, seed=0, sequences=BATCH):
    """Logits [S, B, E], the gradient of the weights, and a mask that pads each sequence differently."""
    generator = torch.Generator().manual_seed(seed)
    logits, grad_output = torch.randn(2, LENGTH, sequences, EXPERTS, generator=generator).to(device)
    padding = (torch.arange(LENGTH)[:, None] >= torch.tensor([4 - seed % 2, LENGTH, 1])[:sequences]).to(device)
    return logits, grad_output.flatten(0, 1), padding if padded else None


def start_logging(device, loss_scale=LOSS_SCALE):
    get_moe_metrics_tracker().metrics.clear()
    moe_utils.MoEAuxLossAutoScaler.main_loss_backward_scale = torch.tensor([loss_scale], device=device)


def get_logged_losses():
    """Summed over the ranks, as `track_moe_metrics` sums them."""
    metrics = get_moe_metrics_tracker().metrics
    logged = {name: entry.values.sum() for name, entry in metrics.items() if entry.values.any()}
    for value in logged.values():
        dist.all_reduce(value)
    return logged


def run_router(router, logits, grad_output, padding, **arguments):
    """Runs one forward and backward pass, and returns the outputs, the gradient and the logged losses."""
    start_logging(logits.device)
    logits = logits.clone().requires_grad_()
    with patch_current_device(logits.device):
        probs, routing_map = router.routing(logits, padding_mask=padding, **arguments)
    (probs * grad_output).sum().backward()
    return {"probs": probs.detach(), "map": routing_map, "gradient": logits.grad, "logged": get_logged_losses()}


def assert_results_close(actual, expected):
    assert (actual["gradient"] - expected["gradient"]).norm() <= 1e-4 * expected["gradient"].norm()
    torch.testing.assert_close(actual | {"gradient": 0}, expected | {"gradient": 0})


def assert_matches_megatron(options, device, padded, backend, seed=0, sequences=BATCH):
    original = make_router(TopKRouter, device, options)
    fused = make_router(FusedTopKRouter, device, options, backend=backend)
    counts = 0
    for step in range(2 if "global_aux_loss" in original.routing_type else 1):  # that loss accumulates over batches
        inputs = make_inputs(device, padded, seed + step, sequences)
        expected = run_router(original, *inputs)
        assert_results_close(run_router(fused, *inputs), expected)
        counts += expected["map"][~inputs[2].flatten() if padded else slice(None)].sum(0)
    if fused.enable_expert_bias:
        assert torch.equal(fused.local_tokens_per_expert.long(), counts)
