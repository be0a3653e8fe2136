"""A tracked module's state is updated, and training that would never update it raises."""

import copy
import gc
import pickle
import weakref
from types import SimpleNamespace

import pytest
import torch
from integration_helpers import run_snippets
from small_moe import (
    EXPERTS,
    HIDDEN,
    Model,
    assert_same_bits,
    backward,
    batch,
    make_router,
    sgd,
    state_of,
    train,
    twins,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

from moe_fused import BiasBalancer, Takagi, route, step, track


class Layer(nn.Module):
    """A gate, experts and the two modules, used with `route`."""

    def __init__(self, rate=0.5):
        super().__init__()
        self.gate = nn.Linear(HIDDEN, EXPERTS, bias=False)
        self.experts = nn.Parameter(torch.randn(EXPERTS))
        self.takagi, self.balancer = Takagi(EXPERTS, 1.0), BiasBalancer(EXPERTS, rate)

    def forward(self, hidden, mask=None):
        out = route(self.gate(hidden), 2, takagi=self.takagi, bias=self.balancer, mask=mask)
        return (out.weights * self.experts[out.indices]).square().mean() + out.aux_loss


class RouterLayer(nn.Module):
    """The same layer built on a `Router`."""

    def __init__(self):
        super().__init__()
        self.router = make_router(fisher=None, bias=BiasBalancer(EXPERTS, 0.5))
        self.experts = nn.Parameter(torch.randn(EXPERTS))

    def forward(self, hidden):
        out = self.router(hidden)
        return (out.weights * self.experts[out.indices]).square().mean() + out.aux_loss


def get_commit_counts(model):
    return [int(module.steps) for module in model.modules() if isinstance(module, Takagi)]


@pytest.fixture(params=["eager", "compiled"])
def maybe_compile(request):
    """Compiles a module in place, or not. The tests share their graphs, as the layers of a model do."""

    def maybe_compile(module):
        if request.param == "compiled":
            module.compile(backend="aot_eager", fullgraph=True)
        return module

    with torch._dynamo.config.patch(recompile_limit=32):
        yield maybe_compile


def make_unrelated_optimizer():
    return torch.optim.SGD([nn.Parameter(torch.zeros(1))], 0.1)


@pytest.mark.parametrize("optimizer_type", [torch.optim.SGD, torch.optim.AdamW, torch.optim.Muon])
def test_an_optimizer_commits_what_step_would(optimizer_type, device):
    hooked, manual = twins(make_router().to(device))
    backward(manual, batch(0, device=device))
    step(manual)
    backward(hooked, batch(0, device=device))
    track(hooked, optimizer := optimizer_type(hooked.parameters()))
    optimizer.step()
    assert hooked.takagi.steps == 1
    assert_same_bits(state_of(hooked), state_of(manual))


def test_an_optimizer_commits_what_its_closure_ran():
    router = make_router()
    sgd(router).step(lambda: backward(router, batch(0)))
    assert router.takagi.steps == 1


@pytest.mark.parametrize("module_type", [Layer, RouterLayer])
def test_another_models_step_before_recomputation_changes_no_gradient(module_type, maybe_compile):
    """As in a GAN, whose discriminator steps between the generator's forward and backward passes."""
    baseline = module_type()
    checkpointed, results = maybe_compile(copy.deepcopy(baseline)), []
    for layer in (baseline, checkpointed):
        tracked_optimizer, other = sgd(layer, 0.1), make_unrelated_optimizer()
        for seed in range(3):
            loss = layer(batch(seed)) if layer is baseline else checkpoint(layer, batch(seed), use_reentrant=False)
            if layer is checkpointed:
                other.step()
            loss.backward()
            if seed > 0:  # so that the second pass has uncommitted statistics
                tracked_optimizer.step()
        results.append(layer.state_dict())
    assert get_commit_counts(checkpointed) == [2]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("scenario", ["skipped", "eval", "all padding"])
def test_a_layer_that_adds_nothing_at_the_first_step_is_committed_afterwards(scenario, maybe_compile):
    layers = nn.ModuleList(maybe_compile(Layer()) for _ in range(2))
    optimizer, mask = sgd(layers, 0.01), torch.ones(24, dtype=torch.bool)
    for seed in range(4):
        layers[0](batch(seed), mask).backward()
        layers[1].train(seed > 0 or scenario != "eval")
        if seed > 0 or scenario != "skipped":
            layers[1](batch(seed), mask & (seed > 0 or scenario != "all padding")).backward()
        optimizer.step()
    assert get_commit_counts(layers) == [4, 3]


@pytest.mark.parametrize("frozen", ["the gate", "the gate and all before it"])
def test_a_frozen_router_is_updated_like_a_trained_one(frozen, maybe_compile, backend):
    trained, frozen_model = (Model(layers=1, backend=backend) for _ in range(2))
    maybe_compile(frozen_model.blocks[0]).router.requires_grad_(False)
    frozen_model.embed.requires_grad_(frozen == "the gate")
    for model in (trained, frozen_model):
        train(model, torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0.0), range(3))
    assert get_commit_counts(frozen_model) == [3]
    torch.testing.assert_close(state_of(frozen_model), state_of(trained))


