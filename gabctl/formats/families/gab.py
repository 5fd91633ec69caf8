"""Gab's published files. A mixture's names are unconfirmed, so the usual spellings of each are read."""

import re
from pathlib import Path
from typing import Any, Literal

import msgspec

from gabctl.errors import InputError
from gabctl.formats.families.rope import read_rope
from gabctl.formats.families.spelling import SHARED_KEYS, Fields, Sizes, Spelling
from gabctl.formats.json_files import checked
from gabctl.model.config import ModelConfig, Size

MODEL_TYPE = "gift_of_gab"
_MLP = r"(mlp|moe|block_sparse_moe|feed_forward|ffn)\."
_EXPERT = _MLP + r"(experts|switch_mlp)[._](N\.)?"


class _Rest(msgspec.Struct):
    family: Literal["gab", "wikigpt"] = "gab"  # gabctl writes WikiGPT in Gab's spelling


def _read_rest(fields: Fields, source: str | Path, measured: Sizes) -> dict[str, Any]:
    if not fields.get("mlp_bias", True) or fields.get("rope_style", "interleaved") != "interleaved":
        raise InputError(
            f"{source} describes the earlier Gab 100M (mlp_bias false, or a rope_style other than interleaved), "
            "which is another architecture. Use the current gszauer/Gab100M."
        )
    values = {"family": checked(fields, _Rest, source).family, **read_rope(fields, source)}
    if fields.get("num_experts_per_tok") == 0:  # as a dense model may have it
        values["experts_per_token"] = ModelConfig.experts_per_token
    if size := fields.get("moe_intermediate_size"):
        values["hidden"] = checked(size, Size, f"{source}, moe_intermediate_size")
    if "experts" in measured and any(re.search("expert|moe", key) for key in fields):
        # A mixture's `intermediate_size` may be that of the dense model that it was made from.
        values |= {name: measured[name] for name in ("experts", "hidden") if name in measured}
    return values


GAB = Spelling(
    "gab",
    SHARED_KEYS
    | {
        "context": "max_position_embeddings context_length max_seq_len n_positions block_size",
        "heads": "num_attention_heads num_heads n_heads n_head",
        "experts": "num_experts num_local_experts n_experts n_routed_experts",
        "experts_per_token": "num_experts_per_tok num_experts_per_token experts_per_token moe_top_k",
    },
    patterns={
        _MLP + r"(router|gate)(\.gate|\.proj|\.linear)?([._]weight)?": "mlp.router.weight",
        _EXPERT + r"up(_proj)?([._]weight)?": "mlp.experts.up_proj.weight",
        _EXPERT + r"down(_proj)?([._]weight)?": "mlp.experts.down_proj.weight",
        _EXPERT + r"(up(_proj)?[._])?bias": "mlp.experts.up_bias",
    },
    read_rest=_read_rest,
)

# The author's training files, whose config is in their metadata.
CHECKPOINT_EMBEDDING = "model.tok_emb"
CHECKPOINT = Spelling(
    "gab",
    {"vocab": "vocab_size", "dim": "feature_dim", "layers": "num_blocks", "heads": "num_heads"}
    | {"context": "context", "rope_theta": "rope_base"},
    {
        CHECKPOINT_EMBEDDING: "model.embed_tokens.weight",
        "attn_norm.gamma": "input_layernorm.weight",
        **{f"W{letter}": f"self_attn.{letter}_proj.weight" for letter in "qkvo"},
        "mlp_norm.gamma": "post_attention_layernorm.weight",
        "Wup": "mlp.up_proj.weight",
        "Wdown": "mlp.down_proj.weight",
        "bias": "mlp.up_bias",
        "model.final_norm.gamma": "model.norm.weight",
    },
)
