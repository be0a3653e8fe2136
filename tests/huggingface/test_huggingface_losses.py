"""With the methods on, their losses reach the gradient at the right scale."""

import copy
import gc
from functools import partial

import pytest
import torch
from huggingface_models import (
    HIDDEN,
    MODELS,
    assert_same_gradients,
    build_small_model,
    collect_gradients,
    compute_expected_loss,
    make_batch,
    make_takagi,
)
from integration_helpers import materialize_with_nan
from swapped_models import (
    build_swapped_model,
    collect_unwrapped_gradients,
    drop_labels,
    enable_checkpointing,
    make_fisher,
    train_step,
)
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForSequenceClassification, Qwen3MoeForCausalLM
from transformers.modeling_outputs import CausalLMOutput

from moe_fused import route, step
from moe_fused.integrations.huggingface import aux_loss, router_stats, swap_routers


def test_the_models_loss_includes_every_layers_loss(backend, device):
    original, model = build_small_model(device=device), build_swapped_model(device=device, backend=backend)
    expected, actual = compute_expected_loss(original, make_batch(device)), model(**make_batch(device)).loss
    torch.testing.assert_close(actual, expected)
    (1024 * expected).backward()
    (1024 * actual).backward()
    assert_same_gradients(collect_gradients(model), collect_gradients(original))


@pytest.mark.parametrize("mode", [None, "plain", "reentrant", "wrapped", "wrapped reentrant"])
def test_two_forward_passes_keep_their_own_masks_and_scales(mode, device):
    original, model = build_small_model(device=device), enable_checkpointing(build_swapped_model(device=device), mode)
    first, second = make_batch(device, (7, 2)), make_batch(device, (3, 6), seed=1)
    (compute_expected_loss(original, first) + 3 * compute_expected_loss(original, second)).backward()
    (model(**first).loss + 3 * model(**second).loss).backward()
    assert_same_gradients(collect_unwrapped_gradients(model), collect_gradients(original))


@pytest.mark.parametrize("model_type", MODELS)
def test_every_family_trains_alike_with_and_without_checkpointing(model_type, device):
    results = []
    for mode in (None, "reentrant"):
        model = enable_checkpointing(build_swapped_model(model_type, device, fisher=make_fisher(), z_weight=0.01), mode)
        output = model(**make_batch(device))
        task = build_small_model(model_type).loss_function(
            output.logits, make_batch(device)["labels"], model.config.vocab_size
        )
        torch.testing.assert_close(output.loss, task + aux_loss(model))
        assert aux_loss(model) > 0.01
        output.loss.backward()
        results.append(collect_gradients(model))
    assert_same_gradients(*results)


@pytest.mark.parametrize("mode", [None, "plain", "reentrant"])
def test_aux_loss_can_be_added_to_a_loss_from_outside_or_differentiated_alone(mode, device):
    original, model = build_small_model(device=device), enable_checkpointing(build_swapped_model(device=device), mode)
    inputs = make_batch(device)
    (compute_expected_loss(original, inputs) + compute_expected_loss(original, inputs, task_weight=0.0)).backward()
    logits = model(**drop_labels(inputs)).logits
    (model.loss_function(logits, inputs["labels"], model.config.vocab_size) + aux_loss(model)).backward()
    model.model(**drop_labels(inputs))
    aux_loss(model).backward()
    assert_same_gradients(collect_gradients(model), collect_gradients(original))


@pytest.mark.parametrize("mode", [None, "reentrant"])
def test_a_backward_pass_that_leaves_the_loss_out_raises(mode, device):
    model = enable_checkpointing(build_swapped_model(device=device), mode)
    with pytest.raises(RuntimeError, match=r"add `.*aux_loss\(model\)`"):
        model(**make_batch(device)).logits.sum().backward()


def test_a_second_backward_pass_does_not_reuse_the_firsts_scale(device):
    output = build_swapped_model(device=device)(**make_batch(device))
    output.loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="not part of the loss"):
        output.logits.sum().backward()


def test_evaluation_can_be_differentiated_without_the_loss(device):
    original, model = build_small_model(device=device).eval(), build_swapped_model(device=device).eval()
    for each in (original, model):
        each(**make_batch(device)).logits.square().sum().backward()
    assert_same_gradients(collect_gradients(model), collect_gradients(original))


def test_training_a_block_outside_the_model_raises(device):
    model = build_swapped_model(device=device)
    model(**make_batch(device)).loss.backward()
    with pytest.raises(RuntimeError, match="outside a call of the model"):
        model.model.layers[0].mlp(torch.randn(1, 3, HIDDEN, device=device))


