"""Changing a run-time value compiles no new kernel."""

import aot
import pytest
from compile_cases import compile_all_batch_sizes, compile_many_batches, compile_numpy_weights


def test_a_numpy_loss_weight_compiles_as_a_float_does():
    reports = aot.compile_in_subprocess("sm_90", compile_numpy_weights)
    assert [report.kernel for report in reports[1::3]] == ["finalize_kernel", "count_kernel"]


def test_fifty_token_counts_and_loss_weights_share_a_few_kernels():
    reports = aot.compile_in_subprocess("sm_90", compile_many_batches)
    assert len(reports) > 250
    # With losses: forward, finalize, backward. Without: forward, count, backward. 8 experts have only one tiling.
    assert len({report.binary for report in reports}) == 6


@pytest.mark.parametrize("kind", ["counts", "choice", pytest.param("loss", marks=pytest.mark.slow)])
def test_batches_of_every_size_take_at_most_three_forward_kernels(kind):
    reports = aot.compile_in_subprocess("sm_90", compile_all_batch_sizes, kind)
    assert 1 < len({report.binary for report in reports if report.kernel == "forward_kernel"}) <= 3


def test_up_to_eight_tokens_are_routed_and_counted_in_one_launch():
    kernels = [report.kernel for report in aot.compile_in_subprocess("sm_90", compile_all_batch_sizes, "counts")]
    assert kernels.index("count_kernel") == 10  # after the forward kernels of 0 to 9 tokens
