"""A cast that bypasses `Module.to`, as those of FSDP1, DeepSpeed and accelerate do, loses no bit."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from small_moe import EXPERTS, assert_same_bits, backward, batch, make_router, sgd

from moe_fused import neutral_basis


def make_trained_router(basis_type):
    settings = {"learned": {"learn": True}, "fixed": {"gate_basis": neutral_basis(EXPERTS, 5)}}[basis_type]
    if basis_type == "fixed":
        settings["bias"] = torch.empty(EXPERTS).uniform_(4.98, 5.02)
    router = make_router(**settings)
    if basis_type == "learned":
        router.balancer.bias.uniform_(4.98, 5.02)
    backward(router, batch(0))
    sgd(router, 0.1).step()
    router.zero_grad()
    return router


def cast_data(model, dtype=torch.bfloat16):
    for buffer in list(model.buffers()):
        if buffer.is_floating_point():
            buffer.data = buffer.to(dtype)


def replace_buffers(model):
    for module in list(model.modules()):
        for name, buffer in module._buffers.items():
            module._buffers[name] = None if buffer is None else buffer.half()


def move_write_and_cast(model):
    """FSDP1 moves the buffers to the GPU, broadcasts rank 0's values into them, and casts them at the first pass."""
    values = [buffer.clone() for buffer in model.buffers()]
    for buffer in model.buffers():
        buffer.zero_()
    for buffer, value in zip(list(model.buffers()), values, strict=True):
        buffer.data = value
    cast_data(model)


def cast_down_and_up(model):
    """FSDP1 does this to evaluate in full precision."""
    cast_data(model)
    cast_data(model, torch.float32)


@torch.inference_mode()
def cast_in_a_first_validation_pass(model):
    cast_data(model)
    model(batch(0))


CASTS = [cast_data, replace_buffers, move_write_and_cast, cast_down_and_up, cast_in_a_first_validation_pass]


@pytest.mark.parametrize("cast", CASTS)
@pytest.mark.parametrize("basis_type", ["learned", "fixed"])
@pytest.mark.parametrize("next_action", ["train", "save", "copy", "move", "load"])
def test_a_cast_changes_nothing(next_action, basis_type, cast):
    expected = make_trained_router(basis_type)
    router = copy.deepcopy(expected)
    cast(router)
    if next_action == "train":
        assert_same_bits(*(backward(each, batch(1)) for each in (router, expected)))
        for each in (router, expected):
            sgd(each, 0.1).step()
    elif next_action == "copy":
        router = copy.deepcopy(router)
    elif next_action == "move":
        router.cpu()
    elif next_action == "load":
        expected = make_trained_router(basis_type)
        router.load_state_dict(expected.state_dict())
    assert_same_bits(router.state_dict(), expected.state_dict())


@pytest.mark.parametrize("basis_type", ["learned", "fixed"])
def test_compiled_layers_that_were_cast_share_a_graph_and_lose_nothing(basis_type):
    torch.compiler.reset()
    expected = make_trained_router(basis_type)
    layers = torch.nn.ModuleList(copy.deepcopy(expected) for _ in range(2))
    cast_data(layers)
    with torch._dynamo.config.patch(error_on_recompile=True), torch.no_grad():
        for layer in layers:
            layer.compile(backend="eager", fullgraph=True)
            assert_same_bits(layer(batch(1)), expected(batch(1)))


@pytest.mark.needs("accelerate")
@pytest.mark.parametrize("basis_type", ["learned", "fixed"])
def test_accelerates_loader_raises_with_a_dtype_and_loses_no_bit_without(basis_type, tmp_path):
    from accelerate import load_checkpoint_and_dispatch

    saved, path = make_trained_router(basis_type), str(tmp_path / "a.safetensors")
    save_file(saved.state_dict(), path, {"format": "pt"})
    with pytest.raises(ValueError, match="Load the checkpoint without a dtype"):
        load_checkpoint_and_dispatch(copy.deepcopy(saved).to("meta"), path, {"": "cpu"}, dtype=torch.bfloat16)(batch(0))
    loaded = load_checkpoint_and_dispatch(copy.deepcopy(saved).to("meta"), path, {"": "cpu"}).bfloat16()
    assert_same_bits(loaded.state_dict(), saved.bfloat16().state_dict())
    assert_same_bits(*(backward(router, batch(1).bfloat16()) for router in (loaded, saved)))


def test_rounded_values_are_rejected_until_exact_ones_are_loaded():
    router, exact = make_trained_router("learned"), make_trained_router("learned").state_dict()
    router.balancer.bias = torch.randn(EXPERTS).bfloat16()
    for use in (lambda: router(batch(0)), router.state_dict):
        with pytest.raises(ValueError, match=r"BiasBalancer\.bias was assigned new values in torch\.bfloat16"):
            use()
    router.load_state_dict(exact)
    assert_same_bits(router.state_dict(), exact)


def test_the_buffers_of_a_subclass_are_cast_as_usual():
    router, extra_buffers = (
        make_router(),
        {"seen": torch.tensor(2**24 + 1), "is_on": torch.tensor(True), "gain": torch.ones(1)},
    )
    for name, buffer in extra_buffers.items():
        router.register_buffer(name, buffer)
    router.bfloat16()(batch(0).bfloat16())
    assert_same_bits(
        {name: router.state_dict()[name] for name in extra_buffers}, extra_buffers | {"gain": torch.ones(1).bfloat16()}
    )
