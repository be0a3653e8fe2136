"""Edge cases for top-k: ties, near ties, masked logits, and selected experts that share a block."""

import torch


def make_edge_case_logits(experts, top_k):
    def sample_row():
        return torch.randn(experts)

    def boost_experts(ids):
        return sample_row().index_add(0, ids, torch.full((len(ids),), 9.0))

    ulps, half = torch.randint(40, (experts,)) * 2.0**-23, sample_row()[: experts // 2]
    rows = [
        sample_row(),
        boost_experts(torch.arange(experts - top_k, experts)),  # all in the last blocks
        boost_experts(torch.arange(top_k) * (experts // top_k)),  # each in a block of its own
        sample_row().round(),
        sample_row() * 0,  # zeros of both signs
        1 + ulps,
        -1 - ulps,
        1 + torch.arange(experts) * 2.0**-23,  # keys that lose their low bits would rank these backwards
        torch.stack([half, half.nextafter(half + 1)], 1).flatten(),  # near ties within blocks
        torch.cat([half, half.nextafter(half + 1)]),  # and between them
        torch.full((experts,), -torch.inf).index_fill(0, torch.tensor([experts - 1]), -3.0),
        torch.full((experts,), -1e4),
    ]
    return torch.stack(rows)
