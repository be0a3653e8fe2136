import pytest
import torch
from property_testing import given, settings, st

from moe_fused.geometry import project
from moe_fused.geometry.basis import check_basis, neutral_basis, span_basis

SHAPES = [(2, 2), (3, 3), (4, 3), (8, 4), (8, 8), (27, 9), (64, 16), (256, 32)]


@pytest.mark.parametrize(("experts", "rank"), SHAPES)
def test_neutral_basis_has_a_constant_column_and_equal_rows(experts, rank):
    basis = neutral_basis(experts, rank)
    assert basis.dtype == torch.float32 and basis.is_contiguous()
    torch.testing.assert_close(basis.T @ basis, torch.eye(rank))
    torch.testing.assert_close(basis[:, 0], torch.full((experts,), experts**-0.5))
    torch.testing.assert_close(basis.square().sum(1), torch.full((experts,), rank / experts), rtol=1e-3, atol=0)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(3, 12).flatmap(lambda e: st.tuples(st.just(e), st.integers(3, e))), st.integers(0, 1000))
def test_neutral_basis_is_orthonormal_and_gives_every_expert_a_large_row_norm_at_any_rank(shape, seed):
    experts, rank = shape
    basis = neutral_basis(experts, rank, seed)
    torch.testing.assert_close(basis.T @ basis, torch.eye(rank))
    # Equal rows do not exist for an odd E at rank E - 1, so this is looser than the test above.
    assert basis.square().sum(1).min() > 0.8 * rank / experts


@pytest.mark.parametrize(("experts", "rank"), [(8, 4), (27, 9), (64, 16), (256, 32)])
def test_neutral_basis_leaves_no_expert_empty_unlike_a_random_basis(experts, rank):
    p = (0.5 * torch.randn(32 * experts, experts)).softmax(-1)
    random = torch.linalg.qr(torch.randn(experts, rank)).Q
    assert len(project(p, neutral_basis(experts, rank)).argmax(-1).unique()) == experts
    assert len(project(p, random).argmax(-1).unique()) < experts


def test_neutral_basis_depends_on_its_seed_alone():
    before = torch.get_rng_state()
    with torch.device("meta"):
        under_meta = neutral_basis(8, 4, seed=3)
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(under_meta, neutral_basis(8, 4, seed=3))
    assert not torch.equal(under_meta, neutral_basis(8, 4, seed=4))


@pytest.mark.parametrize(
    ("experts", "rank", "message"),
    [(8, 2, "rank must be from 3 to 8, got 2"), (8, 9, "rank"), (512, 257, "rank"), (1, 1, "num_experts")],
)
def test_neutral_basis_rejects_sizes_outside_the_limits(experts, rank, message):
    with pytest.raises(ValueError, match=message):
        neutral_basis(experts, rank)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_span_basis_passes_through_its_family(dtype, device):
    family = torch.randn(3, 16, device=device).softmax(-1)
    mixed_roots = torch.rand(20, 3, device=device) @ family.sqrt()
    members = mixed_roots.square() / mixed_roots.square().sum(-1, keepdim=True)
    basis = span_basis(members.to(dtype) if dtype != torch.float64 else family.double())
    assert basis.shape == (16, 3) and basis.device == family.device
    check_basis(basis)
    torch.testing.assert_close(project(family, basis), family, rtol=0, atol=max(1e-6, torch.finfo(dtype).eps))


def test_span_basis_of_a_lower_rank_keeps_the_most_frequent_directions():
    family = torch.eye(4)[[0, 0, 0, 2, 2, 3]]
    torch.testing.assert_close(span_basis(family, 2).abs(), torch.eye(4)[:, [0, 2]])


@pytest.mark.parametrize(
    ("family", "rank", "message"),
    [
        (torch.tensor([[0.5, 0.5], [0.5, 0.5]]), 2, "span 1 dimensions"),
        (torch.tensor([[1.5, -0.5]]), None, "must contain probabilities"),
        (torch.tensor([[0.5, float("nan")]]), None, "must contain probabilities"),
        (torch.tensor([[2.0, 1.0]]), None, "sums to 3"),
        (torch.zeros(0, 4), None, "number of distributions"),
        (torch.eye(257), None, "pass a rank of at most 256"),
    ],
)
def test_span_basis_names_the_invalid_input(family, rank, message):
    with pytest.raises(ValueError, match=message):
        span_basis(family, rank)


@pytest.mark.parametrize(
    ("basis", "error", "message"),
    [
        ([[1.0], [0.0]], TypeError, "tensor"),
        (torch.eye(4, dtype=torch.int64), TypeError, "torch.int64"),
        (torch.ones(4), ValueError, r"shape \[E, r\]"),
        (torch.eye(4)[:2], ValueError, "columns"),
        (torch.eye(4)[:, :0], ValueError, "columns"),
        (torch.eye(4097, 1), ValueError, "rows"),
        (torch.eye(4) / 0, ValueError, "finite"),
        (torch.eye(4) * 1.001, ValueError, "orthonormal"),
        (torch.eye(4, device="meta"), ValueError, "meta"),
    ],
)
def test_check_basis_names_the_argument_and_the_error(basis, error, message):
    with pytest.raises(error, match=message) as caught:
        check_basis(basis, "gate_basis")
    assert "gate_basis" in str(caught.value)
