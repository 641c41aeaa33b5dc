"""The dimensions of a profiled model's layer, and the least times that a GPU can take for its kernels.

Readers take every dimension of a model from here.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from jaxsim.costs import expected_active_experts
from jaxsim.fit.profiles.usable import least_time_s
from jaxsim.specs import Gpu, Matrix, ModelShape

_EXPERT_MATRICES = 3  # Gate, up and down.


class LayerSizes(NamedTuple):
    """A layer with grouped-query attention and an MLP, before it is split over GPUs."""

    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate_size: int  # Of the MLP, or of one routed expert.
    experts: int  # 0 for a plain MLP.
    experts_per_token: int


class MlaSizes(NamedTuple):
    """A block of multi-head latent attention (MLA). The first four are fields of `MlaShape`."""

    latent_size: int
    rope_size: int
    nope_size: int
    value_size: int
    hidden_size: int
    q_lora_rank: int  # 0 if queries are projected straight from the hidden state.


def layer_sizes(model: ModelShape) -> LayerSizes:
    """The sizes of the layer that a per-model profile of `model` times."""
    return LayerSizes(**{name: getattr(model, name) for name in LayerSizes._fields})


def mla_sizes(model: ModelShape) -> MlaSizes | None:
    """The sizes of the model's MLA, or None if it has none."""
    if not model.kv_lora_rank:
        return None
    return MlaSizes(
        latent_size=model.kv_lora_rank,
        rope_size=model.rope_head_dim,
        nope_size=model.head_dim,
        value_size=model.head_dim,
        hidden_size=model.hidden_size,
        q_lora_rank=model.q_lora_rank,
    )


@dataclass(frozen=True)
class ProfiledLayer:
    """One layer of `model` on `gpu`. Methods that take rows need their tensor-parallel size as `degree`."""

    model: ModelShape
    gpu: Gpu

    @property
    def sizes(self) -> LayerSizes:
        return layer_sizes(self.model)

    def kv_bytes(self, rows: pd.DataFrame) -> pd.Series:
        """The bytes of KV cache that one token takes on one GPU."""
        return rows.degree.map(self.model.kv_bytes)

    def active_experts(self, tokens: pd.Series) -> pd.Series:
        """The experts that so many tokens are expected to visit, under uniform routing."""
        return pd.Series(expected_active_experts(self.model, tokens.to_numpy()), tokens.index)

    def least_gemm_s(self, name: str, rows: pd.DataFrame, tokens: pd.Series) -> pd.Series:
        """The least time for the matrix that vLLM calls `name`; 0 for any other operator."""
        matrices = {degree: self._matrices(int(degree)).get(name) for degree in rows.degree.unique()}
        if None in matrices.values():
            return pd.Series(0.0, rows.index)
        shapes = pd.DataFrame(list(matrices.values()), list(matrices), Matrix._fields).loc[rows.degree]
        shapes = shapes.set_axis(rows.index)
        return self._least_s("gemm", tokens=tokens, n=shapes.outputs, k=shapes.inputs, precision=shapes.precision)

    def least_attention_s(self, rows: pd.DataFrame, chunks: pd.Series | int = 1) -> pd.Series:
        """The least time for rows with the fields of `AttentionWork`. A mixed step outlasts either of its parts."""
        shape = {
            "heads": self.sizes.heads // rows.degree,
            "kv_heads": rows.degree.map({tp: self.model.local_kv_heads(int(tp)) for tp in rows.degree.unique()}),
            "head_size": self.sizes.head_dim,
            "kv_precision": self.model.kv_precision,
        }
        prefill_s = self._least_s("prefill", tokens=rows.tokens, cached=rows.cached, chunks=chunks, **shape)
        contexts = {name: rows[name] for name in ("decodes", "context_sum", "context_max")}
        return self._least_s("decode", **contexts, **shape).clip(lower=prefill_s)

    def least_moe_s(self, rows: pd.DataFrame) -> pd.Series:
        """The least time for the active experts: that of one wide matrix, at their mean number of tokens."""
        return self._least_s(
            "gemm",
            tokens=rows.assignments / rows.experts,
            n=rows.experts * _EXPERT_MATRICES * self.sizes.intermediate_size / rows.degree,
            k=self.sizes.hidden_size,
            precision=self.model.expert_precision,
        )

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
