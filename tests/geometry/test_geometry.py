import math

import pytest
import torch
from integration_helpers import run_snippets
from property_testing import given, settings, st
from sphere_oracle import remove_radial_component, rotate_along_geodesic
from torch.testing import assert_close

from moe_fused.geometry import distance, from_sphere, geodesic_step, project, slerp, to_sphere
from moe_fused.geometry.basis import neutral_basis


def sample_distributions(*shape, dtype=torch.float64, device="cpu"):
    return torch.randn(*shape, dtype=dtype, device=device).softmax(-1)


def test_the_sphere_has_radius_two_and_maps_back(device):
    p = sample_distributions(5, 7, device=device)
    assert_close(to_sphere(p).norm(dim=-1), p.new_full((5,), 2.0))
    assert_close(from_sphere(to_sphere(p)), p)
    assert_close(from_sphere(-3 * to_sphere(p)), p)


def test_distance_is_twice_the_arccosine_of_the_bhattacharyya_coefficient():
    p, q = sample_distributions(2, 9, 6)
    assert_close(distance(p, q), 2 * (p * q).sqrt().sum(-1).acos())


def test_slerp_agrees_with_a_matrix_exponential():
    p, t = sample_distributions(9, 6), torch.rand(9, 1, dtype=torch.float64)
    root = p.sqrt()
    velocity = remove_radial_component(root, 0.1 * root * torch.randn_like(root))  # too slow to reach a face
    end, _ = rotate_along_geodesic(root, velocity, 1.0)
    assert (end > 0).all()
    assert_close(slerp(p, end.square(), t), rotate_along_geodesic(root, velocity, t)[0].square())


@pytest.mark.parametrize("lr", [1e-3, 0.3, 8.0])
def test_geodesic_step_agrees_with_a_matrix_exponential(lr):
    p, grad = sample_distributions(9, 6), torch.randn(9, 6, dtype=torch.float64)
    root = p.sqrt().requires_grad_()
    (root.square() * grad).sum().backward()
    velocity = -remove_radial_component(root, root.grad) / 4  # the Fisher metric is 4 times the unit sphere's
    assert_close(geodesic_step(p, grad, lr), rotate_along_geodesic(root, velocity, lr)[0].square())


def test_projection_agrees_with_least_squares_above_the_floor():
    basis = neutral_basis(8, 4).double()
    p = (0.3 * torch.randn(9, 8, dtype=torch.float64)).softmax(-1)
    nearest = (basis @ torch.linalg.lstsq(basis, p.sqrt().T).solution).T
    assert_close(project(p, basis), torch.nn.functional.normalize(nearest).square(), rtol=0, atol=1e-6)


def test_projection_floors_negative_coordinates():
    basis = torch.tensor([[0.8], [-0.6]], dtype=torch.float64)
    assert_close(project(torch.tensor([1.0, 0.0]).double(), basis, floor=0.128)[1].item(), 1 / 101, rtol=1e-3, atol=0)


def test_a_small_step_is_the_natural_gradient():
    p, grad = sample_distributions(4, 6), torch.randn(4, 6, dtype=torch.float64)
    natural = p * (grad - (p * grad).sum(-1, keepdim=True))
    assert_close((p - geodesic_step(p, grad, 1e-7)) / 1e-7, natural, rtol=0, atol=1e-6)


def test_slerp_has_constant_fisher_speed_and_linear_mixing_does_not():
    p, q = (2 * torch.randn(2, 6, dtype=torch.float64)).softmax(-1)
    t, h = torch.linspace(0.01, 0.99, 21, dtype=torch.float64)[:, None], 1e-6

    def compute_speed(path):  # from the line element Σ dp² / p, with no use of `distance`
        return (((path(t + h) - path(t - h)) / (2 * h)).square() / path(t)).sum(-1).sqrt()

    assert_close(compute_speed(lambda t: slerp(p, q, t)), (2 * (p * q).sqrt().sum().acos()).expand(21))
    linear = compute_speed(lambda t: torch.lerp(p, q, t))
    assert linear.max() > 1.1 * linear.min()


@pytest.mark.parametrize(("dtype", "gap"), [(torch.float32, 2.0**-24), (torch.float64, 2.0**-53)])
def test_distance_is_exact_down_to_one_unit_in_the_last_place(dtype, gap, device):
    p = torch.tensor([0.25, 0.75], dtype=dtype, device=device)
    q = p + torch.tensor([gap, -gap], dtype=dtype, device=device)
    assert distance(p, p) == 0
    assert distance(p, q).item() == pytest.approx(gap * math.sqrt(1 / 0.25 + 1 / 0.75), rel=1e-6, abs=0)


