"""Registers the module paths that pickles of versions 0.1 to 0.3 refer to."""

import sys
from functools import partial
from types import ModuleType

from moe_fused.integrations.huggingface.model_hooks import install, original_loss, replay, router_stack
from moe_fused.integrations.huggingface.models.cloning import create_instance
from moe_fused.integrations.huggingface.routers import forward_context, swapped_router
from moe_fused.integrations.huggingface.swapping import adapter_checks, saved_config

_ALIASES: dict[str, dict[str, object]] = {
    "adapters": {"_check_adapter_is_whole": adapter_checks.check_adapter_is_complete},
    "configs": {"_blank": partial(create_instance, saved_config.build_config_class)},
    "hooks": {"_before_head": install.capture_head_inputs, "_after_head": install.add_losses_to_output},
    "passes": {"LayerStats": forward_context.LayerStats},
    "replay": {"RecordedRouting": replay.RecordedRouting},
    "router": {"_blank": partial(create_instance, swapped_router.build_fused_class)},
    "stack": {"Stack": router_stack.RouterStack, "after_layer": router_stack.hook_layer_output},
    "stock_loss": {"_set_aside": original_loss.zero_coefficients, "_put_back": original_loss.restore_coefficients},
}
for _name, _members in _ALIASES.items():
    _module = ModuleType(f"{__name__.rpartition('.')[0]}.{_name}")
    vars(_module).update(_members)
    sys.modules[_module.__name__] = _module
