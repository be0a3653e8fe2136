"""The emulator and its stub driver reject what a GPU would reject, and what they cannot check."""

import pytest
import torch
import triton
import triton.language as tl
from emulator.known import find_unknown_instructions
from emulator.parsing import parse


@pytest.fixture
def emulated(pytestconfig):
    if not pytestconfig.getoption("--emulate"):
        pytest.skip("runs under --emulate, which test_emulated.py starts")


@triton.jit
def store_arguments(out, narrow, wide, fraction, absent, pair):
    tl.store(out, narrow.to(tl.float64))
    tl.store(out + 1, wide.to(tl.float64))
    tl.store(out + 2, fraction.to(tl.float64))
    tl.store(pair[0] + pair[1], 1.0)


@triton.jit
def store_at(out, index):
    tl.store(out + index, 1.0)


@pytest.mark.compiled
@pytest.mark.usefixtures("emulated")
class TestLaunches:
    def test_arguments_of_each_kind_arrive_as_tritons_launcher_packs_them(self):
        out = torch.zeros(4, dtype=torch.float64)
        store_arguments[(1,)](out, -3, 2**40 + 1, 0.1, None, (out, 3), enable_fp_fusion=True)
        assert out.tolist() == [-3, 2**40 + 1, torch.tensor(0.1).item(), 1]

    def test_a_store_past_the_end_is_an_error(self):
        with pytest.raises(AssertionError, match="lies in no argument"):
            store_at[(1,)](torch.zeros(4), 4, enable_fp_fusion=True)

    def test_a_grid_above_the_y_limit_is_an_error(self):
        with pytest.raises(RuntimeError, match="invalid argument"):
            store_at[(1, 2**16)](torch.zeros(4), 2, enable_fp_fusion=True)


@pytest.mark.parametrize(
    "form",
    [
        "tcgen05.mma.cta_group::1.kind::f16",
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32",
        "add.rz.f32",
        "cvt.rn.satfinite.e4m3x2.f32",
        "atom.global.add.f32",
    ],
)
def test_an_instruction_that_is_not_implemented_is_named(form):
    ptx = f".entry kernel() {{ add.f32 %r1, %r2, %r3; {form} %r1, %r2; ret; }}"
    assert find_unknown_instructions(parse(ptx)) == [form]
