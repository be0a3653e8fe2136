"""The shapes of the cases: those of published models, and unaligned ones."""

from typing import NamedTuple

import torch

from moe_fused import FisherRao, Takagi, neutral_basis, track
from moe_fused.benchmark.baselines import TreeTables

from .case import Setup

TOKENS, MILLION = 16_384, 1_000_000
DECODING, TRAINING = (1, 256), (4096, TOKENS, 65_536)  # tokens
SMALL_BATCHES = (1, 2, 4, 16, 64, 256)
BALANCE_WEIGHT = 0.01
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


class Shape(NamedTuple):
    experts: int
    top_k: int
    rank: int = 32
    depth: int = 3
    hidden: int = 2048
    intermediate: int = 768

    @property
    def plain_name(self) -> str:
        return f"E={self.experts} k={self.top_k}"

    @property
    def full_name(self) -> str:
        return f"{self.plain_name} rank={self.rank} depth={self.depth}"

    @property
    def expert_size(self) -> int:
        """The number of weights of one gated expert."""
        return 3 * self.hidden * self.intermediate

    def count_training_flops(self, tokens: int, shared_experts: int = 0) -> int:
        """Each weight takes part in one multiply-add for each row in the forward pass, and two in the backward pass."""
        return 6 * tokens * (self.top_k + shared_experts) * self.expert_size

    def estimate_experts_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        """The weights, their gradients or the copies of `batched_mm`, and ten `[rows, hidden]` temporaries."""
        return dtype.itemsize * (2 * self.experts * self.expert_size + 10 * tokens * self.top_k * self.hidden)

    def get_hidden_size(self, setup: Setup) -> int:
        return 16 if setup.smoke else self.hidden

    def get_intermediate_size(self, setup: Setup) -> int:
        return 8 if setup.smoke else self.intermediate

    def make_fisher(self, setup: Setup) -> FisherRao:
        return FisherRao(neutral_basis(self.experts, self.rank)).to(setup.device)

    def make_takagi(self, setup: Setup) -> Takagi:
        module = Takagi(self.experts, 1.0, depth=self.depth, warmup_steps=0).to(setup.device)
        track(module)  # with no optimizer, as only its passes are timed
        return module

    def make_tree_tables(self, setup: Setup) -> TreeTables:
        return TreeTables.build(self.experts, self.depth, setup.device)


MODEL_SHAPES = {
    "Mixtral": Shape(8, 2, 4, 1, hidden=4096),
    "Llama 4": Shape(16, 1, 8, 2, hidden=5120),
    "Qwen1.5": Shape(60, 4, 16),
    "OLMoE": Shape(64, 8, 16, intermediate=1024),
    "GPT-OSS": Shape(128, 4, hidden=2880),
    "Qwen3": Shape(128, 8),
    "DeepSeek V2": Shape(160, 6, hidden=5120),
    "DeepSeek V3": Shape(256, 8, hidden=7168, intermediate=2048),
    "GLM": Shape(288, 8, hidden=4096),
    "Kimi K2": Shape(384, 8, hidden=7168),
    "Qwen3-Next": Shape(512, 10),
    "Kimi": Shape(896, 16, hidden=7168),  # at K2's width
}
MIXTRAL, QWEN3, V3, TERNARY = (
    MODEL_SHAPES["Mixtral"],
    MODEL_SHAPES["Qwen3"],
    MODEL_SHAPES["DeepSeek V3"],
    Shape(27, 2, 9),
)
STANDARD_SHAPES = [MIXTRAL, TERNARY, MODEL_SHAPES["OLMoE"], QWEN3, V3, MODEL_SHAPES["Qwen3-Next"]]
UNALIGNED_SHAPES = [
    Shape(5, 3, 3, 1),
    Shape(100, 7, 20),
    Shape(250, 8, 128),
    Shape(243, 2, 27, 5),
    Shape(1000, 3),
    Shape(4096, 32),
]
UNALIGNED_TOKENS = 12_345
