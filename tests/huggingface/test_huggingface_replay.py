"""`record_routing` and `replay_routing`."""

import pytest
import torch
import torch.nn.functional as F
from huggingface_models import EXPERTS, MODELS, assert_same_gradients, build_small_model, collect_gradients, make_batch
from property_testing import given, settings, st
from swapped_models import build_swapped_model, collect_unwrapped_gradients, enable_checkpointing, make_fisher
from torch.nn.utils.rnn import pad_sequence

from moe_fused.integrations.huggingface import record_routing, replay_routing, router_stats, swap_routers

PROMPT, LONGER = torch.tensor([[3, 4, 5, 3, 4]]), torch.tensor([[3, 4, 5, 3, 4, 9]])


def sample_experts(tokens=7, seed=0):
    return torch.rand(2, tokens, 2, EXPERTS, generator=torch.Generator().manual_seed(seed)).topk(3).indices


def record_indices(model, *args, **kwargs):
    with record_routing(model) as recorded:
        model(*args, **kwargs)
    return recorded.indices.long()


def force_experts(original, indices):
    """Make an unswapped Qwen3 use `indices` wherever they are not −1. Return the logits and experts that it uses."""
    used = []

    def replace(layer, output):
        expected = F.pad(indices[:, :7, layer], (0, 0, 0, max(7 - indices.shape[1], 0)), value=-1).flatten(0, 1)
        experts = torch.where((expected < 0).any(1, keepdim=True), output[2].cpu(), expected).to(output[0].device)
        used.append((output[0], experts))
        return output[0], output[0].gather(1, experts).softmax(-1), experts

    for number, layer in enumerate(original.model.layers):
        layer.mlp.gate.register_forward_hook(lambda _, args, output, number=number: replace(number, output))
    return used


def test_the_record_of_a_pass_is_each_layers_top_k(backend, device):
    logits = build_small_model(device=device)(**make_batch(device), output_router_logits=True).router_logits
    expected = torch.stack(logits, 1).topk(3).indices.view(2, 7, 2, 3)
    assert torch.equal(
        record_indices(build_swapped_model(device=device, takagi=None, backend=backend), **make_batch(device)), expected
    )


@pytest.mark.parametrize("model_type", MODELS)
def test_replaying_a_models_own_record_changes_nothing(model_type, device):
    model = build_swapped_model(model_type, device, takagi=None)
    expected, indices = model(**make_batch(device)).logits, record_indices(model, **make_batch(device))
    with replay_routing(model, indices):
        torch.testing.assert_close(model(**make_batch(device)).logits, expected)
    with replay_routing(model, (indices + 1) % EXPERTS):
        assert not torch.allclose(model(**make_batch(device)).logits, expected)


@pytest.mark.parametrize(
    "mode",
    [
        {},
        {"use_cache": False},
        {"cache_implementation": "static", "disable_compile": True},
        {"prompt_lookup_num_tokens": 3},
    ],
    ids=["cache", "no cache", "static cache", "assisted"],
)
def test_the_record_of_generate_is_that_of_a_pass_over_its_result(mode, device):
    model = build_swapped_model(device=device, fisher=make_fisher()).eval()
    prompt = torch.tensor([[3, 4, 5, 3, 4], [9, 8, 7, 6, 5]], device=device)[
        : 1 if "prompt_lookup_num_tokens" in mode else 2
    ]
    with record_routing(model) as recorded:
        tokens = model.generate(prompt, max_new_tokens=5, **mode)
    assert torch.equal(recorded.indices.long(), record_indices(model, tokens[:, :-1]))


def test_the_drafts_that_assisted_decoding_rejects_are_not_in_the_record():
    model, assistant = build_swapped_model(takagi=None).eval(), build_small_model("olmoe").eval()
    assistant.generation_config.assistant_confidence_threshold = 0
    model.generation_config.eos_token_id = int(model.generate(PROMPT, max_new_tokens=3)[0, -1])
    with record_routing(model) as recorded:
        tokens = model.generate(PROMPT, max_new_tokens=12, assistant_model=assistant)
    assert torch.equal(recorded.indices.long(), record_indices(model, tokens[:, :-1]))


@pytest.mark.parametrize("mode", [{}, {"max_new_tokens": 1}, {"use_cache": False}, {"negative_prompt_ids": LONGER}])
def test_the_unconditional_pass_of_guidance_is_neither_recorded_nor_replayed(mode):
    model, settings = build_swapped_model(takagi=None).eval(), {"max_new_tokens": 3, "guidance_scale": 1.5} | mode
    with pytest.raises(RuntimeError, match="guidance_scale"), record_routing(model):
        model.generate(PROMPT, **settings)
    with pytest.raises(ValueError, match="must cover no more than"), replay_routing(model, sample_experts()[:1]):
        model.generate(PROMPT, **settings)


def test_a_record_that_has_been_read_starts_again_with_the_next_batch():
    model = build_swapped_model(takagi=None)
    expected = [record_indices(model, **make_batch(seed=seed)) for seed in range(2)]
    with record_routing(model) as recorded:
        for seed in range(2):
            model(**make_batch(seed=seed))
            assert torch.equal(recorded.indices.long(), expected[seed])


def test_an_engines_unsigned_ids_are_replayed_if_they_are_cast_before_they_are_padded():
    model = build_small_model(num_experts=256)
    swap_routers(model)
    expected, own = model(**make_batch()).logits, record_indices(model, **make_batch())
    arrays = [row[:length].numpy().astype("uint8") for row, length in zip(own, (7, 4), strict=True)]
    padded = pad_sequence([torch.tensor(array.astype("int16")) for array in arrays], True, -1)
    with replay_routing(model, padded):
        torch.testing.assert_close(model(**make_batch()).logits, expected)
    with pytest.raises(ValueError, match="in uint8, −1 is expert 255"), replay_routing(model, padded.byte()):
        pass


