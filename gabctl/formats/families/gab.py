"""Gab's published files. A mixture's names are unconfirmed, so the usual spellings of each are read."""

from pathlib import Path
from typing import Any, Literal

import msgspec

from gabctl.errors import InputError
from gabctl.formats.families.spelling import SHARED_KEYS, Fields, Spelling
from gabctl.formats.json_files import checked

MODEL_TYPE = "gift_of_gab"
_MLP = r"(mlp|moe|block_sparse_moe|feed_forward|ffn)\."
_EXPERT = _MLP + r"(experts|switch_mlp)[._](N\.)?"


class _Rope(msgspec.Struct):
    rope_theta: float | None = None
    rope_type: Literal["default"] = "default"


class _Rest(msgspec.Struct):
    family: Literal["gab", "wikigpt"] = "gab"  # gabctl writes WikiGPT in Gab's spelling
    rope_parameters: _Rope | None = None  # where Transformers moves `rope_theta` when it saves a config


def _read_rest(fields: Fields, source: str | Path) -> dict[str, Any]:
    if not fields.get("mlp_bias", True) or fields.get("rope_style", "interleaved") != "interleaved":
        raise InputError(
            f"{source} describes the earlier Gab 100M (mlp_bias false, or a rope_style other than interleaved), "
            "which is another architecture. Use the current gszauer/Gab100M."
        )
    rest = checked(fields, _Rest, source)
    theta = rest.rope_parameters and rest.rope_parameters.rope_theta
    return {"family": rest.family} | ({"rope_theta": theta} if theta else {})


GAB = Spelling(
    "gab",
    SHARED_KEYS | {"experts": "num_experts num_local_experts", "experts_per_token": "num_experts_per_tok"},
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
