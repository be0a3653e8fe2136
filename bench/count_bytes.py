"""Counts, without a GPU, the bytes and launches of five models' experts, and checks the kernels' bytes in emulation."""

import contextlib
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
import triton
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, PreTrainedConfig
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Experts
from transformers.models.gemma4.modeling_gemma4 import Gemma4TextExperts
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts, Qwen3MoeSparseMoeBlock

from moe_fused import Activation, checks, combine_tokens, dispatch_plan, dispatch_tokens, weighted_activation
from moe_fused.experts import forward as experts_module
from moe_fused.integrations.huggingface import swap_routers
from moe_fused.runtime.launcher import Launcher

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
import emulator
from emulator import memory, values


class Model(NamedTuple):
    experts: type
    model_type: str
    num_experts: int
    top_k: int
    hidden: int
    inner: int


MODELS = {
    "Qwen3-30B": Model(Qwen3MoeExperts, "qwen3_moe", 128, 8, 2048, 768),
    "GPT-OSS": Model(GptOssExperts, "gpt_oss", 128, 4, 2880, 2880),
    "DeepSeek V4": Model(DeepseekV4Experts, "deepseek_v4", 256, 6, 4096, 2048),
    "Gemma 4": Model(Gemma4TextExperts, "gemma4_text", 128, 8, 2816, 704),
    "Nemotron": Model(NemotronHExperts, "nemotron_h", 128, 6, 2688, 1856),
}
EMULATED = {
    "Qwen3-30B": Activation(),
    "GPT-OSS": Activation(alpha=1.702, limit=7.0, up_offset=1.0, interleaved=True),
    "Nemotron": Activation("relu2"),
}
TOKENS = 16384
GEMMS = ("grouped_mm", "triton")
SHAPE_ONLY = ("empty_like", "zeros_like", "new_empty", "new_zeros")  # these do not read their argument
WRITES_FIRST = ("index_copy_", "scatter_", "copy_", "zero_")  # these write their first argument without reading it


class Access(NamedTuple):
    storage: int  # its address
    size: int  # the bytes of one lane
    is_store: bool


@contextlib.contextmanager
def record_accesses() -> Iterator[Counter[Access]]:
    """Count the bytes of global memory that emulated PTX moves.

    Lanes of one instruction that share an address count once. No cache is assumed.
    """
    traffic, locate = Counter(), memory.locate

    def count(warp: Any, words: list[str], operand: str, elements: int) -> Any:
        data, first = locate(warp, words, operand, elements)
        if "shared" not in words:
            size = values.size_of(words[-1]) * elements
            traffic[Access(data.ctypes.data, size, words[0] == "st")] += size * len(set(first.tolist()))
        return data, first

    with mock.patch.object(memory, "locate", count):
        yield traffic


def sum_vectorized_bytes(traffic: Counter[Access]) -> int:
    return sum(moved for access, moved in traffic.items() if access.size == 16)


def count_gemm_bytes() -> list[tuple[str, float, float]]:
    """For each GEMM on three tokens: its traffic on the experts' matrices, and its stores, over their sizes."""
    launch, counts = Launcher.__call__, []

    def launch_and_count(launcher: Launcher, grid: tuple, tensors: tuple, *args: object, **options: int) -> None:
        with record_accesses() as traffic:
            launch(launcher, grid, tensors, *args, **options)
        for matrices in (tensor for tensor in flatten_tensors(tensors) if tensor.dim() == 3):
            on_matrices = sum(moved for access, moved in traffic.items() if access.storage == matrices.data_ptr())
            stores = {access: moved for access, moved in traffic.items() if access.is_store}
            sizes = {tensor.data_ptr(): tensor.nbytes for tensor in flatten_tensors(tensors)}
            output_bytes = sum(sizes[storage] for storage in {access.storage for access in stores})
            counts.append(
                (launcher.kernel.__name__, on_matrices / matrices.nbytes, sum(stores.values()) / output_bytes)
            )

    shapes = (3, 128), (3, 2), (2, 256, 128), (2, 128, 128)
    hidden, weights, up, down = leaves = [torch.randn(shape).bfloat16().requires_grad_() for shape in shapes]
    plan = dispatch_plan(torch.tensor([[0, 1], [1, 0], [0, 1]]), 2, backend="reference")
    experts = experts_module.Experts(up.mT, down.mT, Activation())
    with mock.patch.object(Launcher, "__call__", launch_and_count):
        output = experts_module.apply_experts(experts, hidden, plan, weights, hidden.dtype, "triton")
        torch.autograd.grad(output, leaves, torch.randn_like(output))
    return counts


