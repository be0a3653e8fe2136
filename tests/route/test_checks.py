"""A bad argument raises before any launch, and the error names it."""

import inspect
import re
import subprocess
import sys

import pytest
import torch

import moe_fused
from moe_fused import FisherRao, Groups, Router, Takagi, neutral_basis, route, takagi_profile
from moe_fused.inputs import RouteConfig
from moe_fused.router import RouterOptions, RouterSettings
from moe_fused.routing import config

LOGITS = torch.zeros(3, 8)
IDS = torch.zeros(3, dtype=torch.int64)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": [[0.0, 1.0]]}, TypeError, "logits must be a tensor, got list"),
        ({"logits": LOGITS.long()}, TypeError, "logits must have one of the dtypes .* got torch.int64"),
        ({"logits": torch.tensor(1.0)}, ValueError, "logits must have shape"),
        ({"logits": torch.zeros(3, 1), "top_k": 1}, ValueError, "experts must be from 2 to 4096, got 1"),
        ({"logits": torch.zeros(1, 4097)}, ValueError, "experts must be from 2 to 4096, got 4097"),
        ({"top_k": 9}, ValueError, "top_k must be from 1 to 8, got 9"),
        ({"logits": torch.zeros(1, 64), "top_k": 33}, ValueError, "top_k must be from 1 to 32, got 33"),
        ({"top_k": 2.0}, TypeError, "top_k must be an int, got 2.0"),
        ({"balance_weight": -1}, ValueError, "balance_weight must be at least 0.0 and finite, got -1"),
        ({"z_weight": torch.nan}, ValueError, "z_weight .* got nan"),
        ({"z_weight": torch.tensor(1.0)}, TypeError, "z_weight must be a number"),
        ({"scale": 0}, ValueError, "scale must be above 0"),
        ({"score": "relu"}, ValueError, "score must be one of 'softmax', 'sigmoid', 'sqrtsoftplus'.*, got 'relu'"),
        ({"normalize": "no"}, TypeError, "normalize must be True or False"),
        ({"balance_scope": "global"}, ValueError, "balance_scope must be one of"),
        ({"index_dtype": torch.uint8}, ValueError, "index_dtype must be one of"),
        ({"backend": "cuda"}, ValueError, "backend must be one of"),
        ({"logits": LOGITS.double(), "backend": "triton"}, TypeError, "backend='triton' .* got torch.float64"),
        ({"fisher": torch.eye(8)}, TypeError, "fisher must be a FisherRao"),
        ({"fisher": FisherRao(neutral_basis(9, 3))}, ValueError, r"fisher.basis must have shape \[8, 3\], got \[9, 3"),
        ({"fisher": FisherRao}, TypeError, "fisher must be a FisherRao or None, got the class FisherRao itself"),
        ({"scale": [1.0]}, TypeError, r"scale must be a number, got \[1.0\]"),
        ({"return_probs": 0}, TypeError, "return_probs must be True or False, got 0"),
        ({"takagi": 1.0}, TypeError, "takagi must be a Takagi"),
        ({"takagi": Takagi(9, 1.0)}, ValueError, "takagi must be built for the input's 8 experts, got 9"),
        ({"takagi": Takagi(8, 1.0, depth=3)}, ValueError, "depth must be at most 2 for 8 experts without `leaves`"),
        ({"takagi": Takagi(8, 1.0).to("meta")}, ValueError, "takagi.ema must be on the input's device, cpu, got meta"),
        ({"bias": [0.0] * 8}, TypeError, "bias must be a tensor, a BiasBalancer"),
        ({"bias": torch.zeros(1, 8)}, ValueError, r"bias must have shape \[8\], got \[1, 8\]"),
        ({"groups": (2, 1)}, TypeError, "groups must be a Groups"),
        ({"groups": Groups(3, 1)}, ValueError, "groups.count must divide the 8 experts, got 3"),
        ({"groups": Groups(2, 3)}, ValueError, "groups.kept must be from 1 to 2, got 3"),
        ({"groups": Groups(8, 4)}, ValueError, "groups.top, for groups of 1, must be from 1 to 1, got 2"),
        ({"groups": Groups(4, 1), "top_k": 3}, ValueError, "top_k must be at most the 2 experts of the kept groups"),
        ({"mask": torch.ones(3)}, TypeError, "mask must have one of the dtypes"),
        ({"mask": IDS[:2]}, ValueError, r"mask must have shape \[3\], got \[2\]"),
        ({"mask": IDS.to("meta")}, ValueError, "mask must be on the input's device"),
        ({"leaves": IDS}, ValueError, "leaves .* needs `takagi`"),
        ({"indices": IDS}, ValueError, r"indices must have shape \[3, 2\], got \[3\]"),
        ({"loss_group": "world"}, TypeError, "loss_group must be a process group"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    route(LOGITS, 2)  # the memoized config must not be returned for an equal value of another type
    with pytest.raises(error, match=message):
        route(**{"logits": LOGITS, "top_k": 2, **change})


def test_the_profile_rejects_a_depth_past_the_limit():
    with pytest.raises(ValueError, match="depth must be from 1 to 5, got 6"):
        takagi_profile(torch.zeros(2), 6)


def test_the_kernels_reject_the_cpu_outside_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="start Python with TRITON_INTERPRET=1"):
        route(LOGITS, 2, backend="triton")


