"""The `"moe_fused"` experts implementation."""
