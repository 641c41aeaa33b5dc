"""Writing files so that a failure never leaves half of one."""

import os
from pathlib import Path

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
