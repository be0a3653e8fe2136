"""Runs the guide's example."""

import torch
from integration_helpers import run_snippets


def test_the_example_learns_with_every_expert_in_use_and_is_served_as_glm():
    example = run_snippets("guide.md")
    assert example["losses"][-1] < example["losses"][0] / 5
    assert example["routing"].counts.all()
    assert example["layer"].router.balancer.bias.any()
    block, hidden = example["model"].model.layers[1].mlp.to(example["device"]), example["hidden"]
    torch.testing.assert_close(block(hidden), example["layer"].eval()(hidden)[0], atol=1e-4, rtol=1e-4)
