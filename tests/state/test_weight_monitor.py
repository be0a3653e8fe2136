"""Weights that keep changing without a commit raise, and correct training loops neither raise nor synchronize."""

import copy
import functools
import pickle
from unittest import mock

import pytest
import torch
from small_moe import EXPERTS, HIDDEN, batch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from moe_fused import BiasBalancer, MoE, QuantileBalancer, Router, Takagi, route, step, track

MESSAGE = r"buffers were not updated in \d+ training passes.*moe_fused\.track\(model, optimizer\)"
LONG_RUN = 40  # more passes or steps than either limit on the number of changes


class Model(nn.Module):
    """Returns the loss of a `Router`, an `MoE`, or a linear gate with `route`."""

    def __init__(self, layer_type="Router"):
        super().__init__()
        self.embed, self.layer_type = nn.Linear(HIDDEN, HIDDEN), layer_type
        if layer_type == "Router":
            self.layer = Router(HIDDEN, EXPERTS, 2, bias=BiasBalancer(EXPERTS), backend="reference")
        elif layer_type == "MoE":
            self.layer = MoE(HIDDEN, 8, EXPERTS, 2, bias=QuantileBalancer(EXPERTS), backend="reference")
        else:
            self.layer = nn.ModuleDict({"gate": nn.Linear(HIDDEN, EXPERTS), "takagi": Takagi(EXPERTS, 1.0)})

    def forward(self, inputs):
        hidden = self.embed(inputs)
        if self.layer_type == "MoE":
            return self.layer(hidden)[0].square().mean()
        if self.layer_type == "Router":
            routing = self.layer(hidden)
        else:
            routing = route(self.layer.gate(hidden), 2, takagi=self.layer.takagi, backend="reference")
        return routing.weights.square().mean() + routing.aux_loss


def train(model, optimizer, step_count, accumulation_steps=1):
    device = next(model.parameters()).device
    for seed in range(step_count):
        optimizer.zero_grad()
        for _ in range(accumulation_steps):
            model(batch(seed, device=device)).backward()
        optimizer.step()


def make_tracked_optimizer(model, weights=None, optimizer_type=torch.optim.SGD):
    optimizer = optimizer_type(model.parameters() if weights is None else weights, lr=0.1)
    track(model, optimizer)
    return optimizer


@pytest.mark.parametrize("accumulation_steps", [1, 3])
@pytest.mark.parametrize("layer_type", ["Router", "MoE", "route"])
def test_a_replaced_optimizer_that_its_scheduler_keeps_alive_raises(layer_type, accumulation_steps, device):
    model = Model(layer_type).to(device)
    scheduler = torch.optim.lr_scheduler.ConstantLR(make_tracked_optimizer(model))
    train(model, scheduler.optimizer, 2, accumulation_steps)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)  # which leaves `_version` unchanged
    with pytest.raises(RuntimeError, match=MESSAGE):
        train(model, optimizer, 8, accumulation_steps)
    before = copy.deepcopy(dict(model.named_buffers()))
    track(model, optimizer)
    train(model, optimizer, 8, accumulation_steps)
    assert any(not torch.equal(buffer, before[name]) for name, buffer in model.named_buffers())


@pytest.mark.parametrize("scenario", ["compiled", "frozen gate", "checkpointed", "only the module is tracked"])
def test_a_replaced_optimizer_raises_in_other_setups(scenario):
    model = Model()
    model.layer.requires_grad_(scenario != "frozen gate")
    if scenario == "compiled":
        model.compile(backend="aot_eager", fullgraph=True)
    elif scenario == "checkpointed":
        model.layer.forward = functools.partial(checkpoint, model.layer.forward, use_reentrant=False)
    replaced = torch.optim.SGD(model.parameters(), 0.1)
    track(model.layer.balancer if scenario == "only the module is tracked" else model, replaced)
    train(model, replaced, 3, accumulation_steps=2)
    with pytest.raises(RuntimeError, match=MESSAGE):
        train(model, torch.optim.SGD(model.parameters(), 0.1), 8)


@pytest.mark.parametrize("scenario", ["step is never called", "the tracked optimizer has other weights"])
def test_weights_that_no_tracked_optimizer_has_raise_later(scenario):
    model = Model()
    tracked_optimizer = None if scenario == "step is never called" else torch.optim.SGD(model.embed.parameters())
    track(model, tracked_optimizer)
    with pytest.raises(RuntimeError, match="changed 32 times"):
        train(model, torch.optim.SGD(model.layer.parameters(), 0.1), LONG_RUN)


