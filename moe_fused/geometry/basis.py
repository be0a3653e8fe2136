"""Orthonormal bases [E, r] for the subsphere that the Fisher–Rao projection maps onto."""

import torch
from torch import Tensor

from moe_fused.checks import check_int
from moe_fused.limits import COMPLETED_BASIS_PADDING, MAX_EXPERTS, MAX_RANK, ORTHONORMAL_TOLERANCE

FP32_GRAM_TOLERANCE = 2e-6  # on each entry of UᵀU − I, allowing only for fp32 rounding
SUM_TOLERANCE = 1e-2  # on a distribution's sum: wide enough for a bf16 softmax
MAX_BALANCING_ITERATIONS = 200


def neutral_basis(num_experts: int, rank: int, seed: int = 0) -> Tensor:
    """Builds a basis whose projection favours no expert.

    The first column is constant, so the uniform distribution is a fixed point. The other columns give all rows
    the same norm, since an expert whose row has a smaller norm would receive no tokens.

    Args:
        num_experts: E, from 2 to 4,096.
        rank: from min(3, E) to min(E, 256).
        seed: of a private random generator.

    Returns:
        `[num_experts, rank]` fp32 on the CPU, with orthonormal columns.
    """
    check_int("num_experts", num_experts, 2, MAX_EXPERTS)
    check_int("rank", rank, min(3, num_experts), min(num_experts, MAX_RANK))
    check_int("seed", seed, 0, 2**63 - 1)
    generator = torch.Generator("cpu").manual_seed(seed)
    columns = torch.randn(num_experts, rank - 1, generator=generator, dtype=torch.float64, device="cpu")
    constant = torch.full_like(columns[:, :1], num_experts**-0.5)
    for _ in range(MAX_BALANCING_ITERATIONS):
        basis = _orthonormalize(torch.cat([constant, columns], dim=1))
        row_norms = basis[:, 1:].norm(dim=1, keepdim=True)
        if not 1e-7 * row_norms.max() < row_norms.max() - row_norms.min() < 0.999 * row_norms.max():
            break  # balanced, or a row has vanished and cannot be scaled
        columns = basis[:, 1:] / row_norms
    return basis.float().contiguous()


def span_basis(distributions: Tensor, rank: int | None = None) -> Tensor:
    """Fits the subsphere that lies closest to a family of distributions.

    Args:
        distributions: probabilities `[n, E]`, floats.
        rank: at most 256. The default is the lowest at which the subsphere contains every distribution.

    Returns:
        `[E, rank]` fp32 on the device of `distributions`, with orthonormal columns.
    """
    _check_matrix("distributions", distributions, "[n, E]")
    check_int("the number of distributions", distributions.shape[0], 1)
    check_int("the number of experts in distributions", distributions.shape[1], 2, MAX_EXPERTS)
    check_distributions("distributions", distributions)
    roots = distributions.detach().cpu().double().sqrt()
    return fit_basis(roots, rank, distributions.dtype).to(distributions.device)


def fit_basis(roots: Tensor, rank: int | None, dtype: torch.dtype) -> Tensor:
    """Computes `span_basis` from the float64 square roots `[n, E]` of distributions that were stored in `dtype`.

    The result depends only on rootsᵀ roots, so `roots` can be replaced by the R of its QR factorization.
    """
    _, singular_values, directions = torch.linalg.svd(roots, full_matrices=False)
    # Each root has a relative rounding error below eps, which bounds the error of every singular value by this.
    noise = max(torch.finfo(dtype).eps, 1e-12) * roots.norm()
    span_rank = int((singular_values > noise).sum())
    if rank is None and span_rank > MAX_RANK:
        raise ValueError(f"distributions span {span_rank} dimensions; pass a rank of at most {MAX_RANK}")
    rank = span_rank if rank is None else rank
    check_int(f"rank (the distributions span {span_rank} dimensions)", rank, 1, min(span_rank, MAX_RANK))
    return directions[:rank].T.float().contiguous()


def complete_basis(basis: Tensor) -> Tensor | None:
    """Extends `basis` `[E, r]` to an orthogonal `[E, E]` matrix, followed by COMPLETED_BASIS_PADDING zero columns.

    Returns None unless `basis` is orthonormal within FP32_GRAM_TOLERANCE.
    """
    if not _compute_gram_error(basis) <= FP32_GRAM_TOLERANCE:
        return None
    complement = torch.linalg.qr(basis.double(), mode="complete").Q[:, basis.shape[1] :]
    return torch.cat([basis, complement.to(basis.dtype), basis.new_zeros(len(basis), COMPLETED_BASIS_PADDING)], 1)


def check_basis(basis: Tensor, name: str = "basis") -> None:
    """Raises unless `basis` is a finite [E, r] matrix with orthonormal columns. Reads its values on the host."""
    _check_matrix(name, basis, "[E, r]")
    num_experts, rank = basis.shape
    check_int(f"the number of rows (experts) of {name}", num_experts, 2, MAX_EXPERTS)
    check_int(f"the number of columns (rank) of {name}", rank, 1, min(num_experts, MAX_RANK))
    if not basis.isfinite().all():
        raise ValueError(f"{name} must be finite, but contains NaN or inf")
    error = _compute_gram_error(basis)
    if error > ORTHONORMAL_TOLERANCE:
        raise ValueError(
            f"{name} must have orthonormal columns, but its Gram matrix is {error:.2g} from the identity "
            f"(at most {ORTHONORMAL_TOLERANCE:g} is allowed); use neutral_basis, span_basis or "
            "torch.linalg.qr, in float32"
        )


def check_distributions(name: str, distributions: Tensor) -> None:
    """Raises unless the last dimension is non-negative and sums to 1. Reads the values on the host."""
    values = distributions.detach()
    if not (values >= 0).all():
        raise ValueError(f"{name} must contain probabilities, but contains {values.min().item():g}")
    sums = values.sum(-1, dtype=torch.promote_types(values.dtype, torch.float32))
    invalid_sums = sums[(sums - 1).abs() > SUM_TOLERANCE]
    if invalid_sums.numel():
        raise ValueError(f"{name} must sum to 1 over the last dimension, but a row sums to {invalid_sums[0].item():g}")


def _compute_gram_error(basis: Tensor) -> float:
    values = basis.detach().cpu().double()
    return float((values.T @ values - torch.eye(basis.shape[1], dtype=torch.float64, device="cpu")).abs().max())


def _check_matrix(name: str, matrix: Tensor, shape: str) -> None:
    if not isinstance(matrix, Tensor) or not matrix.is_floating_point():
        actual = matrix.dtype if isinstance(matrix, Tensor) else type(matrix).__name__
        raise TypeError(f"{name} must be a floating-point tensor, got {actual}")
    if matrix.ndim != 2:
        raise ValueError(f"{name} must have shape {shape}, got {list(matrix.shape)}")
    if matrix.is_meta:
        raise ValueError(f"{name} is on the meta device and has no values; build it on the CPU")


def _orthonormalize(matrix: Tensor) -> Tensor:
    """Gram–Schmidt on the columns. Fixing the signs makes the result the same with any LAPACK."""
    q, r = torch.linalg.qr(matrix)
    return q * torch.where(r.diagonal() < 0, -1.0, 1.0)