def test_positional_arguments_and_tuples_give_the_same_loss(device):
    model, inputs = build_swapped_model(device=device), make_batch(device)
    actual = model(inputs["input_ids"], inputs["attention_mask"], None, None, None, inputs["labels"], return_dict=False)
    torch.testing.assert_close(actual[0], model(**inputs).loss)


def test_a_classifier_gets_the_entire_loss_as_its_own_ignores_the_token_count(device):
    original, model = (build_small_model(device=device, auto=AutoModelForSequenceClassification) for _ in range(2))
    swap_routers(model, takagi=make_takagi())
    inputs = make_batch(device) | {"labels": torch.tensor([0, 1], device=device), "num_items_in_batch": 8}
    torch.testing.assert_close(model(**inputs).loss, original(**inputs).loss + aux_loss(model))


def test_more_padding_changes_no_loss(backend, device):
    model = build_swapped_model(device=device, fisher=make_fisher(), z_weight=0.01, backend=backend)
    results = [
        (model(**make_batch(device, width=width)).loss, aux_loss(model), router_stats(model)) for width in (7, 12)
    ]
    torch.testing.assert_close(*results)


def test_only_the_new_tokens_count_after_a_cache(device):
    model, inputs = build_swapped_model(device=device), make_batch(device)
    first = model(inputs["input_ids"][:, :3], use_cache=True)
    cache_name = "cache" if "cache" in first else "past_key_values"
    model(inputs["input_ids"][:, 3:], inputs["attention_mask"], **{cache_name: first[cache_name]})
    assert [int(layer.counts.sum()) for layer in router_stats(model).values()] == [3 * (4 + 1)] * 2


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_the_fused_balance_loss_replaces_the_original_one(model_type, device):
    model = build_swapped_model(model_type, device)
    torch.testing.assert_close(
        model(**make_batch(device), output_router_logits=True).loss, model(**make_batch(device)).loss
    )


def test_a_z_loss_alone_leaves_the_original_balance_loss(device):
    original, model = (
        build_small_model("mixtral", device),
        build_swapped_model("mixtral", device, takagi=None, z_weight=0.5),
    )
    expected = original(**make_batch(device), output_router_logits=True)
    active = make_batch(device)["attention_mask"].flatten().bool()
    z = sum(logits[active].logsumexp(-1).square().mean() for logits in expected.router_logits)
    torch.testing.assert_close(model(**make_batch(device), output_router_logits=True).loss, expected.loss + 0.5 * z)


def test_router_stats_are_those_of_each_layers_active_tokens(device):
    model, inputs = build_swapped_model(device=device, fisher=make_fisher()), make_batch(device)
    all_logits = model(**inputs, output_router_logits=True).router_logits
    stats = router_stats(model)
    assert list(stats) == ["model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]
    for layer, logits in zip(stats.values(), all_logits, strict=True):
        active = logits[inputs["attention_mask"].flatten().bool()]
        expected = route(
            active, 3, fisher=make_fisher().to(device), takagi=make_takagi().to(device), backend="reference"
        )
        torch.testing.assert_close(layer, (expected.stats, expected.counts))


def test_generate_uses_the_projection_and_computes_no_loss(device):
    model = build_swapped_model(device=device, fisher=make_fisher()).eval()
    tokens = model.generate(make_batch(device)["input_ids"][:1], max_new_tokens=4)
    assert router_stats(model) == {}
    with pytest.raises(RuntimeError, match="needs a forward pass"):
        aux_loss(model)
    assert torch.equal(model(tokens).logits[0, 6:-1].argmax(-1), tokens[0, 7:])


@pytest.mark.parametrize("model_type", ["qwen3_moe", "glm4_moe"])
def test_generating_routes_by_the_updated_bias_as_a_forward_pass_does(model_type, backend, device):
    model = build_swapped_model(model_type, device, bias_rate=0.5, backend=backend)
    gate, hidden = model.eval().model.layers[0].mlp.gate, torch.randn(9, HIDDEN, device=device)
    before = gate(hidden)
    train_step(model, make_batch(device))
    expected = gate.eval()(hidden)
    with torch.no_grad():
        torch.testing.assert_close(gate(hidden), expected)
    assert not torch.equal(expected[2], before[2])


@pytest.mark.parametrize("projects", [True, False])
def test_generate_compiles_as_one_graph_with_the_methods_on(projects, device):
    torch.compiler.reset()
    model = build_small_model("glm4_moe", device, experts_implementation="batched_mm", num_hidden_layers=1).eval()
    swap_routers(model, fisher=make_fisher() if projects else None, takagi=make_takagi(), bias_rate=0.01)
    prompt = make_batch(device)["input_ids"][:1]
    expected = model.generate(prompt, max_new_tokens=3)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="eager")
    assert torch.equal(model.generate(prompt, max_new_tokens=3, cache_implementation="static"), expected)


