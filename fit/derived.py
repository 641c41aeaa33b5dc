"""Building the shipped derived terms: `python -m jaxsim.fit.derived PROFILE... -o derived.json`."""

import typer

from jaxsim.fit.kernels.derived import main

if __name__ == "__main__":
    typer.run(main)
