"""A small model with every stateful option on, and the ways to train and compare it."""

import copy

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from moe_fused import BiasBalancer, FisherRao, Router, Takagi, neutral_basis, track

HIDDEN, EXPERTS, TOP_K = 8, 9, 2


def tracked(model, optimizer=None):
    track(model, optimizer)
    return model


def twins(model):
    return tracked(copy.deepcopy(model)), tracked(copy.deepcopy(model))


def sgd(model, rate=1e-3):
    """An optimizer whose steps move `model`'s state."""
    optimizer = torch.optim.SGD(model.parameters(), rate)
    track(model, optimizer)
    return optimizer


def make_router(learn=False, state_group=None, **settings):
    modules = {
        "fisher": FisherRao(neutral_basis(EXPERTS, 4), learn=learn),
        "takagi": Takagi(EXPERTS, 1.0, ema_decay=0.5, warmup_steps=2, state_group=state_group),
        "bias": BiasBalancer(EXPERTS, 0.01, state_group=state_group),
    }
    return tracked(Router(HIDDEN, EXPERTS, TOP_K, **(modules | {"balance_weight": 0.1} | settings)))


class Block(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.router = make_router(**settings)
        self.experts = nn.Parameter(torch.randn(EXPERTS, HIDDEN, HIDDEN) / HIDDEN**0.5)

    def forward(self, hidden, mask=None):
        out = self.router(hidden, mask)
        outputs = torch.einsum("...i,...kio->...ko", hidden, self.experts[out.indices]).tanh()
        return hidden + (outputs * out.weights[..., None].to(hidden.dtype)).sum(-2), out.aux_loss


class Model(nn.Module):
    """Returns the loss. `reentrant` is None for no activation checkpointing."""

    def __init__(self, layers=2, reentrant=None, seed=0, **settings):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Linear(HIDDEN, HIDDEN)
        self.blocks = nn.ModuleList(Block(**settings) for _ in range(layers))
        self.reentrant = reentrant

    def forward(self, inputs, mask=None):
        hidden, loss = self.embed(inputs), 0
        for block in self.blocks:
            if self.reentrant is None:
                hidden, aux_loss = block(hidden, mask)
            else:
                hidden, aux_loss = checkpoint(block, hidden, mask, use_reentrant=self.reentrant)
            loss = loss + aux_loss
        return loss + (hidden - inputs.flip(-1)).float().square().mean()


def batch(seed, *tokens, device="cpu"):
    return 2 * torch.randn(*(tokens or (24,)), HIDDEN, generator=torch.Generator().manual_seed(seed)).to(device)


def backward(router, hidden, mask=None):
    out = router(hidden, mask)
    (out.weights.square().sum() + out.aux_loss).backward()
    return out


def train(model, optimizer, seeds, device="cpu"):
    track(model, optimizer)
    losses = []
    for seed in seeds:
        optimizer.zero_grad()
        loss = model(batch(seed, device=device))
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def state_of(model):
    return {name: buffer.clone() for name, buffer in model.named_buffers() if buffer.numel()}


def grads_of(model):
    return {name: param.grad.clone() for name, param in model.named_parameters()}


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_close(actual, expected):
    """To the rounding of a few fp32 operations on values of order 1."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)
