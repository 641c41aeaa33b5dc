"""The dimensions of a decoder-only transformer."""

from dataclasses import dataclass, fields

from jaxsim.errors import InputError

BYTES_PER_ELEMENT = 2  # Weights, activations and the KV cache are all 16-bit.


@dataclass(frozen=True)
class ModelShape:
    """Grouped-query attention and a gated MLP in every layer. With `experts`, the MLP is a mixture of them."""

    name: str
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate_size: int  # Of the MLP, or of one expert.
    vocab_size: int
    max_model_len: int
    experts: int = 0
    experts_per_token: int = 0
    tied_embeddings: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            least = 0 if field.default == 0 else 1
            if field.type is int and (type(value) is not int or value < least):
                raise InputError(f"{self.name}: {field.name} is {value!r}; give a whole number of at least {least}.")
        if self.heads % self.kv_heads:
            raise InputError(f"{self.name}: {self.heads} heads cannot share {self.kv_heads} KV heads evenly.")
        if not min(self.experts, 1) <= self.experts_per_token <= self.experts:
            raise InputError(f"{self.name}: a token cannot use {self.experts_per_token} of {self.experts} experts.")

    @property
    def kernel_shape(self) -> dict[str, int]:
        """The dimensions that kernel times depend on. Models that agree on them can share a profile."""
        names = "hidden_size heads kv_heads head_dim intermediate_size vocab_size experts experts_per_token"
        return {name: getattr(self, name) for name in names.split()}

    def splits_over(self, tensor_parallel_size: int) -> bool:
        """Whether vLLM accepts this degree. KV heads are divided among the GPUs, or else repeated on them."""
        degree = tensor_parallel_size
        return (
            degree >= 1
            and self.heads % degree == 0
            and self.intermediate_size % degree == 0
            and (self.kv_heads % degree == 0 or degree % self.kv_heads == 0)
        )

    def check_tensor_parallel_size(self, tensor_parallel_size: int) -> None:
        if not self.splits_over(tensor_parallel_size):
            valid = ", ".join(str(degree) for degree in range(1, self.heads + 1) if self.splits_over(degree))
            raise InputError(
                f"{self.name} ({self.heads} heads, {self.kv_heads} KV heads) cannot be split over "
                f"{tensor_parallel_size} GPUs. Choose a tensor-parallel size from {valid}."
            )

    def kv_width(self, tensor_parallel_size: int = 1) -> int:
        """Elements in one token's keys and values, in one layer on one GPU."""
        return 2 * max(1, self.kv_heads // tensor_parallel_size) * self.head_dim

    def parameters(self, tensor_parallel_size: int = 1) -> int:
        """Parameters on one GPU. Norms and routers are repeated on each."""
        split_width = 2 * self.heads * self.head_dim + 3 * self.intermediate_size * max(1, self.experts)
        layer_width = split_width // tensor_parallel_size + self.kv_width(tensor_parallel_size) + self.experts + 2
        embedding_width = (1 if self.tied_embeddings else 2) * self.vocab_size // tensor_parallel_size
        return self.hidden_size * (self.layers * layer_width + embedding_width + 1)
