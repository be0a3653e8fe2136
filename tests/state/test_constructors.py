"""The errors of the modules' constructors."""

import re

import pytest

import moe_fused
from moe_fused import FisherRao, Takagi


@pytest.mark.parametrize("num_experts", [2, 3, 8, 400])
@pytest.mark.parametrize("module_type", [FisherRao, Takagi])
def test_passing_only_the_number_of_experts_suggests_a_call_that_works(module_type, num_experts):
    with pytest.raises(TypeError) as error:
        module_type(num_experts)
    suggested_call = re.search(rf"{module_type.__name__}\(.*\)$", str(error.value))[0]
    assert eval(suggested_call, vars(moe_fused).copy()).num_experts == num_experts
