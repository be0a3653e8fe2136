"""The one training loop, and the evaluation that follows it."""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_fused import Takagi, route, track

from . import measures
from .data import LENGTH, Split, Task
from .model import Switch
from .settings import Settings

PROBES = 15  # optimizer steps across which churn is measured
PROBE_SEQUENCES = 64
EVAL_SEQUENCES = 256


@dataclass
class History:
    """The router during training. All but `norms` leave out the first quarter, when the router is still converging."""

    norms: list[Tensor] = field(default_factory=list)
    counts: list[Tensor] = field(default_factory=list)
    kept: list[Tensor] = field(default_factory=list)
    changed: list[Tensor] = field(default_factory=list)


def run_experiment(task: Task, settings: Settings, device: str) -> dict[str, float]:
    model, history = train_model(task, settings, device)
    results = evaluate_model(model, getattr(task, settings.held_out), device)
    if model.gate is not None:
        results |= {
            "spikes": measures.compute_spike_percent(torch.stack(history.norms)),
            "dead": measures.compute_dead_percent(torch.stack(history.counts)),
            "dropped": measures.compute_percent(~torch.stack(history.kept)),
            "churn": measures.compute_percent(torch.stack(history.changed)),
        }
    return results


def train_model(task: Task, settings: Settings, device: str) -> tuple[Switch, History]:
    """The seed alone fixes the initial weights and the order of the batches, which is what pairs the arms."""
    torch.manual_seed(settings.seed)
    batches = torch.randint(len(task.train.inputs), (settings.steps, settings.batch))
    model, history = Switch(task, settings).to(device), History()
    body = [value for name, value in model.named_parameters() if not name.startswith("gate.")]
    groups = [{"params": body, "lr": settings.lr}]
    if model.gate is not None:
        groups.append({"params": list(model.gate.parameters()), "lr": settings.router_lr})
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.98), fused=True)
    track(model, optimizer)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _compute_lr_factor(step / settings.steps))

    probe = getattr(task, settings.held_out).inputs[:PROBE_SEQUENCES].to(device)
    settled = settings.steps // 4
    probed = range(settled, settings.steps, math.ceil((settings.steps - settled) / PROBES))
    for step, batch in enumerate(batches):
        inputs, targets = (part.index_select(0, batch).to(device) for part in task.train)
        logits, routing, kept = model(inputs)
        loss = F.cross_entropy(logits, targets.flatten().long())
        optimizer.zero_grad()
        (loss if routing is None else loss + routing.aux_loss).backward()
        before = _select_experts(model, probe) if routing is not None and step in probed else None
        optimizer.step()
        schedule.step()
        if before is not None:
            history.changed.append(_select_experts(model, probe) != before)
        if routing is not None:
            history.norms.append(model.gate.router.weight.grad.norm())
            if step >= settled:
                history.counts.append(routing.counts)
                history.kept.append(kept)
    return model.eval(), history


@torch.no_grad()
def evaluate_model(model: Switch, split: Split, device: str) -> dict[str, float]:
    outputs = [model(inputs.to(device)) for inputs in split.inputs.split(EVAL_SEQUENCES)]
    logits, targets = torch.cat([output.logits for output in outputs]), split.targets.flatten().long().to(device)
    loss = F.cross_entropy(logits, targets).item()
    results = {
        "loss": loss,
        "perplexity": math.exp(loss),
        "accuracy": measures.compute_percent(logits.argmax(-1) == targets),
    }
    if model.gate is None:
        return results

    # Every arm's probabilities are measured in the same way: with the default tree over the whole split.
    probs = torch.cat([output.routing.probs for output in outputs])
    experts, selected = probs.shape[-1], torch.cat([output.routing.indices for output in outputs])
    routing = route(probs.log(), 1, indices=selected, takagi=Takagi(experts, 1.0).to(device).eval())
    variance = measures.compute_load_variance(routing.counts)
    return results | {
        "load_variance": variance,
        "load_cv": math.sqrt(variance),
        "entropy": routing.stats.entropy.item(),
        "variation": routing.stats.variation.mean().item(),
        "profile": routing.stats.profile.mean().item(),
        "communication": measures.compute_communication(routing.indices.view(-1, LENGTH), experts),
    }


@torch.no_grad()
def _select_experts(model: Switch, probe: Tensor) -> Tensor:
    indices = model.eval().route_inputs(probe).indices
    model.train()
    return indices


def _compute_lr_factor(progress: float) -> float:
    """Rises over the first 5% of the run, and falls to 0 over the last 30%."""
    return min(0.1 + progress / 0.05, 1.0, (1 - progress) / 0.3)
