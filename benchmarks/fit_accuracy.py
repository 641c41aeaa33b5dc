"""Held-out error and cold run time of `jaxsim fit`, on every profile in a folder, as a Markdown table.

With `--output jaxsim/costs/builtin`, this refits the built-in costs.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FIT = [sys.executable, "-c", "import typer; from jaxsim.cli.fit import fit; typer.run(fit)"]
ERRORS = ("prefill", "decode", "long_decode", "mixed", "all_attention", "skew", "dense", "head", "moe")


def run_fit(profile: Path, output: Path, *flags: str) -> dict[str, dict[str, dict[str, float]]]:
    command = [*FIT, str(profile), "-o", str(output), "--json", *flags]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["held_out"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profiles", type=Path, help="a folder of profile folders")
    parser.add_argument("--output", type=Path, help="a folder to keep the cost files in")
    arguments = parser.parse_args()

    headings = ["Profile", "TP", "reference prefill", *ERRORS, "seconds"]
    table = [headings, ["---"] * len(headings)]
    with tempfile.TemporaryDirectory() as scratch:
        for profile in sorted(arguments.profiles.glob("*/")):
            start_s = time.perf_counter()
            held_out = run_fit(profile, (arguments.output or Path(scratch)) / f"{profile.name}.json")
            elapsed_s = time.perf_counter() - start_s
            reference = run_fit(profile, Path(scratch) / "reference.json", "--prefill-form", "reference")
            for degree, errors in held_out.items():
                scores = [reference[degree].get("prefill"), *map(errors.get, ERRORS)]
                cells = [f"{score['mean_percent']:.2f}" if score else "" for score in scores]
                table.append([profile.name, degree, *cells, f"{elapsed_s:.1f}"])
    for row in table:
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
