"""Runs the tests marked `compiled` on the compiler's output for sm_90. See tests/support/emulator."""

import emulator


def test_the_marked_tests_pass_on_sm_90(pytestconfig):
    emulator.assert_marked_tests_pass("sm_90", "compiled", pytestconfig.getoption("--seed"))
