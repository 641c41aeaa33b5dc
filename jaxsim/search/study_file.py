"""Reading a study from TOML."""

from pathlib import Path

from jaxsim.errors import InputError
from jaxsim.files import read_toml
from jaxsim.search.study import Study

STUDY_VERSION = 1


def read_study(path: str | Path) -> Study:
    """Read a study from a TOML file.

    Args:
        path: The file. Its keys are the arguments of `Study`, with dashes or underscores, and an optional format
            `version`. Paths in it are relative to the file.

    Returns:
        The study.

    Raises:
        InputError: If a key or a value is wrong. It names the file, the key and the remedy.
    """
    path = Path(path)
    document = read_toml(path, "a study")
    version = document.pop("version", STUDY_VERSION)
    if type(version) is not int or version < 1:
        raise InputError(f"{path}: version is {version!r:.60}. Write version = {STUDY_VERSION}, or leave it out.")
    if version > STUDY_VERSION:
        raise InputError(
            f"{path} has format version {version!r}, and this jaxsim reads version {STUDY_VERSION}. Upgrade jaxsim."
        )
    try:
        if own := document.keys() & {"folder", "source", "self"}:
            raise InputError(f"{min(own)} is not a key of a study file. Paths are relative to the file.")
        return Study(folder=path.parent, source=path, **document)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
