"""Gab's mixture of experts, dense Gab and WikiGPT in PyTorch, for Transformers.

This file travels with an exported model, so it needs only torch and transformers.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedModel
from transformers.masking_utils import create_causal_mask
from transformers.modeling_outputs import MoeCausalLMOutputWithPast, MoeModelOutputWithPast

from .configuration_gab import GabConfig


def _norm(config: GabConfig) -> nn.Module:
    kind = nn.LayerNorm if config.family == "wikigpt" else nn.RMSNorm
    return kind(config.hidden_size, eps=config.rms_norm_eps)


def _rope_table(config: GabConfig, positions: Tensor) -> Tensor:
    """The cosine and sine of each channel pair's angle, `[rows, length, 1, head size / 2, 2]`."""
    channels = torch.arange(0, config.head_dim, 2, device=positions.device, dtype=torch.float32)
    angles = positions[..., None, None] * config.rope_theta ** (-channels / config.head_dim)
    return torch.stack((angles.cos(), angles.sin()), -1)


def _rope(x: Tensor, rotations: Tensor) -> Tensor:
    """Rotate channels (2i, 2i+1) of x `[rows, length, heads, head size]`; not Llama's split halves."""
    pairs = x.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # the compiler fuses real arithmetic only; uncompiled, complex is one pass
        (a, b), (cos, sin) = pairs.unbind(-1), rotations.unbind(-1)
        rotated = torch.stack((a * cos - b * sin, a * sin + b * cos), -1)
    else:
        rotated = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rotations))
    return rotated.flatten(-2).to(x.dtype)


class GabAttention(nn.Module):
    def __init__(self, config: GabConfig, layer: int) -> None:
        super().__init__()
        self.layer, self.heads, self.dropout = layer, config.num_attention_heads, config.dropout
        inner = config.num_attention_heads * config.head_dim
        self.q_proj = nn.Linear(config.hidden_size, inner, bias=False)
        self.k_proj = nn.Linear(config.hidden_size, inner, bias=False)
        self.v_proj = nn.Linear(config.hidden_size, inner, bias=False)
        self.o_proj = nn.Linear(inner, config.hidden_size, bias=config.family == "wikigpt")
        self.o_proj.fan_in = config.head_dim  # each head owns an output matrix in the original

    def forward(self, x: Tensor, rotations: Tensor, mask: Tensor | None, cache: Cache | None) -> Tensor:
        q, k, v = (part(x).unflatten(-1, (self.heads, -1)) for part in (self.q_proj, self.k_proj, self.v_proj))
        q, k, v = _rope(q, rotations).transpose(1, 2), _rope(k, rotations).transpose(1, 2), v.transpose(1, 2)
        if cache is not None:
            k, v = cache.update(k, v, self.layer)
        dropout = self.dropout if self.training else 0.0
        causal = mask is None and x.shape[1] > 1
        heads = functional.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=causal)
        return self.o_proj(heads.transpose(1, 2).flatten(2))


class GabExpert(nn.Module):
    def __init__(self, config: GabConfig) -> None:
        super().__init__()
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_bias = nn.Parameter(torch.zeros(config.intermediate_size))
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(functional.gelu(functional.linear(x, self.up_proj.weight, self.up_bias)))