def test_a_plain_swap_has_no_loss_to_read():
    model = build_swapped_model(takagi=None)
    with pytest.raises(ValueError, match="with none of them"):
        aux_loss(model)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "deepseek_v3", "deepseek_v4"])
@pytest.mark.parametrize("padding_is_in", ["attention_mask", "labels"])
def test_router_stats_after_a_plain_swap_are_those_of_a_swap_that_measures(padding_is_in, model_type, device):
    plain, measuring = (build_swapped_model(model_type, device, takagi=None, z_weight=weight) for weight in (0.0, 0.1))
    for model in (plain, measuring):
        model(**make_batch(device, seed=1))
        model(**{name: make_batch(device)[name] for name in ("input_ids", padding_is_in)})
    assert {int(layer.counts.sum()) for layer in router_stats(plain).values()} == {3 * (7 + 4)}
    torch.testing.assert_close(router_stats(plain), router_stats(measuring))
    plain.generate(make_batch(device)["input_ids"][:1], max_new_tokens=2)
    with pytest.raises(RuntimeError, match="not compiled and is given no cache"):
        router_stats(plain)


def test_a_plain_swap_keeps_the_logits_of_one_pass_and_no_graph():
    model, captured = build_swapped_model(takagi=None), []
    first, second = (layer.mlp.gate for layer in model.model.layers)
    first.register_forward_hook(lambda _, args, outputs: captured.append(StorageWeakRef(outputs[0].untyped_storage())))
    first.register_forward_pre_hook(lambda _, args: captured.append(StorageWeakRef(args[0].untyped_storage())))
    model(**make_batch())
    assert [reference.expired() for reference in captured] == [True, False]  # the gate's input, and its logits
    with second.register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(**make_batch())
    model.generate(make_batch()["input_ids"][:1], max_new_tokens=2)
    gc.collect()
    assert all(reference.expired() for reference in captured)


class WithPredictionLayer(Qwen3MoeForCausalLM):
    """An MoE block outside `model.model` predicts the token after next, from all tokens but the first."""

    def __init__(self, config):
        super().__init__(config)
        self.mtp = copy.deepcopy(self.model.layers[0].mlp)

    def forward(self, input_ids, attention_mask, labels=None):
        hidden = self.model(input_ids, attention_mask).last_hidden_state
        logits = self.lm_head(hidden)
        later = self.lm_head(self.mtp(hidden[:, :-1] + self.model.embed_tokens(input_ids[:, 1:])))
        task = logits.square().mean() + later.square().mean()
        return CausalLMOutput(logits=task) if labels is None else CausalLMOutput(loss=task, logits=logits)


@pytest.mark.parametrize("with_labels", [True, False], ids=["output.loss", "aux_loss"])
def test_a_router_outside_the_inner_model_trains(with_labels, device):
    original, inputs, captured = WithPredictionLayer(build_small_model().config).to(device), make_batch(device), []
    swap_routers(model := copy.deepcopy(original), z_weight=0.5)
    for block in (*(layer.mlp for layer in original.model.layers), original.mtp):
        block.gate.register_forward_hook(lambda _, args, out: captured.append(out[0]))
    expected, active = original(**inputs).loss, inputs["attention_mask"].bool()
    for logits, mask in zip(captured, (active, active, active[:, 1:]), strict=True):
        expected = expected + 0.5 * logits[mask.flatten()].logsumexp(-1).square().mean()
    actual = model(**inputs).loss if with_labels else model(**drop_labels(inputs)).logits + aux_loss(model)
    torch.testing.assert_close(actual, expected)
    torch.autograd.backward([actual, expected])
    assert_same_gradients(collect_gradients(model), collect_gradients(original))


