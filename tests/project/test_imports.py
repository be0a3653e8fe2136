"""What the package's source imports and names: no cycle, and no private name of another library without a test."""

import ast
import graphlib
import pkgutil
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from original_routers import IS_OLDER_RELEASE
from torch import nn
from torch.distributed import fsdp
from transformers import AutoModel, MixtralConfig
from transformers.integrations import moe
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

ROOT = Path(__file__).parents[2]


def get_module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(("moe_fused", *parts) if parts[0] == "kernels" else parts).removesuffix(".__init__")


SOURCES = {
    get_module_name(path): list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    for directory in ("moe_fused", "kernels")
    for path in (ROOT / directory).rglob("*.py")
}


def find_imports(nodes):
    """Includes imports inside functions. `from package import module` imports the module, not the package."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in SOURCES else node.module


IMPORTS = {name: set(find_imports(nodes)) & SOURCES.keys() for name, nodes in SOURCES.items()}


def find_cycle(imports, depth):
    """Return the names in an import cycle, or None. Modules that share their first `depth` components are one node."""
    graph = defaultdict(set)
    for importer, modules in imports.items():
        for module in modules:
            source, target = (".".join(name.split(".")[:depth]) for name in (importer, module))
            graph[source] |= {target} - {source}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


@pytest.mark.parametrize("depth", range(2, 2 + max(name.count(".") for name in SOURCES)))
def test_no_two_packages_or_modules_import_each_other(depth):
    assert "moe_fused.routing.autograd" in IMPORTS["moe_fused.routing.api"]  # an import inside a function
    assert find_cycle(IMPORTS, depth) is None


def test_a_cycle_between_packages_is_found_when_their_modules_have_none():
    imports = {"root.a.high": {"root.b.middle"}, "root.b.middle": {"root.a.low"}}
    assert set(find_cycle(imports, depth=2)) == {"root.a", "root.b"}
    assert find_cycle(imports, depth=3) is None


def test_state_imports_nothing_that_is_built_on_it():
    state = {name for name in SOURCES if name.startswith("moe_fused.state.")}
    dependents = {name for name, modules in IMPORTS.items() if modules & state} - state
    assert "moe_fused.takagi" in dependents
    assert not {(name, module) for name in state for module in IMPORTS[name] & dependents}


def get_compiled_module_names():
    module = nn.Identity()
    module.compile(backend="eager")
    return vars(module)


def get_hooked_module_names():
    hooks = pytest.importorskip("accelerate.hooks")
    return vars(hooks.add_hook_to_module(nn.Identity(), hooks.AlignDevicesHook()))


def get_experts_names():
    return dir(MixtralExperts(MixtralConfig(hidden_size=8, intermediate_size=8)))


def get_newer_experts_names():
    if IS_OLDER_RELEASE:
        pytest.skip("the package does without these where transformers lacks them")
    return [*get_experts_names(), *moe.grouped_mm_experts_forward.__code__.co_names]


# Each private name that the package uses, and a function that lists the names where its library defines it.
PRIVATE_NAMES = {
    name: get_names
    for names, get_names in [
        ("_apply _save_to_state_dict _load_from_state_dict _buffers _parameters _modules", lambda: dir(nn.Module())),
        ("_forward_hooks _forward_pre_hooks", lambda: dir(nn.Module())),
        ("_replicate_for_data_parallel", lambda: dir(nn.Module)),
        ("_python_dispatch", lambda: [module.name for module in pkgutil.iter_modules(torch.utils.__path__)]),
        ("_disable_current_modes", lambda: dir(torch.utils._python_dispatch)),
        ("_compiled_call_impl", get_compiled_module_names),
        ("_version", lambda: dir(torch.Tensor)),
        ("_C _check _foreach_add_ _foreach_copy_ _foreach_lerp_ _foreach_zero_", lambda: dir(torch)),
        ("_current_level", lambda: dir(torch.autograd.forward_ad)),
        ("_current_graph_task_id _is_tracing _len_torch_dispatch_stack", lambda: dir(torch._C)),
        ("_c10d_functional", lambda: [name.partition("::")[0] for name in torch._C._dispatch_get_all_op_names()]),
        ("_functional_collectives", lambda: [module.name for module in pkgutil.iter_modules(dist.__path__)]),
        ("_unsafe_view", lambda: [name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names()]),
        ("_dynamo _functorch", lambda: [module.name for module in pkgutil.iter_modules(torch.__path__)]),
        ("_HYBRID_SHARD_ZERO2", lambda: fsdp.ShardingStrategy.__members__),
        ("_inter_node_pg", lambda: fsdp.FullyShardedDataParallel.__init__.__code__.co_names),
        ("_world", lambda: dir(dist.distributed_c10d)),
        ("_hf_hook _old_forward", get_hooked_module_names),
        ("_experts_implementation", lambda: dir(MixtralConfig())),
        ("_model_mapping", lambda: dir(AutoModel)),
        ("_apply_gate", get_experts_names),
        ("_is_expert_parallel _apply_post_expert_norm", get_newer_experts_names),
    ]
    for name in names.split()
}
# These are called or read, so tests fail without them: the first in tests/compiled, the rest in tests/frameworks.
TESTED_ELSEWHERE = {
    "_do_compile",
    *("_apply_aux_loss", "_apply_seq_aux_loss", "_apply_global_aux_loss", "_dense_route_indices_dtype"),
    *("_accumulate_expert_counts", "_reduce_token_partials", "_select_experts", "_zero_aux_losses"),
    *("_token_count_exchange", "_sync_token_count_exchange", "_dispatch_token_exchange", "_combine_token_exchange"),
    "_ep_process_group",
    # tests/huggingface/test_huggingface_experts.py
    *("_python_dispatch", "_disable_current_modes", "_disable_saved_tensors_hooks_during_tracing"),
    "_i_will_not_complain_if_bc_breaks_VariableTracker",
}
NAMED_TUPLES = {"_asdict", "_replace", "_fields", "_field_defaults", "_make"}  # public, for all their underscores


@pytest.mark.parametrize("name", PRIVATE_NAMES)
def test_a_private_name_is_still_there(name):
    assert name in PRIVATE_NAMES[name]()


def test_what_is_undocumented_is_still_so():
    assert isinstance(dist.distributed_c10d._world.pg_names, dict)


def test_no_other_private_name_is_used():
    used, ours = set(), set()
    for node in (node for nodes in SOURCES.values() for node in nodes):
        if isinstance(node, ast.Attribute):
            is_own = isinstance(node.ctx, ast.Store) and getattr(node.value, "id", None) == "self"
            (ours if is_own else used).add(node.attr)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("getattr", "hasattr", "setattr"):
            used.add(str(getattr(node.args[1], "value", "")))
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            ours.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            ours.add(node.id)
    used |= {part for nodes in SOURCES.values() for name in find_imports(nodes) for part in name.split(".")}
    used |= {node.name for nodes in SOURCES.values() for node in nodes if isinstance(node, ast.alias)}
    private = {name for name in used - ours if name.startswith("_") and not name.endswith("__")}
    assert not private - NAMED_TUPLES - TESTED_ELSEWHERE - PRIVATE_NAMES.keys(), "add these to PRIVATE_NAMES"
