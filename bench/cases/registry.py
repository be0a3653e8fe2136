"""The registry of all cases, and the selection and order of the cases to run."""

import importlib.util
from collections.abc import Iterable, Sequence
from dataclasses import replace

from . import blocks, dispatch, experts, huggingface, megatron, modules, route, tokens
from .case import Case
from .shapes import STANDARD_SHAPES


def _index_by_name(cases: Iterable[Case]) -> dict[str, Case]:
    """Index `cases` by name. A case that is listed more than once gets the union of its flags."""
    table: dict[str, Case] = {}
    for case in cases:
        first = table.get(case.name, case)
        table[case.name] = replace(first, short=first.short or case.short, headline=first.headline or case.headline)
    return table


CASE_MODULES = [route, modules, dispatch, tokens]
CASE_MODULES += [huggingface, blocks, experts] if importlib.util.find_spec("transformers") else []
CASE_MODULES += [megatron] if importlib.util.find_spec("megatron") else []
BY_NAME = _index_by_name(case for file in CASE_MODULES for case in file.CASES)
EXPERTS_SHAPES = ("Qwen3 E=128 k=8", "OLMoE E=64 k=8")

# A run that exceeds its budget loses its last cases. It starts with these 30, which the README's claims need. The 15
# that compile slowest come first, so that they share one batch of workers.
FIRST = [
    "MoE block/Qwen3 E=128 k=8/16384/bf16",
    *(f"experts/{shape}/16384/{dtype}" for dtype in ("bf16", "fp16") for shape in EXPERTS_SHAPES),
    *(f"full/{shape.full_name}/16384/bf16" for shape in STANDARD_SHAPES),
    "sigmoid, bias and groups/E=256 k=8/16384/fp32",
    *(f"experts, decoding/{shape}/{size}/bf16" for shape in EXPERTS_SHAPES for size in experts.DECODING_TOKENS),
    *(f"plain/{shape.plain_name}/16384/bf16" for shape in STANDARD_SHAPES),
    *(f"experts, decoding/{EXPERTS_SHAPES[0]}/{size}/fp16" for size in experts.DECODING_TOKENS),
    "plain, decoding/E=256 k=8/1/bf16",
    *(f"experts/{EXPERTS_SHAPES[0]}/{size}/bf16" for size in (1024, 4096)),
]
# It ends with the cases whose names contain one of these: unusual distributions, and rarely used calls.
LAST = ("sharp logits", "large bias", "scaling/", " alone/", "step/", "by priority/", "after the gate/")


def _get_priority(case: Case) -> int:
    return FIRST.index(case.name) if case.name in FIRST else len(FIRST) + any(text in case.name for text in LAST)


def select_cases(form: str, patterns: Sequence[str], smoke: bool) -> list[Case]:
    """Return the cases of `form` ("short", "goals" or "all") whose name contains any of `patterns`, by priority."""
    cases = [
        case
        for case in BY_NAME.values()
        if any(pattern in case.name for pattern in patterns or [""])
        and {"short": case.short, "goals": case.headline, "all": True}[form]
    ]
    cases.sort(key=lambda case: (0 if case.short or form != "all" else 1 if case.headline else 2, _get_priority(case)))
    if smoke:  # cases that differ only in size are the same once shrunk
        cases = list({(case.job, case.shape, case.make_setup(smoke)): case for case in reversed(cases)}.values())[::-1]
    return cases
