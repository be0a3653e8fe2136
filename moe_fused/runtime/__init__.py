"""Shared code that runs Triton kernels from PyTorch. Only autograd.py and custom_op.py load without Triton."""
