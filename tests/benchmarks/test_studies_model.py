"""The studies' model and its measures."""

import math
from dataclasses import replace

import pytest
import torch
from studies import data, gates, interpolation, measures, model, train
from studies.protocol import Protocol
from studies.settings import Settings

from moe_fused import Takagi, neutral_basis, route


@pytest.fixture(scope="module")
def clusters():
    return data.generate_clusters()


def test_batched_experts_match_a_loop_over_tokens(device):
    experts, hidden = model.Experts(4, 6).to(device), torch.randn(16, 6, device=device)
    selected = [2, 0, 2, 2, 3, 2, 2, 2, 0, 2, 3, 0, 0, 0, 0, 3]  # the capacity is 5, and expert 1 is idle
    outputs, kept = experts.dispatch_tokens(hidden, torch.tensor(selected, device=device)[:, None])
    for token, e in enumerate(selected):
        fits = selected[:token].count(e) < 5
        expected = (hidden[token] @ experts.up[e] + experts.bias[e, 0]).relu() @ experts.down[e]
        assert kept[token].item() == fits
        torch.testing.assert_close(outputs[token], expected * fits)


def test_the_text_model_cannot_see_the_character_it_predicts():
    rows = torch.randint(data.ALPHABET, (1, 18), dtype=torch.uint8)
    split = data.Split(rows, rows[:, 2:])
    net = model.Switch(data.Task(True, data.ALPHABET, split, split, split), Settings(experts=4))
    changed = rows.clone()
    changed[0, 10] = (rows[0, 10] + 1) % data.ALPHABET  # the target of token 7
    before, after = net(rows).logits, net(changed).logits
    torch.testing.assert_close(before[:8], after[:8])
    assert not torch.allclose(before[8], after[8])


def test_routed_experts_learn_what_one_expert_cannot(clusters, device):
    one, eight = (train.run_experiment(clusters, Settings(experts=e, steps=200, batch=32), str(device)) for e in (1, 8))
    assert eight["loss"] < one["loss"] - 0.1 < math.log(4) - 0.2
    assert eight["churn"] > 0


def test_arms_of_one_seed_start_from_the_same_weights(clusters):
    frozen = Settings(steps=1, batch=2, lr=0.0, router_lr=0.0)
    plain, low_rank = (
        train.train_model(clusters, s, "cpu")[0] for s in (frozen, replace(frozen, gate="low-rank", rank=3))
    )
    assert torch.equal(plain.experts.up, low_rank.experts.up) and torch.equal(plain.head.weight, low_rank.head.weight)


def test_a_frozen_model_does_not_churn(clusters):
    assert train.run_experiment(clusters, Settings(steps=4, batch=2, lr=0.0, router_lr=0.0), "cpu")["churn"] == 0


@pytest.mark.parametrize(("depth", "tokens"), [(1, 200), (2, 200), (3, 200), (3, 5)])
def test_the_smoothness_arm_penalises_the_routers_own_variation(depth, tokens):
    routing = route(2 * torch.randn(tokens, 27), 1, takagi=Takagi(27, 1.0, depth=depth).eval(), return_probs=True)
    torch.testing.assert_close(
        gates.compute_variation(routing.probs, routing.indices[:, 0], depth), routing.stats.variation
    )


def test_the_euclidean_arm_is_the_least_squares_projection():
    basis, probs = neutral_basis(8, 4), (0.1 * torch.randn(5, 8)).softmax(-1)
    expected = (basis @ torch.linalg.lstsq(basis, probs.T).solution).T
    torch.testing.assert_close(gates.project_euclidean(probs, basis @ basis.T), expected)


def test_slerp_has_constant_speed_between_learned_distributions_and_mixing_does_not(clusters):
    rows = interpolation.measure_speeds(clusters, Settings(steps=30, batch=8), "cpu")
    assert [row["slerp"] for row in rows] == pytest.approx([1.0] * len(rows), abs=1e-9)
    assert max(row["linear"] for row in rows) > 1.2


def test_measures_on_cases_with_known_values():
    assert measures.compute_load_variance(torch.tensor([5, 5, 5, 5])) == 0
    assert measures.compute_load_variance(torch.tensor([8, 0, 0, 0])) == 3
    assert measures.compute_spike_percent(torch.tensor([1.0] * 20 + [2.9, 3.1, 1.0, 1.0])) == 25
    assert measures.compute_dead_percent(torch.tensor([[50, 49, 1, 0]] * 10 + [[25, 25, 25, 25]] * 10)) == 25
    assert measures.compute_communication(torch.tensor([[0, 8, 9, 26], [18, 20, 22, 26]]), 27) == 25


def test_tuning_takes_the_least_churn_only_among_trials_of_matched_loss():
    results = {0.1: (1.0, 5.0), 0.2: (1.005, 4.0), 0.3: (1.1, 0.0)}
    protocol = Protocol(lambda stage, arm, s: dict(zip(("loss", "churn"), results[s.lr], strict=True)), [0], [100])
    trials = [Settings(lr=lr) for lr in results]
    assert (protocol.tune_arm("arm", trials).lr, protocol.tune_arm("arm", trials, goal="churn").lr) == (0.1, 0.2)