def count_kernel_bytes(model: Model, activation: Activation, tokens: int = 4) -> Iterator[tuple[str, float, float]]:
    """For each launch: all its bytes, and those moved 16 at a time, over the bytes of its matrices."""
    top_k, width, activated = model.top_k, model.hidden, model.inner * (1 + activation.gated)
    plan = dispatch_plan(torch.rand(tokens, 16).argsort()[:, :top_k], 16, backend="reference")
    weights, rows = torch.rand(tokens, top_k, requires_grad=True), tokens * top_k
    for name, function, shape, options in [
        ("`dispatch_tokens`", dispatch_tokens, (tokens, width), {}),
        (
            "`weighted_activation`",
            weighted_activation,
            (rows, activated),
            {"weights": weights, "activation": activation},
        ),
        ("`combine_tokens`", combine_tokens, (rows, width), {}),
        ("`combine_tokens` with weights", combine_tokens, (rows, width), {"weights": weights}),
    ]:
        matrix = torch.randn(shape, dtype=torch.bfloat16, requires_grad=True)
        with record_accesses() as forward:
            out = function(matrix, plan, backend="triton", **options)
        with record_accesses() as backward:
            out.backward(torch.randn_like(out))
        min_bytes = matrix.nbytes + out.nbytes
        yield f"{name}, forward", forward.total() / min_bytes, sum_vectorized_bytes(forward) / min_bytes
        min_bytes += matrix.nbytes * bool(options)  # these two read their input again
        yield f"{name}, backward", backward.total() / min_bytes, sum_vectorized_bytes(backward) / min_bytes