class GabSwiGLU(nn.Module):
    def __init__(self, config: GabConfig) -> None:
        super().__init__()
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class GabMixture(nn.Module):
    """Each token's likeliest experts. In training an expert has a capacity, and routing has a loss."""

    def __init__(self, config: GabConfig) -> None:
        super().__init__()
        self.config = config
        self.router = nn.Linear(config.hidden_size, config.num_experts, bias=False)
        self.experts = nn.ModuleList(GabExpert(config) for _ in range(config.num_experts))

    def route(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return functional.linear(x.float(), self.router.weight.float())

    def forward(self, x: Tensor, logits: Tensor, with_loss: bool) -> tuple[Tensor, Tensor | None]:
        """x is `[tokens, hidden size]`, without padding, and `logits` is what `route` made of it."""
        config, tokens = self.config, x.shape[0]
        best, chosen = logits.topk(config.num_experts_per_tok)
        # First choices go in before second ones, so a full expert drops the weaker assignments.
        shares, chosen = best.softmax(-1).T.flatten(), chosen.T.flatten()
        order = chosen.argsort(stable=True)
        counts = chosen.new_zeros(config.num_experts).scatter_add_(0, chosen, torch.ones_like(chosen))

        loss, capacity = None, tokens
        if with_loss:
            balance = config.num_experts * (counts / chosen.numel() * logits.softmax(-1).mean(0)).sum()
            z = logits.logsumexp(-1).square().mean()
            loss = config.router_aux_loss_coef * balance + config.router_z_loss_coef * z
        if self.training and config.capacity_factor:
            capacity = math.ceil(config.capacity_factor * chosen.numel() / config.num_experts)

        rows = order % tokens
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        outputs = self._run_experts(x.index_select(0, rows), counts, capacity) * shares[order, None]
        return outputs.new_zeros(x.shape).index_add_(0, rows, outputs), loss

    @torch.compiler.disable  # the groups' sizes change with every batch
    def _run_experts(self, grouped: Tensor, counts: Tensor, capacity: int) -> Tensor:
        outputs = []
        for expert, group in zip(self.experts, grouped.split(counts.tolist()), strict=True):
            if len(group) > capacity:
                kept = expert(group[:capacity])
                outputs += [kept, kept.new_zeros(len(group) - capacity, kept.shape[1])]
            elif len(group) or self.training:  # an idle expert still needs a gradient for its optimizer to step
                outputs.append(expert(group))
        return torch.cat(outputs)


class GabBlock(nn.Module):
    def __init__(self, config: GabConfig, layer: int) -> None:
        super().__init__()
        self.input_layernorm = _norm(config)
        self.self_attn = GabAttention(config, layer)
        self.post_attention_layernorm = _norm(config)
        dense = GabSwiGLU if config.family == "wikigpt" else GabExpert
        self.mlp = GabMixture(config) if config.num_experts else dense(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self,
        h: Tensor,
        rotations: Tensor,
        mask: Tensor | None,
        real: Tensor | None,
        cache: Cache | None,
        with_loss: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """`real` lists the tokens that are not padding, if some are.

        Returns the new state and, of a mixture, the router's logits and the routing loss.
        """
        h = h + self.dropout(self.self_attn(self.input_layernorm(h), rotations, mask, cache))
        x = self.post_attention_layernorm(h)
        if not isinstance(self.mlp, GabMixture):
            return h + self.dropout(self.mlp(x)), None, None
        x = x.flatten(0, 1)
        logits = self.mlp.route(x)
        if real is None:
            mixed, loss = self.mlp(x, logits, with_loss)
            return h + mixed.view_as(h).to(h.dtype), logits, loss
        mixed, loss = self.mlp(x[real], logits[real], with_loss)
        return h.flatten(0, 1).index_add(0, real, mixed.to(h.dtype)).view_as(h), logits, loss


class GabPreTrainedModel(PreTrainedModel):
    config: GabConfig
    base_model_prefix = "model"
    _no_split_modules = ("GabBlock",)
    _supports_sdpa = True

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        """The published start: matrices uniform in ±1/√n, gains at 1, biases at 0."""
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.ndim == 1:
                nn.init.constant_(parameter, float(name == "weight"))
            else:
                n = getattr(module, "fan_in", parameter.shape[0 if isinstance(module, nn.Embedding) else 1])
                nn.init.uniform_(parameter, -(n**-0.5), n**-0.5)


class GabModel(GabPreTrainedModel):
    def __init__(self, config: GabConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(GabBlock(config, layer) for layer in range(config.num_hidden_layers))
        self.norm = _norm(config)
        self.post_init()

    def forward(self, input_ids: Tensor | None = None, *args: Any, **kwargs: Any) -> MoeModelOutputWithPast:
        return self.run(input_ids, *args, **kwargs)[0]

    def run(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        output_router_logits: bool | None = None,
        **unused: Any,
    ) -> tuple[MoeModelOutputWithPast, Tensor | None]:
        """The final states and a mixture's routing loss, averaged over the blocks, in training or with its logits."""
        if output_router_logits is None:
            output_router_logits = self.config.output_router_logits
        with_loss = self.training or output_router_logits
        h = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        length = h.shape[1]
        if cache is None and (self.config.use_cache and not self.training if use_cache is None else use_cache):
            cache = DynamicCache(config=self.config)
        mask = create_causal_mask(self.config, h, attention_mask, cache, position_ids)
        if position_ids is None:
            position_ids = torch.arange(length, device=h.device)[None] + (
                0 if cache is None else cache.get_seq_length()
            )
        rotations = _rope_table(self.config, position_ids)
        real = None
        if with_loss and attention_mask is not None and attention_mask.ndim == 2:
            real = attention_mask[:, -length:].flatten().nonzero()[:, 0]

        states, routed, losses = [], [], []
        for block in self.layers:
            if output_hidden_states:
                states.append(h)
            h, logits, loss = block(h, rotations, mask, real, cache, with_loss)
            if loss is not None:
                routed.append(logits)
                losses.append(loss)
        h = self.norm(h)
        hidden_states = (*states, h) if output_hidden_states else None
        router_logits = tuple(routed) if output_router_logits and routed else None
        output = MoeModelOutputWithPast(h, cache, hidden_states, router_logits=router_logits)
        return output, torch.stack(losses).mean() if losses else None


class GabForCausalLM(GabPreTrainedModel, GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012 - Transformers' own attribute

    def __init__(self, config: GabConfig) -> None:
        super().__init__(config)
        self.model = GabModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        logits_to_keep: int = 0,
        output_router_logits: bool | None = None,
        **kwargs: Any,
    ) -> MoeCausalLMOutputWithPast:
        """With `labels`, `loss` is their mean cross-entropy plus `aux_loss`, the routing loss, if there is one."""
        cache = kwargs.pop("past_key_values", cache)  # Transformers' own models answer to both names
        output, routing_loss = self.model.run(
            input_ids,
            attention_mask,
            position_ids,
            cache,
            inputs_embeds,
            use_cache,
            output_hidden_states,
            output_router_logits,
        )
        logits = self.lm_head(output.last_hidden_state[:, -logits_to_keep:])
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
            if routing_loss is not None:
                # A trainer that adds up micro-batches counts their tokens, and expects each one's share of the loss.
                scored = kwargs.get("num_items_in_batch")
                loss = loss + routing_loss * (1 if scored is None else (labels[..., 1:] != -100).sum() / scored)
        return MoeCausalLMOutputWithPast(
            loss, routing_loss, logits, output.cache, output.hidden_states, router_logits=output.router_logits
        )
