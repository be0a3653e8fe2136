import contextlib
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from property_testing import given, settings, st

from moe_fused import route
from moe_fused.dispatch import sort
from moe_fused.dispatch.api import dispatch_plan


def compute_expected_plan(indices, num_experts, mask=None, capacity=None, priority=None, align=1):
    """The definition, with Python lists."""
    ids = indices.flatten().tolist()
    if mask is None:
        mask = torch.ones_like(indices)
    sent = (mask if mask.dim() == indices.dim() else mask[..., None].expand(indices.shape)).flatten().tolist()
    priorities = [0] * len(ids) if priority is None else priority.flatten().tolist()
    queues = [[] for _ in range(num_experts)]
    for slot, expert in enumerate(ids):
        if sent[slot] and 0 <= expert < num_experts:
            queues[expert].append(slot)
    order, offsets, counts = [], [], []
    for queue in queues:
        queue.sort(key=lambda slot: math.inf if math.isnan(priorities[slot]) else -priorities[slot])
        order += sorted(queue[:capacity])
        counts.append(len(queue[:capacity]))
        order += [-1] * (-len(order) % align)
        offsets.append(len(order))
    kept_slots = set(order)
    kept = [slot in kept_slots for slot in range(len(ids))]
    order += [slot for slot in range(len(ids)) if not kept[slot]]
    rows = math.ceil((len(ids) + min(len(ids), num_experts) * (align - 1)) / align) * align
    return order + [-1] * (rows - len(order)), offsets, kept, counts


@contextlib.contextmanager
def guard_allocations():
    """Fills each new buffer, and a margin on both sides of it, with -7, and checks the margins afterwards."""
    buffers, original = [], torch.Tensor.new_empty

    def new_empty(like, *size, **options):
        template = original(like, *size, **options)
        if not options.get("dtype"):  # the interpreter's own
            return template
        buffers.append(torch.full((template.numel() + 64,), -7, device=like.device).to(template.dtype))
        return buffers[-1][32:-32].view(template.shape)

    with mock.patch.object(torch.Tensor, "new_empty", new_empty):
        yield
    for buffer in buffers:
        assert (torch.cat([buffer[:32], buffer[-32:]]) == torch.tensor(-7).to(buffer.dtype)).all()


def check_plan(backend, indices, num_experts, **options):
    with guard_allocations():
        plan = dispatch_plan(indices, num_experts, backend=backend, **options)
    order, offsets, kept, counts = compute_expected_plan(indices, num_experts, **options)
    assert [part.dtype for part in plan] == [torch.int64, torch.int64, torch.int32, torch.bool]
    assert plan.order.tolist() == order
    assert plan.order[plan.inverse].tolist() == list(range(len(kept)))
    assert plan.offsets.tolist() == offsets
    assert plan.counts.dtype == torch.int32 and plan.counts.tolist() == counts
    assert plan.kept.shape == indices.shape and plan.kept.flatten().tolist() == kept


def shrink_tiles(patch, device):
    """Lets a few dozen slots span several blocks and rounds in the interpreter. A GPU keeps the default tiles."""
    if device.type == "cpu":
        get_tiling, single_launch = sort.get_sort_tiling, (sort.SingleLaunchTiling(20, 4, 8, 1),)
        patch.setattr(
            sort,
            "get_sort_tiling",
            lambda experts: get_tiling(experts)._replace(single_launch=single_launch, log_block=3, scan_rows=2),
        )
        for name, value in {"MAX_PADDING_PROGRAMS": 6, "PRIORITY_CHUNK": 8, "SINGLE_LAUNCH_CHUNKS": 2}.items():
            patch.setattr(sort, name, value)


@pytest.fixture
def small_tiles(monkeypatch, device):
    shrink_tiles(monkeypatch, device)


def test_a_plan_of_a_small_example(backend, device):
    indices = torch.tensor([[2, 0], [0, 1], [2, 0], [1, 2]], device=device)
    mask = torch.tensor([True, True, True, False], device=device)
    plan = dispatch_plan(indices, 4, mask=mask, capacity=2, backend=backend)
    assert plan.order.tolist() == [1, 2, 3, 0, 4, 5, 6, 7]
    assert plan.inverse.tolist() == [3, 0, 1, 2, 4, 5, 6, 7]
    assert plan.offsets.tolist() == [2, 3, 5, 5]
    assert plan.kept.tolist() == [[True, True], [True, True], [True, False], [False, False]]


