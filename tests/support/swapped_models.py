"""Small transformers models with methods on, and ways to train them."""

import torch
from huggingface_models import CHECKPOINTING, EXPERTS, build_small_model, collect_gradients, make_takagi
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from transformers import AutoModelForCausalLM

from moe_fused import FisherRao, neutral_basis, step, track
from moe_fused.integrations.huggingface import from_pretrained, swap_routers


def make_fisher(**settings):
    return FisherRao(neutral_basis(EXPERTS, 6), **settings)


def build_swapped_model(model_type="qwen3_moe", device="cpu", **options):
    model = build_small_model(model_type, device)
    swap_routers(model, **{"takagi": make_takagi()} | options)
    track(model)
    return model


def load_model(directory, **settings):
    return from_pretrained(AutoModelForCausalLM, directory, **settings)


def drop_labels(inputs):
    return {name: value for name, value in inputs.items() if name != "labels"}


def enable_checkpointing(model, mode):
    if mode in ("reentrant", "plain"):
        getattr(model, f"{CHECKPOINTING}_enable")({"use_reentrant": mode == "reentrant"})
    elif mode is not None:
        model.config.use_cache = False
        impl = CheckpointImpl.REENTRANT if mode == "wrapped reentrant" else CheckpointImpl.NO_REENTRANT
        for index, layer in enumerate(model.model.layers):
            model.model.layers[index] = checkpoint_wrapper(layer, impl)
    return model


def collect_unwrapped_gradients(model):
    return {name.replace("_checkpoint_wrapped_module.", ""): value for name, value in collect_gradients(model).items()}


def train_step(model, inputs):
    model.train()(**inputs).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    step(model)
    model.zero_grad()
