"""Opening the files that jaxsim reads, and writing files so that a failure never leaves half of one.

Each reader takes `what`, which says what the file should be, such as "a trace". Whatever goes wrong raises an
`InputError` that names the file and asks for that.
"""

import bz2
import gzip
import io
import json
import lzma
import os
import re
import tomllib
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from jaxsim.errors import InputError

MAX_DOCUMENT_BYTES = 2**30  # Of a file that is read whole, once unpacked.

drafts: set[Path] = set()  # Being written now, for a process that must end without unwinding.

_COMMENT = r"(?:#|//|```).*"  # Or the code fence around text that was copied from a page.
_BETWEEN_OBJECTS = re.compile(rf"(?:[\s,]|{_COMMENT})*")
_JSON_START = re.compile(rf"(?:\s|{_COMMENT})*+(?:\{{|\[\s*[{{\]])")
_CHECKED_CHARACTERS = 1000  # At the start of a file, for signs that it is not text.
_ZIP_ENCRYPTED = 0x1


@contextmanager
def opened(path: str | Path, what: str) -> Iterator[IO[bytes]]:
    """Open a file's bytes, and unpack them if its name ends as a compressed file's does."""
    try:
        with _UNPACKERS.get(Path(path).suffix.lower(), open)(path, "rb") as stream:
            yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if reason := getattr(error, "strerror", None):
            raise InputError(f"Cannot read {path}: {reason}. Give the path of {what}.") from error
        raise InputError(f"Cannot unpack {path}: it is cut short, damaged or misnamed ({error}).") from error


def _open_zip(path: str | Path, mode: str) -> Any:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if len(names) != 1 or archive.getinfo(names[0]).flag_bits & _ZIP_ENCRYPTED:
            raise InputError(f"{path} must hold one file, with no password. Unpack it, and give the file.")
        return archive.open(names[0])


def _open_with_arrow(path: str | Path, mode: str) -> Any:
    import pyarrow as pa

    return pa.input_stream(Path(path).open("rb"), {".zst": "zstd", ".lz4": "lz4"}[Path(path).suffix.lower()])


_UNPACKERS: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip,
    ".zst": _open_with_arrow,
    ".lz4": _open_with_arrow,
}


@contextmanager
def opened_text(path: str | Path, what: str) -> Iterator[io.TextIOWrapper]:
    """Open a file as `opened` does, but as text in which every line ends in a line feed."""
    with opened(path, what) as stream, io.BufferedReader(stream) as buffered:  # type: ignore[type-var]
        opening = buffered.peek()
        _check_is_text(decode(opening), path)
        yield io.TextIOWrapper(buffered, json.detect_encoding(opening), errors="replace")


def decode(data: bytes) -> str:
    """Decode the start of a file, or all of it, as UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    return data.decode(json.detect_encoding(data), errors="replace")


def _check_is_text(text: str, path: str | Path) -> None:
    if "\0" in text[:_CHECKED_CHARACTERS]:
        raise InputError(
            f"{path} is not UTF-8 text. Save it as UTF-8, a workbook as CSV; "
            f"the name of a compressed file must end in one of {', '.join(_UNPACKERS)}."
        )


def read_bytes(path: str | Path, what: str) -> bytes:
    """Read a whole file, unpacked, of up to `MAX_DOCUMENT_BYTES`."""
    with opened(path, what) as stream:
        data = stream.read(MAX_DOCUMENT_BYTES + 1)
    if len(data) > MAX_DOCUMENT_BYTES:
        raise InputError(f"{path} holds over {MAX_DOCUMENT_BYTES:,} bytes, the limit for {what}. Give a smaller one.")
    return data


def read_text(path: str | Path, what: str) -> str:
    """Read a whole text file, with every line end as a line feed. An empty one is refused."""
    text = decode(read_bytes(path, what)).replace("\r\n", "\n").replace("\r", "\n")
    _check_is_text(text, path)
    if not text or text.isspace():
        raise InputError(f"{path} is empty. Give {what}.")
    return text


def starts_as_json(opening: bytes) -> bool:
    """Whether a file's `opening` bytes start a JSON object or an array of them, after any comments."""
    return _JSON_START.match(decode(opening)) is not None


