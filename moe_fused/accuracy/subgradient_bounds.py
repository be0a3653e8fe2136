"""Bounds the loss gradient's error at the non-differentiable points that docs/interface.md exempts.

Takagi's variation is a sum of terms |d|. Where d is nearly 0, fp32 cannot determine its sign, so the kernels may use
any subgradient from -1 to 1. That changes the gradient by at most 2 · |dLoss/d|d|| · |∇d|, summed over such terms.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

ZERO_TOLERANCE = 1e-6
MAX_BACKWARD_PASSES = 1024  # further terms share backward passes, which can only make the bound tighter


class SubgradientRecorder(TorchFunctionMode):
    """Run the reference inside this context manager. It records each differentiable call of `abs`."""

    def __init__(self) -> None:
        super().__init__()
        self.terms: list[tuple[Tensor, Tensor]] = []  # d and |d|

    def __torch_function__(
        self,
        function: Callable[..., Tensor],
        types: Sequence[type],
        args: Sequence[Tensor] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> Tensor:
        result = function(*args, **(kwargs or {}))
        if function in (torch.abs, Tensor.abs) and result.requires_grad:
            self.terms.append((args[0], result))
        return result

    def compute_bound(self, output: Tensor, grad_output: Tensor | None, source: Tensor) -> Tensor:
        """Return an elementwise error bound for d`output`/d`source`. Runs one backward pass for each term near 0."""

        def compute_gradient(output: Tensor, source: Tensor, grad_output: Tensor | None) -> Tensor:
            return torch.autograd.grad(output, source, grad_output, retain_graph=True, materialize_grads=True)[0]

        bound = torch.zeros_like(source)
        for argument, absolute in self.terms:
            derivatives = compute_gradient(output, absolute, grad_output)
            is_near_zero = (argument.abs() < ZERO_TOLERANCE) & (derivatives != 0)
            terms, weights = argument[is_near_zero], derivatives[is_near_zero]
            for start in range(min(len(terms), MAX_BACKWARD_PASSES)):
                part = slice(start, None, MAX_BACKWARD_PASSES)
                bound += 2 * compute_gradient(terms[part], source, weights[part]).abs()
        return bound