class SAM(torch.optim.Optimizer):
    """Sharpness-aware minimization, with the two half steps of its usual interface."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1})
        self.base_optimizer = torch.optim.SGD(self.param_groups)

    @torch.no_grad()
    def first_step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["original"] = weight.clone()
            weight.add_(weight.grad, alpha=0.05)

    @torch.no_grad()
    def second_step(self):
        for weight in self.param_groups[0]["params"]:
            weight.copy_(self.state[weight]["original"])
        self.base_optimizer.step()

    def step(self, closure):
        raise NotImplementedError


def test_sams_half_steps_raise_unless_its_base_optimizer_is_tracked():
    def train_with_sam(model, get_tracked_optimizer):
        optimizer = SAM(model.parameters())
        track(model, get_tracked_optimizer(optimizer))
        for seed in range(5):
            for half_step in (optimizer.first_step, optimizer.second_step):
                optimizer.zero_grad()
                model(batch(seed)).backward()
                half_step()

    with pytest.raises(RuntimeError, match=MESSAGE):
        train_with_sam(Model(), lambda optimizer: optimizer)
    train_with_sam(model := Model("route"), lambda optimizer: optimizer.base_optimizer)
    assert model.layer.takagi.steps == 5


@pytest.mark.parametrize("is_gate_frozen", [False, True])
def test_growing_gradient_accumulation_does_not_raise(is_gate_frozen, device):
    model = Model("route").to(device)
    model.layer.requires_grad_(not is_gate_frozen)
    optimizer = make_tracked_optimizer(model)
    for accumulation_steps in (1, 2, 3, 4, 5, LONG_RUN):
        train(model, optimizer, 1, accumulation_steps)
    assert model.layer.takagi.steps == 6


@pytest.mark.parametrize("overflowing", ["both optimizers", "only the tracked optimizer"])
def test_steps_that_the_grad_scaler_skips_do_not_raise(overflowing):
    model, scaler = Model("route"), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    optimizers = torch.optim.SGD(model.layer.parameters(), 0.1), make_tracked_optimizer(model, model.embed.parameters())
    for seed in range(21):
        model.zero_grad()
        scaler.scale(model(batch(seed))).backward()
        if seed < 20:
            for weight in (model if overflowing == "both optimizers" else model.embed).parameters():
                weight.grad.fill_(torch.inf)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
    assert model.layer.takagi.steps == 1


def test_an_optimizer_that_steps_more_often_than_the_tracked_one_does_not_raise():
    model = Model("route")
    tracked_optimizer = make_tracked_optimizer(model, model.embed.parameters())
    for _ in range(8):
        train(model, torch.optim.SGD(model.layer.parameters(), 0.1), 5)
        tracked_optimizer.step()
    assert model.layer.takagi.steps == 8


def test_passes_inside_an_lbfgs_step_do_not_raise():
    def compute_loss():
        optimizer.zero_grad()
        (loss := model(batch(0))).backward()
        return loss

    model = Model("route")
    optimizer = make_tracked_optimizer(model, optimizer_type=torch.optim.LBFGS)
    optimizer.step(compute_loss)
    assert optimizer.state[model.embed.weight]["func_evals"] > 4
    assert model.layer.takagi.steps == 1


def test_an_ema_of_the_weights_does_not_raise():
    """The average is a tracked teacher, and is also swapped into the model between two micro-batches."""
    model = Model("route")
    teacher = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    track(nn.ModuleList([model, teacher]), optimizer := torch.optim.SGD(model.parameters(), 0.1))
    for seed in range(6):
        original = copy.deepcopy(list(model.parameters()))
        for weights in (original, list(teacher.parameters()), original):
            torch._foreach_copy_([weight.data for weight in model.parameters()], [weight.data for weight in weights])
            (model(batch(seed)) - teacher(batch(seed))).square().backward()
        optimizer.step()
        teacher.update_parameters(model)
    assert model.layer.takagi.steps == 6


def test_loading_checkpoints_between_passes_does_not_raise():
    model = Model()
    optimizer = make_tracked_optimizer(model)
    for seed in range(6):
        model.load_state_dict(Model().state_dict())
        model(batch(seed)).backward()
    optimizer.step()
    assert model.layer.balancer.bias.any()


def test_selective_checkpointing_does_not_see_the_comparison():
    model = Model()
    optimizer = make_tracked_optimizer(model)
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.nan_to_num.default])
    for seed in range(4):
        checkpoint(model, batch(seed), use_reentrant=False, context_fn=contexts).backward()
    optimizer.step()
    assert model.layer.balancer.bias.any()


def test_a_steady_run_compares_nothing_and_constant_weights_are_compared_logarithmically():
    model = Model()
    optimizer = make_tracked_optimizer(model)
    with mock.patch("torch.equal", wraps=torch.equal) as compare:
        train(model, optimizer, 1, accumulation_steps=32)
        assert compare.call_count == 5
        for accumulation_steps in (32, 1, 7):
            train(model, optimizer, 1, accumulation_steps)
        assert compare.call_count == 5


def test_the_gradient_hook_is_registered_once_and_is_not_pickled():
    model = Model()
    for _ in range(3):
        track(model)
        step(model)
    assert len(model.layer.weight._post_accumulate_grad_hooks) == 1
    assert not pickle.loads(pickle.dumps(model)).layer.weight._post_accumulate_grad_hooks


def test_data_parallel_replication_raises_only_in_training():
    balancer = BiasBalancer(EXPERTS)
    with pytest.raises(RuntimeError, match="Use DistributedDataParallel"):
        balancer._replicate_for_data_parallel()
    assert balancer.eval()._replicate_for_data_parallel().num_experts == EXPERTS
