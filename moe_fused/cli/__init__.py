"""The implementation of `python -m moe_fused`."""
