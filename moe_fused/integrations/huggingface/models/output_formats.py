"""The formats in which the original routers return their selection."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from moe_fused.dispatch.api import dispatch_plan
from moe_fused.integrations.huggingface.models.types import RouterAttributes, RouterOutputs


class ComputedValues(NamedTuple):
    """What the fused forward pass has computed."""

    gate_input: Tensor | None
    logits: Tensor  # [T, E]
    weights: Tensor  # [T, k]
    indices: Tensor  # [T, k]


class UnpackedOutputs(NamedTuple):
    """A router's return values, by name."""

    weights: Tensor  # [T, k], in unspecified order
    indices: Tensor  # [T, k]
    logits: Tensor  # [T, E]
    extras: tuple[Tensor, ...] = ()  # other outputs, which do not depend on that order


class OutputFormat:
    """(logits, weights, indices), as most routers return them."""

    def pack_outputs(self, router: RouterAttributes, values: ComputedValues) -> RouterOutputs:
        return values.logits, values.weights, values.indices

    def unpack_outputs(self, router: RouterAttributes, outputs: RouterOutputs) -> UnpackedOutputs:
        logits, weights, indices, *extras = outputs
        return UnpackedOutputs(weights, indices, logits, tuple(extras))


class GraniteFormat(OutputFormat):
    """Some releases of transformers return the three tensors in reverse order."""

    def pack_outputs(self, router: RouterAttributes, values: ComputedValues) -> RouterOutputs:
        outputs = super().pack_outputs(router, values)
        return outputs[::-1] if router.indices_first else outputs

    def unpack_outputs(self, router: RouterAttributes, outputs: RouterOutputs) -> UnpackedOutputs:
        return super().unpack_outputs(router, outputs if outputs[0].is_floating_point() else outputs[::-1])


class DenseFormat(OutputFormat):
    """(weights [T, E], logits), with no indices."""

    def pack_outputs(self, router: RouterAttributes, values: ComputedValues) -> RouterOutputs:
        return torch.zeros_like(values.logits).scatter_(1, values.indices, values.weights), values.logits

    def unpack_outputs(self, router: RouterAttributes, outputs: RouterOutputs) -> UnpackedOutputs:
        weights, logits = outputs
        indices = logits.masked_fill(weights != 0, math.inf).topk(router.top_k).indices  # a weight can round to 0
        return UnpackedOutputs(weights.gather(1, indices), indices, logits, (weights,))


class ErgoFormat(OutputFormat):
    """The weights are rounded to the hidden states' dtype, and returned as fp32."""

    def pack_outputs(self, router: RouterAttributes, values: ComputedValues) -> RouterOutputs:
        return values.logits, values.weights.float(), values.indices


class GemmaFormat(OutputFormat):
    """Probabilities replace the logits, and each expert has a learned scale for its weight."""

    def pack_outputs(self, router: RouterAttributes, values: ComputedValues) -> RouterOutputs:
        weights = values.weights * router.per_expert_scale[values.indices]
        return values.logits.softmax(-1, dtype=torch.float32), weights, values.indices

    def unpack_outputs(self, router: RouterAttributes, outputs: RouterOutputs) -> UnpackedOutputs:
        probs, weights, indices = outputs
        return UnpackedOutputs(weights, indices, probs.log())  # the logits, minus a per-token constant


class ZayaFormat(OutputFormat):
    """The last logit means "no expert", which is returned as expert 0 with weight 0. The gate input comes fourth."""

    def pack_outputs(self, router: RouterAttributes, values: ComputedValues) -> RouterOutputs:
        skipped = values.indices == router.num_experts
        weights, indices = values.weights.masked_fill(skipped, 0), values.indices.masked_fill(skipped, 0)
        return values.logits, weights, indices, values.gate_input

    def unpack_outputs(self, router: RouterAttributes, outputs: RouterOutputs) -> UnpackedOutputs:
        unpacked = super().unpack_outputs(router, outputs)
        skipped = (unpacked.indices == 0) & (unpacked.weights == 0)
        return unpacked._replace(indices=unpacked.indices.masked_fill(skipped, router.num_experts))


class SortedFormat(OutputFormat):
    """JetMoE's: (slots sorted by expert, their tokens, their weights, list of per-expert counts, logits)."""

    def pack_outputs(self, router: RouterAttributes, values: ComputedValues) -> RouterOutputs:
        plan = dispatch_plan(values.indices, router.num_experts, backend=router.backend)
        counts = plan.offsets.diff(prepend=plan.offsets.new_zeros(1)).tolist()
        return plan.order, plan.order // router.top_k, values.weights.flatten()[plan.order], counts, values.logits

    def unpack_outputs(self, router: RouterAttributes, outputs: RouterOutputs) -> UnpackedOutputs:
        slots, tokens, weights, counts, logits = outputs
        experts = torch.repeat_interleave(slots.new_tensor(counts))
        token_order = tokens.argsort().view(-1, router.top_k)
        return UnpackedOutputs(weights[token_order], experts[token_order], logits)
