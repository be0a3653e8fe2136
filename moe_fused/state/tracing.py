"""A separate module that is imported only while `torch.compile` traces, because the decorator imports Dynamo."""

from collections.abc import Callable

import torch


@torch.compiler.assume_constant_result
def run_at_trace_time(function: Callable[[], None]) -> None:
    """Calls `function` on the real modules and tensors during tracing, and adds nothing to the graph."""
    function()
