"""`experts_implementation="moe_fused"` computes what transformers' own experts do."""

import copy
import importlib
import inspect
import re
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from huggingface_models import CHECKPOINTING, EXPERTS, HIDDEN, assert_same_gradients, collect_gradients, make_batch
from more_models import build_any_model, nan_in_unwritten_rows
from original_routers import skip_on_older_transformers
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, PreTrainedConfig
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, replace_with_fp8_linear
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, use_experts_implementation

from moe_fused import Activation
from moe_fused.experts.forward import apply_experts
from moe_fused.integrations.huggingface import swap_routers
from moe_fused.integrations.huggingface.experts.forward import _find_activation_fields, experts_forward

APPLY_EXPERTS = "moe_fused.integrations.huggingface.experts.forward.apply_experts"
WIDTH, TOKENS, TOP_K = 8, 10, 3
DECORATED = re.compile(r"^@use_experts_implementation(?:\([^)]*\))?\n(?:@.*\n)*class (\w+)", re.MULTILINE)
MODEL_DIRECTORIES = {
    name: path.parent.name
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    for name in DECORATED.findall(path.read_text(encoding="utf-8"))
}
ONE_OF_EACH_KIND = [
    "Qwen3MoeExperts",
    "AriaExperts",  # transposed
    "DeepseekV4Experts",  # its own gate
    "Gemma4TextExperts",  # another activation
    "Step3p7Experts",  # a limit after SiLU
    "Inkling2Experts",  # soft caps
    "GptOssExperts",  # biases, interleaved halves
    "MuseSparkExperts",  # a norm after SwiGLU
    "ErgoExperts",  # no gate, and a norm for each expert
]


class AnyConfig(PreTrainedConfig):
    """Resolves each model's attribute names for the sizes. The limits are low, so that the clamps are active."""

    def __getattr__(self, name):
        for pattern, value in {
            r"^(moe_)?(n|num)_(local_|routed_)?experts$": EXPERTS,
            r"intermediate_size$|^expert_(ffn_)?hidden_size$": WIDTH,
            r"^(hidden_size|moe_hidden_size|moe_latent_size)$": HIDDEN,
            r"^mlp_hidden_act$": "relu2",
            r"hidden_act(ivation)?$": "silu",
            r"(limit|softcap\w*|alpha)$": 0.7,
            r"^swiglu_limits$": [0.7],
            r"^limit_after_act$": True,
            r"_eps$": 1e-6,
        }.items():
            if re.search(pattern, name):
                return value
        raise AttributeError(name)


def build_experts(class_name, device, **settings):
    if class_name not in MODEL_DIRECTORIES:
        skip_on_older_transformers(class_name)
    directory = MODEL_DIRECTORIES[class_name]
    cls = getattr(importlib.import_module(f"transformers.models.{directory}.modeling_{directory}"), class_name)
    config = AnyConfig(experts_implementation="eager", hidden_activation="gelu_pytorch_tanh", **settings)
    experts = cls(config, layer_idx=0) if "layer_idx" in inspect.signature(cls).parameters else cls(config)
    for weight in experts.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    if hasattr(experts, "limit"):
        experts.limit = 0.7
    return experts.to(device)


def make_inputs(device, tokens=TOKENS):
    """The last expert gets no token."""
    indices = torch.rand(tokens, EXPERTS - 1, device=device).topk(TOP_K).indices
    return torch.randn(tokens, HIDDEN, device=device), indices, torch.rand(tokens, TOP_K, device=device)


def compute_output_and_gradients(experts, forward, hidden, indices, weights):
    experts.zero_grad()
    hidden, weights = hidden.clone().requires_grad_(), weights.clone().requires_grad_()
    output = forward(hidden, indices, weights)
    output.backward(torch.arange(output.numel(), device=output.device).cos().view_as(output).to(output.dtype))
    return output, collect_gradients(experts) | {"hidden": hidden.grad, "weights": weights.grad}


def assert_same(actual, expected):
    torch.testing.assert_close(actual[0], expected[0])
    assert_same_gradients(actual[1], expected[1])


def assert_matches_its_loop(experts, backend, inputs):
    actual = compute_output_and_gradients(experts, partial(experts_forward, experts, backend=backend), *inputs)
    assert_same(actual, compute_output_and_gradients(experts, experts, *inputs))


