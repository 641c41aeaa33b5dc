"""A sweep's table in Parquet and CSV files."""

import json
from collections.abc import Hashable
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa

from jaxsim.errors import InputError
from jaxsim.files import check_format, opened, replacing
from jaxsim.search.devices import cores, threads
from jaxsim.tables import csv_lines

FORMAT, VERSION = "jaxsim-sweep", 1
_WHAT = "a sweep's table"
_VERSION_COLUMN = "format_version"
_CSV_ROWS = 2**14  # That one thread formats at a time.


def is_csv(path: str | Path) -> bool:
    suffix = Path(path).suffix.lower()
    if suffix not in (".csv", ".parquet"):
        raise InputError(f"The name of {path} must end in .parquet or .csv, which chooses its format.")
    return suffix == ".csv"


def write_table(table: pd.DataFrame, path: Path) -> None:
    arrow = pa.Table.from_pandas(table, preserve_index=False)
    with replacing(path) as stream:
        (_write_csv if is_csv(path) else _write_parquet)(arrow, stream)


def read_sweep(path: str | Path) -> pd.DataFrame:
    """The table that `sweep` stored. A CSV file keeps the values, but not whether a number was whole."""
    try:
        with opened(path, _WHAT) as stream:
            return (_read_csv if is_csv(path) else _read_parquet)(stream, path)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{path} is not {_WHAT}, or is damaged: {error}") from error


def _write_parquet(table: pa.Table, stream: IO[bytes]) -> None:
    from pyarrow import parquet

    metadata = table.schema.metadata | {b"jaxsim": json.dumps({"format": FORMAT, "version": VERSION})}
    repeating = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
    parquet.write_table(table.replace_schema_metadata(metadata), stream, use_dictionary=repeating)


def _read_parquet(stream: IO[bytes], path: str | Path) -> pd.DataFrame:
    from pyarrow import parquet

    table = parquet.read_table(pa.BufferReader(stream.read()))
    check_format(json.loads((table.schema.metadata or {}).get(b"jaxsim", "{}")), path, _WHAT, FORMAT, VERSION)
    return table.to_pandas()


def _write_csv(table: pa.Table, stream: IO[bytes]) -> None:
    def text(start: int) -> pa.Buffer:
        part = table.slice(start, _CSV_ROWS)
        return csv_lines(part.append_column(_VERSION_COLUMN, pa.repeat(VERSION, len(part))), with_header=start == 0)

    starts = range(0, len(table), _CSV_ROWS)
    for first in range(0, len(starts), 4 * cores()):
        stream.writelines(threads().map(text, starts[first : first + 4 * cores()]))


def _read_csv(stream: IO[bytes], path: str | Path) -> pd.DataFrame:
    from pyarrow import csv

    options = csv.ConvertOptions(null_values=[""], strings_can_be_null=True)
    table = csv.read_csv(pa.BufferReader(stream.read()), convert_options=options).to_pandas()
    is_ours = {_VERSION_COLUMN, "reason"} <= set(table) and len(table)
    document = {"format": FORMAT, "version": table.pop(_VERSION_COLUMN).tolist()[0]} if is_ours else None
    check_format(document, path, _WHAT, FORMAT, VERSION)
    table["reason"] = table["reason"].astype(object).where(table["reason"].notna(), "")
    for name in table:
        if pd.api.types.infer_dtype(table[name]) == "string":
            table[name] = table[name].str.removeprefix("'")
    return table.infer_objects()


def packed(table: pd.DataFrame) -> bytes:
    """In Arrow's format, which is quick to write and keeps every type."""
    arrow, sink = pa.Table.from_pandas(table, preserve_index=False), pa.BufferOutputStream()
    with pa.ipc.new_file(sink, arrow.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
        writer.write_table(arrow)
    return sink.getvalue().to_pybytes()


def unpacked(data: bytes) -> pd.DataFrame:
    return pa.ipc.open_file(pa.BufferReader(data)).read_all().to_pandas()


def joined(parts: list[pd.DataFrame]) -> pd.DataFrame:
    """One after another. A part may lack some metrics, or all if it has no valid design."""
    types: dict[Hashable, Any] = {}
    for part in sorted(parts, key=lambda part: -part.shape[1]):
        types |= {name: dtype for name, dtype in part.dtypes.items() if name not in types}
    whole = [part if list(part) == list(types) else part.reindex(columns=list(types)).astype(types) for part in parts]
    return pd.concat(whole, ignore_index=True)
