"""`FisherRao` and `Takagi` as torchtitan `Module`s, the only stateful modules that it parallelizes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import spmd_types as spmd
import torch
from torch import Tensor
from torchtitan.models.base.module import Module
from torchtitan.models.base.sharding import ShardingConfig
from torchtitan.models.common.decoder_sharding import dense_param_placement

from moe_fused.fisher import FisherRao
from moe_fused.geometry.basis import neutral_basis
from moe_fused.state.buffers import Fp32Buffers
from moe_fused.takagi import Takagi


class _TitanModule(Module, Fp32Buffers):
    @dataclass(kw_only=True, slots=True)
    class Config(Module.Config):
        arguments: dict[str, Any]

    def __init__(self, config: Config) -> None:
        super().__init__(**config.arguments)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Skips `Module._apply`, which raises on a cast that would round a buffer. `Fp32Buffers` keeps them in fp32."""
        return super(Module, self)._apply(fn, recurse)

    def _init_self_buffers(self, *, buffer_device: torch.device | None = None) -> None:
        """Runs after `reset_parameters`. With CPU offload, buffers and parameters are on different devices."""
        for name, buffer in list(self.named_buffers()):
            setattr(self, name, buffer.to(buffer_device))


class TitanFisherRao(_TitanModule, FisherRao):
    @dataclass(kw_only=True, slots=True)
    class Config(_TitanModule.Config):
        pass


class TitanTakagi(_TitanModule, Takagi):
    @dataclass(kw_only=True, slots=True)
    class Config(_TitanModule.Config):
        pass


def build_fisher(num_experts: int, arguments: dict[str, Any]) -> FisherRao:
    """The key `rank` in `arguments` selects the neutral basis of that rank, for use on a command line."""
    arguments = dict(arguments)
    rank = arguments.pop("rank", None)
    if rank is not None and "basis" in arguments:
        raise ValueError(f"fisher takes a rank or a basis, got both. Remove rank={rank} or basis")
    placements = dict.fromkeys(("turn", "start_basis"), dense_param_placement(tp=spmd.R))  # like the gate
    sharding = ShardingConfig(state_shardings=placements) if arguments.get("learn") else None
    with torch.device("cpu"):  # torchtitan builds on the meta device, where a basis would have no values
        if rank is not None:
            arguments["basis"] = neutral_basis(num_experts, rank)
        return TitanFisherRao.Config(arguments=arguments, sharding_config=sharding).build()


def build_takagi(num_experts: int, arguments: dict[str, Any]) -> Takagi:
    return TitanTakagi.Config(arguments={"num_experts": num_experts, **arguments}).build()