def test_the_aligned_plan_in_the_docs(backend, device):
    indices, mask = torch.tensor([[2, 0], [0, 1], [0, 2]], device=device), torch.tensor([1, 1, 0], device=device)
    order, inverse, offsets, _ = plan = dispatch_plan(indices, 3, mask=mask, align=2, backend=backend)
    assert order.tolist() == [1, 2, 3, -1, 0, -1, 4, 5, -1, -1]
    assert inverse.tolist() == [4, 0, 1, 2, 6, 7]
    assert (offsets.tolist(), plan.counts.tolist()) == ([2, 4, 6], [2, 1, 1])


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "align"),
    [
        pytest.param(17, 8, 256, 4, marks=pytest.mark.compiled),
        pytest.param(50, 6, 27, 1, marks=pytest.mark.compiled),
        pytest.param(1025, 8, 128, 1, marks=pytest.mark.compiled),
        *[(1, 3, 4096, 5), (1100, 2, 1, 1), (2800, 3, 1000, 16), (830, 10, 160, 48)],
    ],
)
def test_sorts_with_the_default_tiles(tokens, top_k, experts, align, backend, device):
    check_plan(backend, torch.randint(-1, experts, (tokens, top_k), device=device), experts, align=align)


@pytest.mark.compiled
def test_selects_by_priority_with_the_default_tiles(backend, device):
    indices = (torch.rand(2200, 1, device=device) > 0.98).long()
    check_plan(backend, indices, 2, capacity=1500, priority=torch.rand(2200, 1, device=device).bfloat16())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize(("max_partitions", "share"), [(32, 1.0), (4, 0.7)], ids=["many partitions", "long partitions"])
def test_programs_share_the_segment_of_an_expert_that_gets_most_slots(
    dtype, max_partitions, share, monkeypatch, device
):
    """Few distinct priorities, so that the slots that tie with the threshold lie in several partitions."""
    slots = 150 if device.type == "cpu" else 150_000
    if device.type == "cpu":
        monkeypatch.setattr(sort, "PRIORITY_CHUNK", 8)
        monkeypatch.setattr(sort, "MAX_PARTITIONS", max_partitions)
    indices = torch.randint(3, (slots // 2, 2)).masked_fill(torch.rand(slots // 2, 2) < share, 1)
    priority = (1 + torch.finfo(dtype).eps * torch.randint(5, indices.shape, dtype=torch.float64)).to(dtype)
    check_plan(
        "triton", indices.to(device), 3, capacity=slots // 11, priority=(priority * (1 - 2 * (indices == 2))).to(device)
    )


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(data=st.data())
def test_any_mix_of_options_returns_the_defined_plan(data, device):
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    size_factor = 1 if device.type == "cpu" else 150
    tokens = data.draw(
        st.sampled_from([(), (5,), (16 * size_factor,), (19 * size_factor,), (2, 7 * size_factor), (3, 1, 4)])
    )
    shape, experts = (*tokens, data.draw(st.integers(1, 3))), data.draw(st.sampled_from([1, 2, 3, 8, 11]))

    def apply_strides(values):
        layout = data.draw(st.sampled_from(["dense", "sliced", "transposed", "broadcast"]))
        values = values.to(device)
        if layout == "sliced":
            return torch.stack([values, values], -1)[..., 1]
        if layout == "transposed" and values.dim() > 1:
            return values.transpose(0, -1).contiguous().transpose(0, -1)
        return values[:1].expand(values.shape) if layout == "broadcast" and values.dim() else values

    index_dtype = data.draw(st.sampled_from([torch.int16, torch.int32, torch.int64]))
    indices = apply_strides(torch.randint(-1, experts + 1, shape, dtype=index_dtype))
    options = {"align": data.draw(st.sampled_from([1, 4, 3, 16]))}
    if (mask_shape := data.draw(st.sampled_from([None, tokens, shape]))) is not None:
        mask_dtype = data.draw(st.sampled_from([torch.bool, torch.int64, torch.uint8]))
        options["mask"] = apply_strides((torch.rand(mask_shape) < 0.8).to(mask_dtype))
    if (capacity := data.draw(st.sampled_from([2, None, 5 * size_factor, 0, 1, 2**40]))) is not None:
        options["capacity"] = capacity
        if dtype := data.draw(st.sampled_from([torch.float32, None, torch.bfloat16, torch.float16, torch.float64])):
            options["priority"] = apply_strides(torch.randn(shape, dtype=torch.float64).round(decimals=1).to(dtype))
    with pytest.MonkeyPatch.context() as patch:
        shrink_tiles(patch, device)
        for backend in ("reference", "triton"):
            check_plan(backend, indices, experts, **options)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("capacity", [2, 4, 8, 10])
def test_priority_orders_special_values_and_neighbouring_floats(dtype, capacity, backend, device):
    above_one = 1 + torch.finfo(dtype).eps
    values = [math.nan, -0.0, -math.inf, 1, 0.0, -above_one, above_one, -1, math.inf, -math.nan, -1e30, 0.0]
    priority = torch.tensor(values, dtype=dtype, device=device)[:, None]
    check_plan(backend, torch.zeros(12, 1, dtype=torch.int64, device=device), 2, capacity=capacity, priority=priority)


@pytest.mark.usefixtures("small_tiles")
def test_ids_out_of_range_go_last_and_do_not_wrap_round(backend, device):
    bad_ids = [-1, 4, 2**16, 2**32 + 1, -(2**32), 2**63 - 1, -(2**63), 1, 3]
    check_plan(backend, torch.tensor(bad_ids * 3, device=device)[:, None], 4, capacity=2)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.uint16, torch.uint32, torch.uint64], ids=str)
