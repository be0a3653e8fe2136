"""Runs the command that the options select, and maps its outcome to an exit status."""

import argparse
import os
import traceback
from collections.abc import Sequence

import torch

from moe_fused.benchmark import timing
from moe_fused.checks import is_interpreter_enabled
from moe_fused.cli import csv_export, files, logits_command, options, output
from moe_fused.cli.errors import UsageError, get_first_line, is_installed, require_extra
from moe_fused.cli.terminal import print_error, print_lines

SUCCESS, CHECK_FAILED, ERROR, INTERRUPTED = 0, 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    args = None
    try:
        args = options.parse_args(argv)
        return _run_command(args)
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:  # uncaught, it would exit with status 1, which means a failed check
        if args is not None and args.traceback:
            for line in traceback.format_exc().splitlines():
                print_error(line)
        print_error(_format_error(error))
        return ERROR


def _run_command(args: argparse.Namespace) -> int:
    inputs = [args.file, args.bias, args.text]
    if args.out is not None:
        output.check_destination("--out", args.out, [csv_export.SUFFIX, *output.WRITERS], inputs)
    if args.plot is not None:
        require_extra("--plot", "plot", "matplotlib")
        output.check_destination("--plot", args.plot, output.PLOT_FORMATS, inputs)
    if (logits_command.run_on_logits if args.model is None else _run_on_model)(args, _select_device()):
        return SUCCESS
    print_lines("The check FAILED." + " Nothing was saved." * bool(args.out or args.plot))
    return CHECK_FAILED


def _run_on_model(args: argparse.Namespace, device: torch.device) -> bool:
    require_extra("--model", "huggingface", "transformers", "accelerate", "tqdm")
    files.check_is_file(args.text)
    os.environ["USE_HUB_KERNELS"] = "0"  # they are remote code. transformers reads this when it is imported
    from moe_fused.cli.model import command

    return command.run_on_model(args, device)


def _select_device() -> torch.device:
    if is_installed("triton") and torch.cuda.is_available() and not is_interpreter_enabled():
        timing.leave_default_stream()
        return torch.device("cuda")
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported, which has not happened yet
    return torch.device("cpu")


def _format_error(error: Exception) -> str:
    if isinstance(error, UsageError):
        return str(error)
    # On a CPU, torch's allocator raises a plain RuntimeError.
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
        return f"out of memory: {get_first_line(error)}"
    return f"{type(error).__name__}: {get_first_line(error)} (--traceback shows where)"
