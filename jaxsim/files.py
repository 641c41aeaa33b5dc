"""Files that jaxsim writes and reads back. A failure never leaves half of one."""

import json
import os
from pathlib import Path
from typing import Any

from jaxsim.errors import InputError


def write_whole(path: str | Path, text: str) -> None:
    """Replace `path` with `text` in one step."""
    path = Path(path)
    draft = path.parent / f".{path.name}.{os.getpid()}.part"
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error
    finally:
        draft.unlink(missing_ok=True)


def check_outputs(outputs: list[Path | None], inputs: list[Path | None]) -> None:
    """Before any work, so that one file is not written when the other cannot be."""
    taken = {path.resolve() for path in inputs if path is not None}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise InputError(f"{path} would be overwritten, and this command also uses it. Choose another name.")
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"Cannot write {path}: give a file's name, in a folder that exists.")
        taken.add(path.resolve())


def read_document(path: str | Path, what: str) -> Any:
    """The JSON in a file that should be `what`, such as "a cost file"."""
    try:
        return json.loads(Path(path).read_text(encoding="utf-8"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give {what} from `jaxsim fit`.") from error
    except ValueError as error:
        raise InputError(f"{path} is not {what}: {error}. Make one with `jaxsim fit`.") from error


def check_format(document: Any, source: str | Path, what: str, format_name: str, version: int) -> None:
    if not isinstance(document, dict) or document.get("format") != format_name:
        raise InputError(f"{source} is not {what}. Make one with `jaxsim fit`.")
    if document.get("version") != version:
        raise InputError(
            f"{source} has format version {document.get('version')}, and this jaxsim reads version {version}. "
            "Upgrade jaxsim, or fit the profile again."
        )
