"""The one reader of tables: CSV as people save it, JSON lines, Parquet and DataFrames."""

from jaxsim.tables.cells import Cells, plain_name
from jaxsim.tables.dates import holds_dates, since_earliest_s
from jaxsim.tables.id_lists import id_lists
from jaxsim.tables.numbers import numbers
from jaxsim.tables.read import read_table
from jaxsim.tables.write import csv_lines, write_csv

__all__ = [
    "Cells",
    "csv_lines",
    "holds_dates",
    "id_lists",
    "numbers",
    "plain_name",
    "read_table",
    "since_earliest_s",
    "write_csv",
]
