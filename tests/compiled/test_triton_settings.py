"""Triton settings that other code in the process may have changed, and the Triton internals that we use."""

import json

import aot
import compile_cases
import pytest
import triton

from moe_fused.runtime import compiler_checks

BALANCED = ["forward_kernel", "finalize_kernel", "backward_kernel"]


def compile_under_a_hook():
    seen = []
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_post_compile_hook = lambda **call: seen.append(call["compile"]["specialization_data"])
        compile_cases.compile_balanced(6, 2, "float32")  # a shape that no other test has compiled in this process
    assert [json.loads(each)["name"].rpartition(".")[2] for each in seen] == BALANCED


def compile_with_store_binary_only(cache):
    with triton.knobs.compilation.scope(), triton.knobs.cache.scope():
        triton.knobs.compilation.store_binary_only, triton.knobs.cache.dir = True, cache
        if compiler_checks.HAS_REDUCTION_BUG:
            with pytest.raises(RuntimeError, match="unset TRITON_STORE_BINARY_ONLY"):
                compile_cases.compile_plain(4, 1, "float32", 16)
        else:
            compile_cases.compile_plain(4, 1, "float32", 16)


def check_internals():
    """The reduction check wraps the private method `_do_compile`."""
    from moe_fused.kernels.route.count import count_kernel

    assert callable(triton.jit(count_kernel.fn)._do_compile) or not compiler_checks.HAS_REDUCTION_BUG


def test_the_kernels_compile_under_a_hook_that_takes_json():
    assert [report.kernel for report in aot.compile_in_subprocess("sm_90", compile_under_a_hook)] == BALANCED


def test_store_binary_only_compiles_or_raises_a_clear_error(tmp_path):
    assert len(aot.compile_in_subprocess("sm_90", compile_with_store_binary_only, str(tmp_path))) == (
        0 if compiler_checks.HAS_REDUCTION_BUG else 2
    )


def test_the_triton_internals_that_we_use_exist():
    aot.compile_in_subprocess("sm_90", check_internals)
