"""Permutes tokens into per-expert segments and back. A call runs through these modules in order:

api.py            validates the arguments and selects a backend
operators.py      connects the launches to autograd and `torch.compile`
sort.py           launches the kernels of `dispatch_plan`, and launch.py all others, with the outputs from buffers.py
"""

from moe_fused.types import DispatchPlan

__all__ = ["DispatchPlan"]  # pickled plans name `moe_fused.dispatch.DispatchPlan`