def test_a_module_without_a_gate_is_updated(maybe_compile):
    takagi, optimizer = maybe_compile(Takagi(EXPERTS, 1.0)), make_unrelated_optimizer()
    track(takagi, optimizer)
    for _ in range(3):
        takagi(torch.randn(24, EXPERTS).softmax(-1)).backward()
        optimizer.step()
    assert takagi.steps == 3


def test_a_module_in_eval_is_not_updated_and_needs_no_tracking(maybe_compile):
    layer = maybe_compile(Layer().eval())
    before = state_of(layer)
    for seed in range(3):
        layer(batch(seed)).backward()
    train(layer, torch.optim.SGD(layer.parameters()), range(3))
    assert_same_bits(state_of(layer), before)


@pytest.mark.parametrize("fix", [track, step])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_an_untracked_module_raises_at_its_second_training_pass_and_loses_nothing(reentrant, fix, maybe_compile):
    def run_pass(layer):
        hidden = batch(0).requires_grad_()
        (layer(hidden) if reentrant is None else checkpoint(layer, hidden, use_reentrant=reentrant)).backward()

    layer = maybe_compile(Layer())
    with torch.no_grad():
        layer(batch(1)), layer(batch(2))
    run_pass(layer)
    torch.optim.SGD(layer.parameters()).step()
    with pytest.raises(RuntimeError, match=r"add `moe_fused\.track\(model, optimizer\)`"):
        run_pass(layer)
    assert layer.takagi.get_takagi_inputs().accumulator[-1] == 24
    fix(layer)
    run_pass(layer)
    run_pass(layer)
    assert layer.takagi.get_takagi_inputs().accumulator[-1] == (72 if fix is track else 48)


@pytest.mark.parametrize("used", ["indices", "detached weights"])
def test_a_module_that_no_backward_pass_reaches_raises(used, maybe_compile, backend):
    class DetachedRouting(Layer):
        def forward(self, hidden, with_aux_loss):
            logits = self.gate(hidden)
            out = route(logits, 2, bias=self.balancer, backend=backend)
            loss = logits.gather(1, out.indices) if used == "indices" else out.weights.detach() * self.experts[0]
            return loss.sum() + (out.aux_loss if with_aux_loss else 0)

    def train_step(with_aux_loss):
        layer(batch(0), with_aux_loss).backward()
        optimizer.step()

    layer = maybe_compile(DetachedRouting())
    optimizer = sgd(layer)
    train_step(False)
    with pytest.raises(RuntimeError, match="Add the routing's `aux_loss` to your loss"):
        train_step(False)
    train_step(True)
    assert layer.balancer.bias.any()


def test_an_optimizer_that_replaces_the_tracked_one_must_be_tracked(maybe_compile):
    layer = maybe_compile(Layer())
    optimizer = sgd(layer)
    for seed in range(2):
        layer(batch(seed)).backward()
        optimizer.step()
    optimizer = torch.optim.SGD(layer.parameters())
    layer(batch(2)).backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match=r"add `moe_fused\.track\(model, optimizer\)`"):
        layer(batch(3))
    optimizer = sgd(layer)
    optimizer = sgd(layer)  # frees the previous one, while another tracker remains
    for seed in range(2):
        layer(batch(seed)).backward()
    optimizer.step()
    assert get_commit_counts(layer) == [3]


def test_repeated_tracking_commits_once_and_a_copied_optimizer_never_commits():
    once, repeated = twins(make_router())
    optimizers = [torch.optim.SGD(repeated.parameters(), 0.0) for _ in range(2)]
    for optimizer in 2 * optimizers:
        track(repeated, optimizer)
    optimizers[0].load_state_dict(optimizers[0].state_dict())
    for seed in range(3):
        backward(once, batch(seed)), backward(repeated, batch(seed))
        copy.deepcopy(optimizers[0]).step(), pickle.loads(pickle.dumps(optimizers[0])).step()
        assert get_commit_counts(repeated) == [seed]
        for optimizer in optimizers:
            optimizer.step()
            assert get_commit_counts(repeated) == [seed + 1]
        step(once)
    assert_same_bits(state_of(repeated), state_of(once))


def test_fully_padded_batches_do_not_raise():
    router = make_router()
    for seed in range(3):
        backward(router, batch(seed), torch.zeros(24, dtype=torch.bool))
        step(router)
    assert get_commit_counts(router) == [0]


