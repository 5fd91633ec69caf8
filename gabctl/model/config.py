"""A model's shape and features, with the one set of limits that recipes and model files are held to."""

import re
from dataclasses import dataclass, fields
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from gabctl.errors import InputError
from gabctl.ops import RopeScaling

Size = Annotated[int, Meta(ge=1, le=2**24)]
SizeOrDefault = Annotated[int, Meta(ge=0, le=2**24)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]


def _about(text: str) -> Meta:
    return Meta(description=text)


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The features default to Gab's. `families` has those of the other architectures."""

    vocab: Annotated[Size, _about("vocabulary size: rows of the embedding")]
    dim: Annotated[Size, _about("hidden size: the length of a token's state")]
    layers: Annotated[int, Meta(ge=1, le=1024), _about("transformer blocks")]
    heads: Annotated[Size, _about("attention heads")]
    hidden: Annotated[Size, _about("intermediate size of the feed-forward layer, or of one expert")]
    context: Annotated[Size, _about("the most tokens that the model sees at once")]
    # MLX's CUDA kernels take no more experts than this.
    experts: Annotated[int, Meta(ge=0, le=1024), _about("experts in a block; 0 is dense")] = 0
    experts_per_token: Annotated[Size, _about("experts that each token goes to")] = 2
    kv_heads: Annotated[SizeOrDefault, _about("key and value heads, shared by groups of heads; default: heads")] = 0
    head_dim: Annotated[SizeOrDefault, _about("size of an attention head; default: dim / heads")] = 0
    dropout: Annotated[float, Meta(ge=0, lt=1), _about("share dropped in training; dense models only")] = 0.0
    rope_theta: Annotated[Positive, _about("RoPE's base")] = 10000.0
    norm_epsilon: Annotated[Positive, _about("added to the variance in every norm")] = 1e-5

    norm: Annotated[Literal["rms", "layer"], _about("RMSNorm, or LayerNorm with a bias")] = "rms"
    activation: Annotated[Literal["gelu", "swiglu"], _about("of the feed-forward layer")] = "gelu"
    up_bias: Annotated[bool, _about("a bias before the activation")] = True
    qkv_bias: Annotated[bool, _about("biases on queries, keys and values")] = False
    attention_output_bias: Annotated[bool, _about("a bias on attention's output")] = False
    qk_norm: Annotated[bool, _about("an RMSNorm on each head's queries and keys")] = False
    rope_interleaved: Annotated[bool, _about("RoPE pairs neighbouring channels, not a head's two halves")] = True
    rope_scaling: Annotated[RopeScaling | None, _about("Llama 3's scaling of RoPE")] = None
    tied_embeddings: Annotated[bool, _about("the embedding is also the output matrix")] = True
    normalize_top_k: Annotated[bool, _about("the weights of a token's experts sum to 1")] = True
    attention_scale: Annotated[Positive | None, _about("multiplies attention's scores; default: 1/√head_dim")] = None
    embedding_multiplier: Annotated[Positive, _about("multiplies the embedding's rows")] = 1.0
    residual_multiplier: Annotated[Positive, _about("multiplies what a layer adds to the residual stream")] = 1.0
    logits_divisor: Annotated[Positive, _about("divides the logits")] = 1.0

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            try:
                msgspec.convert(value, field.type)
            except msgspec.ValidationError as error:
                cause = re.sub(r"`| - at .*", "", str(error))
                raise InputError(f"the model's {field.name} cannot be {value}. {cause}.") from None
        if not self.head_dim and self.dim % self.heads:
            raise InputError(f"the model's dim ({self.dim}) must be a multiple of its heads ({self.heads}).")
        object.__setattr__(self, "head_dim", self.head_dim or self.dim // self.heads)
        object.__setattr__(self, "kv_heads", self.kv_heads or self.heads)
        if self.attention_scale == self.head_dim**-0.5:  # so that equal models have equal configs
            object.__setattr__(self, "attention_scale", None)
        if self.heads % self.kv_heads:
            raise InputError(f"the model's heads ({self.heads}) must be a multiple of its kv_heads ({self.kv_heads}).")
        if self.head_dim % 2:
            raise InputError(f"RoPE rotates pairs of channels, so the head size must be even, not {self.head_dim}.")
        if self.experts and self.experts < self.experts_per_token:
            raise InputError(f"experts must be 0 (dense) or at least experts_per_token ({self.experts_per_token}).")
        if self.dropout and self.experts:
            raise InputError("a mixture of experts has no dropout. Set the model's dropout to 0.")
