"""A whole MoE block of transformers: the original, against our router with `experts_implementation="moe_fused"`."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from .case import Call, Case, Goal, Setup
from .huggingface import DEEPSEEK_V3, QWEN3, Model, build_module, get_default_experts, import_model_class
from .implementations import (
    PYTORCH_GOALS,
    Workload,
    make_builders,
    make_call,
    make_hidden_states,
    make_pytorch_builders,
    set_flags,
)
from .peers import EXPERTS_PEERS, LIGER, ExpertsFunction
from .shapes import BF16, DECODING, TOKENS, TRAINING

CLASSES = {  # of the config and of the block
    QWEN3.name: ("qwen3_moe.Qwen3MoeConfig", "qwen3_moe.Qwen3MoeSparseMoeBlock"),
    DEEPSEEK_V3.name: ("deepseek_v3.DeepseekV3Config", "deepseek_v3.DeepseekV3MoE"),
}
MEMORY_GOAL = Goal("eager", "memory", 1)
TRAINING_GOALS = (Goal("eager", "wall", 1.3), Goal(LIGER, "wall", 1.2), Goal("compiled", "device", 1), MEMORY_GOAL)


def make_block_case(model: Model, tokens: int) -> Case:
    shape, training = model.shape, tokens not in DECODING
    config_class, block_class = CLASSES[model.name]

    def build(implementation: str | None, setup: Setup, peer: ExpertsFunction | None = None) -> Workload:
        import moe_fused.integrations.huggingface  # noqa: F401  (registers our experts)

        config = import_model_class(config_class)(
            moe_intermediate_size=shape.get_intermediate_size(setup),
            experts_implementation=implementation or get_default_experts(),
            **model.make_config(shape.get_hidden_size(setup)),
        )
        module = build_module(block_class, config, setup, implementation == "moe_fused", training)
        if peer is not None:
            matrices = module.experts.gate_up_proj, module.experts.down_proj
            module.experts.forward = lambda *routed: peer(*routed, *matrices)
        hidden = make_hidden_states(setup, shape.get_hidden_size(setup), training)
        return Workload(lambda x: (module(x[None]),), [hidden], [*module.parameters()])

    def build_peer_call(load: Callable[[Tensor], ExpertsFunction], setup: Setup) -> Call:
        return make_call(build(None, setup, load(setup.randn(0))))

    builders = make_builders(partial(build, "moe_fused"), partial(build, None))
    builders |= {name: partial(build_peer_call, load) for name, load in EXPERTS_PEERS.items()}
    if tokens == 1:  # what 5.17 generates with. It copies an expert's weights for each slot
        builders |= make_pytorch_builders(partial(build, "batched_mm"), "batched_mm")
    return Case(
        "MoE block" if training else "MoE block, decoding",
        f"{model.name} {shape.plain_name}",
        tokens,
        BF16,
        builders,
        TRAINING_GOALS if training else (*PYTORCH_GOALS, MEMORY_GOAL),
        memory=shape.estimate_experts_bytes(tokens, BF16),
        flops=shape.count_training_flops(tokens, shared_experts=int(model is DEEPSEEK_V3)) if training else 0,
    )


CASES = [
    *set_flags(make_block_case(QWEN3, TOKENS), short=True),
    *(make_block_case(model, tokens) for model in (QWEN3, DEEPSEEK_V3) for tokens in (*DECODING, *TRAINING)),
]
