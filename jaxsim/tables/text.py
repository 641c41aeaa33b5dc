"""A text file in runs of whole lines, so that one which is too large is refused before it fills the memory."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxsim.errors import InputError
from jaxsim.files import check_is_text, opened

MAX_ROWS = 50_000_000
MAX_TABLE_BYTES = 8 * 2**30  # Unpacked.
MAX_LINE_BYTES = 2**28
HEADER_WITHIN_LINES = 100

_RUN_BYTES = 2**22
_MOST_LINES_IN_A_CELL = 10_000


class Lines(NamedTuple):
    data: bytes  # UTF-8. Every line but a file's last ends in "\n".
    first: int  # The number of the first.
    size: int

    @classmethod
    def of(cls, data: bytes, first: int) -> "Lines":
        return cls(data, first, _occurrences(data, "\n") + bool(data[-1:].strip(b"\n")))

    @property
    def numbers(self) -> np.ndarray:
        return np.arange(self.first, self.first + self.size, dtype=np.int32)

    @property
    def has_open_quote(self) -> bool:
        return b'"' in self.data and _occurrences(self.data, '"') % 2 == 1


def is_remark(line: str) -> bool:
    """Empty, a comment, or the fence around text that was copied from a page."""
    return not line.strip() or line.lstrip().startswith(("#", "//", "```"))


def runs_of_lines(path: Path, what: str) -> Iterator[Lines]:
    if path.is_file():  # A pipe can be read only once.
        _measure(path, what)
    with opened(path, what) as stream, io.TextIOWrapper(stream, "utf-8-sig", errors="replace") as file:
        first, size = 1, 0
        while text := file.read(_RUN_BYTES):
            check_is_text(text[:1000] if first == 1 else "", path)
            rest = [file.readline(MAX_LINE_BYTES)]
            quotes = text.count('"') + rest[0].count('"')
            while quotes % 2 and rest[-1].endswith("\n") and len(rest) < _MOST_LINES_IN_A_CELL:
                rest.append(file.readline(_RUN_BYTES))
                quotes += rest[-1].count('"')
            run = Lines.of("".join([text, *rest]).encode(), first)
            first, size = first + run.size, size + len(run.data)
            _check_size(path, first - 1, size, len(rest[0]))
            yield run


def _measure(path: Path, what: str) -> None:
    """Counting lines is many times as fast as reading them, and needs no memory."""
    lines = size = open_line = 0
    _check_size(path, 0, path.stat().st_size, 0)
    with opened(path, what) as stream:
        while data := stream.read(_RUN_BYTES):
            check_is_text("" if size else data[:1000].decode(errors="replace"), path)
            ends = _occurrences(data, "\n") or _occurrences(data, "\r")
            lines, size, open_line = lines + ends, size + len(data), 0 if ends else open_line + len(data)
            _check_size(path, lines, size, open_line)


def _check_size(path: Path, lines: int, size: int, line_size: int) -> None:
    check_rows(path, lines - HEADER_WITHIN_LINES)
    if size > MAX_TABLE_BYTES or line_size >= MAX_LINE_BYTES:
        raise InputError(
            f"{path} is past the limit of {MAX_TABLE_BYTES >> 30} GiB unpacked, or {MAX_LINE_BYTES >> 20} MiB a line. "
            "Split it, drop the columns that are not read, or save it as Parquet."
        )


def check_rows(source: str | Path, rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"{source} is past the limit of {MAX_ROWS:,} rows. Split it.")


def _occurrences(data: bytes, character: str) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(character)))
