"""The table of a model's tensors, which serves building, reading, writing and counting."""

from dataclasses import dataclass
from math import prod
from typing import Literal

from gabctl.model.config import ModelConfig

EMBEDDING = "model.embed_tokens.weight"
OUTPUT = "lm_head.weight"


@dataclass(frozen=True)
class Tensor:
    """Matrices are `[out, in]`. The experts of a block are one tensor, stacked along a first axis."""

    shape: tuple[int, ...]
    role: Literal["embedding", "output", "attention", "feed_forward", "router", "gain", "bias"]
    stacked: bool = False

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_matrix(self) -> bool:
        """Whether it follows `--dtype`. Routers, gains and biases stay in float32."""
        return self.role not in ("router", "gain", "bias")


def tensors(config: ModelConfig) -> dict[str, Tensor]:
    """Every tensor by its name in `model.safetensors`, less the expert's number, in the order of use."""
    dim, hidden, inner = config.dim, config.hidden, config.heads * config.head_dim
    shared = config.kv_heads * config.head_dim

    def norm(name: str) -> dict[str, Tensor]:
        bias = {f"{name}.bias": Tensor((dim,), "bias")} if config.norm == "layer" else {}
        return {f"{name}.weight": Tensor((dim,), "gain"), **bias}

    block = norm("input_layernorm")
    for name, size in ("q", inner), ("k", shared), ("v", shared):
        block[f"self_attn.{name}_proj.weight"] = Tensor((size, dim), "attention")
        if config.qkv_bias:
            block[f"self_attn.{name}_proj.bias"] = Tensor((size,), "bias")
    if config.qk_norm:
        block |= {f"self_attn.{name}_norm.weight": Tensor((config.head_dim,), "gain") for name in "qk"}
    block["self_attn.o_proj.weight"] = Tensor((dim, inner), "attention")
    if config.attention_output_bias:
        block["self_attn.o_proj.bias"] = Tensor((dim,), "bias")
    block |= norm("post_attention_layernorm")

    expert = {
        "up_proj.weight": Tensor((hidden, dim), "feed_forward"),
        "down_proj.weight": Tensor((dim, hidden), "feed_forward"),
    }
    if config.activation == "swiglu":
        expert["gate_proj.weight"] = expert["up_proj.weight"]
    if config.up_bias:
        expert["up_bias"] = Tensor((hidden,), "bias")
    if config.experts:
        block["mlp.router.weight"] = Tensor((config.experts, dim), "router")
        for name, tensor in expert.items():
            block[f"mlp.experts.{name}"] = Tensor((config.experts, *tensor.shape), tensor.role, stacked=True)
    else:
        block |= {f"mlp.{name}": tensor for name, tensor in expert.items()}

    table = {EMBEDDING: Tensor((config.vocab, dim), "embedding")}
    for layer in range(config.layers):
        table |= {f"model.layers.{layer}.{name}": tensor for name, tensor in block.items()}
    table |= norm("model.norm")
    if not config.tied_embeddings:
        table[OUTPUT] = Tensor((config.vocab, dim), "output")
    return table


def count_parameters(config: ModelConfig, *, active: bool = False) -> int:
    """All parameters, or only those `active` for one token."""
    return sum(
        tensor.size // config.experts * config.experts_per_token if active and tensor.stacked else tensor.size
        for tensor in tensors(config).values()
    )
