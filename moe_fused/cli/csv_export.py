"""The load as a CSV file, with a row for each layer and expert."""

import csv
import io
import re
from collections.abc import Mapping
from pathlib import Path

from moe_fused.cli.load_stats import LayerLoad
from moe_fused.cli.output import write_atomically
from moe_fused.cli.terminal import escape_unprintable, print_lines

SUFFIX = ".csv"
COLUMNS = ("layer", "expert", "tokens", "weight_sum")
INTEGER = re.compile(r"0|[1-9][0-9]{0,14}")  # a spreadsheet keeps 15 digits, and no leading zero
BOOLEAN_OR_DATE = re.compile(r"true$|false$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d", re.I)


def is_csv_path(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() == SUFFIX


def save_load(path: Path, loads: Mapping[str, LayerLoad]) -> None:
    table = io.StringIO()
    writer = csv.writer(table, quoting=csv.QUOTE_NONNUMERIC)  # some spreadsheets also split at a bare semicolon
    writer.writerow(COLUMNS)
    for name, load in loads.items():
        layer, cells = (
            _escape_layer_name(name),
            zip(load.counts.long().tolist(), load.weight_sums.tolist(), strict=True),
        )
        writer.writerows((layer, expert, tokens, float(f"{total:.7g}")) for expert, (tokens, total) in enumerate(cells))
    text = table.getvalue()
    # Excel takes a file for UTF-8 only after a byte-order mark, which other readers are better off without.
    write_atomically(path, lambda file: file.write(text.encode("ascii" if text.isascii() else "utf-8-sig")))
    print_lines(f"Saved each expert's tokens and the sum of its weights to {path}.")


def _escape_layer_name(name: str) -> int | str:
    """An apostrophe keeps a spreadsheet from running '=A1' as a formula, or reading '1.10' or 'mar1' as a value."""
    if INTEGER.fullmatch(name):
        return int(name)
    is_plain_text = name[:1].isalpha() and not BOOLEAN_OR_DATE.match(name)
    return escape_unprintable(name if is_plain_text else f"'{name}")
