"""Opening a trace file and handing it to the reader of its format."""

import re
from itertools import chain
from pathlib import Path

from jaxsim.errors import InputError
from jaxsim.workload.azure import read_azure
from jaxsim.workload.mooncake import read_mooncake
from jaxsim.workload.requests import Workload
from jaxsim.workload.rows import is_blank_or_comment


def read_trace(path: str | Path, block_size: int | None = None) -> Workload:
    """Read an Azure CSV or a Mooncake JSONL trace, keeping the file's order.

    `block_size` is the tokens per entry of Mooncake's `hash_ids`, needed only if their counts leave it open.
    """
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            opening = []
            for line in file:
                opening.append(line)
                if not is_blank_or_comment(line):
                    break
            else:
                raise InputError(f"{path} is empty; give an Azure CSV or a Mooncake JSONL trace.")
            if re.match(r"\s*(\[\s*)?(\{|$)", line):
                return read_mooncake(chain(opening, file), str(path), block_size)
            return read_azure(chain(opening, file), str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path of the trace.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Unpack it if it is compressed, or save it as UTF-8.") from error
