"""What `jaxsim step` prints."""

from typing import Any

from rich.console import Console

from jaxsim.report.serving import HEADING, identity, number_table
from jaxsim.serving import Deployment
from jaxsim.step import cost_notes


def step_summary(
    deployment: Deployment, decodes: int, context: int, prefill_tokens: int, cached: int
) -> dict[str, Any]:
    """One step's time by operator, the longest first, ready for JSON."""
    times_s = deployment.breakdown(decodes, context, prefill_tokens, cached)
    times_ms = {name: 1e3 * float(time_s) for name, time_s in times_s.items()}
    largest = max(context, cached + prefill_tokens), decodes + prefill_tokens, decodes + (prefill_tokens > 0)
    return {
        **identity(deployment),
        "step_ms": sum(times_ms.values()),
        "operators_ms": dict(sorted(times_ms.items(), key=lambda item: -item[1])),
        "notes": cost_notes(deployment.shard, *largest),
    }


def print_step(summary: dict[str, Any]) -> None:
    console = Console(highlight=False, markup=False, soft_wrap=True)
    console.print(HEADING.format(**summary))
    times_ms = summary["operators_ms"] | {"step": summary["step_ms"]}
    rows = {name: {"ms": ms, "%": 100 * ms / summary["step_ms"]} for name, ms in times_ms.items() if ms}
    console.print(number_table("", rows, ",.2f"))
    for note in summary["notes"]:
        console.print(f"Note: {note}")
