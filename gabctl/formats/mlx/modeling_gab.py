"""Gab's mixture of experts, dense Gab and WikiGPT for mlx-lm.

This file travels with an exported model, so it needs only mlx and mlx-lm.
"""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import BaseModelArgs, create_attention_mask, scaled_dot_product_attention
from mlx_lm.models.switch_layers import SwitchMLP


@dataclass
class ModelArgs(BaseModelArgs):
    family: str  # "gab" or "wikigpt"
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    head_dim: int
    rope_theta: float
    rms_norm_eps: float  # also the epsilon of WikiGPT's LayerNorm
    num_experts: int = 0
    num_experts_per_tok: int = 2


def _norm(args: ModelArgs) -> nn.Module:
    return (nn.LayerNorm if args.family == "wikigpt" else nn.RMSNorm)(args.hidden_size, args.rms_norm_eps)


class Attention(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.heads, self.scale = args.num_attention_heads, args.head_dim**-0.5
        inner = self.heads * args.head_dim
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(args.hidden_size, inner, bias=False) for _ in "qkv")
        self.o_proj = nn.Linear(inner, args.hidden_size, bias=args.family == "wikigpt")
        self.rope = nn.RoPE(args.head_dim, traditional=True, base=args.rope_theta)

    def __call__(self, x: mx.array, mask: Any, cache: Any) -> mx.array:
        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (mx.unflatten(project(x), -1, (self.heads, -1)).swapaxes(1, 2) for project in projections)
        offset = 0 if cache is None else cache.offset
        q, k = self.rope(q, offset=offset), self.rope(k, offset=offset)
        if cache is not None:
            k, v = cache.update_and_fetch(k, v)
        heads = scaled_dot_product_attention(q, k, v, cache=cache, scale=self.scale, mask=mask)
        return self.o_proj(heads.swapaxes(1, 2).flatten(2))


class FeedForward(nn.Module):
    """Gab's GELU with a bias, or WikiGPT's SwiGLU."""

    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.up_proj = nn.Linear(args.hidden_size, args.intermediate_size, bias=args.family == "gab")
        self.down_proj = nn.Linear(args.intermediate_size, args.hidden_size, bias=False)
        if args.family == "wikigpt":
            self.gate_proj = nn.Linear(args.hidden_size, args.intermediate_size, bias=False)

    def __call__(self, x: mx.array) -> mx.array:
        up = self.up_proj(x)
        return self.down_proj(nn.silu(self.gate_proj(x)) * up if "gate_proj" in self else nn.gelu(up))


class Mixture(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.choices = args.num_experts_per_tok
        self.router = nn.Linear(args.hidden_size, args.num_experts, bias=False)
        self.switch_mlp = SwitchMLP(args.hidden_size, args.intermediate_size, args.num_experts, nn.GELU())
        self.switch_mlp.fc1.bias = mx.zeros((args.num_experts, args.intermediate_size))

    def __call__(self, x: mx.array) -> mx.array:
        logits = self.router(x)
        chosen = mx.stop_gradient(mx.argpartition(-logits, self.choices - 1)[..., : self.choices])
        shares = mx.softmax(mx.take_along_axis(logits, chosen, -1), -1, precise=True)
        return (self.switch_mlp(x, chosen) * shares[..., None]).sum(-2)


class Block(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.input_layernorm = _norm(args)
        self.self_attn = Attention(args)
        self.post_attention_layernorm = _norm(args)
        self.mlp = Mixture(args) if args.num_experts else FeedForward(args)

    def __call__(self, h: mx.array, mask: Any, cache: Any) -> mx.array:
        h = h + self.self_attn(self.input_layernorm(h), mask, cache)
        return h + self.mlp(self.post_attention_layernorm(h))


class Body(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(args.vocab_size, args.hidden_size)
        self.layers = [Block(args) for _ in range(args.num_hidden_layers)]
        self.norm = _norm(args)


class Model(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.args, self.model_type, self.model = args, args.family, Body(args)
        if args.family == "wikigpt":
            self.lm_head = nn.Linear(args.hidden_size, args.vocab_size, bias=False)

    @property
    def layers(self) -> list[Block]:
        return self.model.layers

    def __call__(self, inputs: mx.array, cache: Any = None) -> mx.array:
        h, caches = self.model.embed_tokens(inputs), cache or [None] * len(self.layers)
        mask = create_attention_mask(h, caches[0])
        for block, own in zip(self.layers, caches, strict=True):
            h = block(h, mask, own)
        h = self.model.norm(h)
        return self.lm_head(h) if "lm_head" in self else self.model.embed_tokens.as_linear(h)