@pytest.mark.parametrize(
    ("model_type", "name"), [("qwen3_moe", "balancer.bias"), ("glm4_moe", "e_score_correction_bias")]
)
def test_bias_rate_updates_the_bias_towards_the_mean_load(model_type, name, device):
    model = build_swapped_model(model_type, takagi=None, bias_rate=1e-3)
    gate = model.model.layers[0].mlp.gate
    before = gate.get_buffer(name).to(device, copy=True)
    train_step(model.to(device, torch.bfloat16), make_batch(device))
    counts = router_stats(model)["model.layers.0.mlp.gate"].counts
    assert [key for key in gate.state_dict() if "bias" in key] == [name]
    torch.testing.assert_close(gate.state_dict()[name], before + 1e-3 * (counts.float().mean() - counts).sign())


@pytest.mark.parametrize("mode", [None, "plain"])
def test_a_compiled_model_trains_as_the_eager_one(mode, device):
    torch.compiler.reset()
    build = partial(build_small_model, device=device, experts_implementation="batched_mm")
    eager, model = build(), enable_checkpointing(build(), mode)
    for each in (eager, model):
        swap_routers(each, fisher=make_fisher(), takagi=make_takagi())
    compiled = torch.compile(model, backend="inductor" if device.type == "cuda" else "aot_eager")
    for seed in range(2):
        train_step(eager, make_batch(device, seed=seed))
        train_step(compiled, make_batch(device, seed=seed))
    assert eager.model.layers[0].mlp.gate.takagi.steps == 2
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-5)


def test_going_back_to_a_checkpoint_drops_the_counts_pending_for_the_models_own_bias(device):
    model = build_swapped_model("glm4_moe", device, takagi=None, bias_rate=0.5)
    saved = copy.deepcopy(model.state_dict())
    model(**make_batch(device)).loss.backward()
    model.load_state_dict(saved)
    step(model)
    torch.testing.assert_close(model.state_dict(), saved, rtol=0, atol=0)


