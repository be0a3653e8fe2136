"""`swap_routers(balancer=)`, with either kind, wherever the model keeps its own bias."""

import pytest
import torch
from huggingface_models import EXPERTS, build_small_model, compute_logits, make_batch
from more_models import build_any_model
from property_testing import given, settings, st
from safetensors.torch import save_file
from swapped_models import build_swapped_model, load_model, train_step

from moe_fused import BiasBalancer, QuantileBalancer, route, step
from moe_fused.integrations.huggingface import swap_routers, to_stock
from moe_fused.integrations.huggingface.models.accessors import compute_router_logits, get_route_settings

NO_BIAS, IN_PLACE, IN_THE_BLOCK = BIAS_LOCATIONS = ["qwen3_moe", "glm4_moe", "minimax_m2"]


@pytest.mark.parametrize("model_type", BIAS_LOCATIONS)
def test_a_quantile_balancer_solves_for_the_entire_bias_and_is_saved(model_type, tmp_path):
    original, model, calls = build_any_model(model_type), build_any_model(model_type), []
    name = swap_routers(model, balancer=QuantileBalancer(EXPERTS, bins=200))[0]
    router = original.get_submodule(name)
    router.register_forward_pre_hook(lambda _, args: calls.append(args))
    torch.testing.assert_close(compute_logits(model), compute_logits(original))

    standalone, options = QuantileBalancer(EXPERTS, bins=200), get_route_settings(router, *calls[0])
    standalone.bias += options.pop("bias", 0)
    mask = make_batch()["attention_mask"].flatten().bool()
    route(compute_router_logits(router, *calls[0]), **options, bias=standalone, mask=mask).weights.sum().backward()
    step(standalone)
    train_step(model, make_batch())
    assert standalone.bias.any()
    torch.testing.assert_close(model.get_submodule(name).balancer.bias, standalone.bias)

    model.save_pretrained(tmp_path)
    loaded = load_model(tmp_path)
    assert repr(loaded.get_submodule(name).balancer) == repr(standalone)
    for each in (model, loaded):
        train_step(each, make_batch(seed=1))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


CHANGES = [{"bias_rate": 0.2}, {"balancer": BiasBalancer(EXPERTS, 0.1)}, {"balancer": QuantileBalancer(EXPERTS, 50)}]


@settings(derandomize=True, max_examples=10, deadline=None)
@given(model_type=st.sampled_from(BIAS_LOCATIONS), stages=st.lists(st.sampled_from(CHANGES), min_size=2, max_size=3))
def test_no_change_of_balancer_changes_what_the_model_computes(model_type, stages):
    model = build_any_model(model_type)
    for seed, changes in enumerate(stages):
        before = compute_logits(model)
        swap_routers(model, **changes)
        torch.testing.assert_close(compute_logits(model), before)
        train_step(model, make_batch(seed=seed))
    if model_type != NO_BIAS:
        before = compute_logits(model)
        torch.testing.assert_close(compute_logits(to_stock(model)), before)


def test_bias_rate_is_short_for_a_bias_balancer():
    short, long = build_swapped_model(bias_rate=0.1), build_swapped_model(balancer=BiasBalancer(EXPERTS, 0.1))
    for model in (short, long):
        train_step(model, make_batch())
    torch.testing.assert_close(long.state_dict(), short.state_dict(), rtol=0, atol=0)
    assert long.config.moe_fused == short.config.moe_fused


@pytest.mark.parametrize(("model_type", "message"), [("deepseek_v3", "groups"), ("deepseek_v4", "sqrtsoftplus")])
def test_a_router_that_quantiles_cannot_balance_is_rejected_at_the_swap(model_type, message):
    with pytest.raises(ValueError, match=f"quantile balancing .*{message}"):
        swap_routers(build_small_model(model_type), balancer=QuantileBalancer(EXPERTS))


def test_a_balancer_whose_bias_would_be_ignored_is_rejected():
    balancer = BiasBalancer(EXPERTS)
    balancer.bias += 1
    with pytest.raises(ValueError, match="with a bias of 0"):
        swap_routers(build_small_model(IN_PLACE), balancer=balancer)


def test_the_models_own_bias_is_updated_in_fp32_also_from_a_16_bit_model_or_checkpoint():
    model = build_small_model(IN_PLACE).bfloat16()
    rounded = {name: value.clone() for name, value in model.state_dict().items()}
    router = model.get_submodule(name := swap_routers(model, bias_rate=1e-5)[0])
    model.load_state_dict(rounded, assign=True)
    train_step(model, make_batch())
    bias_change = router.e_score_correction_bias - rounded[f"{name}.e_score_correction_bias"]
    assert bias_change.abs().max().item() == pytest.approx(1e-5, rel=0.01)


def test_the_models_own_bias_is_not_rounded_by_accelerates_dtype_in_silence(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = build_swapped_model(IN_PLACE, takagi=None, bias_rate=0.1)
    save_file({name: value + 0.01 for name, value in model.state_dict().items()}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="Load the checkpoint without a dtype"):
        accelerate.load_checkpoint_in_model(model, str(tmp_path / "model.safetensors"), {"": "cpu"}, dtype="bfloat16")
        compute_logits(model)
