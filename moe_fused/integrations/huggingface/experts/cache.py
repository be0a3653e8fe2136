"""Memoizes the validation of experts modules, also when the first call is under `torch.compile`."""

from collections.abc import Callable, Hashable
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, NoneType
from typing import Any

import torch
from torch import nn
from torch._dynamo.comptime import ComptimeContext, comptime
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.nn.utils.parametrize import type_before_parametrizations

from moe_fused.integrations.huggingface.models.cloning import MODULE_INTERNALS

CONSTANT_TYPES = (bool, int, float, str, NoneType, FunctionType, BuiltinFunctionType)
# A class's constants are listed from its first instance, but these may be set on only some of its layers.
OPTIONAL_CONSTANTS = ("limit", "swiglu_limit", "alpha", "swiglu_alpha")

_cache: dict[Hashable, tuple] = {}


def get_cache_key(experts: nn.Module) -> tuple[Hashable, ...]:
    """Return a key that is equal for modules that run the same code with the same constants, such as `limit`."""
    act_fn, gate = getattr(experts, "act_fn", None), experts._apply_gate
    key: list[Any] = [gate.__func__ if isinstance(gate, MethodType) else gate]
    for module in (experts, *(act_fn.modules() if isinstance(act_fn, nn.Module) else ())):
        cls = type_before_parametrizations(module)
        values = [getattr(module, name, None) for name in call_once(_list_constant_names, module, cls)]
        # Without `guard_scalar`, torch.compile would treat a float as a dynamic input.
        key += [cls, *(guard_scalar(value) if isinstance(value, float) else value for value in values)]
    return tuple(key)


def _list_constant_names(module: nn.Module) -> tuple[str, ...]:
    names = (
        name
        for name, value in vars(module).items()
        if name not in MODULE_INTERNALS and isinstance(value, CONSTANT_TYPES)
    )
    return (*names, *(name for name in OPTIONAL_CONSTANTS if not hasattr(module, name)))


def call_once[Module: nn.Module](function: Callable[[Module], tuple], module: Module, key: Hashable) -> tuple:
    """Return `function(module)`, memoized by `key`. `key` and the result are tuples of constants.

    `torch.compile` evaluates both steps while it traces, and keeps them out of the graph. It guards on the values in
    `key` and not on the identity of `module`, so layers with equal keys share one graph.
    """
    comptime(_fill_cache_while_tracing, partial(_fill_cache, function, module, key))
    return _read_cache(function, key)


def _fill_cache(function: Callable[..., tuple], module: nn.Module, key: Hashable) -> None:
    if (function, key) not in _cache:
        _cache[function, key] = function(module)


def _fill_cache_while_tracing(context: ComptimeContext) -> None:
    """Read the locals of `call_once` from the tracer. `assume_constant_result` takes no module on torch 2.11."""
    function, key = (context.get_local(name).as_python_constant() for name in ("function", "key"))
    traced_module: Any = context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker()
    _fill_cache(function, traced_module.value, key)


@torch.compiler.assume_constant_result
def _read_cache(function: Callable[..., tuple], key: Hashable) -> tuple:
    return _cache[function, key]
