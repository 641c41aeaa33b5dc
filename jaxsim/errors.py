"""The one exception and the one warning that users are meant to see."""


class InputError(ValueError):
    """Input that cannot be used. The message names the file, row or option, and the remedy."""


class InputNote(UserWarning):
    """Something that a reader left out of a file, or assumed of it. A command adds it to its output."""

    def __init__(self, message: str, left_out: dict[str, int] | None = None) -> None:
        super().__init__(message)
        self.left_out = left_out or {}  # Rows, by the reason.
