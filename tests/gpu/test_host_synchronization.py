"""A steady-state training step never waits for the GPU."""

import contextlib

import pytest
import torch
from float64_layer import parametrize_dtype

from moe_fused import BiasBalancer, FisherRao, Groups, MoE, QuantileBalancer, Takagi, neutral_basis, track

HIDDEN_SIZE, NUM_EXPERTS = 256, 32
OPTIONS = {
    "default": {},
    "capacity_and_shared_expert": {"capacity_factor": 1.0, "shared_size": 128},
    "bias_balancer": {"score": "sigmoid", "groups": Groups(4, 2), "bias": BiasBalancer(NUM_EXPERTS)},
    "quantile_balancer": {"bias": QuantileBalancer(NUM_EXPERTS)},
    "fisher_takagi": {"fisher": FisherRao(neutral_basis(NUM_EXPERTS, 16)), "takagi": Takagi(NUM_EXPERTS, 0.1)},
}


@contextlib.contextmanager
def forbid_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@parametrize_dtype
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_a_training_step_does_not_synchronize(options, dtype, cuda_device):
    layer = MoE(HIDDEN_SIZE, 128, NUM_EXPERTS, 4, device=cuda_device, dtype=dtype, **options)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1, momentum=0.9)
    track(layer, optimizer)

    def train_step():
        optimizer.zero_grad()
        for num_tokens in (8, 4096):  # two micro-batches, with few and with many rows per expert
            hidden = torch.randn(num_tokens, HIDDEN_SIZE, dtype=dtype, device=cuda_device, requires_grad=True)
            output, routing = layer(hidden, mask=torch.arange(num_tokens, device=cuda_device) < num_tokens - 2)
            (output.float().square().mean() + routing.aux_loss).backward()
        optimizer.step()

    for _ in range(3):  # the first steps compile the kernels and initialize the state
        train_step()
    previous_down = layer.down.detach().clone()
    with forbid_synchronization():
        for _ in range(3):
            train_step()
        with pytest.raises(RuntimeError, match="synchroniz"):  # the mode does detect a synchronization
            previous_down.sum().item()
    assert layer.down.isfinite().all() and not torch.equal(layer.down, previous_down)