def test_a_wrapped_optimizer_is_unwrapped():
    router = make_router()
    inner = torch.optim.SGD(router.parameters())
    track(router, SimpleNamespace(optimizer=SimpleNamespace(optimizer=inner)))
    backward(router, batch(0))
    inner.step()
    assert get_commit_counts(router) == [1]


def test_an_optimizer_without_step_is_rejected():
    class InBackward(torch.optim.Optimizer):
        """As LOMO, it has no `step`."""

    layer = Layer()
    for optimizer in (InBackward(layer.parameters(), {}), [torch.optim.SGD(layer.parameters())]):
        with pytest.raises(TypeError, match=r"moe_fused\.step\(model\) after each update"):
            track(layer, optimizer)


def test_only_the_tracked_optimizer_commits_and_an_extra_step_is_a_no_op():
    model = Model()
    other, tracked_optimizer = torch.optim.SGD(model.blocks.parameters()), torch.optim.SGD(model.embed.parameters())
    track(model, tracked_optimizer)
    commit_counts = []
    for seed in range(2):
        model(batch(seed)).backward()
        for run_step in (other.step, tracked_optimizer.step, lambda: step(model)):
            run_step()
            commit_counts.append(get_commit_counts(model)[0])
    assert commit_counts == [0, 1, 1, 1, 2, 2]


def test_step_commits_only_its_own_model():
    first, second = make_router(), make_router()
    for router in (first, second):
        backward(router, batch(0))
    step(first)
    assert (first.takagi.steps, second.takagi.steps) == (1, 0)
    step(second.eval())
    assert (first.takagi.steps, second.takagi.steps) == (1, 1)


def test_another_models_step_may_fall_between_forward_and_backward(device, backend):
    router = make_router(backend=backend).to(device)
    out = router(batch(0, device=device))
    make_unrelated_optimizer().step()
    (out.weights.square().sum() + out.aux_loss).backward()
    step(router)
    assert router.takagi.steps == 1


def test_a_step_that_the_grad_scaler_skips_leaves_its_batch_for_the_next():
    skipping, baseline = twins(make_router())
    optimizer, scaler = sgd(skipping), torch.amp.GradScaler("cpu")
    for seed, overflow in enumerate([torch.inf, 1.0]):
        optimizer.zero_grad()
        scaler.scale(skipping(batch(seed)).aux_loss * overflow).backward()
        scaler.step(optimizer)
        scaler.update()
        assert skipping.takagi.steps == seed
    for seed in range(2):
        backward(baseline, batch(seed))
    step(baseline)
    assert_same_bits(state_of(skipping), state_of(baseline))


def test_a_fused_optimizer_that_skips_its_step_commits_the_batch():
    skipping, baseline = twins(make_router())
    track(skipping, optimizer := torch.optim.AdamW(skipping.parameters(), fused=True))
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(skipping(batch(0)).aux_loss * torch.inf).backward()
    scaler.step(optimizer)
    backward(baseline, batch(0))
    step(baseline)
    assert_same_bits(skipping.state_dict(), baseline.state_dict())


def test_an_averaged_copy_is_not_committed():
    model = Model()
    model(batch(0)).backward()
    averaged = torch.optim.swa_utils.AveragedModel(model)
    before = state_of(averaged)
    with torch.no_grad():
        averaged(batch(1))
    train(model, torch.optim.SGD(model.parameters()), [2])
    step(averaged)
    assert_same_bits(state_of(averaged), before)


def test_a_trained_model_is_freed_without_the_garbage_collector():
    router = make_router()
    optimizer = sgd(router)
    backward(router, batch(0))
    optimizer.step()
    step(router)
    references = [weakref.ref(module) for module in router.modules()]
    gc.disable()
    try:
        del router, optimizer
        assert not any(reference() for reference in references)
    finally:
        gc.enable()


@pytest.mark.parametrize("copy_module", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
@pytest.mark.parametrize("module_type", [Layer, RouterLayer])
def test_a_copy_is_not_tracked(module_type, copy_module):
    original = module_type()
    optimizer, other = sgd(original), copy_module(original)
    other(batch(0)).backward()
    optimizer.step()
    assert get_commit_counts(other) == [0]
    with pytest.raises(RuntimeError, match=r"moe_fused\.track"):
        other(batch(0))


def test_the_example_in_the_docs_runs():
    assert run_snippets("state.md")["layer"].takagi.steps == 3


@pytest.mark.parametrize("call", [step, track])
def test_a_non_module_is_rejected(call):
    with pytest.raises(TypeError, match=r"model must be an nn\.Module, got SGD"):
        call(make_unrelated_optimizer())
