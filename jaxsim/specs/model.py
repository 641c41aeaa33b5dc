"""The dimensions of a decoder-only transformer."""

from collections import Counter
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, get_args

from jaxsim.errors import InputError
from jaxsim.specs.precision import BYTES_PER_WEIGHT, KvPrecision, Precision

# What a kernel's time does not depend on.
_BESIDE_KERNELS = ("name", "layers", "max_model_len", "tied_embeddings", "dense_layers", "sliding_layers", "qk_norm")


class Matrix(NamedTuple):
    """One GPU's part of a weight matrix, which takes `inputs` features to `outputs`."""

    outputs: int
    inputs: int
    precision: Precision
    repeats: int  # In the whole model.


class OtherPrecision(NamedTuple):
    """A matrix that a checkpoint stores differently from most, in some or all of its layers."""

    matrix: str  # As `attention_matrices` and `mlp_matrices` name it, or "experts".
    precision: Precision
    layers: tuple[int, ...]


@dataclass(frozen=True)
class ModelShape:
    """Attention and an MLP in every layer. With `experts`, the MLP is a mixture of them."""

    name: str
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int  # Under MLA, of a value, and of a query or key without its rotary part.
    intermediate_size: int  # Of the MLP, or of one routed expert.
    vocab_size: int
    max_model_len: int
    experts: int = 0
    experts_per_token: int = 0
    tied_embeddings: bool = False
    qk_norm: bool = False
    qk_norm_across_heads: bool = False  # So its sums cross the GPUs that share the heads.
    attention_sinks: bool = False
    shared_intermediate_size: int = 0  # Of all the shared experts of a layer together.
    dense_layers: int = 0  # The layers of an MoE model that have a plain MLP,
    dense_intermediate_size: int = 0  # and its size.
    sliding_window: int = 0  # Tokens; 0 if every layer sees the whole context.
    sliding_layers: int = 0
    kv_lora_rank: int = 0  # Multi-head latent attention (MLA) if above 0.
    q_lora_rank: int = 0
    rope_head_dim: int = 0  # MLA's rotary part.
    precision: Precision = "bf16"  # Of projections, plain MLPs and shared experts. The head and routers are 16-bit.
    expert_precision: Precision = "bf16"  # Of routed experts.
    kv_precision: KvPrecision = "bf16"
    gated_mlp: bool = True  # GPT's MLP has two matrices, not three.
    other_precisions: tuple[OtherPrecision, ...] = ()  # Exceptions to `precision` and `expert_precision`.

    def __post_init__(self) -> None:
        others = tuple(OtherPrecision(name, each, tuple(layers)) for name, each, layers in self.other_precisions)
        object.__setattr__(self, "other_precisions", others)  # A cost file gives lists, which cannot be hashed.
        for field in fields(self):
            value, choices = getattr(self, field.name), get_args(field.type) if field.name.endswith("precision") else ()
            least = 0 if field.default == 0 else 1
            if field.type is int and (type(value) is not int or value < least):
                raise InputError(f"{self.name}: {field.name} is {value!r}; give a whole number of at least {least}.")
            if choices and value not in choices:
                raise InputError(f"{self.name}: {field.name} is {value!r}; choose from {', '.join(choices)}.")
        for holds, complaint in self._rules():
            if not holds:
                raise InputError(f"{self.name}: {complaint}.")

    def _rules(self) -> list[tuple[bool, str]]:
        return [
            (self.heads % self.kv_heads == 0, f"{self.heads} heads cannot share {self.kv_heads} KV heads evenly"),
            (
                min(self.experts, 1) <= self.experts_per_token <= self.experts,
                f"a token cannot use {self.experts_per_token} of {self.experts} experts",
            ),
            (
                self.experts > 0 or self.dense_layers + self.shared_intermediate_size == 0,
                "dense_layers and shared experts need routed experts beside them",
            ),
            (
                self.dense_layers < self.layers and (self.dense_layers > 0) == (self.dense_intermediate_size > 0),
                f"dense_layers must be fewer than its {self.layers} layers, and go with a dense_intermediate_size",
            ),
            (
                self.sliding_layers <= self.layers and (self.sliding_layers > 0) == (self.sliding_window > 0),
                f"sliding_layers must be at most its {self.layers} layers, and go with a sliding_window",
            ),
            (not (self.kv_lora_rank and self.sliding_window), "a sliding window under MLA is not modelled"),
        ]

    @property
    def moe_layers(self) -> int:
        return self.layers - self.dense_layers if self.experts else 0

    @property
    def precisions(self) -> set[Precision]:
        """All that the matrices of its layers are stored in."""
        routed = [self.expert_precision] if self.experts else []
        return {self.precision, *routed, *(other.precision for other in self.other_precisions)}

    def layers_by_precision(self, matrix: str, layers: range) -> dict[Precision, int]:
        """How many of `layers` store `matrix` in each precision, the commonest first."""
        counts = Counter[Precision]()
        for other in self.other_precisions:
            if other.matrix == matrix:
                counts[other.precision] += sum(layer in layers for layer in other.layers)
        usual = self.expert_precision if matrix == "experts" else self.precision
        counts[usual] += len(layers) - counts.total()
        return dict((+counts).most_common())

    def in_precision(self, precision: Precision) -> "ModelShape":
        """With every matrix of its layers in `precision`."""
        routed = precision if self.experts else "bf16"
        return replace(self, precision=precision, expert_precision=routed, other_precisions=())

    @property
    def kernel_shape(self) -> dict[str, Any]:
        """The dimensions and precisions that kernel times depend on. Models that agree on them can share a profile."""
        return {field.name: getattr(self, field.name) for field in fields(self) if field.name not in _BESIDE_KERNELS}

    def quantized(self, quantization: str | None = None, kv_cache_dtype: str = "auto") -> "ModelShape":
        """With `vllm serve`'s options of these names. What a quantised checkpoint keeps in 16 bits stays so."""
        if not self.gated_mlp:
            raise InputError(f"{self.name} has an ungated MLP, which is modelled only for training. Serve another.")
        kv_precision: Any = {"auto": self.kv_precision, "bfloat16": "bf16", "fp8_e4m3": "fp8", "fp8_e5m2": "fp8"}.get(
            kv_cache_dtype, kv_cache_dtype
        )
        if kv_precision not in get_args(KvPrecision):
            raise InputError(f"--kv-cache-dtype {kv_cache_dtype} is not modelled. Choose auto, bfloat16 or fp8.")
        if quantization is not None and quantization not in get_args(Precision):
            choices = ", ".join(get_args(Precision))
            raise InputError(f"--quantization {quantization} is not modelled. Choose from {choices}.")
        model = replace(self, kv_precision=kv_precision)
        # To vLLM, a checkpoint with block scales is `fp8` too.
        if quantization is None or (quantization == "fp8" and self.precisions - {"bf16"} == {"fp8_block"}):
            return model
        wanted: Any = quantization
        if wanted == "bf16" or self.precisions == {"bf16"}:
            return model.in_precision(wanted)

        def converted(stored: Precision) -> Precision:
            return stored if stored == "bf16" else wanted

        return replace(
            model,
            precision=converted(self.precision),
            expert_precision=converted(self.expert_precision),
            other_precisions=tuple(
                each._replace(precision=converted(each.precision)) for each in self.other_precisions
            ),
        )

    def splits_over(self, tensor_parallel_size: int) -> bool:
        """Whether the dimensions allow this degree. KV heads are divided among the GPUs, or else repeated on them."""
        degree = tensor_parallel_size
        split = (self.heads, self.intermediate_size, self.shared_intermediate_size, self.dense_intermediate_size)
        return (
            degree >= 1
            and all(size % degree == 0 for size in split)
            and (self.kv_heads % degree == 0 or degree % self.kv_heads == 0)
        )

    @property
    def tensor_parallel_sizes(self) -> list[int]:
        return [degree for degree in range(1, self.heads + 1) if self.splits_over(degree)]

    def check_tensor_parallel_size(self, tensor_parallel_size: int) -> None:
        if not self.splits_over(tensor_parallel_size):
            raise InputError(
                f"{self.name} ({self.heads} heads, {self.kv_heads} KV heads) cannot be split over "
                f"{tensor_parallel_size} GPUs. Choose a tensor-parallel size from "
                f"{', '.join(map(str, self.tensor_parallel_sizes))}."
            )

    def local_kv_heads(self, tensor_parallel_size: int) -> int:
        return max(1, self.kv_heads // tensor_parallel_size)

    def kv_width(self, tensor_parallel_size: int = 1) -> int:
        """Elements in one token's keys and values, in one layer on one GPU. Every GPU holds MLA's whole latent."""
        if self.kv_lora_rank:
            return self.kv_lora_rank + self.rope_head_dim
        return 2 * self.local_kv_heads(tensor_parallel_size) * self.head_dim

    def kv_bytes(self, tensor_parallel_size: int = 1) -> int:
        """Of one token, in one layer on one GPU."""
        return int(self.kv_width(tensor_parallel_size) * BYTES_PER_WEIGHT[self.kv_precision])

    def attention_matrices(self, tensor_parallel_size: int = 1, layers: range | None = None) -> dict[str, Matrix]:
        """The projections around attention, under vLLM's names, in `layers` or else in all."""
        hidden, heads, kv_width = self.hidden_size, self.heads // tensor_parallel_size, self.kv_width()
        width = heads * self.head_dim
        if self.kv_lora_rank:
            shapes = {
                "qkv_a_proj": (self.q_lora_rank + kv_width, hidden),
                "q_b_proj": (width + heads * self.rope_head_dim, self.q_lora_rank or hidden),
                "kv_b_proj": (2 * width, self.kv_lora_rank),
            }
        else:
            shapes = {"qkv_proj": (width + self.kv_width(tensor_parallel_size), hidden)}
        shapes["o_proj"] = (hidden, width)
        return self._stored(shapes, range(self.layers) if layers is None else layers)

    def mlp_matrices(self, tensor_parallel_size: int = 1, layers: range | None = None) -> dict[str, Matrix]:
        """The plain MLPs and the shared experts, which every token goes through."""
        plain_layers, moe_layers = self.split_by_mlp(range(self.layers) if layers is None else layers)
        plain_size = self.dense_intermediate_size if self.experts else self.intermediate_size
        matrices: dict[str, Matrix] = {}
        for prefix, size, held in (
            ("", plain_size, plain_layers),
            ("shared_", self.shared_intermediate_size, moe_layers),
        ):
            if size:
                width = size // tensor_parallel_size
                shapes = {
                    f"{prefix}gate_up_proj": ((1 + self.gated_mlp) * width, self.hidden_size),
                    f"{prefix}down_proj": (self.hidden_size, width),
                }
                matrices |= self._stored(shapes, held)
        return matrices

    def _stored(self, shapes: dict[str, tuple[int, int]], layers: range) -> dict[str, Matrix]:
        """A matrix whose precision differs between layers appears again, with the rarer precision after its name."""
        return {
            f"{name}_{precision}" if place else name: Matrix(*shape, precision, count)
            for name, shape in shapes.items()
            for place, (precision, count) in enumerate(self.layers_by_precision(name, layers).items())
        }

    def head_matrix(self, tensor_parallel_size: int = 1) -> Matrix:
        return Matrix(-(-self.vocab_size // tensor_parallel_size), self.hidden_size, "bf16", 1)

    def split_by_mlp(self, layers: range) -> tuple[range, range]:
        """Those with a plain MLP, which come first, and those with experts."""
        first_moe = min(max(layers.start, self.layers - self.moe_layers), layers.stop)
        return range(layers.start, first_moe), range(first_moe, layers.stop)

    def parameters(self, tensor_parallel_size: int = 1) -> int:
        """On one GPU. Biases, vision towers and layers for multi-token prediction are left out."""
        return sum(matrix.outputs * matrix.inputs * matrix.repeats for matrix in self._weights(tensor_parallel_size))

    def weight_bytes(
        self, tensor_parallel_size: int = 1, layers: range | None = None, experts: float | None = None
    ) -> float:
        """On one GPU, which holds `layers` and so many `experts` of each. By default, its slice of them all."""
        return sum(
            outputs * inputs * count * BYTES_PER_WEIGHT[precision]
            for outputs, inputs, precision, count in self._weights(tensor_parallel_size, layers, experts)
        )

    def _weights(self, degree: int, layers: range | None = None, experts: float | None = None) -> list[Matrix]:
        layers = range(self.layers) if layers is None else layers
        experts = self.experts / degree if experts is None else experts
        _, moe_layers = self.split_by_mlp(layers)
        is_first, is_last = layers.start == 0, layers.stop == self.layers
        tables = is_first or is_last if self.tied_embeddings else is_first + is_last  # The embedding and the head.
        expert_width = round((2 + self.gated_mlp) * self.intermediate_size * experts)
        return [
            *self.attention_matrices(degree, layers).values(),
            *self.mlp_matrices(degree, layers).values(),
            *self._stored({"experts": (expert_width, self.hidden_size)}, moe_layers).values(),
            Matrix(self.experts, self.hidden_size, "bf16", len(moe_layers)),  # Routers, repeated on each GPU,
            Matrix(1, self.hidden_size, "bf16", 2 * len(layers) + is_last),  # as norms are.
            self.head_matrix(degree)._replace(repeats=tables),
        ]
