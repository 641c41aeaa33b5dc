"""The least times that physics allows one model's kernels, by the rule that packs use."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from jaxsim.fit.pack.usable import least_time_s
from jaxsim.specs import Gpu, Matrix, ModelShape


@dataclass(frozen=True)
class Peak:
    """Each method takes rows with their tensor-parallel size as `degree`, and gives seconds."""

    model: ModelShape
    gpu: Gpu

    def gemm_s(self, name: str, rows: pd.DataFrame, tokens: pd.Series) -> pd.Series:
        """By vLLM's name for the matrix; 0 for any other operator."""
        matrices = {degree: self._matrices(int(degree)).get(name) for degree in rows.degree.unique()}
        if None in matrices.values():
            return pd.Series(0.0, rows.index)
        shapes = pd.DataFrame(list(matrices.values()), list(matrices), Matrix._fields).loc[rows.degree]
        shapes = shapes.set_axis(rows.index)
        return self._least_s("gemm", tokens=tokens, n=shapes.outputs, k=shapes.inputs, precision=shapes.precision)

    def attention_s(self, rows: pd.DataFrame, chunks: pd.Series | int = 1) -> pd.Series:
        """For the fields of `AttentionWork`. A mixed step takes at least as long as either part."""
        shape = {
            "heads": self.model.heads // rows.degree,
            "kv_heads": rows.degree.map({tp: self.model.local_kv_heads(tp) for tp in rows.degree.unique()}),
            "head_size": self.model.head_dim,
            "kv_precision": self.model.kv_precision,
        }
        prefill_s = self._least_s("prefill", tokens=rows.tokens, cached=rows.cached, chunks=chunks, **shape)
        contexts = {name: rows[name] for name in ("decodes", "context_sum", "context_max")}
        return self._least_s("decode", **contexts, **shape).clip(lower=prefill_s)

    def moe_s(self, rows: pd.DataFrame) -> pd.Series:
        """The active experts are read and multiplied as one wide matrix would be, at their mean number of tokens."""
        model = self.model
        outputs = rows.experts * 3 * model.intermediate_size / rows.degree
        tokens = rows.assignments / rows.experts
        return self._least_s("gemm", tokens=tokens, n=outputs, k=model.hidden_size, precision=model.expert_precision)

    def _matrices(self, degree: int) -> dict[str, Matrix]:
        model = self.model
        return model.attention_matrices(degree) | model.mlp_matrices(degree) | {"lm_head": model.head_matrix(degree)}

    def _least_s(self, operator: str, **columns: Any) -> pd.Series:
        rows = pd.DataFrame(columns)
        if rows.empty:
            return pd.Series(0.0, rows.index)
        # A grid of mixed steps repeats each prefill and each batch of decodes hundreds of times.
        distinct = rows.groupby(list(columns), sort=False).ngroup().to_numpy()
        return pd.Series(least_time_s(operator, rows.drop_duplicates(), self.gpu)[distinct], rows.index)
