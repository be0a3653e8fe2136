"""Selective checkpointing reuses the first pass's tensors, so no kernel may rely on a buffer's initial contents."""

from functools import partial

import pytest
import torch
from assertions import make_methods
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from moe_fused import BiasBalancer, Groups, QuantileBalancer, route, track

POLICIES = {
    "everything": lambda *_, **__: CheckpointPolicy.MUST_SAVE,
    "matmuls": [torch.ops.aten.mm.default],
}
CASES = {
    "default": lambda device: {},
    "full": lambda device: {
        "balance_weight": 0.1,
        "z_weight": 0.1,
        "return_probs": True,
        **make_methods(12, 9, 2, device),
    },
    "sign rule": lambda device: {"bias": BiasBalancer(12).to(device), "groups": Groups(4, 2), "score": "sigmoid"},
    "quantiles": lambda device: {"bias": QuantileBalancer(12, 20).to(device), "score": "sigmoid"},
    "sequences": lambda device: {"balance_weight": 0.1, "balance_scope": "sequence"},
}


def run_forward_backward(logits, settings, wrap):
    modules = torch.nn.ModuleList(value for value in settings.values() if isinstance(value, torch.nn.Module))
    track(modules)

    def compute_loss(x):
        out = route(2 * x, 2, **settings)
        return out.weights[..., 0].square().sum() + out.aux_loss, out

    loss, out = wrap(compute_loss, logits)
    (gradient,) = torch.autograd.grad(loss, logits)
    accumulators = [module._pending for module in modules if hasattr(module, "_pending")]
    return gradient, out.weights, out.indices, out.counts, out.aux_loss, out.stats and out.stats[:4], accumulators


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    ("case", "tokens"),
    [
        pytest.param("default", 300, marks=pytest.mark.compiled),
        ("default", 5),
        ("full", 0),
        *((case, 20) for case in list(CASES)[1:]),
    ],
)
def test_selective_checkpointing_changes_no_result(case, tokens, policy, backend, device):
    logits = torch.randn(2, tokens, 12, device=device, requires_grad=True)
    contexts = partial(create_selective_checkpoint_contexts, POLICIES[policy])
    wraps = (lambda compute_loss, x: compute_loss(x)), partial(checkpoint, use_reentrant=False, context_fn=contexts)
    expected, actual = (
        run_forward_backward(logits, {**CASES[case](device), "backend": backend}, wrap) for wrap in wraps
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("case", ["full", "sign rule", "quantiles"])
def test_a_second_backward_pass_through_one_call_counts_nothing(case, backend, device):
    settings = CASES[case](device)
    module = settings.get("takagi") or settings["bias"]
    loss = route(torch.randn(9, 12, device=device, requires_grad=True), 2, backend=backend, **settings).weights.sum()
    loss.backward(retain_graph=True)
    after_first_pass = module._pending.clone()
    loss.backward()
    assert after_first_pass.any() and torch.equal(module._pending, after_first_pass)
