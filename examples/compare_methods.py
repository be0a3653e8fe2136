"""Trains one small language model with and without Fisher-Rao and Takagi, and plots its loss, load and churn.

python examples/compare_methods.py TEXT_FILE    # needs ".[studies]"
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

from moe_fused import FisherRao, MoE, Takagi, neutral_basis, track
from moe_fused.metrics import compute_load_metrics

NUM_EXPERTS, CONTEXT_SIZE, BATCH_SIZE, EVALUATION_COUNT = 9, 8, 512, 30
METHODS = {
    "softmax": {},
    "Fisher-Rao": {"fisher": FisherRao(neutral_basis(NUM_EXPERTS, rank=7))},
    "Takagi": {"takagi": Takagi(NUM_EXPERTS, weight=0.1)},
}
METHODS["both"] = METHODS["Fisher-Rao"] | METHODS["Takagi"]  # each layer copies the modules
PANELS = {
    "loss": "held-out cross-entropy (nats per byte)",
    "router/peak_load_mean": "peak load (largest count / mean count)",
    "router/churn": "churn (tokens rerouted by one step)",
}


class LanguageModel(nn.Module):
    """Predicts the last byte of each window `[tokens, CONTEXT_SIZE + 1]` from the bytes before it."""

    def __init__(self, **method):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(256, 64 // CONTEXT_SIZE), nn.RMSNorm(64), nn.Linear(64, 256)
        self.moe = MoE(64, 32, NUM_EXPERTS, top_k=1, balance_weight=0.1, **method)

    def forward(self, windows):
        hidden = self.embed(windows[:, :-1].long()).flatten(1)
        output, routing = self.moe(self.norm(hidden))
        return nn.functional.cross_entropy(self.head(hidden + output), windows[:, -1].long()), routing


def sample_windows(text, count):
    return text.unfold(0, CONTEXT_SIZE + 1, 1)[torch.randint(len(text) - CONTEXT_SIZE, (count,))]


@torch.no_grad()
def evaluate_model(model, windows):
    result = model.eval()(windows)
    model.train()
    return result


def train_model(name, text, steps):
    """Return the metrics on the last tenth of `text`, which is held out, by step."""
    torch.manual_seed(0)  # the same weights and batches for every method
    model, split, history = LanguageModel(**METHODS[name]), len(text) * 9 // 10, {}
    held_out = sample_windows(text[split:], 4096)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    track(model, optimizer)  # each step updates Takagi's moving average
    for step in tqdm(range(1, steps + 1), desc=f"{name:<10}"):
        loss, routing = model(sample_windows(text[:split], BATCH_SIZE))
        optimizer.zero_grad()
        (loss + routing.aux_loss).backward()
        is_evaluated = (steps - step) % max(1, steps // EVALUATION_COUNT) == 0
        previous = evaluate_model(model, held_out)[1] if is_evaluated else None
        optimizer.step()
        if is_evaluated:
            loss, routing = evaluate_model(model, held_out)
            history[step] = {"loss": loss} | compute_load_metrics([routing], [previous])
    return history


def plot_histories(histories):
    figure = Figure(figsize=(13, 4), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        for name, history in histories.items():
            axes.plot(list(history), [metrics[key].item() for metrics in history.values()], label=name)
        axes.set(title=title, xlabel="step")
    figure.axes[0].legend()
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file; 100 kB or more avoids overfitting")
    parser.add_argument("--steps", type=int, default=600, help="for each method (default: %(default)s)")
    parser.add_argument("--plot", type=Path, default=Path("methods.png"), help="the output (default: %(default)s)")
    args = parser.parse_args()
    try:
        text = bytearray(args.text.read_text(encoding="utf-8-sig"), "utf-8")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")
    if len(text) < 1000:
        parser.error(f"{args.text} must have at least 1,000 bytes, got {len(text)}")
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")
    if args.plot.suffix not in (".png", ".svg", ".pdf") or not args.plot.parent.is_dir():
        parser.error(f"--plot must be a .png, .svg or .pdf file in an existing directory, got {args.plot}")

    histories = {name: train_model(name, torch.frombuffer(text, dtype=torch.uint8), args.steps) for name in METHODS}
    print("Means over the second half of training, for one seed:")
    for name, history in histories.items():
        late = [metrics for step, metrics in history.items() if step > args.steps / 2]
        print(f"{name:<10}", *(f"{key} {sum(x[key] for x in late) / len(late):.4f}" for key in PANELS), sep="  ")
    plot_histories(histories).savefig(args.plot)
    print(f"Saved {args.plot}")


if __name__ == "__main__":
    main()
