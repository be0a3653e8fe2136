"""The routers of transformers at their models' shapes, original and swapped."""

import importlib
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .case import Case, Goal, Setup, UnavailableError
from .implementations import EAGER_GOALS, Workload, make_builders, make_eager_builders, make_hidden_states, set_flags
from .shapes import BF16, DECODING, FP32, MILLION, MODEL_SHAPES, TOKENS, Shape

WEIGHT_STD = 0.02
SHAPES = MODEL_SHAPES | {
    "Granite": Shape(40, 8, hidden=1536),
    "Qwen3.5": Shape(256, 8),
    "DeepSeek V4": Shape(256, 6, hidden=4096),
}


class Model(NamedTuple):
    name: str
    router: str  # "package.Class" in transformers.models
    settings: dict[str, Any]

    @property
    def shape(self) -> Shape:
        return SHAPES[self.name]

    def make_config(self, hidden: int) -> dict[str, Any]:
        sizes = {"hidden_size": hidden, "num_experts": self.shape.experts, "num_experts_per_tok": self.shape.top_k}
        return sizes | self.settings


def _make_v3_settings(groups: int = 1, kept: int = 1) -> dict[str, Any]:
    return {"n_group": groups, "topk_group": kept, "norm_topk_prob": True, "routed_scaling_factor": 2.5}


V2 = {"n_group": 8, "topk_group": 3, "topk_method": "group_limited_greedy", "routed_scaling_factor": 16.0}
V4 = {"scoring_func": "sqrtsoftplus", "routed_scaling_factor": 1.5}
QWEN3 = Model("Qwen3", "qwen3_moe.Qwen3MoeTopKRouter", {"norm_topk_prob": True})
DEEPSEEK_V3 = Model("DeepSeek V3", "deepseek_v3.DeepseekV3TopkRouter", _make_v3_settings(8, 4))
MODELS = [
    Model("Mixtral", "mixtral.MixtralTopKRouter", {}),
    Model("Llama 4", "llama4.Llama4Router", {}),
    Model("Granite", "granitemoe.GraniteMoeTopKRouter", {}),
    Model("Qwen1.5", "qwen2_moe.Qwen2MoeTopKRouter", {"norm_topk_prob": False}),
    Model("OLMoE", "olmoe.OlmoeTopKRouter", {"norm_topk_prob": False}),
    Model("GPT-OSS", "gpt_oss.GptOssTopKRouter", {}),
    QWEN3,
    Model("DeepSeek V2", "deepseek_v2.DeepseekV2TopkRouter", V2),
    Model("Qwen3.5", "qwen3_5_moe.Qwen3_5MoeTopKRouter", {}),
    DEEPSEEK_V3,
    Model("DeepSeek V4", "deepseek_v4.DeepseekV4TopKRouter", V4),
    Model("GLM", "glm5_next.Glm5NextTextTopkRouter", _make_v3_settings()),
    Model("Kimi K2", DEEPSEEK_V3.router, _make_v3_settings()),
    Model("Qwen3-Next", "qwen3_next.Qwen3NextTopKRouter", {"norm_topk_prob": True}),
    Model("Kimi", DEEPSEEK_V3.router, _make_v3_settings()),
]


def import_model_class(entry: str) -> Any:
    package, name = entry.split(".")
    try:
        return getattr(importlib.import_module(f"transformers.models.{package}.modeling_{package}"), name)
    except ModuleNotFoundError as error:
        raise UnavailableError(str(error)) from error


def get_default_experts() -> str:
    """Return the `experts_implementation` that transformers gives a model by default. 5.17 has no "auto"."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    return "auto" if "auto" in ALL_EXPERTS_FUNCTIONS else "grouped_mm"


def build_module(entry: str, config: Any, setup: Setup, swapped: bool, training: bool = True) -> Any:
    """Build a module in `setup.dtype` with shared random weights. Tensors that it creates in fp32 stay in fp32."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(setup.dtype)
    try:
        with torch.device("meta"):
            module = import_model_class(entry)(config).train(training).requires_grad_(training)
    finally:
        torch.set_default_dtype(before)
    state = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        values = setup._replace(dtype=tensor.dtype).get_shared(
            name, *tensor.shape, std=WEIGHT_STD, grad=tensor.requires_grad
        )
        state[name] = values if isinstance(tensor, nn.Parameter) else values.detach()
    module.load_state_dict(state, assign=True)
    if swapped:
        from moe_fused.integrations.huggingface import swap_routers

        swap_routers(module, backend=setup.backend)
    return module


def _build_router(model: Model, hidden: int, setup: Setup, swapped: bool, training: bool = True) -> Any:
    config = SimpleNamespace(num_local_experts=model.shape.experts, **model.make_config(hidden))
    return build_module(model.router, config, setup, swapped, training)


def _get_weights(outputs: tuple[Tensor, ...]) -> tuple[Tensor]:
    return (outputs[-2],)  # the middle one of three, or the first of Llama 4's two


def _make_case(job: str, model: Model, tokens: int, dtype: torch.dtype, builders: Any, goals: Any, memory: int) -> Case:
    return Case(job, f"{model.name} {model.shape.plain_name}", tokens, dtype, builders, goals, memory=memory)


def make_router_case(model: Model, tokens: int, dtype: torch.dtype = BF16) -> Case:
    training = tokens not in DECODING

    def build(swapped: bool, setup: Setup) -> Workload:
        width = model.shape.get_hidden_size(setup)
        router = _build_router(model, width, setup, swapped, training)
        return Workload(
            lambda x: _get_weights(router(x)), [make_hidden_states(setup, width, training)], [*router.parameters()]
        )

    job = f"swapped router, {'training' if training else 'decoding'}"
    builders = make_builders(partial(build, True), partial(build, False))
    return _make_case(job, model, tokens, dtype, builders, EAGER_GOALS, 24 * tokens * model.shape.hidden)


class _IdentityWeight(nn.Parameter):
    """A weight with which `F.linear` returns its input, so that the original router runs without its gate."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (F.linear, Tensor.type):  # the weight is only ever cast on its way to `F.linear`
            return args[0]
        return nn.Parameter.__torch_function__(function, types, args, kwargs or {})


def make_after_gate_case(model: Model) -> Case:
    experts = model.shape.experts

    def build(swapped: bool, setup: Setup) -> Workload:
        router = _build_router(model, experts, setup, swapped)
        logits = setup.randn(setup.tokens, experts, dtype=router.weight.dtype, grad=True)
        if swapped:
            return Workload(lambda x: _get_weights(router.route_logits(x, setup.dtype)), [logits])
        router.weight = _IdentityWeight(router.weight.detach())
        return Workload(lambda x: _get_weights(router(x)), [logits])

    goals = (Goal("eager", "device", 8),)
    return _make_case(
        "swapped routing after the gate", model, TOKENS, BF16, make_eager_builders(build), goals, 50 * TOKENS * experts
    )


def _generate_other_cases() -> Iterator[Case]:
    for tokens in (TOKENS, *DECODING):
        yield from (make_router_case(model, tokens) for model in MODELS)
        yield from (make_router_case(model, tokens, FP32) for model in (QWEN3, DEEPSEEK_V3))
    yield make_router_case(QWEN3, MILLION)
    yield from map(make_after_gate_case, MODELS)


CASES = [
    *set_flags(make_router_case(QWEN3, TOKENS), make_router_case(QWEN3, 1), make_after_gate_case(QWEN3), short=True),
    *_generate_other_cases(),
]
