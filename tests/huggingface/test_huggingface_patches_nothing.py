"""Importing all of the package, swapping, training, saving and loading leave other libraries as they were.

It runs in a new process, which first does the same work without us, since libraries change themselves on first use.
"""

import contextlib
import importlib
import pkgutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

LIBRARIES = ("torch", "accelerate", "transformers", "peft")


def collect_functions_and_hooks():
    """Each callable in the libraries' modules and classes, and each global table of hooks, by its name."""
    actual = {}
    for path, module in list(sys.modules.items()):
        if path.partition(".")[0] not in LIBRARIES or not issubclass(type(module), types.ModuleType):
            continue
        members = dict(vars(module))
        for name, cls in list(members.items()):
            if issubclass(type(cls), type):
                members |= {f"{name}.{key}": value for key, value in vars(cls).items()}
        for name, value in members.items():
            if callable(value) or type(value) in (classmethod, property):
                actual[f"{path}.{name}"] = [value]
            elif "hook" in name.lower() and issubclass(type(value), dict | list):
                actual[f"{path}.{name}"] = list(value.values() if isinstance(value, dict) else value)
    return actual


def is_from_package(value):
    function = value.__func__ if type(value) in (classmethod, staticmethod) else value
    return type(function) is types.FunctionType and function.__globals__.get("__name__", "").startswith("moe_fused")


def find_changes_since(before):
    after = collect_functions_and_hooks()
    replaced = {name for name in before if list(map(id, before[name])) != list(map(id, after.get(name, [])))}
    return sorted(replaced | {name for name, values in after.items() if any(map(is_from_package, values))})


def run_workflow(directory, load, swap=lambda model: None, prepare=lambda trainer: trainer, track=lambda *_: None):
    import peft
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

    sizes = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4, "num_experts": 12}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_moe", moe_intermediate_size=8, **sizes))
    swap(model)
    ids, optimizer = torch.randint(32, (2, 7)), torch.optim.AdamW(model.parameters())
    track(model, optimizer)
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    model.save_pretrained(directory / "base")
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["gate"])
    model = peft.get_peft_model(load(AutoModelForCausalLM, directory / "base"), config)
    arguments = TrainingArguments(directory / "run", max_steps=2, use_cpu=True, disable_tqdm=True)
    prepare(Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in ids])).train()
    model.save_pretrained(directory / "adapter")
    return load(AutoModelForCausalLM, directory / "base"), directory / "adapter"


def main(directory):
    import peft
    import torch

    for name in ("triton", "megatron.core.transformer.moe.router", "torchtitan.models.common.moe"):
        with contextlib.suppress(ImportError):  # what these change is not our doing
            importlib.import_module(name)
    peft.PeftModel.from_pretrained(*run_workflow(directory / "original", lambda cls, path: cls.from_pretrained(path)))
    assert "moe_fused" not in sys.modules
    before = collect_functions_and_hooks()

    import moe_fused
    from moe_fused.integrations import huggingface as huggingface

    for module in pkgutil.walk_packages(moe_fused.__path__, "moe_fused."):
        with contextlib.suppress(ImportError):  # for a framework that is not installed
            importlib.import_module(module.name)

    def swap(model):
        methods = {"fisher": moe_fused.FisherRao(moe_fused.neutral_basis(12, 4)), "takagi": moe_fused.Takagi(12, 0.1)}
        huggingface.swap_routers(model, bias_rate=0.1, **methods)

    model = huggingface.load_adapter(
        *run_workflow(
            directory / "swapped", huggingface.from_pretrained, swap, huggingface.prepare_trainer, moe_fused.track
        )
    )
    huggingface.swap_routers(model := model.merge_and_unload(), fisher=None, balancer=None)
    huggingface.to_stock(model)
    assert find_changes_since(before) == []

    torch.nn.modules.module.register_module_forward_hook(print)  # the search does find such things
    peft.PeftModel.add_adapter = moe_fused.step
    actual = find_changes_since(before)
    assert {"torch.nn.modules.module._global_forward_hooks", "peft.PeftModel.add_adapter"} <= set(actual)


@pytest.mark.needs("accelerate", "peft")
def test_every_function_and_global_hook_of_other_libraries_is_as_it_was(tmp_path):
    subprocess.run([sys.executable, "-Wignore", __file__, tmp_path], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
