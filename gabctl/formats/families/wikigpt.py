"""WikiGPT's published files, which keep attention head by head."""

from pathlib import Path

from gabctl.formats.families.spelling import Fields, Sizes, Spelling
from gabctl.formats.json_files import checked

_WITH_BIASES = {"ln1": "input_layernorm", "sa.proj": "self_attn.o_proj", "ln2": "post_attention_layernorm"}
_WITH_BIASES |= {"ln_f": "model.norm"}


def _read_rest(fields: Fields, source: str | Path, measured: Sizes) -> dict[str, int]:
    return {"hidden": measured.get("hidden") or 8 * checked(fields["n_embd"], int, f"{source}, n_embd") // 3}


WIKIGPT = Spelling(
    "wikigpt",
    {"vocab": "vocab_size", "dim": "n_embd", "layers": "n_layer", "heads": "n_head"}
    | {"context": "block_size", "dropout": "dropout"},
    {
        "token_embedding_table.weight": "model.embed_tokens.weight",
        **{f"sa.heads.N.{name}.weight": f"self_attn.{name[0]}_proj.weight" for name in ("query", "key", "value")},
        "ffwd.w1.weight": "mlp.up_proj.weight",
        "ffwd.w2.weight": "mlp.down_proj.weight",
        "ffwd.w3.weight": "mlp.gate_proj.weight",
        **{f"{name}.{part}": f"{ours}.{part}" for name, ours in _WITH_BIASES.items() for part in ("weight", "bias")},
    },
    read_rest=_read_rest,
)
