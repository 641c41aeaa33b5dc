"""Azure's LLM inference traces: a CSV table of dates and token counts."""

import csv
import re
from collections.abc import Iterator
from functools import cache
from itertools import islice

from jaxsim.errors import InputError
from jaxsim.workload.dates import Dates
from jaxsim.workload.requests import Workload, make_workload
from jaxsim.workload.rows import Rows, plain_name

_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_HEADER_WITHIN_LINES = 100


def read_azure(lines: Iterator[str], file_name: str) -> Workload:
    rows, dates = Rows(file_name), Dates()
    header_line, separator, names = _find_header(lines, rows)
    for column in _COLUMNS:
        if names.count(plain_name(column)) != 1:
            raise InputError(
                f"{rows.name_line(header_line)}: the header has {names.count(plain_name(column))} columns named "
                f"{column}; give one each of {', '.join(_COLUMNS)}."
            )
    time, prompt, output = (names.index(plain_name(column)) for column in _COLUMNS)
    needed = max(time, prompt, output) + 1
    tokens = cache(lambda text: _tokens(text, separator))
    table = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in table:
            if not "".join(cells).strip():
                continue
            if len(cells) < needed or any(map(str.strip, cells[len(names) :])):
                raise InputError(f"the row has {len(cells)} cells and the header {len(names)}; mend or remove it.")
            dates.add(cells[time])
            rows.add(header_line + table.line_num, tokens(cells[prompt]), tokens(cells[output]))
    except InputError as error:
        raise InputError(f"{rows.name_line(header_line + table.line_num)}: {error}") from None
    except csv.Error as error:
        raise InputError(f"{rows.name_line(header_line + table.line_num)}: {error}; check the quotes.") from None
    if not rows.lines:
        raise InputError(f"{file_name} has no rows under its header; give at least one request.")
    arrival_s = dates.since_earliest_s(rows.name_row)
    return make_workload(arrival_s, rows.prompt_tokens, rows.output_tokens, name_row=rows.name_row)


def _find_header(lines: Iterator[str], rows: Rows) -> tuple[int, str, list[str]]:
    """Consume lines up to the first that names two of the columns. Returns its number, separator and names."""
    above: list[str] = []
    for line in islice(lines, _HEADER_WITHIN_LINES):
        for separator in ",;\t|":
            names = [plain_name(name) for name in _cells(line, separator)]
            if sum(plain_name(column) in names for column in _COLUMNS) >= 2:
                _check_titles(above, separator, rows)
                return len(above) + 1, separator, names
        above.append(line)
    raise InputError(
        f"{rows.file_name} is not a known kind of trace. Give a CSV file with {', '.join(_COLUMNS)} (Azure), "
        "or one JSON object a line with timestamp, input_length and output_length (Mooncake)."
    )


def _check_titles(lines: list[str], separator: str, rows: Rows) -> None:
    """Sorting a file's lines moves its header down, and the requests above it must not pass for a title."""
    for number, line in enumerate(lines, 1):
        if sum(cell.strip().isdigit() for cell in _cells(line, separator)) >= 2:
            raise InputError(f"{rows.name_line(number)}: a request stands above the header; put the header first.")


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator))


def _tokens(text: str, separator: str) -> float:
    # Three digits after a mark are thousands in one country and decimals in another. Commas between cells settle it.
    marks = r"[\s'\u2019,]" if separator == "," else r"[\s'\u2019]"
    digits = text.strip()
    if grouped := re.fullmatch(rf"([1-9]\d?\d?(?:{marks}\d\d\d)+)(?:[.,]0+)?", digits):
        digits = re.sub(marks, "", grouped[1])
    elif re.fullmatch(r"[1-9]\d?\d?[.,]\d\d\d", digits):
        raise InputError(f"{text!r} may have a thousands separator or decimals; write token counts as plain digits.")
    try:
        return float(digits.replace(",", "."))
    except ValueError:
        raise InputError(f"{text!r:.60} is not a token count; write it as plain digits, or remove the row.") from None
