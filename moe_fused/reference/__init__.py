"""The PyTorch reference implementation of the kernels, written to be read beside docs/mathematics.md."""
