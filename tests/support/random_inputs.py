"""Random calls of `route`: shapes, strides, dtypes and combinations of options."""

from typing import get_args

import torch
from assertions import track_module

from moe_fused import BiasBalancer, FisherRao, Groups, Takagi, neutral_basis
from moe_fused.types import Score

SCORES = get_args(Score)


def sample_logits(random, tokens, experts):
    spread = random.choice([0.3, 1, 1, 4])
    logits = spread * torch.randn(*tokens, experts) + random.choice([0, 0, -6, 3])
    if random.random() < 0.3:
        logits = logits.round() + random.choice([0, 1e-6]) * torch.randn(logits.shape)
    if random.random() < 0.3:
        logits[torch.rand(logits.shape) < random.choice([0.1, 0.9])] = random.choice([-torch.inf, -1e4])
    return logits.to(random.choice([torch.float32, torch.bfloat16, torch.float16]))


def make_misaligned(tensor):
    """The same values at an address that is not aligned."""
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def randomize_strides(random, logits):
    layout = random.choice(["dense", "dense", "dense", "padded", "shifted", "transposed"])
    if layout == "padded":
        width = logits.shape[-1]
        return torch.nn.functional.pad(logits, (0, random.choice([1, 16 - width % 16, width])))[..., :width]
    if layout == "shifted":
        return make_misaligned(logits)
    return logits.mT.contiguous().mT if layout == "transposed" else logits


def sample_takagi(random, experts, max_depth):
    takagi = Takagi(
        experts,
        random.choice([0.1, 1.0]),
        depth=random.randint(1, max_depth),
        penalty=random.choice(["hinge", "squared"]),
        ema_decay=random.choice([0.0, 0.9]),
    )
    takagi.steps.fill_(random.choice([0, 3, 500]))
    takagi.ema.copy_(torch.rand(takagi.ema.numel()).mul(4).softmax(0).view_as(takagi.ema))
    return track_module(takagi)


def sample_options(random, tokens, experts, top_k):
    def flip_coin(probability):
        return random.random() < probability

    options = {
        "score": random.choice(SCORES),
        "normalize": random.choice([None, True, False]),
        "scale": random.choice([1.0, 2.5]),
        "balance_weight": random.choice([0.0, 0.5]),
        "z_weight": random.choice([0.0, 0.0, 0.01]),
        "balance_scope": random.choice(["batch", "sequence"]),
        "index_dtype": random.choice([torch.int16, torch.int32, torch.int64]),
        "return_probs": flip_coin(0.3),
        "return_stats": flip_coin(0.2),
    }
    if flip_coin(0.5):
        basis = neutral_basis(experts, random.randint(min(3, experts), min(experts, 40))) if flip_coin(0.8) else None
        options["fisher"] = FisherRao(basis, learn=basis is not None and flip_coin(0.3))
    if flip_coin(0.5):
        given_leaves = flip_coin(0.3)
        max_depth = 3 if given_leaves else next(depth for depth in (1, 2, 3) if depth == 3 or 3**depth >= experts)
        options["takagi"] = sample_takagi(random, experts, max_depth)
        if given_leaves:
            options["leaves"] = torch.randint(3 ** options["takagi"].depth, tokens)
    if flip_coin(0.4):
        balancer = track_module(BiasBalancer(experts))
        balancer.bias.normal_(std=random.choice([0.01, 0.3]))
        dtype = random.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float64])
        options["bias"] = balancer if flip_coin(0.4) else balancer.bias.to(dtype)
    if flip_coin(0.4):
        count = random.choice([count for count in range(1, min(experts, 64) + 1) if experts % count == 0])
        size = experts // count
        min_kept = -(-top_k // size)
        kept = min_kept if flip_coin(0.5) else random.randint(min_kept, count)
        options["groups"] = Groups(count, kept, random.randint(1, min(size, 4)))
    if flip_coin(0.4):
        options["mask"] = torch.rand(tokens) < 0.7
    if flip_coin(0.15):
        options["indices"] = torch.randint(experts, (*tokens, top_k))
    if flip_coin(0.25):
        options["entropy_weight"] = 0.1
    return options


def sample_route_call(random, device):
    """The logits, top_k and the keyword arguments."""
    torch.manual_seed(random.randrange(2**31))
    experts = random.choice(
        [random.randint(2, 16), random.randint(17, 100), random.choice([32, 64, 96, 128, 160, 256])]
    )
    top_k = random.randint(1, min(experts, random.choice([4, 8, 32])))
    tokens = random.choice([(random.randint(1, 70),), (random.randint(1, 3), random.randint(1, 12))])
    logits = randomize_strides(random, sample_logits(random, tokens, experts).to(device))
    options = sample_options(random, tokens, experts, top_k)
    options = {name: value.to(device) if hasattr(value, "to") else value for name, value in options.items()}
    if torch.is_tensor(options.get("bias")) and random.random() < 0.3:
        options["bias"] = make_misaligned(options["bias"])
    if "mask" in options and random.random() < 0.5:
        logits[..., random.randrange(experts)].masked_fill_(~options["mask"], random.choice([torch.nan, torch.inf]))
    return logits, top_k, options
