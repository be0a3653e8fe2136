"""All terminal output. Control characters in names from a user's files are escaped."""

import os
import sys
from typing import TextIO


def print_lines(*lines: str) -> None:
    _write_lines(sys.stdout, lines)


def print_error(line: str) -> None:
    _write_lines(sys.stderr, (f"moe_fused: {line}",))


def escape_unprintable(text: str) -> str:
    """Escape control characters such as ESC and newline, as `repr` does."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _write_lines(stream: TextIO | None, lines: tuple[str, ...]) -> None:
    if stream is None:  # closed when Python started
        return
    text, encoding = "".join(f"{escape_unprintable(line)}\n" for line in lines), stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except BrokenPipeError:  # a reader such as `head` has exited, but there may still be files to save
        with open(os.devnull, "wb") as devnull:
            os.dup2(devnull.fileno(), stream.fileno())