def test_the_reference_runs_without_triton():
    program = (
        "import sys; sys.modules['triton'] = None; import torch, moe_fused;"
        "print(moe_fused.route(torch.tensor([0.0, 2.0, 1.0]), 2).indices.tolist())"
    )
    assert subprocess.check_output([sys.executable, "-P", "-c", program], text=True).strip() == "[1, 2]"


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_a_score_that_a_backend_lacks_is_an_error(backend, device, monkeypatch):
    monkeypatch.setitem(config.OPTION_CHECKS, "score", lambda name, value: None)  # as if only its name had been added
    with pytest.raises(Exception, match=r"lacks? th(e|is) score"):
        route(LOGITS.to(device), 2, score="unwritten", backend=backend)


def test_an_unknown_option_is_named_beside_the_known_ones():
    with pytest.raises(TypeError, match=r"no option 'depth'.*balance_weight"):
        route(LOGITS, 2, depth=2)


def test_the_typed_options_are_exactly_those_that_route_accepts():
    values = {
        "score": "sigmoid",
        "normalize": False,
        "scale": 2.0,
        "groups": Groups(2, 1),
        "balance_weight": 0.1,
        "z_weight": 0.1,
        "entropy_weight": 0.1,
        "balance_scope": "sequence",
        "weights_dtype": torch.bfloat16,
        "index_dtype": torch.int32,
        "return_probs": True,
        "return_stats": True,
    }
    assert config.RouteOptions.__optional_keys__ == values.keys()
    route(LOGITS, 2, **values)
    for name in set(RouteConfig._fields) - values.keys() - inspect.signature(route).parameters.keys():
        with pytest.raises(TypeError, match=f"no option '{name}'"):
            route(LOGITS, 2, **{name: RouteConfig._field_defaults[name]})


def test_the_typed_options_of_router_are_its_keywords_and_those_of_route_that_do_not_depend_on_the_batch():
    def get_keywords(function):
        return {name for name, each in inspect.signature(function).parameters.items() if each.kind is each.KEYWORD_ONLY}

    settings = get_keywords(route) - {"mask", "leaves", "indices"} | config.RouteOptions.__optional_keys__
    assert RouterSettings.__optional_keys__ == settings
    assert RouterOptions.__optional_keys__ == settings | get_keywords(Router) - {"device", "dtype"}


@pytest.mark.parametrize("num_experts", [2, 8, 64])
@pytest.mark.parametrize("name", ["fisher", "takagi", "bias"])
@pytest.mark.parametrize("caller", ["route", "Router"])
def test_the_error_for_a_flag_in_place_of_a_module_shows_an_argument_that_works(caller, name, num_experts, device):
    logits = torch.randn(5, num_experts, device=device)

    def call(**options):
        return (
            route(logits, 1, **options)
            if caller == "route"
            else Router(num_experts, num_experts, 1, device=device, **options)(logits)
        )

    with pytest.raises(TypeError, match=f"{name} must be .* got True") as error:
        call(**{name: True})
    expression = re.search(rf"pass {name}=([^;]+)", str(error.value))[1]
    assert call(**{name: eval(expression, vars(moe_fused) | {"logits": logits})}).counts.sum() == 5
