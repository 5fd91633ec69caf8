"""Llama, whose keys and names the other open families build on. Defaults are those of Transformers."""

import json
from pathlib import Path
from typing import Any

from gabctl.errors import InputError
from gabctl.formats.families.rope import read_rope, write_rope_scaling
from gabctl.formats.families.spelling import SHARED_KEYS, Fields, Sizes, Spelling

# Keys that change what a model computes, each with the values besides null under which it computes what gabctl does.
_IMPLEMENTED: dict[str, list[Any]] = {
    "hidden_act": ["silu", "swish"],
    "attention_bias": [False],
    "mlp_bias": [False],
    "is_causal": [True],
    "partial_rotary_factor": [1],
    "rope_interleaved": [False],
    "rope_traditional": [False],
    "decoder_sparse_step": [1],
    "mlp_only_layers": [[]],
    "shared_intermediate_size": [0],
    "shared_expert_intermediate_size": [0],
    "per_layer_config": [{}],
    "attention_chunk_size": [],
    "dual_chunk_attention_config": [],
    "attn_logit_softcapping": [],
    "final_logit_softcapping": [],
    "clip_qkv": [],
    "quantization_config": [],
    "quantization": [],
}


def _unimplemented(fields: Fields) -> str | None:
    for key, values in _IMPLEMENTED.items():
        if fields.get(key) not in [None, *values]:
            return key
    window, context = fields.get("sliding_window"), fields.get("max_position_embeddings")
    covers_all = isinstance(window, int) and isinstance(context, int) and window >= context
    if window and fields.get("use_sliding_window", True) and not covers_all:
        return "sliding_window"
    kinds = fields.get("layer_types") or []
    if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
        return "layer_types"
    # The model is then whatever the repository's code says, and that is never run.
    return "auto_map" if "AutoModelForCausalLM" in str(fields.get("auto_map")) else None


def _read_rest(fields: Fields, source: str | Path, measured: Sizes) -> dict[str, Any]:
    if key := _unimplemented(fields):
        way_out = "Choose another model."
        if key.startswith("quantization"):
            way_out = "Take the float model: --dtype q8 or q4 quantises it."
        value = json.dumps(fields[key])[:80]
        raise InputError(f"{source} sets {key} to {value}, which gabctl does not implement. {way_out}")
    return read_rope(fields, source)


LLAMA = Spelling(
    "llama",
    SHARED_KEYS | {"kv_heads": "num_key_value_heads", "tied_embeddings": "tie_word_embeddings"},
    # Transformers 5 keeps the experts of any family fused, and can save them so.
    patterns={
        r"(mlp|block_sparse_moe)\.experts\.gate_up_proj": ("mlp.experts.gate_proj.weight", "mlp.experts.up_proj.weight")
    },
    architecture="LlamaForCausalLM",
    defaults={"rms_norm_eps": 1e-6, "tie_word_embeddings": False},
    read_rest=_read_rest,
    write_rest=write_rope_scaling,
)
EXPERT_KEYS = {"experts": "num_local_experts num_experts", "experts_per_token": "num_experts_per_tok"}
