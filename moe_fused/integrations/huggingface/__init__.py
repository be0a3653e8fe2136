"""Fused routers and experts for Hugging Face transformers models.

Each subpackage imports only those listed before it: `models`, `experts`, `routers`, `model_hooks`, `swapping`,
`checkpoints`, `training`.
"""

from moe_fused.integrations.huggingface import pickle_aliases  # noqa: F401  (registers the module paths of older pickles)
from moe_fused.integrations.huggingface.checkpoints.adapters import load_adapter
from moe_fused.integrations.huggingface.checkpoints.copy_weights import copy_moe_weights
from moe_fused.integrations.huggingface.checkpoints.export import to_stock
from moe_fused.integrations.huggingface.checkpoints.loading import from_pretrained
from moe_fused.integrations.huggingface.experts import forward  # noqa: F401  (registers the fused experts)
from moe_fused.integrations.huggingface.model_hooks.replay import RecordedRouting, record_routing, replay_routing
from moe_fused.integrations.huggingface.model_hooks.results import aux_loss, router_stats
from moe_fused.integrations.huggingface.routers.forward_context import LayerStats
from moe_fused.integrations.huggingface.swapping.calibration import calibrated_fisher
from moe_fused.integrations.huggingface.swapping.swap import swap_routers
from moe_fused.integrations.huggingface.training.trainer import prepare_trainer

__all__ = [
    "LayerStats",
    "RecordedRouting",
    "aux_loss",
    "calibrated_fisher",
    "copy_moe_weights",
    "from_pretrained",
    "load_adapter",
    "prepare_trainer",
    "record_routing",
    "replay_routing",
    "router_stats",
    "swap_routers",
    "to_stock",
]
