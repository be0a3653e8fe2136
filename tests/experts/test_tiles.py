"""The grouped GEMMs' tiles and addresses. Only a few pages of the large tensors are touched."""

import pytest
import torch

from moe_fused import dispatch_plan
from moe_fused.experts.operators import MATRIX_GRADIENT_OP, multiply_rows
from moe_fused.kernels.tuning import experts as tuning


@pytest.mark.parametrize(
    ("top_k", "hidden", "inner"), [(8, 2048, 768), (2, 4096, 14336), (1, 5120, 8192), (8, 1024, 512), (4, 2880, 2880)]
)
def test_one_token_has_a_program_for_every_sm(top_k, hidden, inner):
    for depth, columns in (hidden, 2 * inner), (inner, hidden):
        matrix = tuning.MatrixLayout(128, depth, columns, depth * columns, columns, 1)
        tile = tuning.fit_row_tile(tuning.HOPPER.small.matmul, matrix, 2, "ieee", top_k, num_sms=132)
        assert top_k * columns / tile.columns >= 132


@pytest.mark.compiled
@pytest.mark.parametrize("strides", [(2**30, 16, 1), (16, 2**26 + 2**22, 1), (32, 1, 2**27 + 2**24)], ids=str)
def test_matrices_past_2_to_the_31_elements(strides, device):
    matrices = torch.empty_strided((3, 32, 16), strides, dtype=torch.float16, device=device)
    matrices.copy_(torch.randint(-3, 4, matrices.shape))
    rows, ids = torch.randint(-3, 4, (3, 32)).to(matrices), torch.arange(3, device=device)
    actual = multiply_rows(rows, matrices, dispatch_plan(ids[:, None], 3, backend="reference"))
    assert torch.equal(actual.double(), torch.einsum("ei,eio->eo", rows.double(), matrices.double()))


@pytest.mark.compiled
def test_a_gathered_token_past_2_to_the_31_elements(device):
    tokens = torch.empty(2**27 + 1, 16, dtype=torch.float16, device=device)
    tokens[-1], grad = torch.arange(16), torch.arange(16).to(tokens)[None]
    order, offsets = torch.tensor([3 * 2**27 + 2], device=device), torch.tensor([1], dtype=torch.int32, device=device)
    (actual,) = MATRIX_GRADIENT_OP((tokens, grad, order, offsets), 3, "left")
    assert torch.equal(actual[0], grad.T * grad)
