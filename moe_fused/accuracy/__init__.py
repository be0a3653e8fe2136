"""Accuracy checks against the float64 reference, shared by `python -m moe_fused`, `compare_router` and the tests."""
