"""What the projection does to a pretrained model, against its rank: python -m bench.studies.pretrained

Each router's basis is calibrated on some sections of a book. The model is then tested, with no training, on other
sections and on Python's standard library.
"""

import argparse
import sysconfig
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from moe_fused import FisherRao, neutral_basis
from moe_fused.integrations.huggingface import calibrated_fisher, swap_routers
from moe_fused.integrations.huggingface.models.accessors import get_num_experts, unpack_selection

from .run_log import write_csv
from .tables import format_markdown

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
HANDBOOK = Path("/usr/share/doc/debian-handbook/html/en-US")
LENGTH, BATCH = 256, 4
CALIBRATION_SEQUENCES, TEST_SEQUENCES = 32, 12
RANKS, NEUTRAL_RANKS = (8, 16, 20, 24, 28, 32), (16, 24, 28)

Row = dict[str, Any]


def read_sections(directory: Path) -> list[str]:
    """The paragraphs of each page of the Debian Administrator's Handbook."""
    pages = [
        ElementTree.parse(path).iterfind(".//{*}div[@class='para']") for path in sorted(directory.glob("sect.*.html"))
    ]
    if not pages:
        raise ValueError(f"{directory} contains no sect.*.html; install Debian's debian-handbook, or pass --handbook")
    return ["\n\n".join(" ".join("".join(paragraph.itertext()).split()) for paragraph in page) for page in pages]


def read_python_modules() -> list[str]:
    return [path.read_text(encoding="utf-8") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]


def select_sequences(tokenizer: PreTrainedTokenizerBase, texts: Iterable[str], count: int) -> Tensor:
    """`[count, LENGTH]`: the middles of texts that are spread evenly over those that are long enough."""
    tokenized = [ids for ids in tokenizer(list(texts))["input_ids"] if len(ids) >= LENGTH]
    if len(tokenized) < count:
        raise ValueError(f"{count} texts of {LENGTH} tokens are needed, but there are only {len(tokenized)}")
    selected = (tokenized[position * len(tokenized) // count] for position in range(count))
    return torch.tensor([ids[(len(ids) - LENGTH) // 2 :][:LENGTH] for ids in selected])


@torch.no_grad()
def evaluate_model(model: PreTrainedModel, routers: Sequence[torch.nn.Module], ids: Tensor) -> tuple[Tensor, Tensor]:
    """Each sequence's loss, and the experts of every token in every layer."""
    losses, selected = [], []
    with ExitStack() as hooks:
        for router in routers:
            hook = router.register_forward_hook(
                lambda router, _, out: selected.append(unpack_selection(router, out)[1])
            )
            hooks.enter_context(hook)
        for batch in ids.to(model.device).split(BATCH):
            logits = model(batch, use_cache=False).logits
            losses += [F.cross_entropy(each[:-1].float(), row[1:]) for each, row in zip(logits, batch, strict=True)]
    return torch.stack(losses), torch.cat(selected)


def measure_ranks(
    model: PreTrainedModel,
    calibration: Tensor,
    tests: Mapping[str, Tensor],
    ranks: Sequence[int],
    neutral_ranks: Sequence[int],
) -> list[Row]:
    """A row for each basis and test, compared with the model without a projection."""
    routers = [model.get_submodule(name) for name in swap_routers(model)]
    batches = [{"input_ids": batch, "use_cache": False} for batch in calibration.split(BATCH)]
    widest = calibrated_fisher(model, batches, max(ranks))
    arms: dict[tuple[str, int | None], Any] = {("none", None): None}
    for rank in ranks:  # a basis's columns come best first, so one calibration serves every rank
        arms["calibrated", rank] = {name: FisherRao(fisher.basis[:, :rank]) for name, fisher in widest.items()}
    for rank in neutral_ranks:
        arms["neutral", rank] = FisherRao(neutral_basis(get_num_experts(routers[0]), rank))

    rows, baselines = [], {}
    for (basis, rank), fisher in arms.items():
        swap_routers(model, fisher=fisher)
        for text, ids in tests.items():
            losses, experts = evaluate_model(model, routers, ids)
            base_losses, base_experts = baselines.setdefault(text, (losses, experts))
            changes = losses - base_losses
            measures = {
                "loss": losses.mean(),
                "change": changes.mean(),
                "standard_error": changes.std() / len(changes) ** 0.5,
                "kept": (experts[:, :, None] == base_experts[:, None]).any(2).float().mean(),
            }
            rows.append({"basis": basis, "rank": rank, "text": text} | {k: v.item() for k, v in measures.items()})
    return rows


def format_table(rows: Sequence[Row]) -> str:
    """A line for each basis. The rows may have been read from the CSV file, as strings."""
    lines: dict[tuple[str, Any], list[str]] = {}
    for row in rows:
        loss, change, error, kept = (float(row[name]) for name in ("loss", "change", "standard_error", "kept"))
        compared = ["", ""] if row["basis"] == "none" else [f"{change:+.3f} ± {error:.3f}", f"{100 * kept:.1f}"]
        lines.setdefault((row["basis"], row["rank"] or ""), []).extend([f"{loss:.3f}", *compared])
    texts = dict.fromkeys(row["text"] for row in rows)
    header = ["basis", "rank", *(name for text in texts for name in (f"{text}: loss", "change", "kept %"))]
    return format_markdown(header, ([*arm, *cells] for arm, cells in lines.items()))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.studies.pretrained", description=__doc__)
    parser.add_argument("--handbook", type=Path, default=HANDBOOK, help="the book's pages (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path("build/studies/pretrained.csv"), help="default: %(default)s")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    try:
        book = read_sections(args.handbook)
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        calibration = select_sequences(tokenizer, book[::2], CALIBRATION_SEQUENCES)
        texts = {"prose": book[1::2], "code": read_python_modules()}
        tests = {name: select_sequences(tokenizer, each, TEST_SEQUENCES) for name, each in texts.items()}
    except ValueError as error:
        parser.error(str(error))
    args.out.parent.mkdir(parents=True, exist_ok=True)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).to(args.device)
    rows = measure_ranks(model, calibration, tests, RANKS, NEUTRAL_RANKS)
    write_csv(args.out, rows[0], rows)
    print(format_table(rows))


if __name__ == "__main__":
    main()
