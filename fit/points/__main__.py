"""`python -m jaxsim.fit.points TABLE` fits the shipped calibration again."""

from pathlib import Path
from typing import Annotated

import typer

from jaxsim.costs.servers import SERVERS_FILE, save_server_fit
from jaxsim.fit.points.calibrate import fit_servers
from jaxsim.fit.points.read import read_points


def refit(
    table: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="Closed-loop benchmarks, one to a row.")],
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False)] = SERVERS_FILE,
) -> None:
    """Fit the terms that the packs share, and cross-validate them."""
    fit, _ = fit_servers(read_points(table), typer.echo)
    save_server_fit(fit, output)
    for left_out, errors in fit.errors.items():
        for metric, (median, p90) in errors.items():
            typer.echo(f"With a {left_out} left out, {metric} misses by a median {median}% and a p90 of {p90}%.")


if __name__ == "__main__":
    typer.run(refit)
