"""A small mixture of experts, trained."""

import pytest
import torch
from small_moe import EXPERTS, HIDDEN, Model, assert_close, backward, batch, sgd, tracked, train

from moe_fused import BiasBalancer, Groups, Router


@pytest.mark.parametrize(
    "settings",
    [{}, {"learn": True, "score": "sigmoid", "groups": Groups(3, 2), "z_weight": 1e-3}],
    ids=["softmax", "sigmoid, groups, learned basis"],
)
def test_the_kernels_and_the_reference_train_alike(settings, device):
    results = []
    for backend in ("triton", "reference"):
        model = Model(backend=backend, **settings).to(device)
        results.append((train(model, torch.optim.SGD(model.parameters(), 0.05), range(6), device), model.state_dict()))
    assert_close(*results)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "autocast"])
def test_the_loss_falls(precision, device):
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    model = Model(layers=1, learn=True).to(device, dtype)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.03), []
    tracked(model, optimizer)
    for seed in range(50):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "autocast"):
            losses.append(model(batch(seed, 64, device=device).to(dtype)))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 5


def test_a_balancer_balances_a_skewed_gate(device):
    router = Router(HIDDEN, EXPERTS, 2, gate_bias=True, bias=BiasBalancer(EXPERTS, 0.005), device=device)
    router.bias.data[:2] = 2.0
    optimizer, spreads = sgd(router, 0.0), []
    for seed in range(100):
        counts = backward(router, batch(seed, 512, device=device)).counts.float()
        optimizer.step()
        spreads.append(counts.std() / counts.mean())
    assert spreads[0] > 1
    assert spreads[-1] < 0.2
