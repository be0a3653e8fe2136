"""Router and the modules under torch.compile and CUDA graphs."""

import copy

import pytest
import torch
from small_moe import (
    EXPERTS,
    Model,
    assert_close,
    backward,
    batch,
    grads_of,
    make_router,
    sgd,
    state_of,
    tracked,
    train,
)
from torch._dynamo.testing import CompileCounterWithBackend

from moe_fused import FisherRao, Takagi, neutral_basis, step


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def train_and_collect(model, device, steps=3):
    """Three steps cross the end of the warm-up."""
    losses = train(model, torch.optim.SGD(model.parameters(), 0.1), range(steps), device)
    return losses, grads_of(model), state_of(model)


@pytest.mark.parametrize("checkpointing", ["none", "inside", "inside, reentrant", "outside", "outside, reentrant"])
def test_a_compiled_model_trains_as_the_eager_one_does(checkpointing, device, backend):
    reentrant = None if checkpointing == "none" else "reentrant" in checkpointing
    model = Model(layers=1, reentrant=reentrant, learn=True, backend=backend).to(device)
    counter = CompileCounterWithBackend("aot_eager")
    (model.blocks[0] if "outside" in checkpointing else model).compile(backend=counter, fullgraph=True)
    assert_close(train_and_collect(model, device), train_and_collect(Model(layers=1, learn=True).to(device), device))
    assert counter.frame_count == (2 if checkpointing == "outside, reentrant" else 1)  # with and without gradients


def test_inductor_trains_as_eager_does_and_does_not_round_an_fp32_gate(device):
    eager = make_router(backend="triton").to(device)
    compiled = tracked(copy.deepcopy(eager))
    compiled.compile(fullgraph=True)
    for router in (eager, compiled):
        for seed in range(3):
            router.zero_grad()
            router.out = backward(router, batch(seed, device=device).bfloat16())
            step(router)
    assert_close((compiled.out, state_of(compiled)), (eager.out, state_of(eager)))
    assert (compiled.weight.grad - eager.weight.grad).norm() < 2**-8 * eager.weight.grad.norm()


@torch._dynamo.config.patch(error_on_recompile=True)
def test_all_layers_and_token_counts_share_one_graph(device, backend):
    eager = torch.nn.ModuleList(make_router(backend=backend) for _ in range(3)).to(device)
    compiled = tracked(copy.deepcopy(eager))
    for router in compiled:
        router.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    for layers in (eager, compiled):
        for seed, tokens in enumerate([11, 12, 17, 33, 70, 5]):
            hidden = batch(seed, tokens, device=device)
            backward(layers[seed % 3], hidden, hidden[:, 0] > -2)
            step(layers)
    assert_close((grads_of(compiled), state_of(compiled)), (grads_of(eager), state_of(eager)))


def test_compiled_forward_passes_can_all_come_before_the_backward_passes(device, backend):
    eager = make_router(backend=backend).to(device)
    compiled = tracked(copy.deepcopy(eager))
    compiled.compile(backend="aot_eager", fullgraph=True)
    for router in (eager, compiled):
        for out in [router(batch(seed, device=device)) for seed in range(2)]:
            out.aux_loss.backward()
        step(router)
    assert_close(state_of(compiled), state_of(eager))


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_a_compiled_pass_without_gradients_leaves_the_state(mode, device, backend):
    router = make_router(learn=True, backend=backend).to(device)
    hidden = batch(0, device=device)
    with mode():
        assert_close(torch.compile(router, backend="aot_eager", fullgraph=True)(hidden), router(hidden))
    step(router)
    assert router.takagi.steps == 0


def test_the_modules_alone_compile_and_step_commits_them(device, backend):
    def loss(fisher, takagi, logits):
        return takagi(fisher(logits, backend=backend), backend=backend)

    results = []
    for run in (loss, torch.compile(loss, backend="aot_eager", fullgraph=True)):
        fisher, takagi = FisherRao(neutral_basis(EXPERTS, 4)).to(device), Takagi(EXPERTS, 1.0).to(device)
        torch.manual_seed(0)
        logits = torch.nn.Parameter(torch.randn(20, EXPERTS, device=device))
        optimizer = torch.optim.SGD([logits], 0.1)
        for _ in range(2):
            run(fisher, takagi, logits).backward()
            optimizer.step()
            step(takagi)
        assert takagi.steps == 2
        results.append((logits.grad, takagi.ema))
    assert_close(*results)


def test_buffers_moved_directly_in_a_compiled_module_still_get_their_state(device):
    with torch.device("meta"):
        takagi = Takagi(EXPERTS, 1.0)
    takagi._buffers.update(Takagi(EXPERTS, 1.0).to(device).named_buffers())  # as FSDP2 and accelerate do
    probs = torch.randn(20, EXPERTS, device=device).softmax(-1).requires_grad_()
    torch.compile(takagi, backend="aot_eager", fullgraph=True)(probs).backward()
    step(takagi)
    assert_close(takagi.ema.sum(0), probs.mean(0))


@pytest.mark.parametrize("committer", ["optimizer", "step"])
def test_a_compiled_step_commits(committer, device):
    router = make_router().to(device)
    optimizer = sgd(router, 0.1)
    run = torch.compile(optimizer.step if committer == "optimizer" else lambda: step(router), backend="aot_eager")
    for seed in range(3):
        backward(router, batch(seed, device=device))
        run()
    assert router.takagi.steps == 3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")
@pytest.mark.parametrize("learn", [False, True])
def test_a_captured_training_step_replays_across_the_end_of_warm_up(learn, device):
    eager = make_router(learn=learn).to(device)
    captured, hidden = tracked(copy.deepcopy(eager)), batch(0, device=device)
    optimizers = {router: sgd(router, 0.1) for router in (eager, captured)}

    def train_step(router):
        optimizers[router].zero_grad()
        backward(router, hidden)
        optimizers[router].step()

    train_step(eager)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train_step(captured)
    with torch.cuda.graph(graph, stream=stream):
        train_step(captured)
    for seed in range(1, 5):
        hidden.copy_(batch(seed))
        train_step(eager)
        graph.replay()
        assert_close((grads_of(captured), captured.state_dict()), (grads_of(eager), eager.state_dict()))
    assert captured.takagi.steps == 5
