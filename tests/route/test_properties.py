"""Samples shapes, strides, dtypes and combinations of options, and compares the kernels with the reference."""

import os
import random

import pytest
import torch
from assertions import assert_matches_reference
from random_inputs import sample_route_call

# On a GPU nearly every example compiles its own kernels.
EXAMPLES = int(os.environ.get("MOE_FUSED_EXAMPLES", 15 if torch.cuda.is_available() else 100))


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_the_kernels_match_the_reference(seed, device):
    logits, top_k, options = sample_route_call(random.Random(seed), device)
    assert_matches_reference(logits, top_k, **options)
