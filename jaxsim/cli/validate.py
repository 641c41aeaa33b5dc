"""`jaxsim validate`."""

from pathlib import Path
from typing import Annotated, Any

import jaxsim
from jaxsim.cli import options, status
from jaxsim.cli.flags import with_flags
from jaxsim.cli.measured import HARDWARE, QUEUE_WAIT, SETTINGS, Measured, check_files
from jaxsim.cli.results import deliver


@with_flags(settings=(*HARDWARE, QUEUE_WAIT, *SETTINGS))
def validate(
    measured: Measured,
    settings: dict[str, Any],
    rows_out: Annotated[Path | None, options.output("A CSV file of each measured and predicted value.")] = None,
    report: options.ReportFile = None,
    as_json: options.Json = False,
) -> None:
    """Predict what was measured on real servers or training runs, and report the errors."""
    from jaxsim.tables import write_csv

    check_files([rows_out, report], measured, settings)
    validation = jaxsim.validate(measured, progress=status.update, **settings)
    if rows_out is not None:
        write_csv(validation.rows, rows_out)
    deliver(jaxsim.report.validation_report(validation), as_json, report, [rows_out])
