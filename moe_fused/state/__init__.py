"""Buffers that training updates without gradients: their precision, their accumulators and their commit."""
