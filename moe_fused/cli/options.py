"""The command's options, and their valid combinations."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn, get_args

from moe_fused.cli import csv_export, files, output, synthetic
from moe_fused.cli.errors import UsageError
from moe_fused.cli.model import text
from moe_fused.types import Groups, Score

FILE_OPTIONS = ("key", "layer_dim", "batches")
ROUTING_OPTIONS = ("top_k", "score", "bias", "bias_key", "groups", "scale", "normalize", "rank", "depth")
SIZE_OPTIONS = ("experts", "tokens", "hidden", "inner")
MODEL_OPTIONS = ("text", "encoding", "window", "max_tokens")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see --help)")


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse and validate `argv`. An option that was not given is None."""
    args = _build_parser().parse_args(argv)
    if args.model is None:
        _reject_options(args, MODEL_OPTIONS, "needs --model")
    elif args.text is None:
        raise UsageError("--model needs --text FILE, the text to run it on")
    elif args.file is not None:
        raise UsageError(f"--model takes no file of logits, got {args.file}")
    else:
        _reject_options(args, ROUTING_OPTIONS, "cannot be used with --model, whose routers have their own settings")
        if not csv_export.is_csv_path(args.out):
            _reject_options(
                args, ["out"], "must end in .csv with --model; only the routing of logits is saved as tensors"
            )
    if args.model is not None or args.file is not None:
        _reject_options(args, SIZE_OPTIONS, "is a size of a generated batch, and cannot be used with a file or --model")
    if (args.hidden is None) != (args.inner is None):
        raise UsageError("--hidden and --inner must be given together: they are the sizes of the layer to time")
    if args.file is None:
        _reject_options(args, FILE_OPTIONS, "is for a file of logits, but none was given")
    if args.bias is None:
        _reject_options(args, ["bias_key"], "names an entry of the --bias file, but none was given")
    return args


def _reject_options(args: argparse.Namespace, names: Sequence[str], reason: str) -> None:
    for name in names:
        if getattr(args, name) is not None:
            raise UsageError(f"--{name.replace('_', '-')} {reason}")


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="python -m moe_fused",
        description="Reports the experts' load in each layer of a transformers model, or of a file of router logits. "
        "It checks the kernels on those logits, and on a GPU times them. With neither, it takes a generated batch, "
        "of your own shape if you give one.",
        epilog="Exit status: 0 on success, 1 if the check fails, 2 if the command stops with an error.",
    )

    add_option = parser.add_argument_group("a generated batch").add_argument
    add_option(
        "--experts", type=_parse_count, metavar="E", help=f"default: {synthetic.DEFAULT_EXPERTS}, with both methods on"
    )
    add_option("--tokens", type=_parse_count, metavar="T", help=f"default: {synthetic.DEFAULT_TOKENS}")
    add_option(
        "--hidden", type=_parse_count, metavar="H", help="with --inner, also time a whole layer with this hidden size"
    )
    add_option("--inner", type=_parse_count, metavar="I", help="the intermediate size of each expert of that layer")

    add_option = parser.add_argument_group("a model").add_argument
    add_option("--model", metavar="NAME_OR_PATH", help="a mixture-of-experts model of transformers")
    add_option("--text", type=Path, metavar="FILE", help="the text to run it on")
    add_option("--encoding", metavar="NAME", help="the text's encoding (default: UTF-8)")
    add_option(
        "--window", type=_parse_count, metavar="N", help=f"tokens in one forward pass (default: {text.DEFAULT_WINDOW})"
    )
    add_option("--max-tokens", type=_parse_count, metavar="N", help="stop after N tokens (default: the whole text)")

    add_option = parser.add_argument_group("a file of logits").add_argument
    add_option("file", nargs="?", type=Path, help=f"logits [..., experts] in one of {', '.join(files.READERS)}")
    add_option("--key", metavar="NAME", help="the entries to read, such as router_logits.3 or 'layers.*.gate'")
    add_option("--layer-dim", type=int, metavar="D", help="the dimension of a stacked tensor that indexes the layers")
    add_option("--batches", action="store_true", default=None, help="the file contains batches: join each layer's")

    add_option = parser.add_argument_group("how logits are routed").add_argument
    add_option("--top-k", type=int, metavar="K", help="experts per token (default: 2)")
    add_option("--score", choices=get_args(Score), help="the function from logits to scores (default: softmax)")
    add_option("--bias", type=Path, metavar="FILE", help="added to the selection scores: [experts], or one per layer")
    add_option("--bias-key", metavar="NAME", help="the entries to read from the --bias file")
    add_option(
        "--groups",
        type=_parse_groups,
        metavar="N,KEPT[,TOP]",
        help="select within the KEPT best of N groups of experts",
    )
    add_option("--scale", type=float, metavar="S", help="multiplies the weights (default: 1)")
    add_option(
        "--normalize", action=argparse.BooleanOptionalAction, help="divide the weights by their sum (default: K > 1)"
    )
    add_option("--rank", type=int, metavar="R", help="project with Fisher-Rao at this rank (default: 0, off)")
    add_option(
        "--depth", type=int, metavar="D", help="depth of the Takagi loss's tree, or 0 (default for a file: 1 to 3)"
    )

    add_option = parser.add_argument_group("output").add_argument
    add_option(
        "--ranks",
        type=_parse_count,
        metavar="N",
        help="report the busiest of N ranks, with the experts sharded contiguously",
    )
    add_option(
        "--plot",
        type=Path,
        metavar="FILE",
        help=f"plot the load as a heatmap, in one of {', '.join(output.PLOT_FORMATS)}",
    )
    add_option(
        "--out", type=Path, metavar="FILE", help=f"save the load as .csv, or a routing as {', '.join(output.WRITERS)}"
    )
    add_option("--traceback", action="store_true", help="after an error, also print the traceback")
    return parser


def _parse_count(value: str) -> int:
    if not value.isdecimal() or int(value) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {value!r}")
    return int(value)


def _parse_groups(value: str) -> Groups:
    try:
        return Groups(*map(int, value.split(",")))
    except (TypeError, ValueError):
        raise argparse.ArgumentTypeError(f"must be two or three integers, such as 8,4, got {value!r}") from None