def test_vertices_lie_pi_apart_with_the_even_mix_between_them():
    p, q, _ = torch.eye(3)
    assert_close(distance(p, q).item(), math.pi, rtol=1e-6, atol=0)
    assert_close(slerp(p, q, 0.5), torch.tensor([0.5, 0.5, 0]))


@pytest.mark.parametrize("values", [[0.2, 0.3, 0.5], [0.0, 0.0, 1.0], [1e-30, 0.5, 0.5]])
def test_gradients_are_finite_where_the_points_meet_and_on_the_boundary(values, device):
    p, q = (torch.tensor(values, device=device, requires_grad=True) for _ in range(2))
    zero_grad = torch.zeros(3, device=device, requires_grad=True)
    total = (
        distance(p, q) + slerp(p, q, 0.3) + geodesic_step(p, zero_grad, 0.1) + project(p, torch.eye(3, device=device))
    )
    for grad in torch.autograd.grad(total, (p, q, zero_grad), torch.randn(3, device=device)):
        assert grad.isfinite().all()


@pytest.mark.parametrize("same", [False, True])
def test_gradients_match_finite_differences(same):
    p = sample_distributions(2, 4).requires_grad_()
    q = (p.detach().clone() if same else sample_distributions(2, 4)).requires_grad_()
    t = torch.rand(2, 1, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(slerp, (p, q, t))
    assert torch.autograd.gradcheck(lambda p, q: distance(p, q).square(), (p, q))
    assert torch.autograd.gradcheck(lambda p, q: geodesic_step(p, p - q, 0.5), (p, q))


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(0, 10_000), st.integers(2, 40), st.floats(0.01, 30), st.floats(0, 1))
def test_distance_is_a_metric_that_slerp_divides(seed, experts, spread, t):
    logits = torch.randn(3, experts, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    p, q, r = (spread * logits).softmax(-1)
    assert distance(p, q) == distance(q, p)
    assert distance(p, q) <= distance(p, r) + distance(r, q) + 1e-12
    assert_close(distance(p, slerp(p, q, t)), t * distance(p, q), rtol=0, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_rounded_once(dtype):
    p, q = sample_distributions(2, 5, 16).to(dtype)
    basis = neutral_basis(16, 4)
    for call in (distance, lambda p, q: slerp(p, q, 0.3), lambda p, q: project(p, basis)):
        assert_close(call(p, q), call(p.double(), q.double()).to(dtype))


def test_every_function_compiles_into_one_graph_for_any_number_of_rows():
    basis = neutral_basis(8, 4)

    def call_all(p, q, t):
        sphere = from_sphere(to_sphere(p))
        return sphere, distance(p, q), slerp(p, q, t), project(p, basis), geodesic_step(p, q, t)

    compiled = torch.compile(call_all, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in 3, 5:
        inputs = *sample_distributions(2, rows, 8), torch.rand(rows, 1)
        assert_close(compiled(*inputs), call_all(*inputs))


def test_the_examples_in_the_docs_give_the_stated_results():
    page = run_snippets("geometry.md")
    assert_close(page["steps"], page["steps"].mean().expand(4))
    assert_close(page["p"].detach(), page["target"], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: distance(p, p[:1]), ValueError, r"q must have shape \[4\]"),
        (lambda p: slerp(p, p, torch.rand(4)), ValueError, r"t must be a number or have shape \[..., 1\]"),
        (lambda p: distance(p.expand(2, 4), p.expand(3, 4)), ValueError, r"q must broadcast with shape \[2, 4\]"),
        (lambda p: slerp(p, p.expand(2, 4), torch.rand(3, 1)), ValueError, r"t must broadcast .* got \[3, 1\]"),
        (lambda p: geodesic_step(p, p, torch.rand(1, device="meta")), ValueError, "lr must be on the input's device"),
        (lambda p: slerp(p, p, math.nan), ValueError, "t must be"),
        (lambda p: project(p, torch.eye(3)), ValueError, "basis must have shape"),
        (lambda p: geodesic_step(p, None, 0.1), TypeError, "grad must be a tensor"),
        (lambda p: to_sphere(p.long()), TypeError, "p must have one of the dtypes"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.full((4,), 0.25))
