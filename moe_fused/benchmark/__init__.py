"""`compare_router`, and the timers and PyTorch baselines that it shares with `python -m moe_fused` and bench/."""

from moe_fused.benchmark.router_report import RouterReport, compare_router

__all__ = ["RouterReport", "compare_router"]
