"""However the inputs show the padding, only active tokens are counted."""

import pytest
import torch
from huggingface_models import make_batch
from original_routers import IS_OLDER_RELEASE
from swapped_models import build_swapped_model
from transformers import StaticCache

from moe_fused.integrations.huggingface import aux_loss, router_stats


def measure_routing(model, **inputs):
    model(**inputs)
    return aux_loss(model), router_stats(model)


def count_active_tokens(model, **inputs):
    (tokens,) = {int(layer.counts.sum()) // 3 for layer in measure_routing(model, **inputs)[1].values()}
    return tokens


def make_causal_mask(inputs):
    return (inputs["attention_mask"].bool()[:, None, None, :] & torch.ones(7, 7, dtype=torch.bool).tril()).clone()


@pytest.mark.parametrize("hidden", [None, -1e4, torch.finfo(torch.float32).min])
def test_a_four_dimensional_mask(hidden):
    model, inputs = build_swapped_model(), make_batch()
    mask = make_causal_mask(inputs) if hidden is None else torch.where(make_causal_mask(inputs), 0.0, hidden)
    torch.testing.assert_close(
        measure_routing(model, input_ids=inputs["input_ids"], attention_mask=mask), measure_routing(model, **inputs)
    )


def test_a_four_dimensional_mask_over_a_static_cache():
    model, inputs = build_swapped_model(), make_batch()
    mask, cache = torch.nn.functional.pad(make_causal_mask(inputs), (0, 5)), StaticCache(model.config, max_cache_len=12)
    ids, cache_input = inputs["input_ids"], {"past_key_values" if IS_OLDER_RELEASE else "cache": cache}
    assert count_active_tokens(model, input_ids=ids[:, :3], attention_mask=mask[:, :, :3], **cache_input) == 3 + 3
    assert count_active_tokens(model, input_ids=ids[:, 3:], attention_mask=mask[:, :, 3:], **cache_input) == 4 + 1


@pytest.mark.parametrize(
    ("pad", "positions"),
    [(5, [0, 1, 2]), (5, [0, 0, 0]), (0, [4, 5, 6])],
    ids=["a sequence of its own", "position 0", "pad tokens"],
)
def test_the_padding_of_a_packed_row_but_not_its_prompts_or_an_unlabelled_end(pad, positions):
    inputs = {
        "input_ids": [3, 4, 5, 6, 7, 8, 9, pad, pad, pad],
        "labels": [-100, 4, 5, -100, -100, 8, -100, -100, -100, -100],
        "position_ids": [0, 1, 2, 0, 1, 2, 3, *positions],
    }
    assert (
        count_active_tokens(build_swapped_model(), **{name: torch.tensor([row]) for name, row in inputs.items()}) == 7
    )


def test_router_mask_says_which_tokens_are_active():
    model, inputs = build_swapped_model(), make_batch()
    mask = inputs["attention_mask"]
    for each in (model, model.model):
        torch.testing.assert_close(
            measure_routing(each, input_ids=inputs["input_ids"], router_mask=mask), measure_routing(model, **inputs)
        )
    assert count_active_tokens(model, **inputs, router_mask=mask * torch.tensor([[0], [1]])) == 4


@pytest.mark.parametrize("mask", [torch.ones(2, 7), torch.ones(14).bool(), [[True] * 7] * 2, torch.ones(2, 5).bool()])
def test_a_bad_router_mask_is_rejected_and_forgotten(mask):
    model = build_swapped_model()
    with pytest.raises(ValueError, match="router_mask must"):
        model(**make_batch(), router_mask=mask)
    assert count_active_tokens(model, **make_batch()) == 11