def test_the_search_for_experts_classes_finds_them():
    assert {"MixtralExperts", "GptOssExperts", "NemotronHExperts"} <= MODEL_DIRECTORIES.keys()


@pytest.fixture
def activations(monkeypatch):
    """The fused activations passed to `apply_experts`, starting from an empty validation cache."""
    seen = []

    def record_activation(experts, *arguments):
        if isinstance(experts.activation, Activation):
            seen.append(experts.activation)
        return apply_experts(experts, *arguments)

    monkeypatch.setattr(APPLY_EXPERTS, record_activation)
    monkeypatch.setattr("moe_fused.integrations.huggingface.experts.cache._cache", {})
    return seen


@pytest.mark.parametrize("class_name", MODEL_DIRECTORIES)
def test_every_experts_class_matches_its_own_loop_with_a_fused_activation(class_name, device, activations):
    assert_matches_its_loop(build_experts(class_name, device), "reference", make_inputs(device))
    assert len(activations) == 2  # in the check, and in the call


def test_experts_are_checked_once_and_again_when_a_constant_changes(device, activations):
    first, second = (build_experts("DeepseekV4Experts", device) for _ in range(2))
    for experts, limit in [(first, 0.7), (second, 0.7), (first, 0.2)]:
        experts.limit = limit
        assert_matches_its_loop(experts, "reference", make_inputs(device))
    assert [each.limit for each in activations] == [0.7, 0.7, 0.7, 0.2, 0.2]


def clamp_gate_on_both_sides(experts, rows):
    gate, up = rows.clamp(-experts.limit, experts.limit).chunk(2, -1)
    return F.silu(gate) * up


def clamp_with_straight_through_gradient(experts, rows):
    gate, up = rows.chunk(2, -1)
    return F.silu(gate.clamp(max=experts.limit)) * (up + (up.clamp(-experts.limit, experts.limit) - up).detach())


def clamp_at_hard_coded_limit(experts, rows):
    gate, up = rows.chunk(2, -1)
    return F.silu(gate.clamp(max=3000)) * up


def apply_exact_gelu(experts, rows):
    gate, up = rows.chunk(2, -1)
    return F.gelu(gate) * up


@pytest.mark.parametrize(
    "change",
    [clamp_gate_on_both_sides, clamp_with_straight_through_gradient, clamp_at_hard_coded_limit, apply_exact_gelu],
)
def test_an_activation_that_a_release_has_changed_runs_as_the_model_has_it(change, device, activations, monkeypatch):
    experts = build_experts("DeepseekV4Experts", device)
    monkeypatch.setattr(type(experts), "_apply_gate", change)
    with pytest.warns(UserWarning, match="no kernel for the activation of DeepseekV4Experts"):
        assert_matches_its_loop(experts, "reference", make_inputs(device))
    assert not activations


@pytest.mark.parametrize("compiled", [False, True])
def test_a_loop_that_a_release_has_changed_is_rejected(compiled, device):
    experts = build_experts("MixtralExperts", device)
    loop = type(experts).forward.__wrapped__

    @use_experts_implementation
    class Scaled(type(experts)):
        def forward(self, *inputs):
            return 1.01 * loop(self, *inputs)

    experts.__class__, experts.config._experts_implementation = Scaled, "moe_fused"
    if compiled:
        experts.compile(fullgraph=True, backend="eager")
    with pytest.raises(RuntimeError, match="does not compute what Scaled of transformers"):
        experts(*make_inputs(device))


def test_the_check_draws_no_random_numbers_and_is_unseen_by_selective_checkpointing(device, activations):
    experts, inputs = build_experts("GptOssExperts", device), make_inputs(device)
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.sigmoid.default])
    forward = partial(checkpoint, experts_forward, experts, use_reentrant=False, context_fn=contexts)
    state = torch.get_rng_state()
    assert_same(
        compute_output_and_gradients(experts, forward, *inputs), compute_output_and_gradients(experts, experts, *inputs)
    )
    assert len(activations) == 3 and torch.equal(torch.get_rng_state(), state)


def run_with_default_device(function):
    with torch.device("meta"):
        return function()


def run_with_gradient_transform(function):
    return torch.func.grad(lambda x: (x.square(), function()), has_aux=True)(torch.ones(()))[1]


CALLER_MODES = {
    "inference_mode": lambda function: torch.inference_mode()(function)(),
    "autocast": lambda function: torch.autocast("cpu", torch.bfloat16)(function)(),
    "default_device": run_with_default_device,
    "func_grad": run_with_gradient_transform,
}


