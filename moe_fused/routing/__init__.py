"""Top-k routing with its losses. A call runs through these modules in order:

api.py            validates the tensors and selects a backend
config.py         validates the options
autograd.py       connects the kernels to autograd; under `torch.compile`, through operators.py
launch.py         launches the kernels of kernels/route and kernels/backward, with the compile-time configuration from
                  kernel_config.py and the outputs from buffers.py
"""
