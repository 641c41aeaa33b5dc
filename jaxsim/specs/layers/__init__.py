"""The kinds of layer that a model is made of. Each is one file; `base.py` has what a new one must give."""

from jaxsim.specs.layers.base import LayerContext, LayerKind
from jaxsim.specs.layers.experts import Experts
from jaxsim.specs.layers.grouped_query_attention import GroupedQueryAttention
from jaxsim.specs.layers.latent_attention import LatentAttention
from jaxsim.specs.layers.mlp import Mlp

# Those that a cost file can name.
LAYER_KINDS: dict[str, type[LayerKind]] = {
    kind.__name__: kind for kind in (GroupedQueryAttention, LatentAttention, Mlp, Experts)
}

__all__ = ["LAYER_KINDS", "Experts", "GroupedQueryAttention", "LatentAttention", "LayerContext", "LayerKind", "Mlp"]