@pytest.mark.parametrize("mode", CALLER_MODES)
def test_the_check_does_not_depend_on_the_callers_modes(mode):
    experts, fields = build_experts("DeepseekV4Experts", "cpu"), {}
    CALLER_MODES[mode](lambda: fields.update(_find_activation_fields(experts)) or ())
    assert Activation(**fields) == Activation(limit=0.7)


@pytest.mark.parametrize("dynamic", [None, True])
def test_layers_compiled_one_by_one_keep_their_own_constants_and_share_graphs(
    dynamic, device, activations, monkeypatch
):
    monkeypatch.setattr(APPLY_EXPERTS, apply_experts)
    torch.compiler.reset()
    inputs = make_inputs(device)
    forward = torch.compile(experts_forward, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for limit in [0.7, 0.3, 0.7]:
        experts = build_experts("DeepseekV4Experts", device)
        experts.limit = limit
        torch.testing.assert_close(forward(experts, *inputs), experts(*inputs))
    with torch.compiler.set_stance("fail_on_recompile"):
        forward(build_experts("DeepseekV4Experts", device), *inputs)


def test_in_fp16_a_weight_does_not_overflow_an_activation(backend, device):
    experts = build_experts("Qwen3MoeExperts", device).half().requires_grad_(False)
    experts.gate_up_proj.fill_(128 / HIDDEN)  # silu(128) · 128 = 16,384, which a weight of 8 takes past 65,504
    experts.down_proj.fill_(2**-10 / WIDTH)
    hidden, weights = torch.ones(1, HIDDEN, device=device).half(), torch.full((1, 1), 8.0, device=device).half()
    output = experts_forward(experts, hidden, torch.zeros(1, 1, device=device).long(), weights, backend=backend)
    assert output.tolist() == [[128] * HIDDEN]


@pytest.mark.parametrize("sizes", [{"moe_intermediate_size": 10}, {"hidden_size": 7}, {"num_experts": 1030}], ids=str)
def test_sizes_that_grouped_mm_rejects(sizes, device):
    experts = build_experts("Qwen3MoeExperts", device, **sizes)
    _, _, weights = make_inputs(device)
    indices = experts.num_experts - 1 - torch.rand(TOKENS, 12, device=device).topk(TOP_K).indices
    assert_matches_its_loop(experts, "auto", (torch.randn(TOKENS, experts.hidden_dim, device=device), indices, weights))


@pytest.mark.parametrize("inner_size", [8, 10])
def test_under_autocast_the_matmuls_stay_in_the_weights_dtype(inner_size, device):
    experts, inputs = build_experts("Qwen3MoeExperts", device, moe_intermediate_size=inner_size), make_inputs(device)
    with torch.autocast(device.type, torch.bfloat16):
        output = experts_forward(experts, *inputs)
    torch.testing.assert_close(output, experts(*inputs))


def test_a_subclass_may_decorate_a_forward_of_its_own(device, activations):
    experts, inputs = build_experts("Qwen3MoeExperts", device), make_inputs(device)
    expected = 2 * experts(*inputs)

    class Doubled(type(experts)):
        @torch.no_grad()
        def forward(self, *inputs):
            return 2 * super().forward(*inputs)

    experts.__class__, experts.config._experts_implementation = Doubled, "moe_fused"
    torch.testing.assert_close(experts(*inputs), expected)


@pytest.mark.filterwarnings("ignore:moe_fused has no kernel")
def test_a_gate_or_a_limit_that_only_some_layers_have(device, activations, monkeypatch):
    def apply_limited_gate(experts, rows):
        return Activation(limit=getattr(experts, "limit", None))(rows)

    layers = [build_experts("DeepseekV4Experts", device) for _ in range(4)]
    monkeypatch.setattr(type(layers[0]), "_apply_gate", apply_limited_gate)
    del layers[0].limit
    layers[2]._apply_gate = lambda rows: F.silu(rows[:, :WIDTH]) * rows[:, WIDTH:]
    layers[3]._apply_gate = lambda rows: rows[:, :WIDTH] * rows[:, WIDTH:]
    for experts in layers:
        assert_matches_its_loop(experts, "reference", make_inputs(device))


def test_fp8_experts_go_to_the_function_that_they_have_by_default(monkeypatch):
    models = [build_any_model("qwen3_moe", experts_implementation=name) for name in (None, "moe_fused")]
    default = models[0].config._experts_implementation
    # transformers' FP8 kernels need a GPU, and come from the Hub.
    monkeypatch.setitem(ALL_FP8_EXPERTS_FUNCTIONS._local_mapping, default, lambda experts, *inputs: (experts, inputs))
    replace_with_fp8_linear(models[1], quantization_config=FineGrainedFP8Config(weight_block_size=(8, 8)))
    experts, inputs = models[1].model.layers[0].mlp.experts, make_inputs("cpu")
    with pytest.warns(UserWarning, match="no FP8 GEMMs"):
        assert experts(*inputs) == (experts, inputs)


@pytest.mark.parametrize("class_name", ONE_OF_EACH_KIND)
def test_each_kind_of_experts_runs_on_the_kernels(class_name, device):
    assert_matches_its_loop(build_experts(class_name, device), "triton", make_inputs(device))


@pytest.mark.filterwarnings("ignore:moe_fused has no kernel")
@pytest.mark.parametrize("class_name", [*ONE_OF_EACH_KIND, "NemotronHExperts"])
def test_the_slots_of_another_rank_add_nothing_and_spread_no_nan(class_name, backend, device):
    experts = build_experts(class_name, device, mlp_hidden_act="prelu")  # an activation with a parameter
    hidden, indices, weights = make_inputs(device)
    is_remote = indices % 3 == 0
    expected = compute_output_and_gradients(
        experts, lambda x, i, w: experts(x, i, w * ~is_remote), hidden, indices, weights
    )
    experts._is_expert_parallel = True
    with nan_in_unwritten_rows():
        forward = partial(experts_forward, experts, backend=backend)
        actual = compute_output_and_gradients(
            experts, forward, hidden, indices.masked_fill(is_remote, EXPERTS), weights
        )
    assert_same(actual, expected)


@pytest.mark.parametrize("class_name", ["Qwen3MoeExperts", "GptOssExperts"])
@pytest.mark.parametrize("hidden_dtype", [torch.bfloat16, torch.float32])
def test_bf16_experts_are_as_accurate_as_transformers_grouped_ones(class_name, hidden_dtype, backend, device):
    experts = build_experts(class_name, device).bfloat16()
    experts.limit = 7.0  # out of reach: a rounding across a limit zeroes that gradient
    hidden, indices, weights = make_inputs(device, tokens=64)
    hidden, exact = hidden.bfloat16(), copy.deepcopy(experts).double()
    expected = compute_output_and_gradients(exact, exact, hidden.double(), indices, weights.double())

    def compute_errors(forward):
        output, grads = compute_output_and_gradients(
            experts, partial(forward, experts), hidden.to(hidden_dtype), indices, weights
        )
        assert output.dtype == hidden_dtype
        return torch.stack([(output - expected[0]).norm(), *((grads[x] - expected[1][x]).norm() for x in grads)])

    assert (
        compute_errors(partial(experts_forward, backend=backend))
        <= 1.5 * compute_errors(ALL_EXPERTS_FUNCTIONS["grouped_mm"])
    ).all()


def test_an_empty_batch_gives_gradients_of_zero(backend, device):
    experts = build_experts("Qwen3MoeExperts", device)
    forward = partial(experts_forward, experts, backend=backend)
    output, grads = compute_output_and_gradients(experts, forward, *make_inputs(device, tokens=0))
    assert output.shape == (0, HIDDEN)
    assert len(grads) == 4
    assert not any(grad.any() for grad in grads.values())


def test_swiglu_experts_do_not_keep_their_outputs_for_the_backward_pass(device):
    experts, shapes = build_experts("Qwen3MoeExperts", device, moe_intermediate_size=12), []
    hidden, indices, weights = make_inputs(device)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape) or x, lambda x: x):
        experts_forward(experts, hidden.requires_grad_(), indices, weights.requires_grad_(), backend="triton")
    widths = [shape[1] for shape in shapes if len(shape) == 2 and shape[0] == TOKENS * TOP_K]
    assert widths == [24]  # the pre-activation is the only saved tensor with a row for each slot