def test_ids_of_any_integer_dtype(dtype, backend, device):
    """With more experts than 8 bits count, and with each dtype's largest and smallest values."""
    ids = [3, torch.iinfo(dtype).max, 0, 127, torch.iinfo(dtype).min, 3, 44, 1]
    indices = torch.tensor(ids, dtype=dtype, device=device).view(4, 2)
    check_plan(backend, indices, 300, mask=torch.tensor([1, 2, 1, 0], dtype=dtype, device=device))


@pytest.mark.usefixtures("small_tiles")
def test_a_lazily_negated_priority_counts_as_negated(backend, device):
    priority = torch.randn(8, 2, dtype=torch.complex64, device=device).conj().imag
    assert priority.is_neg()
    check_plan(backend, torch.randint(2, (8, 2), device=device), 2, capacity=3, priority=priority)


@pytest.mark.usefixtures("small_tiles")
def test_under_torch_func_the_kernels_say_so(device):
    indices = torch.randint(3, (4, 2), device=device)
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.func.vmap(lambda ids: dispatch_plan(ids, 3, backend="triton"))(indices[None])
    with pytest.raises(RuntimeError, match=r"torch\.func"):  # the transform wraps what is allocated, though no input
        torch.func.grad(lambda x: x * dispatch_plan(indices, 3, backend="triton").offsets[0])(torch.ones(()))


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("shape", [(0, 2), (3, 0, 2)])
def test_no_tokens_return_an_empty_plan(shape, backend, device):
    indices = torch.zeros(shape, dtype=torch.int64, device=device)
    check_plan(backend, indices, 5, mask=indices[..., 0], capacity=3, priority=indices.float(), align=4)


@pytest.mark.usefixtures("small_tiles")
def test_strides_past_32_bits(device):
    wide = torch.empty(2**31 + 8, dtype=torch.int16, device=device)  # on the CPU, untouched pages cost nothing
    indices = wide.as_strided((3, 2), (2**30, 1)).copy_(torch.tensor([[2, 1], [0, 2], [1, 0]]))
    check_plan("triton", indices, 3)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("capacity", [None, 4])
def test_feeds_the_grouped_matrix_multiply(capacity, backend, device):
    if device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("grouped_mm needs compute capability 8.0")
    tokens, top_k, experts, width = 12, 2, 4, 16
    # Small integers are exact in bf16, which the GPU's grouped_mm requires.
    hidden = torch.randint(-2, 3, (tokens, width), device=device).bfloat16().requires_grad_()
    matrices = torch.randint(-2, 3, (experts, width, width), device=device).bfloat16().requires_grad_()
    out = route(torch.randn(tokens, experts, device=device), top_k, backend="reference")
    plan = dispatch_plan(out.indices, experts, capacity=capacity, backend=backend)

    sent = plan.kept.flatten()[plan.order, None]
    rows = F.grouped_mm(hidden[plan.order // top_k].where(sent, 0), matrices, offs=plan.offsets)
    result = rows.where(sent, 0)[plan.inverse].view(tokens, top_k, width)

    expected = torch.einsum("ti,tkio->tko", hidden, matrices[out.indices]) * plan.kept[..., None]
    assert plan.kept.all() == (capacity is None)
    assert torch.equal(result, expected)
    grad_output = torch.randint_like(result, -1, 2)
    actual_gradients, expected_gradients = (
        torch.autograd.grad(y, (hidden, matrices), grad_output) for y in (result, expected)
    )
    assert all(map(torch.equal, actual_gradients, expected_gradients))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"indices": torch.zeros(3, 2)}, TypeError, "indices must have one of the dtypes"),
        ({"indices": torch.tensor(1)}, ValueError, r"indices must have shape \[..., k\]"),
        ({"indices": torch.zeros(3, 0).long()}, ValueError, "k at least 1"),
        ({"indices": torch.tensor(0).expand(2**30, 2)}, ValueError, "offsets are int32"),
        ({"align": 2**30}, ValueError, "offsets are int32"),
        ({"align": 0}, ValueError, "align must be from 1"),
        ({"align": 8.0}, TypeError, "align must be an int"),
        ({"num_experts": 4097}, ValueError, "num_experts must be from 1 to 4096"),
        ({"mask": torch.ones(2).bool()}, ValueError, r"mask must have shape \[3\]"),
        ({"mask": torch.ones(3)}, TypeError, "mask must have one of the dtypes"),
        ({"mask": torch.ones(3, device="meta").bool()}, ValueError, "mask must be on"),
        ({"capacity": -1}, ValueError, "capacity must be"),
        ({"capacity": 1.25}, TypeError, "capacity must be an int"),
        ({"priority": torch.ones(3, 2)}, ValueError, "needs `capacity`"),
        ({"priority": torch.ones(3), "capacity": 1}, ValueError, r"priority must have shape \[3, 2\]"),
        ({"backend": "cuda"}, ValueError, "backend must be one of"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        dispatch_plan(**{"indices": torch.zeros(3, 2).long(), "num_experts": 4} | change)
