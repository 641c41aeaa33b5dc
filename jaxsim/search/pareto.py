"""The designs that no other beats in both of two metrics."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int

from jaxsim.errors import InputError
from jaxsim.specs.names import suggest

if TYPE_CHECKING:
    import pandas as pd


def undominated(first: Float[np.ndarray, " n"], second: Float[np.ndarray, " n"]) -> Int[np.ndarray, " front"]:
    """Lower is better, and NaN is left out. They come by rising `first`; of equal ones, only the earliest."""
    order = np.lexsort((second, first))
    order = order[~np.isnan(first[order] + second[order])]
    return order[second[order] < np.append(np.inf, np.minimum.accumulate(second[order]))[:-1]]


def pareto_front(
    table: "pd.DataFrame", maximize: str | Sequence[str] = (), minimize: str | Sequence[str] = ()
) -> "pd.DataFrame":
    """The rows of a sweep on the front of two of its columns. Rows that are not `feasible` take no part."""
    signs = [
        (name, sign)
        for names, sign in ((maximize, -1), (minimize, 1))
        for name in ([names] if isinstance(names, str) else names)
    ]
    if len(signs) != 2:
        raise InputError("A front needs two columns in all, to maximize or to minimize.")
    for name, _ in signs:
        if name not in table:
            raise InputError(f"The table has no column {name}. {suggest(name, map(str, table.columns))}")
    table = table[table["feasible"]] if "feasible" in table else table
    return table.iloc[undominated(*(sign * table[name].to_numpy(float, na_value=np.nan) for name, sign in signs))]
