"""Some MLA profiles time the whole block, and others only its attention."""

import numpy as np
import pandas as pd

from jaxsim.costs.pack import OPERATORS, GemmShape, GpuPack, MlaShape
from jaxsim.fit.pack.rows import ByRow, by_row
from jaxsim.specs import load_model

_MLA_MODEL = "DeepSeek-R1"  # The profiled blocks have its shape.


def with_projections(pack: GpuPack, part: str, rows: pd.DataFrame) -> pd.DataFrame:
    """Rows that timed a whole MLA block get its outer GEMMs as `other_s`, which leaves the rest to be fitted."""
    if "with_projections" not in rows:
        return rows
    model = load_model(_MLA_MODEL)

    def projections_s(shape: MlaShape, *sizes: np.ndarray) -> ByRow:
        named = dict(zip(OPERATORS[part].sizes, sizes, strict=True))
        tokens = named["decodes"] if "decodes" in named else named["tokens"] * named["chunks"]
        matrices = [
            (model.q_lora_rank + shape.latent_size + shape.rope_size, model.hidden_size),
            (shape.heads * (shape.nope_size + shape.rope_size), model.q_lora_rank),
            (model.hidden_size, shape.heads * shape.value_size),
        ]
        return np.sum([pack.gemm_s(GemmShape(n, k, shape.weight_precision), tokens) for n, k in matrices], axis=0)

    return rows.assign(other_s=by_row(part, rows, projections_s) * rows.with_projections)
