"""How the routers of transformers differ from one another."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import transformers
from torch import Tensor

from moe_fused.integrations.huggingface.models import gates, output_formats
from moe_fused.integrations.huggingface.models.types import RouterAttributes, RouteSettings
from moe_fused.types import Groups


class Family(NamedTuple):
    """Router classes that share a forward pass: `prepare_input`, `apply_gate`, `route`, and then `output_format`."""

    # "model_name.Class", for the class in transformers.models.<model_name>.modeling_<model_name>
    classes: str
    # `route`'s settings, read from the router at each call, as the original forward pass reads them
    read_settings: Callable[[RouterAttributes], RouteSettings]
    apply_gate: Callable[[RouterAttributes, Tensor], Tensor] = gates.apply_linear
    prepare_input: Callable[[RouterAttributes, Tensor, Tensor | None], Tensor] = gates.keep_input
    output_format: output_formats.OutputFormat = output_formats.OutputFormat()
    # the logits are returned as fp32, whatever dtype they were computed in
    fp32_logits: bool = False
    weights_like: Literal["logits", "input", "fp32"] = "logits"
    # attribute paths of the gate's matrix, the number of logits, and the expert bias if the router has one
    weight_name: str = "weight"
    num_experts_name: str = "num_experts"
    bias_name: str = "e_score_correction_bias"
    # the model creates its bias in the default dtype, so transformers' loader rounds it in a 16-bit model
    rounds_bias: bool = False
    # transformers' loader overwrites the bias's last element with this value
    last_bias_value: float | None = None
    # the model never looks up its config's activation name, so a load guard in a sub-config has no effect
    ignores_activation_name: bool = False
    # the hidden states are passed as [batch, tokens, width], and not as [T, width]
    takes_sequences: bool = False
    # the name of the forward pass's second parameter, and whether it is the bias, which the block then owns
    argument_name: str | None = None
    argument_is_bias: bool = False


def _read_normalized_softmax(router: RouterAttributes) -> RouteSettings:
    # A softmax over the top k logits is equivalent.
    return {"normalize": True}


def _read_qwen(router: RouterAttributes) -> RouteSettings:
    return {"normalize": bool(router.norm_topk_prob)}


def _read_groups(router: RouterAttributes, top: int) -> Groups | None:
    is_limited = router.num_group is not None and router.topk_group < router.num_group
    return Groups(router.num_group, router.topk_group, top) if is_limited else None


def _read_deepseek_v2(router: RouterAttributes) -> RouteSettings:
    groups = _read_groups(router, top=1) if router.topk_method == "group_limited_greedy" else None
    return {"normalize": False, "scale": router.routed_scaling_factor, "groups": groups}


def _make_sigmoid_settings(normalize: bool = True, scale: float = 1.0, bias: Tensor | None = None) -> RouteSettings:
    return {"score": "sigmoid", "normalize": bool(normalize), "scale": scale, "bias": bias}


def _read_biased_sigmoid(router: RouterAttributes) -> RouteSettings:
    return _make_sigmoid_settings(bias=router.e_score_correction_bias)


def _read_scaled_biased_sigmoid(router: RouterAttributes) -> RouteSettings:
    return _read_biased_sigmoid(router) | {"scale": router.routed_scaling_factor}


def _read_beam(router: RouterAttributes) -> RouteSettings:
    return _make_sigmoid_settings(router.norm_topk_prob, bias=router.e_score_correction_bias) | {
        "groups": _read_groups(router, top=2)
    }


def _read_deepseek_v3(router: RouterAttributes) -> RouteSettings:
    return _read_beam(router) | {"scale": router.routed_scaling_factor}


def _read_deepseek_v4(router: RouterAttributes) -> RouteSettings:
    activation = type(router.score_fn).__name__
    return {
        "score": _ACTIVATIONS.get(activation, activation),
        "normalize": True,
        "scale": router.routed_scaling_factor,
        "bias": router.e_score_correction_bias,
    }


def _read_mistral_large(router: RouterAttributes) -> RouteSettings:
    return {"normalize": True, "scale": router.routed_scaling_factor, "groups": _read_groups(router, top=2)}


def _read_ernie(router: RouterAttributes) -> RouteSettings:
    if router.norm_min > _NEGLIGIBLE_SUM:
        raise ValueError(f"moe_norm_min must be at most {_NEGLIGIBLE_SUM}, as it is not applied, got {router.norm_min}")
    return {"normalize": True, "bias": router.moe_statics(0.0)}  # adds the bias; only a call loads an offloaded one


def _read_longcat(router: RouterAttributes) -> RouteSettings:
    return {"normalize": False, "scale": router.routed_scaling_factor, "bias": router.e_score_correction_bias}


def _read_cohere(router: RouterAttributes) -> RouteSettings:
    if router.expert_selection_fn == "sigmoid":
        return _make_sigmoid_settings(router.norm_topk_prob)
    return {"score": router.expert_selection_fn, "normalize": True}


_NEGLIGIBLE_SUM = 1e-6
_ACTIVATIONS = {"SqrtSoftplusActivation": "sqrtsoftplus", "Sigmoid": "sigmoid"}

FAMILIES = {
    "Mixtral": Family(
        "mixtral.MixtralTopKRouter minimax.MiniMaxTopKRouter",
        _read_normalized_softmax,
        weights_like="fp32",
    ),
    "Qwen3": Family(
        """flex_olmo.FlexOlmoTopKRouter mellum.MellumTopKRouter olmoe.OlmoeTopKRouter qwen2_moe.Qwen2MoeTopKRouter
        qwen3_moe.Qwen3MoeTopKRouter qwen3_next.Qwen3NextTopKRouter qwen3_omni_moe.Qwen3OmniMoeTalkerTextTopKRouter
        qwen3_omni_moe.Qwen3OmniMoeThinkerTextTopKRouter qwen4_exp.Qwen4ExpTextTopKRouter
        qwen4_moe.Qwen4MoeTextTopKRouter""",
        _read_qwen,
    ),
    "Qwen3.5": Family(
        """aria.AriaTextTopKRouter qwen3_5_moe.Qwen3_5MoeTopKRouter qwen3_omni_moe.Qwen3OmniMoeTextTopKRouter
        qwen3_vl_moe.Qwen3VLMoeTextTopKRouter""",
        _read_normalized_softmax,
    ),
    "DeepSeek V2": Family(
        """deepseek_ocr2.DeepseekOcr2TextTopkRouter deepseek_v2.DeepseekV2TopkRouter
        unlimited_ocr.UnlimitedOcrTextTopkRouter""",
        _read_deepseek_v2,
        gates.apply_fp32,
    ),
    "DeepSeek V3": Family(
        """axk1.AXK1TopkRouter axk2.AXK2TopkRouter bailing_hybrid.BailingHybridTopkRouter
        deepseek_v3.DeepseekV3TopkRouter deepseek_v32.DeepseekV32TopkRouter
        dots1.Dots1TopkRouter dots3_note.Dots3NoteTextTopkRouter
        exaone_moe.ExaoneMoeTopkRouter glm4_moe.Glm4MoeTopkRouter glm4_moe_lite.Glm4MoeLiteTopkRouter
        glm4v_moe.Glm4vMoeTextTopkRouter glm5_next.Glm5NextTextTopkRouter glm_moe_dsa.GlmMoeDsaTopkRouter
        hy_v4.HYV4TopkRouter hy_v4_vl.HYV4VLTopkRouter kimi_linear.KimiLinearTopkRouter
        mimo_v2_flash.MiMoV2FlashTopkRouter minicpm5_moe.MiniCPM5MoeTopkRouter nemotron_h.NemotronHTopkRouter
        solar_open.SolarOpenTopkRouter""",
        _read_deepseek_v3,
        gates.apply_fp32,
    ),
    "DeepSeek V4": Family("deepseek_v4.DeepseekV4TopKRouter", _read_deepseek_v4),
    "GPT-OSS": Family("gpt_oss.GptOssTopKRouter", _read_normalized_softmax, gates.apply_linear_with_bias),
    "Granite": Family(
        """granitemoe.GraniteMoeTopKRouter granitemoe_swa.GraniteMoeSWATopKRouter
        granitemoehybrid.GraniteMoeHybridTopKRouter granitemoeshared.GraniteMoeSharedTopKRouter""",
        _read_normalized_softmax,
        output_format=output_formats.GraniteFormat(),
        fp32_logits=True,
        weights_like="input",
    ),
    "Llama 4": Family(
        "llama4.Llama4Router",
        lambda router: _make_sigmoid_settings(normalize=False),
        output_format=output_formats.DenseFormat(),
    ),
    "AFMoE": Family(
        "afmoe.AfmoeTokenChoiceRouter",
        lambda router: _make_sigmoid_settings(scale=router.route_scale),
        lambda router, hidden: router.gate(hidden),
        fp32_logits=True,
        weights_like="fp32",
        weight_name="gate.weight",
        takes_sequences=True,
        argument_name="expert_bias",
        argument_is_bias=True,
    ),
    "Beam": Family("beam.BeamTopKRouter", _read_beam, gates.apply_fp32),
    "Cohere 2": Family("cohere2_moe.Cohere2MoeTopKRouter", _read_cohere, weights_like="input"),
    "Ergo": Family(
        "ergo.ErgoTopkRouter",
        _read_scaled_biased_sigmoid,
        lambda router, hidden: router.linear(hidden),
        output_format=output_formats.ErgoFormat(),
        weights_like="input",
        weight_name="linear.weight",
        num_experts_name="linear.out_features",
    ),
    "ERNIE 4.5": Family(
        "ernie4_5_moe.Ernie4_5_MoeTopKRouter ernie4_5_vl_moe.Ernie4_5_VLMoeMoeTopKRouter",
        _read_ernie,
        gates.apply_fp32,
        weights_like="input",
        bias_name="moe_statics.e_score_correction_bias",
    ),
    "Flint": Family(
        "flint.FlintTopKRouter", lambda router: _make_sigmoid_settings(router.norm_topk_prob), gates.apply_fp32
    ),
    "Gemma 4": Family(
        "diffusion_gemma.DiffusionGemmaTextRouter gemma4.Gemma4TextRouter",
        lambda router: {"top_k": router.config.top_k_experts, "normalize": True},
        lambda router, hidden: router.proj(hidden),
        prepare_input=gates.prepare_gemma_input,
        output_format=output_formats.GemmaFormat(),
        weights_like="fp32",
        weight_name="proj.weight",
        num_experts_name="config.num_experts",
    ),
    "Hunyuan 1": Family(
        "hunyuan_v1_moe.HunYuanMoEV1Gate", _read_normalized_softmax, gates.apply_hunyuan, weight_name="wg.weight"
    ),
    "Hunyuan 3": Family(
        "hy_v3.HYV3TopKRouter",
        lambda router: _make_sigmoid_settings(scale=router.router_scaling_factor),
        gates.apply_fp32,
        argument_name="e_score_correction_bias",
        argument_is_bias=True,
    ),
    "Inkling 2": Family(
        "inkling2.Inkling2TopKRouter inkling2_loop.Inkling2LoopTopKRouter",
        _read_deepseek_v4,
        gates.apply_fp32,
        ignores_activation_name=True,
    ),
    "Jamba": Family("jamba.JambaTopKRouter", lambda router: {"normalize": False}, weights_like="input"),
    "JetMoE": Family(
        "jetmoe.JetMoeTopKGating",
        _read_normalized_softmax,
        lambda router, hidden: router.layer(hidden),
        output_format=output_formats.SortedFormat(),
        fp32_logits=True,
        weights_like="input",
        weight_name="layer.weight",
    ),
    "Laguna": Family(
        "laguna.LagunaTopKRouter",
        _read_biased_sigmoid,
        gates.apply_laguna,
        fp32_logits=True,
        weights_like="input",
        rounds_bias=True,
    ),
    "Lara": Family("lara_mini.LaraMiniTopKRouter", _read_qwen, gates.apply_fp32, weights_like="input"),
    "LFM2": Family(
        "lfm2_moe.Lfm2MoeTopKRouter",
        lambda router: _make_sigmoid_settings(router.norm_topk_prob, router.routed_scaling_factor),
        argument_name="expert_bias",
        argument_is_bias=True,
    ),
    "LongCat": Family(
        "longcat_flash.LongcatFlashTopkRouter",
        _read_longcat,
        gates.apply_longcat,
        weight_name="classifier.weight",
        num_experts_name="n_routed_experts",
        rounds_bias=True,
    ),
    "MiniMax M2": Family(
        "minimax_m2.MiniMaxM2TopKRouter",
        lambda router: _make_sigmoid_settings(),
        gates.apply_in_weight_dtype,
        weights_like="fp32",
        argument_name="e_score_correction_bias",
        argument_is_bias=True,
        rounds_bias=True,
    ),
    "MiniMax M3": Family(
        "minimax_m3_vl.MiniMaxM3VLTopKRouter step3p7.Step3p7TopKRouter",
        _read_biased_sigmoid,
        gates.apply_in_weight_dtype,
        weights_like="fp32",
        rounds_bias=True,
        ignores_activation_name=True,
    ),
    "Mistral 4": Family("mistral4.Mistral4TopkRouter", lambda router: _read_mistral_large(router) | _read_qwen(router)),
    "Mistral Large 4": Family("mistral_large4.MistralLarge4TextTopkRouter", _read_mistral_large, gates.apply_fp32),
    "Muse Spark": Family("muse_spark.MuseSparkTopkRouter", _read_scaled_biased_sigmoid, gates.apply_muse_spark),
    "OpenAI Privacy Filter": Family(
        "openai_privacy_filter.OpenAIPrivacyFilterTopKRouter",
        lambda router: {"normalize": True, "scale": 1 / router.top_k},
        gates.apply_fp32_with_bias,
    ),
    "Zaya": Family(
        "zaya.ZayaRouter",
        lambda router: {"normalize": False, "bias": router.balancing_biases},
        lambda router, hidden: router.router_mlp(hidden),
        prepare_input=gates.prepare_zaya_input,
        output_format=output_formats.ZayaFormat(),
        weight_name="router_mlp.out_proj.weight",
        num_experts_name="num_router_classes",
        bias_name="balancing_biases",
        last_bias_value=-1.0,
        takes_sequences=True,
        argument_name="router_states",
    ),
}


def _parse_class_name(entry: str) -> tuple[str, str]:
    model_name, name = entry.split(".")
    return f"transformers.models.{model_name}.modeling_{model_name}", name


# (module, class name) -> family. Names need no import, and a class that an older release lacks costs nothing.
ROUTERS = {_parse_class_name(entry): family for family in FAMILIES.values() for entry in family.classes.split()}
if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27):  # 5.27 loads these two biases in fp32
    for _key in map(_parse_class_name, ("afmoe.AfmoeTokenChoiceRouter", "kimi_linear.KimiLinearTopkRouter")):
        ROUTERS[_key] = ROUTERS[_key]._replace(rounds_bias=True)


def find_family(cls: type) -> Family | None:
    """Match the exact class: a subclass, or remote code under the same name, may compute something else."""
    return ROUTERS.get((cls.__module__, cls.__name__))
