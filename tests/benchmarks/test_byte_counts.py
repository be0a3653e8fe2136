"""Checks the counts of bench/count_bytes.py against their goals, and against the sizes of the tensors."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from original_routers import IS_OLDER_RELEASE

TOKENS = 16384


@pytest.fixture(scope="module")
def tables():
    """The script's tables, each as a list of rows of cells, without the header."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).parents[2] / "bench" / "count_bytes.py"
    result = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    blocks = [block.splitlines()[2:] for block in result.stdout.split("\n\n") if block.startswith("|")]
    rows = [[line.strip("| ").split(" | ") for line in block] for block in blocks]
    return dict(zip(("experts", "block", "token kernels", "GEMMs"), rows, strict=True))


def test_the_experts_move_little_more_than_their_tensors_require(tables):
    assert len(tables["experts"]) == 5
    for label, *cells in tables["experts"]:
        experts, top_k, hidden, inner = map(int, re.findall(r"\d+", label.partition("(")[2]))
        moved_by_transformers, moved_by_grouped_mm, moved, saved_by_transformers, saved_by_grouped_mm, saved = map(
            float, cells
        )
        rows, up_width = TOKENS * top_k, inner * (1 if label.startswith("Nemotron") else 2)
        # The matrices are read in both passes, and their gradient is written. The tokens, the output and their
        # gradients are moved 6 times, the experts' outputs and their gradient 4 times, the pre-activation and its
        # gradient 5 times, and the activation 4 times. GPT-OSS's biases need more passes over the rows.
        elements = 3 * experts * hidden * (up_width + inner) + 6 * TOKENS * hidden
        elements += rows * (4 * hidden + 5 * up_width + 4 * inner)
        assert (
            2 * elements / 1e9 - 0.005 <= moved <= (1.1 if label.startswith("GPT-OSS") else 1.01) * 2 * elements / 1e9
        )
        assert moved < moved_by_grouped_mm < 0.75 * moved_by_transformers
        assert saved == pytest.approx(2 * (TOKENS * hidden + rows * up_width) / 1e9, abs=0.01)
        assert saved < saved_by_grouped_mm < saved_by_transformers
        if not IS_OLDER_RELEASE:  # the documented ratio is against 5.27, and 5.17 saves other tensors
            assert saved_by_grouped_mm < 0.45 * saved_by_transformers


def test_qwen3s_block_meets_its_goals_without_a_host_synchronization(tables):
    """The script runs the block on the meta device, where reading a value on the host raises."""
    rows = {label: [float(cell.strip("%")) for cell in cells] for label, *cells in tables["block"]}
    launches, matrix_gradients, _, saved, _ = rows["triton"]
    assert launches <= 20 and matrix_gradients == 2 and saved <= 0.5
    assert rows["triton, frozen experts"][:2] == [launches - 2, 0]
    assert 0 < rows["grouped_mm"][-1] < 5  # the percentage that gathering the input again adds


def test_the_token_kernels_move_each_byte_once_and_16_at_a_time(tables):
    cells = [cell.strip(")").split(" (") for _, *row in tables["token kernels"] for cell in row]
    assert len(cells) == 8 * 3
    assert all(float(moved) <= 1.05 and float(vectorized) == 1 for moved, vectorized in cells)


def test_with_few_rows_each_gemm_moves_its_matrices_and_stores_its_outputs_once(tables):
    assert [cells for _, *cells in tables["GEMMs"]] == [["1.000", "1.000"]] * 6
