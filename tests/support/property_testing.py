"""Hypothesis, for a file that has other tests too. Where it is not installed, each `@given` test is skipped."""

import importlib.util
from unittest import mock

import pytest

__all__ = ["assume", "example", "given", "settings", "st"]

if importlib.util.find_spec("hypothesis"):
    from hypothesis import assume, example, given, settings
    from hypothesis import strategies as st
else:
    assume = st = mock.MagicMock()  # strategies are built as a file is imported, and then never sampled
    example = given = settings = mock.Mock(return_value=pytest.mark.skip(reason="needs hypothesis"))