def read_json(path: str | Path, what: str) -> Any:
    """Read a file that holds one JSON value."""
    text = read_text(path, what)
    with _json_errors_refused(path, what):
        return json.loads(text)


def read_json_objects(path: str | Path, what: str) -> list[tuple[int, dict[str, Any]]]:
    """Read JSON objects that follow one another or stand in an array, and give (line, object) for each."""
    text, decoder = read_text(path, what), json.JSONDecoder()
    objects, line, start, end = [], 1, 0, 0
    while (ahead := _BETWEEN_OBJECTS.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, ahead), ahead
        with _json_errors_refused(path, what):
            value, end = decoder.raw_decode(text, start)
        for each in value if isinstance(value, list) else [value]:
            if not isinstance(each, dict):
                raise InputError(f"{path}, line {line}: {json.dumps(each):.40} is not a JSON object. Give {what}.")
            objects.append((line, each))
    if not objects:
        raise InputError(f"{path} holds no JSON object. Give {what}.")
    return objects


@contextmanager
def _json_errors_refused(path: str | Path, what: str) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos :]
        if error.msg.startswith("Unterminated") or (error.pos and not re.search(r'[{}\[\],"`]', rest)):
            raise InputError(f"{path} is cut short: its JSON ends on line {error.lineno}. Give all of it.") from error
        raise InputError(
            f"{path} is not {what}: line {error.lineno} is not JSON at {rest[:20]!r} ({error.msg}). "
            "JSON has straight double quotes, no comments and no comma after a last item."
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not {what}: {error}.") from error


def read_toml(path: str | Path, what: str) -> dict[str, Any]:
    """Read a TOML file."""
    text = read_text(path, what)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f'{path} is not TOML: {error}. Write lines such as name = "text" or name = 1.5, with straight quotes.'
        ) from error


def check_format(document: Any, source: str | Path, what: str, format_name: str, version: int) -> None:
    """Refuse a `document` that was read from `source` unless it is in this format, at `version` or an earlier one."""
    if not isinstance(document, dict) or document.get("format") != format_name:
        raise InputError(f"{source} is not {what}. Give one that jaxsim wrote.")
    if document.get("version") not in range(1, version + 1):
        raise InputError(
            f"{source} has format version {document.get('version')!r}, and this jaxsim reads up to {version}. "
            "Upgrade jaxsim, or make the file again."
        )


@contextmanager
def replacing(path: str | Path) -> Iterator[IO[bytes]]:
    """Open a draft for writing, which replaces `path` in one step if the block ends without an error."""
    try:
        if Path(path).exists() and not Path(path).is_file():  # A device or a pipe must stay one.
            with Path(path).open("wb") as stream:
                yield stream
            return
        target = Path(path).resolve()
        draft = target.with_name(f".{target.name[:100]}.{os.getpid()}.part")
        drafts.add(draft)
        try:
            with draft.open("wb") as stream:
                yield stream
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
            drafts.discard(draft)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Choose another path.") from error


def write_whole(path: str | Path, text: str) -> None:
    """Replace `path` with `text` in one step."""
    with replacing(path) as stream:
        stream.write(text.encode())


def check_outputs(outputs: list[Path | None], inputs: list[Path | None]) -> None:
    """Refuse outputs that cannot be written, or would overwrite an input or each other. Call it before any work."""
    taken = {path.resolve() for path in inputs if path is not None}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise InputError(f"{path} would be overwritten, and this command also uses it. Choose another name.")
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"Cannot write {path}: give a file's name, in a folder that exists.")
        taken.add(path.resolve())
