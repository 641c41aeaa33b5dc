"""What a reader of a table's errors has to know."""

import pandas as pd

from jaxsim.costs.servers import server_fit
from jaxsim.fit.points.read import row_digests


def points_notes(table: pd.DataFrame) -> list[str]:
    """Whether the shipped calibration saw these rows, and what was assumed of them."""
    fit, notes = server_fit(), []
    fitted = set(fit.row_digests.split())
    if seen := sum(digest in fitted for digest in row_digests(table)):
        tpot, ttft = (fit.errors["deployment"][f"mean_{name}_ms"].median_percent for name in ("tpot", "ttft"))
        notes.append(
            f"The shipped packs were fitted to {seen:,} of these {len(table):,} rows, so their errors here flatter "
            f"them. With each deployment held out, the median is {tpot}% for TPOT and {ttft}% for TTFT."
        )
    table = table[table.refusal == ""]
    if unknown := int((~table.records_layout).sum()):
        notes.append(f"{unknown:,} rows record no layout, and are taken as one GPU. Give them a tensor_parallel_size.")
    assumed = ["lengths spread over 80 to 100% of the nominal ones"] * bool(table.min_length_ratio.isna().any())
    assumed += ["no prefix caching"]
    assumed += ["ten prompts for each client"] * bool((table.num_prompts == 0).any())
    assumed += ["an FP8 KV cache where the GPU multiplies in 8 bits or fewer"] * bool(
        (table.kv_cache_dtype == "").any()
    )
    assumed += ["only the experts in NVFP4 if there are any"] * bool((table.quantization == "nvfp4").any())
    return [*notes, f"Unless a flag says otherwise, a benchmark has {', '.join(assumed)}, and vLLM's other defaults."]
