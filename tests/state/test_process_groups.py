"""A wrapper's process groups are read without defaults, so a renamed attribute cannot skip an all-reduce."""

import pytest
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

from moe_fused.state.process_groups import infer_groups


def make_wrapper(wrapper_type, **attributes):
    """Skips the constructor, which needs a process group."""
    wrapper = wrapper_type.__new__(wrapper_type)
    nn.Module.__init__(wrapper)
    vars(wrapper).update(attributes)
    return wrapper


@pytest.mark.parametrize("strategy", [ShardingStrategy.HYBRID_SHARD, ShardingStrategy._HYBRID_SHARD_ZERO2])
def test_hybrid_sharding_needs_both_groups(strategy):
    wrapper = make_wrapper(FullyShardedDataParallel, sharding_strategy=strategy, process_group="shards")
    wrapper._fsdp_wrapped_module = nn.Identity()
    with pytest.raises(AttributeError, match="_inter_node_pg"):
        infer_groups([nn.Linear(1, 1), wrapper])
    wrapper._inter_node_pg = "replicas"
    assert infer_groups([nn.Linear(1, 1), wrapper]) == ["shards", "replicas"]


def test_a_deepspeed_engine_without_its_group_raises():
    with pytest.raises(AttributeError, match="seq_data_parallel_group"):
        infer_groups([make_wrapper(type("DeepSpeedEngine", (nn.Module,), {}))])
