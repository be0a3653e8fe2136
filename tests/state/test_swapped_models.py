"""The state of routers that were swapped into a transformers model."""

import copy

import pytest
import torch
from huggingface_models import EXPERTS, build_small_model, make_batch
from small_moe import assert_same_bits
from transformers import AutoModelForCausalLM

from moe_fused import FisherRao, Takagi, neutral_basis, track
from moe_fused.integrations.huggingface import aux_loss, from_pretrained, router_stats, swap_routers


def make_swapped_model(model_type, **options):
    model = build_small_model(model_type)
    with pytest.warns(UserWarning, match="to_stock"):
        swap_routers(model, **{"bias_rate": 0.01} | options)
    return model.train()


def train_model(model, steps):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    track(model, optimizer)
    for seed in range(steps):
        optimizer.zero_grad()
        model(**make_batch(seed=seed), use_cache=False).loss.backward()
        optimizer.step()


@pytest.mark.parametrize("checkpointing", [False, True])
def test_with_only_the_experts_trained_every_layers_bias_is_updated(checkpointing):
    model = make_swapped_model("qwen3_moe")
    for name, weight in model.named_parameters():
        weight.requires_grad_(".experts." in name)
    if checkpointing:  # transformers 5.17 has only the second name, and later releases deprecate it
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    train_model(model, 1)
    assert len(router_stats(model)) == 2
    for name, (_, counts) in router_stats(model).items():
        assert_same_bits(model.get_submodule(name).balancer.bias, 0.01 * (counts.float().mean() - counts).sign())


@pytest.mark.parametrize("trained_part", ["", ".self_attn."])
def test_a_replaced_optimizer_raises(trained_part):
    model = make_swapped_model("qwen3_moe")
    for name, weight in model.named_parameters():
        weight.requires_grad_(trained_part in name)
    track(model, replaced := torch.optim.SGD(model.parameters()))
    optimizer = torch.optim.AdamW(replaced.param_groups[0]["params"], 0.01)
    with pytest.raises(RuntimeError, match="BiasBalancer's buffers were not updated in 4 training passes"):
        for seed in range(4):
            model(**make_batch(seed=seed), use_cache=False).loss.backward()
            optimizer.step()


@pytest.mark.parametrize("model_type", ["qwen3_moe", "glm4_moe"])  # GLM-4 has a bias of its own
def test_loading_in_bf16_and_an_engines_cast_lose_no_bit(model_type, tmp_path):
    def get_router_state(model):
        return {name: value for name, value in model.state_dict().items() if ".gate." in name and "weight" not in name}

    def cast_buffers(model, in_place):
        for module in [module for name, module in model.named_modules() if ".gate" in name]:
            for name, buffer in module.named_buffers(recurse=False):
                if name != "steps":
                    setattr(*((buffer, "data") if in_place else (module, name)), buffer.bfloat16())
        return model

    model = make_swapped_model(model_type, fisher=FisherRao(neutral_basis(EXPERTS, 5)), takagi=Takagi(EXPERTS, 1.0))
    train_model(model, 2)
    model.save_pretrained(tmp_path)
    saved = get_router_state(model)
    loaded = from_pretrained(AutoModelForCausalLM, tmp_path, dtype=torch.bfloat16).train()
    assert_same_bits(get_router_state(loaded), saved)

    copies = {in_place: copy.deepcopy(loaded) for in_place in (True, False)}
    train_model(loaded, 1)
    for in_place, other in copies.items():
        assert_same_bits(get_router_state(cast_buffers(other, in_place)), saved)
        cast_buffers(other, in_place).load_state_dict(saved, strict=False)
        train_model(cast_buffers(other, in_place), 1)
        assert_same_bits(get_router_state(other), get_router_state(loaded))


@pytest.mark.parametrize(("weight", "balance_weight"), [(0.3, 0.3), (0.001, 0.01)])
def test_the_default_balance_weight_is_at_least_takagis(weight, balance_weight):
    model = build_small_model("qwen3_moe").train()
    swap_routers(model, takagi=Takagi(EXPERTS, weight))
    model(**make_batch())
    layers = [layer.stats for layer in router_stats(model).values()]
    expected = sum(weight * stats.takagi + balance_weight * stats.balance for stats in layers)
    torch.testing.assert_close(aux_loss(model), expected)
