import torch

from .cli import main

torch.set_flush_denormal(True)  # a saturated softmax produces many denormals, which are slow on a CPU
main()
