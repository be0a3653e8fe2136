"""`swap_routers` changes the settings of a swapped model, and keeps its state."""

import copy

import pytest
import torch
from huggingface_models import EXPERTS, build_small_model, make_batch, make_takagi
from swapped_models import build_swapped_model, make_fisher, train_step

from moe_fused import FisherRao, Takagi, neutral_basis, track
from moe_fused.integrations.huggingface import swap_routers

FIRST_STAGE = {"fisher": make_fisher(learn=True), "bias_rate": 0.01, "z_weight": 0.01}


def build_trained_model(model_type="qwen3_moe"):
    model = build_swapped_model(model_type, **FIRST_STAGE)
    train_step(model, make_batch())
    return model


@pytest.mark.parametrize("model_type", ["qwen3_moe", "glm4_moe"])
def test_a_second_stage_trains_as_a_model_that_was_made_with_its_settings_and_state(model_type):
    model = build_trained_model(model_type)
    state, turn = copy.deepcopy(model.state_dict()), model.model.layers[0].mlp.gate.fisher.turn
    changes = {
        "fisher": make_fisher(learn=True, eps=1e-4),
        "takagi": Takagi(EXPERTS, 0.5, ema_decay=0.5, warmup_steps=0),
        "bias_rate": 0.2,
        "balance_weight": 0.3,
    }
    swap_routers(model, **changes)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.model.layers[0].mlp.gate.fisher.turn is turn  # which an optimizer may hold
    fresh = build_swapped_model(model_type, **FIRST_STAGE | changes)
    fresh.load_state_dict(state)
    for each in (model, fresh):
        train_step(each, make_batch(seed=1))
    assert model.model.layers[0].mlp.gate.takagi.steps == 2
    torch.testing.assert_close(model.state_dict(), fresh.state_dict(), rtol=0, atol=0)
    assert model.config.moe_fused == fresh.config.moe_fused


def test_one_optimizer_updates_the_state_through_all_stages():
    model = build_swapped_model(takagi=None)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    track(model, optimizer)
    for changes in ({}, {"takagi": make_takagi()}, {"bias_rate": 0.1}, {"takagi": Takagi(EXPERTS, 0.5)}):
        swap_routers(model, **changes)
        model(**make_batch()).loss.backward()
        optimizer.step()
    gate = model.model.layers[0].mlp.gate
    assert gate.takagi.steps == 3
    assert gate.balancer.bias.abs().max().item() == pytest.approx(0.2)


def test_what_is_left_out_stays_and_none_removes():
    model = build_trained_model()
    before = model.config.to_dict(), model(**make_batch()).loss
    swap_routers(model)
    assert (model.config.to_dict(), model(**make_batch()).loss) == before
    swap_routers(model, fisher=None, takagi=None, bias_rate=None, z_weight=0.0)
    original = build_small_model()
    original.load_state_dict(model.state_dict())
    assert model.config.to_dict() == original.config.to_dict()
    torch.testing.assert_close(*(each(**make_batch(), output_router_logits=True).loss for each in (model, original)))


@pytest.mark.parametrize(("first", "expected"), [({}, 0.5), ({"balance_weight": 0.2}, 0.2)])
def test_a_default_balance_weight_follows_takagis_and_a_chosen_one_stays(first, expected):
    model = build_swapped_model(takagi=Takagi(EXPERTS, 0.1), **first)
    swap_routers(model, takagi=Takagi(EXPERTS, 0.5))
    assert model.config.moe_fused["balance_weight"] == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"takagi": Takagi(EXPERTS, 1.0, depth=1)}, "moving average of depth 2, which .* would lose"),
        ({"fisher": make_fisher()}, "learned basis, which .* would lose"),
        ({"fisher": FisherRao(neutral_basis(EXPERTS, 5), learn=True)}, "learned basis, which .* would lose"),
        ({"bias_rate": 0.5, "takagi": make_takagi(), "balance_scope": "row"}, "balance_scope must be"),
    ],
)
def test_a_change_that_is_rejected_changes_nothing(change, message):
    model = build_trained_model()
    before = repr(model), model.config.to_dict(), model(**make_batch()).loss
    with pytest.raises(ValueError, match=message):
        swap_routers(model, **change)
    assert (repr(model), model.config.to_dict(), model(**make_batch()).loss) == before


@pytest.mark.parametrize("options", [{}, {"balance_weight": 0.0}, {"takagi": make_takagi(), "bias_rate": 0.1}])
def test_balance_scope_without_the_fused_balance_loss_is_rejected(options):
    with pytest.raises(ValueError, match="so pass a balance_weight"):
        swap_routers(build_small_model(), balance_scope="sequence", **options)
