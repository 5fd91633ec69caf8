"""A model as one of llama.cpp's architectures: its settings, and its tensors under that program's names."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gabctl import ops
from gabctl.formats.gguf.blocks import Filler, Matrix
from gabctl.formats.model_file import StoredModel
from gabctl.model import ModelConfig, family_of, tensors

_ROWS_AT_ONCE = 4096  # of the embedding, which is by far the largest matrix of a small model
_ARCHITECTURES = {"mixtral": "llama", "qwen3_moe": "qwen3moe"}  # the other families have the same name there
_INTERLEAVED = "llama", "granite", "granitemoe"  # those whose RoPE pairs neighbouring channels
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{letter}_proj": f"attn_{letter}" for letter in "qkv"},
    **{f"self_attn.{letter}_norm": f"attn_{letter}_norm" for letter in "qk"},
    "self_attn.o_proj": "attn_output",
    "mlp.router": "ffn_gate_inp",
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
    **{f"mlp.experts.{name}_proj": f"ffn_{name}_exps" for name in ("gate", "up", "down")},
}


@dataclass(frozen=True)
class Tiled:
    """A tensor as strips of rows, one below the other, each of matrices side by side. They are made one at a time."""

    strips: list[list[Matrix]]
    experts: int = 0  # if the strips are those of stacked experts
    kind: str | None = None  # its ggml type, if that does not follow `--dtype`

    @property
    def shape(self) -> tuple[int, ...]:
        rows, columns = sum(strip[0].shape[0] for strip in self.strips), sum(one.shape[1] for one in self.strips[0])
        return (self.experts, rows // self.experts, columns) if self.experts else (rows, columns)


@dataclass(frozen=True)
class Architecture:
    name: str
    settings: dict[str, Any]  # by their keys, less the architecture's name
    tensors: dict[str, Tiled | np.ndarray]  # an array stays in float32


def shape_settings(config: ModelConfig) -> dict[str, Any]:
    mixture = {"expert_count": config.experts, "expert_used_count": config.experts_per_token}
    return {
        "context_length": config.context,
        "block_count": config.layers,
        "embedding_length": config.dim,
        "feed_forward_length": config.hidden,
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "rope.dimension_count": config.head_dim,
        "rope.freq_base": float(config.rope_theta),
        **(mixture if config.experts else {}),
    }


def regrouped(rows: int, head_dim: int, *, interleave: bool) -> np.ndarray:
    """The order of Q's or K's rows in which RoPE's pairs become neighbours, or else a head's two halves."""
    heads = np.arange(rows).reshape((-1, 2, head_dim // 2) if interleave else (-1, head_dim // 2, 2))
    return heads.swapaxes(1, 2).ravel()


def token_rows(stored: StoredModel, name: str, columns: int, added_columns: Filler | None = None) -> Tiled:
    """The embedding or the output matrix, without the rows that no token has: llama.cpp could generate those."""
    part, vocabulary = stored.weights[name], stored.vocabulary
    assert vocabulary is not None and not isinstance(part, tuple)
    bounds = [
        (start, min(start + _ROWS_AT_ONCE, vocabulary.size)) for start in range(0, vocabulary.size, _ROWS_AT_ONCE)
    ]
    return Tiled(
        [[Matrix(part, (stop - start, columns), slice(start, stop), 1, added_columns)] for start, stop in bounds]
    )


def objection(config: ModelConfig) -> str | None:
    """Why llama.cpp cannot run a model of an open family, if it cannot."""
    family = family_of(config)
    if not config.normalize_top_k:
        return "it always makes the weights of a token's experts sum to 1, and this model's norm_topk_prob is false"
    if family.startswith("qwen") and config.rope_scaling:
        return "it has no Llama 3 scaling of RoPE for Qwen"
    if family == "qwen2" and config.heads * config.head_dim != config.dim:
        return "its Qwen2 needs the heads to add up to the hidden size"
    return None


def _their_name(name: str) -> str:
    stem, _, suffix = name.rpartition(".")
    if not stem.startswith("model.layers."):
        return f"{_NAMES[stem]}.{suffix}"
    layer, _, rest = stem.removeprefix("model.layers.").partition(".")
    return f"blk.{layer}.{_NAMES[rest]}.{suffix}"


def open_family(stored: StoredModel) -> Architecture:
    """An open family, as itself."""
    config, family = stored.config, family_of(stored.config)
    architecture = _ARCHITECTURES.get(family, family)
    settings = shape_settings(config) | {"attention.layer_norm_rms_epsilon": float(config.norm_epsilon)}
    if family == "qwen3_moe":
        settings["expert_feed_forward_length"] = config.hidden
    if family.startswith("granite"):
        settings |= {
            "attention.scale": float(config.attention_scale or config.head_dim**-0.5),
            "embedding_scale": float(config.embedding_multiplier),
            "residual_scale": float(config.residual_multiplier),
            "logit_scale": float(config.logits_divisor),
        }

    made: dict[str, Tiled | np.ndarray] = {}
    if config.rope_scaling:
        plain, scaled = (ops.Rope(config.rope_theta, scaling=scaling) for scaling in (None, config.rope_scaling))
        made["rope_freqs.weight"] = scaled.periods(config.head_dim) / plain.periods(config.head_dim)
    for name, tensor in tensors(config).items():
        weight, theirs = stored.weights[name], _their_name(name)
        shape = tensor.shape[-2:]
        if not tensor.is_matrix:
            made[theirs] = ops.to_float32(weight)
        elif tensor.role in ("embedding", "output"):
            made[theirs] = token_rows(stored, name, config.dim)
        elif tensor.stacked:
            made[theirs] = Tiled([[Matrix(weight[e], shape)] for e in range(config.experts)], config.experts)
        else:
            assert not isinstance(weight, tuple)
            turns = architecture in _INTERLEAVED and name.endswith(("q_proj.weight", "k_proj.weight"))
            rows = regrouped(shape[0], config.head_dim, interleave=True) if turns else slice(None)
            made[theirs] = Tiled([[Matrix(weight, shape, rows)]])
    return Architecture(architecture, settings, made)