@pytest.fixture
def calls(monkeypatch):
    """The experts modules that have run through `experts_forward`."""
    seen, registered = [], ALL_EXPERTS_FUNCTIONS["moe_fused"]
    assert registered is experts_forward
    ALL_EXPERTS_FUNCTIONS["moe_fused"] = lambda experts, *args, **kwargs: (
        seen.append(experts) or registered(experts, *args, **kwargs)
    )
    yield seen
    del ALL_EXPERTS_FUNCTIONS["moe_fused"]


def build_original_and_fused(model_type, device, swap):
    original, fused = (
        build_any_model(model_type, device, experts_implementation=name) for name in ("eager", "moe_fused")
    )
    if swap:
        swap_routers(fused)
    return original, fused


def compute_logits_and_gradients(model, device):
    output = model(**make_batch(device))
    output.loss.backward()
    return output.logits, collect_gradients(model)


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("model_type", ["mixtral", "deepseek_v3", "gpt_oss", "granitemoe", "longcat_flash", "zaya"])
def test_a_model_trains_and_generates_as_the_original(model_type, swap, device, calls):
    original, fused = build_original_and_fused(model_type, device, swap)
    assert_same(compute_logits_and_gradients(fused, device), compute_logits_and_gradients(original, device))
    prompt = {name: make_batch(device)[name].flip(1) for name in ("input_ids", "attention_mask")}
    assert torch.equal(*(model.eval().generate(**prompt, max_new_tokens=3) for model in (fused, original)))
    assert len(calls) == 2 * (1 + 3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_original_gradients(reentrant, backend, device, calls):
    original, fused = build_original_and_fused("qwen3_moe", device, swap=reentrant)
    ALL_EXPERTS_FUNCTIONS["moe_fused"] = partial(ALL_EXPERTS_FUNCTIONS["moe_fused"], backend=backend)
    getattr(fused, f"{CHECKPOINTING}_enable")({"use_reentrant": reentrant})
    assert_same(compute_logits_and_gradients(fused, device), compute_logits_and_gradients(original, device))
    assert len(calls) == 2 * 2


@pytest.mark.parametrize(("swap", "backend"), [(False, "auto"), (True, "auto"), (True, "triton")])
def test_lora_on_the_experts_gets_the_original_gradients(swap, backend, device, calls):
    peft = pytest.importorskip("peft")
    ALL_EXPERTS_FUNCTIONS["moe_fused"] = partial(ALL_EXPERTS_FUNCTIONS["moe_fused"], backend=backend)

    def add_lora_to_experts(model):
        torch.manual_seed(0)
        targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
        return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets))

    expected, actual = (
        compute_logits_and_gradients(add_lora_to_experts(model), device)
        for model in build_original_and_fused("qwen3_moe", device, swap)
    )
    assert sum("experts" in name for name in actual[1]) == 8
    assert_same(actual, expected)
    assert len(calls) == 2


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_a_model_compiles_as_one_graph(model_type, device):
    torch.compiler.reset()
    original, fused = (
        build_any_model(model_type, device, experts_implementation=name, num_hidden_layers=1)
        for name in ("eager", "moe_fused")
    )
    swap_routers(fused)
    fused.compile(fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    assert_same(compute_logits_and_gradients(fused, device), compute_logits_and_gradients(original, device))


def test_generating_compiled_with_a_static_cache_reads_no_offsets_on_the_host(device, monkeypatch):
    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._global_mapping, "moe_fused", partial(experts_forward, backend="triton"))
    torch.compiler.reset()
    original, fused = (
        build_any_model("qwen3_moe", device, experts_implementation=name, num_hidden_layers=1).eval()
        for name in ("eager", "moe_fused")
    )
    graphs, block = [], fused.model.layers[0].mlp
    block.compile(fullgraph=True, dynamic=False, backend=lambda graph, _: graphs.append(graph.code) or graph)
    prompt = {"input_ids": make_batch(device)["input_ids"][:1], "max_new_tokens": 3, "disable_compile": True}
    assert torch.equal(fused.generate(**prompt, cache_implementation="static"), original.generate(**prompt))
    assert "grouped" not in graphs[-1] and "fused_experts" in graphs[-1]


def test_the_implementation_is_selected_at_loading_or_later_and_is_not_saved(tmp_path, calls):
    build_any_model("qwen3_moe", experts_implementation="moe_fused").save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = model(**make_batch()).logits
    assert not calls
    model.set_experts_implementation("moe_fused")
    for each in (
        model,
        AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moe_fused"),
    ):
        torch.testing.assert_close(each(**make_batch()).logits, expected)
    assert len(calls) == 4