def test_generate_replays(device):
    model, indices = build_swapped_model(device=device, takagi=None).eval(), sample_experts(6).to(device)
    with replay_routing(model, indices), record_routing(model) as recorded:
        model.generate(make_batch(device)["input_ids"][:, :3], max_new_tokens=6)
    assert torch.equal(recorded.indices[:, :6].long(), indices)
    assert recorded.indices.shape[1] == 8 and recorded.indices.min() >= 0


def test_a_model_that_was_compiled_before_the_block_replays():
    torch.compiler.reset()
    model = build_small_model(experts_implementation="batched_mm", num_hidden_layers=1)
    swap_routers(model)
    compiled, indices = torch.compile(model, backend="eager"), sample_experts()[:, :, :1]
    compiled(**make_batch())
    with replay_routing(compiled, indices):
        assert torch.equal(record_indices(compiled, **make_batch()), indices)


def test_beam_search_is_rejected():
    model = build_swapped_model(takagi=None).eval()
    with pytest.raises(NotImplementedError, match="beam search"), record_routing(model):
        model.generate(make_batch()["input_ids"][:1], max_new_tokens=3, num_beams=2)
    assert model.generate(make_batch()["input_ids"][:1], max_new_tokens=3, num_beams=2).shape == (1, 10)


@pytest.mark.parametrize("mode", [None, "plain", "reentrant", "wrapped reentrant"])
@pytest.mark.parametrize("weight", [None, 0.5], ids=["plain swap", "balance loss"])
def test_a_replayed_step_has_the_recorded_experts_and_their_gradient(weight, mode, device):
    original, inputs, indices = build_small_model(device=device), make_batch(device), sample_experts(6)
    indices[0, 2, 1] = -1
    used, active = force_experts(original, indices), inputs["attention_mask"].flatten().bool()
    expected = original(**inputs).loss
    counts = [experts[active].flatten().bincount(minlength=EXPERTS) for _, experts in used]
    for (logits, _), count in zip(used, counts, strict=True):
        expected = expected + (weight or 0) * EXPERTS * (count / count.sum() * logits[active].softmax(-1).mean(0)).sum()
    expected.backward()

    model = enable_checkpointing(build_swapped_model(device=device, takagi=None, balance_weight=weight), mode)
    with replay_routing(model, indices), record_routing(model) as recorded:
        loss = model(**inputs).loss
    if weight:
        torch.testing.assert_close([layer.counts for layer in router_stats(model).values()], counts)
    indices.zero_()  # neither this, nor another pass, may reach the recomputation
    model(**make_batch(device, seed=1))
    loss.backward()
    assert torch.equal(recorded.indices.flatten(0, 1).long(), torch.stack([experts for _, experts in used], 1))
    assert_same_gradients(collect_unwrapped_gradients(model), collect_gradients(original))


@settings(derandomize=True, max_examples=12, deadline=None)
@given(
    tokens=st.integers(0, 7), gaps=st.floats(0, 0.5), dtype=st.sampled_from(["int8", "int32"]), seed=st.integers(0, 99)
)
def test_tokens_without_a_record_are_routed_normally(tokens, gaps, dtype, seed):
    original, model, indices = build_small_model(), build_swapped_model(takagi=None), sample_experts(tokens, seed)
    indices[torch.rand(indices.shape) < gaps] = -1
    force_experts(original, indices)
    with replay_routing(model, indices.numpy().astype(dtype)):
        torch.testing.assert_close(model(**make_batch()).logits, original(**make_batch()).logits)
    torch.testing.assert_close(model(**make_batch()).logits, build_small_model()(**make_batch()).logits)


def test_the_kernels_replay_as_the_reference_does(device):
    results = []
    for backend in ("triton", "reference"):
        model = build_swapped_model(
            device=device, bias_rate=0.1, balance_scope="sequence", balance_weight=1.0, backend=backend
        )
        with replay_routing(model, sample_experts(5)):
            model(**make_batch(device)).loss.backward()
        results.append(collect_gradients(model))
    assert_same_gradients(*results)


@pytest.mark.parametrize(
    ("indices", "error", "message"),
    [
        (sample_experts().float(), TypeError, "must contain integers"),
        (sample_experts()[0], ValueError, r"shape \[batch, tokens, 2, 3\]"),
        (sample_experts()[:, :, :1], ValueError, r"shape \[batch, tokens, 2, 3\]"),
        (sample_experts() + 2**16, ValueError, "experts from 0 to 11"),
        (sample_experts() - 2, ValueError, "experts from 0 to 11"),
        (sample_experts(9), ValueError, "no more than the batch's 7 tokens, got 9"),
        (sample_experts() * 0, ValueError, "must not repeat an expert"),
        (sample_experts()[:1], ValueError, "a row for each of the batch's 2 sequences"),
    ],
)
def test_bad_indices_are_rejected(indices, error, message):
    model = build_swapped_model(takagi=None)
    with pytest.raises(error, match=message), replay_routing(model, indices):
        model(**make_batch())
    torch.testing.assert_close(model(**make_batch()).logits, build_small_model()(**make_batch()).logits)


def test_recording_needs_a_swapped_model_and_a_pass():
    with pytest.raises(ValueError, match="has been through swap_routers"):
        record_indices(build_small_model(), **make_batch())
    with record_routing(build_swapped_model()) as recorded, pytest.raises(RuntimeError, match="nothing was recorded"):
        recorded.indices  # noqa: B018
