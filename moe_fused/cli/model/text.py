"""Splits a text file into windows of token ids, with only one block of the file in memory."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from moe_fused.cli.errors import UsageError, get_first_line

DEFAULT_WINDOW = 1024
BLOCK_SIZE = 2**16  # characters


class TextSource(NamedTuple):
    path: Path
    encoding: str | None
    tokenizer: Any
    window: int
    max_tokens: int | None

    def iter_windows(self) -> Iterator[list[int]]:
        """Yield disjoint windows. Each starts with the beginning-of-sequence token if the tokenizer adds one."""
        bos = self.tokenizer.bos_token_id
        adds_bos = self.tokenizer.encode("a")[:1] == [bos] != self.tokenizer.encode("a", add_special_tokens=False)[:1]
        prefix = [bos] if adds_bos else []
        if self.window <= len(prefix):
            raise UsageError("--window must be at least 2, as each window starts with the beginning-of-sequence token")
        remaining = self.max_tokens
        for ids in self._iter_token_chunks(self.window - len(prefix)):
            window = (prefix + ids)[:remaining]
            yield window
            if remaining is not None and (remaining := remaining - len(window)) == 0:
                return

    def _iter_token_chunks(self, length: int) -> Iterator[list[int]]:
        ids: list[int] = []
        for block in self._iter_text_blocks():
            ids += self.tokenizer.encode(block, add_special_tokens=False)
            end = len(ids) // length * length
            yield from (ids[start : start + length] for start in range(0, end, length))
            del ids[:end]
        if ids:
            yield ids

    def _iter_text_blocks(self) -> Iterator[str]:
        """Yield blocks that end at a line break, unless the line is very long, so that no word is split."""
        remedy = "Save it as UTF-8 text, or name its encoding with --encoding"
        try:
            with self.path.open(encoding=self.encoding or "utf-8") as file:
                while block := file.read(BLOCK_SIZE) + file.readline(BLOCK_SIZE):
                    if "\0" in block:
                        raise UsageError(
                            f"{self.path}: contains NUL characters, as UTF-16 and binary files do. {remedy}"
                        )
                    yield block.removeprefix("\N{BYTE ORDER MARK}")
        except UnicodeError as error:
            raise UsageError(f"{self.path}: is not {self.encoding or 'UTF-8'} text. {remedy}") from error
        except LookupError as error:
            raise UsageError(f"--encoding: {get_first_line(error)}") from error
