"""The arithmetic of a commit over many layers, and what it costs."""

import copy

import pytest
import torch
from property_testing import given, settings, st
from small_moe import assert_close, assert_same_bits, make_router, state_of
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from moe_fused import BiasBalancer, Takagi, route, step


@settings(derandomize=True, max_examples=12, deadline=None)
@given(
    layers=st.lists(st.tuples(st.sampled_from([5, 0, 10**10]), st.sampled_from([1, 0, 2**40])), min_size=1, max_size=5),
    experts=st.sampled_from([2, 27, 1400]),
    decay=st.sampled_from([0.9, 0.0]),
)
def test_each_average_is_updated_from_its_own_accumulator(layers, experts, decay, device):
    before, means = torch.rand(2, len(layers), 3, experts, device=device)
    model = nn.ModuleList(Takagi(experts, 1.0, depth=1, ema_decay=decay) for _ in layers).to(device)
    for takagi, (tokens, step_count), ema, mean in zip(model, layers, before, means, strict=True):
        takagi.load_state_dict({"ema": ema, "steps": torch.tensor(step_count)})
        takagi.get_takagi_inputs().accumulator.copy_(
            nn.functional.pad(mean.double().flatten() * tokens, (0, 1), value=tokens)
        )
    step(model)
    for takagi, (tokens, step_count), ema, mean in zip(model, layers, before, means, strict=True):
        expected = decay * ema + (1 - decay) * mean if step_count else mean
        assert_close(takagi.ema, expected) if tokens else assert_same_bits(takagi.ema, ema)
        assert takagi.steps == step_count + (tokens > 0)


def test_each_bias_is_updated_against_its_own_counts(device):
    model = nn.ModuleList(BiasBalancer(3, 0.25) for _ in range(3)).to(device)
    for balancer, counts in zip(model, [[1, 2, 3], [0, 0, 0], [2**40 + 1, 2**40, 2**40]], strict=True):
        balancer.get_balancer_inputs().accumulator.copy_(torch.tensor(counts))
    step(model)
    assert [balancer.bias.tolist() for balancer in model] == [[0.25, 0, -0.25], [0, 0, 0], [-0.25, 0.25, 0.25]]


def test_a_strided_buffer_is_updated_in_place(device):
    takagi = Takagi(4, 1.0).to(device)
    takagi.ema = torch.zeros(4, 3, device=device).T
    takagi.get_takagi_inputs().accumulator.copy_(torch.arange(13))
    step(takagi)
    assert_close(takagi.ema.cpu(), torch.arange(12.0).view(3, 4) / 12)


def test_layers_of_different_sizes_and_settings_commit_together_as_they_do_apart():
    layers = [Takagi(9, 1.0), BiasBalancer(4), Takagi(4, 1.0), Takagi(9, 1.0, ema_decay=0), BiasBalancer(4, 0.5)]
    together = nn.ModuleList([*layers, Takagi(9, 1.0), BiasBalancer(4)])
    apart = copy.deepcopy(together)
    for step_index in range(3):
        for layer_index, pair in enumerate(zip(together, apart, strict=True)):
            logits = torch.randn(7, pair[0].num_experts, requires_grad=True)
            for module in pair if layer_index != step_index else ():
                keyword = "takagi" if isinstance(module, Takagi) else "bias"
                route(logits, 2, **{keyword: module}).weights.sum().backward()
            step(pair[1])
        step(together)
    assert_same_bits(state_of(together), state_of(apart))


class OperationRecorder(TorchDispatchMode):
    """Records the operations that compute something: not views, and not allocations."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "aten" and not func.is_view and "empty" not in func.__name__:
            self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("settings", "operations"), [({}, 14), ({"bias": None}, 10), ({"takagi": None}, 6)])
def test_a_step_takes_as_few_operations_for_60_layers_as_for_one_and_does_not_synchronize(settings, operations, device):
    recorders = {}
    for layers in (1, 60):
        model = nn.ModuleList(make_router(fisher=None, **settings) for _ in range(layers)).to(device)
        addresses = [buffer.data_ptr() for buffer in model.buffers()]
        with OperationRecorder() as recorders[layers]:
            step(model)
        assert addresses == [buffer.data_ptr() for buffer in model.buffers()]
    assert recorders[60].names == recorders[1].names
    assert len(recorders[60].names) == operations
    assert not [name for name in recorders[60].names if "scalar_dense" in name or "copy" in name or "nonzero" in name]
