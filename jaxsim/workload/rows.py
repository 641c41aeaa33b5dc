"""What the trace readers have in common."""

import re
from array import array

from jaxsim.errors import InputError
from jaxsim.workload.limits import MAX_REQUESTS


class Rows:
    """The lengths of the requests read so far, and the line that each came from."""

    def __init__(self, file_name: str) -> None:
        self.file_name = file_name
        self.lines = array("q")
        self.prompt_tokens = array("d")
        self.output_tokens = array("d")

    def add(self, line: int, prompt_tokens: float, output_tokens: float) -> None:
        if len(self.lines) == MAX_REQUESTS:
            raise InputError(f"the limit is {MAX_REQUESTS:,} requests; split the trace.")
        self.lines.append(line)
        self.prompt_tokens.append(prompt_tokens)
        self.output_tokens.append(output_tokens)

    def name_line(self, line: int) -> str:
        return f"{self.file_name}, line {line}"

    def name_row(self, row: int) -> str:
        return self.name_line(self.lines[row])


def is_blank_or_comment(line: str) -> bool:
    return not line.strip() or line.lstrip().startswith(("#", "//"))


def plain_name(name: str) -> str:
    """A column's name without the case, spaces and punctuation that people vary."""
    return re.sub(r"[\W_]", "", name).lower()
