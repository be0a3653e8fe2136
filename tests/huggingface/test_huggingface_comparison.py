"""`swap_routers` rejects a router whose original forward pass is not the one that it replaces."""

import pytest
import torch
import torch.nn.functional as F
from huggingface_models import HIDDEN, build_small_model, make_batch
from more_models import build_any_model
from original_routers import build_original_router
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

from moe_fused.integrations.huggingface import swap_routers

ORIGINAL_FORWARD = Qwen3MoeTopKRouter.forward


def reverse_outputs(self, hidden_states):
    return ORIGINAL_FORWARD(self, hidden_states)[::-1]


def cap_logits(self, hidden_states):
    logits, weights, indices = ORIGINAL_FORWARD(self, hidden_states)
    return 30 * (logits / 30).tanh(), weights, indices


def change_experts(self, hidden_states):
    logits, weights, indices = ORIGINAL_FORWARD(self, hidden_states)
    return logits, weights, indices.where(indices != 0, 1)


def scale_weights(self, hidden_states):
    logits, weights, indices = ORIGINAL_FORWARD(self, hidden_states)
    return logits, 1.001 * weights, indices


def add_training_noise(self, hidden_states):
    return ORIGINAL_FORWARD(self, F.dropout(hidden_states, 0.1, self.training))


def take_extra_argument(self, hidden_states, padding=None):
    return ORIGINAL_FORWARD(self, hidden_states)


def return_fp32_weights(self, hidden_states):
    logits, weights, indices = ORIGINAL_FORWARD(self, hidden_states)
    return logits, weights.float(), indices


def read_missing_attribute(self, hidden_states):
    return ORIGINAL_FORWARD(self, hidden_states) * self.repeats


NEW_RELEASES = {
    reverse_outputs: r"returns \(torch.int64 \[32, 3\], ",
    cap_logits: "computes other logits",
    change_experts: r"selects other experts than the fused router for \d+ of 32 tokens",
    scale_weights: "computes other weights",
    add_training_noise: "computes other logits",
    take_extra_argument: r"takes the arguments \['padding'\]",
    return_fp32_weights: r"returns \(torch.bfloat16 \[32, 12\], torch.float32 \[32, 3\], ",
    read_missing_attribute: r"could not be compared with the fused router \(AttributeError",
}


@pytest.mark.parametrize("forward", NEW_RELEASES)
def test_a_changed_original_router_is_rejected_and_nothing_changes(forward, monkeypatch):
    model = build_small_model().bfloat16().eval()
    before = repr(model), torch.get_rng_state().tolist()
    monkeypatch.setattr(Qwen3MoeTopKRouter, "forward", forward)
    start = r"model.layers.0.mlp.gate cannot be swapped: in transformers \S+, Qwen3MoeTopKRouter "
    with pytest.raises(ValueError, match=start + NEW_RELEASES[forward]):
        swap_routers(model)
    assert (repr(model), torch.get_rng_state().tolist()) == before


def test_a_new_setting_is_rejected_only_in_the_router_that_has_it_on(monkeypatch):
    monkeypatch.setattr(
        Qwen3MoeTopKRouter, "forward", lambda self, x: ORIGINAL_FORWARD(self, x * getattr(self, "gain", 1))
    )
    assert len(swap_routers(build_small_model())) == 2
    model = build_small_model()
    model.model.layers[1].mlp.gate.gain = 2
    with pytest.raises(ValueError, match=r"model.layers.1.mlp.gate cannot be swapped"):
        swap_routers(model)


@pytest.mark.parametrize("where", ["meta", "zeros", "deepspeed"])
def test_the_comparison_needs_none_of_the_routers_values(where, monkeypatch):
    def build_router():
        router = build_original_router("Qwen3MoeTopKRouter", "meta" if where == "meta" else "cpu")
        if where == "zeros":
            torch.nn.init.zeros_(router.weight)
        if where == "deepspeed":  # as ZeRO-3 leaves a parameter
            router.weight.ds_shape, router.weight.data = router.weight.shape, torch.empty(0)
        return router

    with torch.device("meta" if where == "meta" else "cpu"):
        assert swap_routers(build_router()) == [""]
        monkeypatch.setattr(Qwen3MoeTopKRouter, "forward", cap_logits)
        with pytest.raises(ValueError, match="computes other logits"):
            swap_routers(build_router())


def test_the_comparison_is_seen_by_no_hook_and_no_random_generator():
    model, calls = build_any_model("gemma4_text"), []
    for module in model.modules():
        module.register_forward_hook(lambda *arguments: calls.append(arguments))
    model.model.layers[0].router.proj.compile(backend="eager")
    before = torch.get_rng_state(), {name: tensor.clone() for name, tensor in model.state_dict().items()}
    swap_routers(model.eval())
    torch.testing.assert_close((torch.get_rng_state(), model.state_dict()), before, rtol=0, atol=0)
    assert not calls
    assert not any(module.training for module in model.modules())


def test_the_comparison_holds_under_autocast_inference_mode_and_low_precision_matmuls():
    router, before = (
        build_original_router("DeepseekV3TopkRouter", hidden_size=16 * HIDDEN),
        torch.backends.mkldnn.fp32_precision,
    )
    torch.backends.mkldnn.fp32_precision = "bf16"
    try:
        with torch.autocast("cpu"), torch.inference_mode():
            assert swap_routers(router) == [""]
    finally:
        torch.backends.mkldnn.fp32_precision = before


def test_a_gate_that_is_a_submodule_keeps_its_adapter():
    peft = pytest.importorskip("peft")

    def build_lora_model():
        config = peft.LoraConfig(target_modules=["proj"], init_lora_weights=False)
        return peft.get_peft_model(build_any_model("gemma4_text"), config)

    original, swapped = build_lora_model(), build_lora_model()
    assert len(swap_routers(swapped)) == 2
    torch.testing.assert_close(swapped(**make_batch()).logits, original(**make_batch()).logits)
    assert not torch.allclose(swapped(**make_batch()).logits, build_any_model("gemma4_text")(**make_batch()).logits)
