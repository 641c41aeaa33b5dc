"""Reading a text file in blocks of whole lines, and refusing one that is too large before it fills the memory."""

from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxsim.errors import InputError
from jaxsim.files import opened, opened_text

MAX_ROWS = 50_000_000
MAX_TABLE_BYTES = 8 * 2**30  # Unpacked.
MAX_LINE_BYTES = 2**28
HEADER_WITHIN_LINES = 100

_BLOCK_BYTES = 2**22
_MOST_LINES_IN_A_CELL = 10_000


class TextBlock(NamedTuple):
    """Consecutive whole lines of a file."""

    data: bytes  # UTF-8. Every line but a file's last ends in "\n".
    first_line: int
    line_count: int

    @classmethod
    def of(cls, data: bytes, first_line: int) -> "TextBlock":
        line_count = _occurrences(data, "\n")
        if data and not data.endswith(b"\n"):
            line_count += 1
        return cls(data, first_line, line_count)

    @property
    def lines(self) -> Int[np.ndarray, " lines"]:
        """The number of each line."""
        return np.arange(self.first_line, self.first_line + self.line_count, dtype=np.int32)

    @property
    def has_open_quote(self) -> bool:
        return b'"' in self.data and _occurrences(self.data, '"') % 2 == 1


def is_comment(line: str) -> bool:
    """Whether a line is a comment, or the code fence around text that was copied from a page."""
    return line.lstrip().startswith(("#", "//", "```"))


def text_blocks(path: Path, what: str) -> Generator[TextBlock, None, None]:
    """The lines of a file that should be `what`, a few megabytes at a time. No block ends inside a quoted cell."""
    if path.is_file():  # A pipe can be read only once.
        _check_size_unparsed(path, what)
    with opened_text(path, what) as file:
        first_line, size_bytes = 1, 0
        while text := file.read(_BLOCK_BYTES):
            rest = [file.readline(MAX_LINE_BYTES)]
            quotes = text.count('"') + rest[0].count('"')
            while quotes % 2 and rest[-1].endswith("\n") and len(rest) < _MOST_LINES_IN_A_CELL:
                rest.append(file.readline(_BLOCK_BYTES))
                quotes += rest[-1].count('"')
            block = TextBlock.of("".join([text, *rest]).encode(), first_line)
            first_line += block.line_count
            size_bytes += len(block.data)
            _check_size(path, first_line - 1, size_bytes, len(rest[0]))
            yield block


def check_rows(source: str | Path, rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"{source} is past the limit of {MAX_ROWS:,} rows. Split it.")


def _check_size_unparsed(path: Path, what: str) -> None:
    """Check the limits by counting line ends, which is many times as fast as parsing and needs no memory."""
    lines = size_bytes = line_bytes = 0
    _check_size(path, lines, path.stat().st_size, line_bytes)
    with opened(path, what) as stream:
        while data := stream.read(_BLOCK_BYTES):
            line_ends = _occurrences(data, "\n") or _occurrences(data, "\r")
            lines += line_ends
            size_bytes += len(data)
            line_bytes = 0 if line_ends else line_bytes + len(data)
            _check_size(path, lines, size_bytes, line_bytes)


def _check_size(path: Path, lines: int, size_bytes: int, line_bytes: int) -> None:
    check_rows(path, lines - HEADER_WITHIN_LINES)
    if size_bytes > MAX_TABLE_BYTES or line_bytes >= MAX_LINE_BYTES:
        raise InputError(
            f"{path} is past the limit of {MAX_TABLE_BYTES >> 30} GiB unpacked, or {MAX_LINE_BYTES >> 20} MiB a line. "
            "Split it, drop the columns that are not read, or save it as Parquet."
        )


def _occurrences(data: bytes, character: str) -> int:
    """As `bytes.count`, which is several times slower."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(character)))