def flatten_tensors(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in flatten_tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def get_storage_bytes(tensor: Tensor) -> int:
    """A broadcast element counts once."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


class LaunchRecorder(TorchDispatchMode):
    """Lists each PyTorch operator and Triton launch, with the bytes of its tensors. Views and allocations are free."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[tuple[str, int]] = []

    def add_launch(self, name: str, tensors: Sequence[object]) -> None:
        self.launches.append((name, sum(map(get_storage_bytes, flatten_tensors(tensors)))))

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        is_meta = any(tensor.is_meta for tensor in flatten_tensors(result))  # validation runs on the CPU
        if is_meta and not (operator.is_view or name == "_unsafe_view" or "empty" in name):
            self.add_launch(name, [args[1:] if name in SHAPE_ONLY + WRITES_FIRST else args, result])
        return result


class Counts(NamedTuple):
    launches: list[tuple[str, int]]  # the name and the bytes of each
    saved_bytes: int  # for the backward pass, without the parameters

    @property
    def moved_bytes(self) -> int:
        return sum(moved for _, moved in self.launches)


def count_passes(module: nn.Module, inputs: list[Tensor], gemm: str) -> Counts:
    """Run both passes on the meta device, where a host synchronization raises. Our experts use the GEMM `gemm`."""
    recorder, saved, select_backend = LaunchRecorder(), set(), checks.select_backend
    leaves = [tensor for tensor in (*inputs, *module.parameters()) if tensor.requires_grad]

    def record_saved(tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            saved.add(tensor.untyped_storage())
        return tensor

    def record_launch(launcher: Launcher, grid: tuple, tensors: tuple, *args: object, **options: int) -> None:
        recorder.add_launch(launcher.kernel.__name__, tensors)

    with (
        mock.patch.object(Launcher, "__call__", record_launch),
        mock.patch.object(checks, "select_backend", lambda name, x: "triton" if x.is_meta else select_backend(name, x)),
        mock.patch.object(experts_module, "select_gemm", lambda up, *_: gemm if up.is_meta else "reference"),
        torch.autograd.graph.saved_tensors_hooks(record_saved, lambda tensor: tensor),
        recorder,
    ):
        output = module(*inputs)
        torch.autograd.grad(output, leaves, torch.empty_like(output))
    saved -= {parameter.untyped_storage() for parameter in module.parameters()}
    return Counts(recorder.launches, sum(storage.nbytes() for storage in saved))


def make_config(model: Model, implementation: str) -> PreTrainedConfig:
    config = AutoConfig.for_model(model.model_type, experts_implementation=implementation)
    config.hidden_size, config.intermediate_size, config.moe_intermediate_size = model.hidden, model.inner, model.inner
    config.num_experts = config.num_local_experts = config.n_routed_experts = model.num_experts
    config.num_experts_per_tok = model.top_k
    return config


def count_experts(model: Model, implementation: str, gemm: str = "grouped_mm") -> Counts:
    with torch.device("meta"):
        experts = model.experts(make_config(model, implementation)).bfloat16()
        hidden = torch.empty(TOKENS, model.hidden, dtype=torch.bfloat16, requires_grad=True)
        indices = torch.empty(TOKENS, model.top_k, dtype=torch.int64)
        weights = hidden.new_empty(indices.shape).requires_grad_()  # fp32 ones would cost transformers more
    return count_passes(experts, [hidden, indices, weights], gemm)


def count_block(gemm: str, frozen_experts: bool = False) -> Counts:
    """Count Qwen3-30B's whole block, with its router swapped."""
    model = MODELS["Qwen3-30B"]
    config = make_config(model, "moe_fused")
    config.norm_topk_prob = True
    with torch.device("meta"):
        block = Qwen3MoeSparseMoeBlock(config).bfloat16()
        hidden = torch.empty(1, TOKENS, model.hidden, dtype=torch.bfloat16, requires_grad=True)
    swap_routers(block)
    block.experts.requires_grad_(not frozen_experts)
    return count_passes(block, [hidden], gemm)


def print_experts_counts() -> None:
    paths = " | ".join(GEMMS)
    print(f"| experts (E, k, hidden, inner) | moved, GB: transformers | {paths} | saved, GB: transformers | {paths} |")
    print("|---" * 7 + "|")
    for name, model in MODELS.items():
        counts = [count_experts(model, "grouped_mm"), *(count_experts(model, "moe_fused", gemm) for gemm in GEMMS)]
        sizes = [*(each.moved_bytes for each in counts), *(each.saved_bytes for each in counts)]
        print(f"| {name} {model[2:]} | {' | '.join(f'{size / 1e9:.2f}' for size in sizes)} |")


def print_block_counts() -> None:
    print("| Qwen3-30B's block | launches | `matrix_gradient_kernel` | moved, GB | saved, GB | second gather |")
    print("|---" * 6 + "|")
    blocks = {gemm: count_block(gemm) for gemm in GEMMS} | {"triton, frozen experts": count_block("triton", True)}
    for label, counts in blocks.items():
        names = [name for name, _ in counts.launches]
        gathers = [moved for name, moved in counts.launches if name == "scatter_tokens"]  # `dispatch_tokens`' kernel
        added_share = gathers[-1] / (counts.moved_bytes - gathers[-1]) if gathers else 0
        print(
            f"| {label} | {len(names)} | {names.count('matrix_gradient_kernel')} | {counts.moved_bytes / 1e9:.2f} | "
            f"{counts.saved_bytes / 1e9:.3f} | {added_share:.1%} |"
        )


def print_gemm_counts() -> None:
    print("| GEMM launch | matrices | stores |\n|---|---|---|")
    for name, on_matrices, stores in count_gemm_bytes():
        print(f"| `{name}` | {on_matrices:.3f} | {stores:.3f} |")


def print_kernel_counts() -> None:
    columns = [list(count_kernel_bytes(MODELS[name], activation)) for name, activation in EMULATED.items()]
    print(f"| launch | {' | '.join(EMULATED)} |\n{'|---' * (1 + len(EMULATED))}|")
    for cells in zip(*columns, strict=True):
        print(f"| {cells[0][0]} | {' | '.join(f'{moved:.3f} ({wide:.3f})' for _, moved, wide in cells)} |")


if __name__ == "__main__":
    print(f"torch {torch.__version__}, Triton {triton.__version__}, transformers {transformers.__version__}\n")
    emulator.install("sm_90")
    for print_table in (print_experts_counts, print_block_counts, print_kernel_counts, print_gemm_counts):
        print_table()
        print()