def test_a_model_swapped_on_the_meta_device_gets_its_starting_state(device):
    options = {"fisher": make_fisher(learn=True), "takagi": make_takagi(), "bias_rate": 0.01}
    with torch.device("meta"):
        model = build_small_model(device="meta")
    swap_routers(model, **options)
    materialize_with_nan(model, device).init_weights()
    actual, expected = (each.model.layers[0].mlp.gate.state_dict() for each in (model, build_swapped_model(**options)))
    torch.testing.assert_close(actual | {"weight": 0}, expected | {"weight": 0}, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("mode", [None, "reentrant"])
def test_aux_loss_after_a_reference_pass_is_the_policys(mode, device):
    original, model = build_small_model(device=device), enable_checkpointing(build_swapped_model(device=device), mode)
    inputs, other = make_batch(device), make_batch(device, (3, 6), seed=1)
    compute_expected_loss(original, inputs, task_weight=0.0).backward()
    model(**drop_labels(inputs))
    with torch.no_grad():
        model(**drop_labels(other))
        reference_loss = aux_loss(model)
    aux_loss(model).backward()
    assert_same_gradients(
        collect_gradients(model), {name: collect_gradients(original)[name] for name in collect_gradients(model)}
    )
    assert "model.layers.1.mlp.gate.weight" in collect_gradients(model)
    torch.testing.assert_close(reference_loss, compute_expected_loss(original, other, task_weight=0.0))
    assert aux_loss(model) == reference_loss  # now that the policy's has been differentiated


def test_adding_aux_loss_to_the_models_loss_raises(device):
    model = build_swapped_model(device=device)
    with pytest.raises(RuntimeError, match=r"twice: `output\.loss` already includes it"):
        (model(**make_batch(device)).loss + aux_loss(model)).backward()


@pytest.mark.parametrize("mode", [None, "reentrant"])
@pytest.mark.parametrize("options", [{}, {"takagi": None}], ids=["with a loss", "bias alone"])
def test_a_hook_that_replaces_the_weights_stops_neither_the_loss_nor_the_bias(options, mode, backend, device):
    original = build_small_model(device=device)
    model = enable_checkpointing(build_swapped_model(device=device, bias_rate=0.5, backend=backend, **options), mode)
    swap_routers(model, balance_weight=0.0 if options else make_takagi().weight)
    for layer in (*original.model.layers, *model.model.layers):
        layer.mlp.gate.register_forward_hook(lambda _, args, out: (out[0], torch.full_like(out[1], 0.3), out[2]))
    model(**make_batch(device)).loss.backward()
    if not options:
        compute_expected_loss(original, make_batch(device)).backward()
        assert_same_gradients(collect_gradients(model), collect_gradients(original))
    step(model)
    for name, (_, counts) in router_stats(model).items():
        torch.testing.assert_close(model.get_submodule(name).balancer.bias, (counts.float().mean() - counts).sign() / 2)


def test_a_layer_that_runs_twice_has_both_its_losses(device):
    original, model = build_small_model(device=device), build_swapped_model(device=device)
    for each in (original, model):
        each.model.layers[1] = each.model.layers[0]
        each.config.use_cache = False
    actual = model(**make_batch(device)).loss
    captured = []
    original.model.layers[0].mlp.gate.register_forward_hook(lambda _, args, out: captured.append(out[0]))
    expected, active = original(**make_batch(device)).loss, make_batch(device)["attention_mask"].flatten().bool()
    for logits in captured:
        expected = expected + route(logits[active], 3, takagi=make_takagi().to(device), balance_weight=5.0).aux_loss
    torch.autograd.backward([actual, expected])
    assert_same_gradients(collect_gradients(model), collect_gradients(original))


def test_output_aux_loss_is_the_loss_that_is_applied(device):
    original, model = build_small_model("mixtral", device), build_swapped_model("mixtral", device)
    assert model(**make_batch(device)).aux_loss is None
    inputs = make_batch(device) | {"output_router_logits": True}
    output = model(**inputs)
    torch.testing.assert_close(output.aux_loss, output.loss - original(**make_batch(device)).loss)
    assert model(**inputs, return_dict=False)[1] == output.aux_loss == model(**drop_labels(inputs))[0]
    beside_the_original_loss = build_swapped_model("mixtral", device, takagi=None, z_weight=0.5)
    torch.testing.assert_close(beside_the_original_loss(**inputs).aux_loss, original(**inputs).aux_loss)


def test_balance_scope_takes_each_row_alone(backend, device):
    original, inputs = build_small_model(device=device), make_batch(device)
    model = build_swapped_model(
        device=device, takagi=None, balance_weight=1.0, balance_scope="sequence", backend=backend
    )
    output = original(**drop_labels(inputs), output_router_logits=True)
    rows = [(logits[:7], logits[7:11]) for logits in output.router_logits]
    expected = sum(route(row, 3, balance_weight=0.5, backend="reference").aux_loss for pair in rows for row in pair)
    model(**inputs)
    torch.testing.assert_close(aux_loss(model), expected)


@pytest.mark.parametrize(
    ("options", "mode"), [({"bias_rate": 0.1}, "plain"), ({"fisher": make_fisher(), "balance_weight": 0.0}, None)]
)
def test_a_model_with_only_a_bias_or_a_projection_trains_as_one_graph(options, mode, device):
    torch.compiler.reset()
    # Qwen3's attention, where the `kernels` package has wrapped it, cannot be compiled inside a checkpoint.
    build = partial(build_small_model, "deepseek_v3", device, experts_implementation="batched_mm", num_hidden_layers=1)
    eager, model = build(), build()
    for each in (eager, enable_checkpointing(model, mode)):
        each.config.use_cache = False
        swap_routers(each, **options)
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    for seed in range(2):
        train_step(eager, make_batch(device, seed=seed))
        train_step(compiled, make_batch(device, seed=seed))
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-5)
    if mode is None:
        torch.testing.assert_close(router_stats(model), router_stats(eager))


def test_in_a_compiled_model_a_hook_that_replaces_the_weights_does_not_stop_the_bias(device):
    torch.compiler.reset()
    build = partial(build_small_model, "deepseek_v3", device, experts_implementation="batched_mm", num_hidden_layers=1)
    eager, model = build(), build()
    for each in (eager, enable_checkpointing(model, "plain")):
        each.config.use_cache = False
        swap_routers(each, bias_rate=0.1)
        gate = each.model.layers[0].mlp.gate
        gate.register_forward_hook(lambda _, args, out: (out[0], torch.full_like(out[1], 0.3), out[2]))
    train_step(eager, make_batch(device))
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    train_step(compiled, make_batch(device))
    assert not torch.equal(gate.e_score_correction_bias, build().model.layers[0].mlp.gate.e_score_correction_bias)
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-5)


def test_the_entropy_loss_is_summed_over_the_layers(device):
    original, model = (
        build_small_model("mixtral", device),
        build_swapped_model("mixtral", device, takagi=None, entropy_weight=0.5),
    )
    tokens = make_batch(device=device)["input_ids"]
    layers = original(tokens, output_router_logits=True).router_logits
    expected = 0.5 * sum(torch.distributions.Categorical(logits=logits).entropy().mean() for logits in layers)
    model(tokens)
    torch.testing.assert_close(aux_loss(model), expected)
