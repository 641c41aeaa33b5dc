"""Where fitted costs came from, and how well they fit."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Provenance:
    """The measurements that costs were fitted to.

    Attributes:
        profiles: Each profile's folder name, device, software versions and date.
        sha256: The digest of each file that was read.
        unusable_rows: How many rows were left out, by file and reason.
        notes: What the readers and the fit assumed.
    """

    profiles: list[dict[str, Any]]
    sha256: dict[str, str]
    unusable_rows: dict[str, int]
    notes: list[str]


@dataclass(frozen=True)
class HeldOutError:
    """Absolute relative error, in percent, over rows that were each predicted by a fit that had not seen them."""

    rows: int
    mean_percent: float
    p90_percent: float
    worst_percent: float
