"""Reading CSV, JSON, Parquet and DataFrames as one kind of table, and writing CSV.

Arrow and the standard library do the parsing. This package adds what they lack: the line number of every row, a header
under a title, and a refusal wherever a number or a date could be read in two ways.
"""

from jaxsim.tables.cells import Cells, plain_name
from jaxsim.tables.dates import holds_dates, since_earliest_s
from jaxsim.tables.numeric import id_lists, numbers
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
