"""One GPU's part of a model, and where the time of each of its operators comes from."""

import dataclasses
from typing import NamedTuple

import equinox as eqx

from jaxsim.costs import KernelCosts
from jaxsim.costs.pack import AttentionShape, GemmShape, MlaShape, MoeShape
from jaxsim.costs.servers import server_groups
from jaxsim.module import Module
from jaxsim.specs import BYTES_PER_ELEMENT, Matrix, ModelShape, Parallelism
from jaxsim.specs.parallelism import GATHERING
from jaxsim.step.hardware import Hardware
from jaxsim.topology import Fabric

# vLLM runs FlashAttention 3 on Hopper and FlashInfer on Blackwell servers. On these families it runs version 2,
# unless that lacks a feature: an FP8 cache, attention sinks or MLA's decodes.
_FLASH_ATTENTION_2 = ("ampere", "ada", "blackwell-rtx")
# A norm whose sums cross GPUs cannot be one kernel. Queries and keys are each cast, squared and averaged, and scaled;
# one more kernel joins the two averages.
_SPLIT_NORM_KERNELS = 7


class Repeated(NamedTuple):
    repeats: int  # In one step.
    shape: GemmShape


class Stream(NamedTuple):
    """A kernel whose time is that of reading and writing its tensors."""

    repeats: int  # In one step.
    bytes_per_token: float


class Shard(Module):
    """An operator is priced by `kernels` if they measured it, and otherwise by the hardware's pack."""

    model: ModelShape = eqx.field(static=True)
    parallelism: Parallelism = eqx.field(static=True)  # Of one engine, so `data` is 1 for a dense model.
    kernels: KernelCosts
    hardware: Hardware
    fabric: Fabric | None = None  # Without one, a step is its kernels alone.
    reference: "Shard | None" = None  # The same model as it was profiled, if that was another case than this.

    @property
    def rests_on_profile(self) -> bool:
        return self.reference is not None or any(self.kernels.families.values())

    @property
    def gemms(self) -> dict[str, Repeated]:
        """Those that every token goes through, and that no measured family covers."""
        model, degree, kernels = self.model, self.parallelism.tensor, self.kernels
        matrices = model.attention_matrices(degree) if kernels.layer is None else {}
        matrices = {name: each for name, each in matrices.items() if "kv_b_proj" not in name}  # MLA's times include it.
        if kernels.layer is None or model.experts:
            matrices |= model.mlp_matrices(degree)
        if model.experts and kernels.moe is None:
            matrices["router"] = Matrix(model.experts, model.hidden_size, "bf16", model.moe_layers)
        return {name: Repeated(matrix.repeats, _gemm(matrix)) for name, matrix in matrices.items()}

    @property
    def streams(self) -> dict[str, Stream]:
        """Like `gemms`."""
        model, degree, kernels = self.model, self.parallelism.tensor, self.kernels
        norm_width = 4 * model.hidden_size  # It adds the residual, so it reads and writes two tensors.
        rotated_width = 2 * (model.heads // degree + model.local_kv_heads(degree)) * model.head_dim
        widths: dict[str, tuple[int, float]] = {}
        if kernels.embedding is None:
            widths |= {"embedding": (1, 2 * model.hidden_size), "final_layernorm": (1, norm_width)}
        if kernels.layer is None:
            widths["layernorm"] = 2 * model.layers, norm_width
            if not model.kv_lora_rank:  # MLA's own times include these.
                widths["rotary_emb"] = model.layers, rotated_width
                norms = _SPLIT_NORM_KERNELS if model.qk_norm_across_heads and degree > 1 else 2 * model.qk_norm
                widths |= {"qk_norm": (norms * model.layers, rotated_width / norms)} if norms else {}
        for name, (count, shape) in self.gemms.items():
            if "down_proj" in name:
                widths[name.replace("down_proj", "act_fn")] = count, 3 * shape.k
        return {name: Stream(count, width * BYTES_PER_ELEMENT) for name, (count, width) in widths.items()}

    @property
    def head_shape(self) -> GemmShape:
        return _gemm(self.model.head_matrix(self.parallelism.tensor))

    @property
    def moe_shape(self) -> MoeShape:
        model, parallelism = self.model, self.parallelism
        sizes = model.hidden_size, model.intermediate_size, model.experts, model.experts_per_token
        if parallelism.all2all_backend != GATHERING:
            # A pack's expert-parallel rows handle every token of the group. Here a GPU sees only the visits to its own.
            return MoeShape(*sizes[:2], parallelism.local_experts(model), 1, precision=model.expert_precision, skew=0)
        # Where the experts do not divide evenly, the fullest GPU counts.
        groups = -(-model.experts // parallelism.local_experts(model))
        shape = MoeShape(*sizes, tp=parallelism.expert_slices, ep=groups, precision=model.expert_precision)
        return shape if parallelism.expert_skew is None else dataclasses.replace(shape, skew=0)

    def attention_shape(self, window: int = 0) -> AttentionShape | MlaShape:
        model, degree = self.model, self.parallelism.tensor
        heads = model.heads // degree
        if model.kv_lora_rank:
            sizes = model.kv_lora_rank, model.rope_head_dim, model.head_dim, model.head_dim
            return MlaShape(heads, model.kv_precision, model.attention_matrices()["kv_b_proj"].precision, *sizes)
        return AttentionShape(heads, model.local_kv_heads(degree), model.head_dim, model.kv_precision, window)

    @property
    def runs_flash_attention_2(self) -> bool:
        model = self.model
        is_plain = model.kv_precision == "bf16" and not (model.attention_sinks or model.kv_lora_rank)
        return is_plain and self.hardware.source.spec.family in _FLASH_ATTENTION_2

    @property
    def server_groups(self) -> tuple[str, ...]:
        """Those whose shipped terms apply. A model's own profile takes none: they were fitted over packs."""
        return () if self.rests_on_profile else server_groups(self.model, self.hardware.source)

    @property
    def unmeasured(self) -> list[str]:
        """The families of operators that this model has and its kernels lack."""
        model = self.model
        families = self.kernels.families | {
            "shared experts": not model.shared_intermediate_size,
            "dense MLPs": not model.dense_layers,
            "sliding-window attention": not model.sliding_layers,
        }
        return [name for name, is_priced in families.items() if not is_priced and (name != "MoE" or model.experts)]


def _gemm(matrix: Matrix) -> GemmShape:
    return GemmShape(matrix.outputs, matrix.inputs, matrix.precision)
