"""Placing a file's tensors in the model by their names and shapes, with nothing missing and nothing left over."""

import re
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import TypeAlias

import numpy as np

from gabctl import ops
from gabctl.errors import InputError
from gabctl.formats.model_file import Heads, Pieces, file_name
from gabctl.model import ModelConfig, Tensor, tensors
from gabctl.model.tensors import EMBEDDING, OUTPUT

# A name in `model.tensors` and the number of the expert or head, if the file keeps them apart; None for a buffer.
Place: TypeAlias = tuple[str, int | None] | None

CHECKPOINT_EMBEDDING = "model.tok_emb"
_WIKIGPT_EMBEDDING = "token_embedding_table.weight"
_SHOWN = 6
_BLOCK = r"(?:model\.)?layers\.(?P<layer>\d{1,6})\.(?:mlp|moe|block_sparse_moe|feed_forward|ffn)\."
_ROUTER = re.compile(_BLOCK + r"(?:router|gate)(?:\.gate|\.proj|\.linear)?(?:[._]weight)?")
_EXPERT = re.compile(_BLOCK + r"(?:experts|switch_mlp)[._](?:(?P<expert>\d{1,6})\.)?(?P<part>[a-z_.]+)")
_EXPERT_PARTS = {
    "up_proj.weight": re.compile(r"up(_proj)?([._]weight)?"),
    "down_proj.weight": re.compile(r"down(_proj)?([._]weight)?"),
    "up_bias": re.compile(r"(up(_proj)?[._])?bias"),
}

_CHECKPOINT_NAMES = {
    CHECKPOINT_EMBEDDING: EMBEDDING,
    "model.final_norm.gamma": "model.norm.weight",
    "attn_norm.gamma": "input_layernorm.weight",
    **{f"W{letter}": f"self_attn.{letter}_proj.weight" for letter in "qkvo"},
    "mlp_norm.gamma": "post_attention_layernorm.weight",
    "Wup": "mlp.up_proj.weight",
    "Wdown": "mlp.down_proj.weight",
    "bias": "mlp.up_bias",
}
_WIKIGPT_NAMES = {
    _WIKIGPT_EMBEDDING: EMBEDDING,
    **{
        f"{theirs}.{part}": f"{ours}.{part}"
        for theirs, ours in [
            ("ln_f", "model.norm"),
            ("ln1", "input_layernorm"),
            ("ln2", "post_attention_layernorm"),
            ("sa.proj", "self_attn.o_proj"),
        ]
        for part in ("weight", "bias")
    },
    **{f"{theirs}.weight": f"self_attn.{theirs[0]}_proj.weight" for theirs in ("query", "key", "value")},
    "ffwd.w1.weight": "mlp.up_proj.weight",
    "ffwd.w2.weight": "mlp.down_proj.weight",
    "ffwd.w3.weight": "mlp.gate_proj.weight",
}


def _number(digits: str | None) -> int | None:
    return None if digits is None else int(digits)


def _gab_place(name: str) -> Place:
    """The published names. A mixture's are unconfirmed, so the usual spellings of each are taken."""
    if name.endswith("rotary_emb.inv_freq"):
        return None
    if router := _ROUTER.fullmatch(name):
        return f"model.layers.{router['layer']}.mlp.router.weight", None
    if match := _EXPERT.fullmatch(name):
        for part, spellings in _EXPERT_PARTS.items():
            if spellings.fullmatch(match["part"]):
                return f"model.layers.{match['layer']}.mlp.experts.{part}", _number(match["expert"])
    return name, None


def _checkpoint_place(name: str) -> Place:
    if name.startswith("opt."):
        return None
    if block := re.fullmatch(r"model\.blocks\.(\d+)\.(.+)", name):
        return f"model.layers.{block[1]}.{_CHECKPOINT_NAMES.get(block[2])}", None
    return _CHECKPOINT_NAMES.get(name, name), None


def _wikigpt_place(name: str) -> Place:
    if name.rpartition(".")[2] in ("tril", "freqs_cis"):
        return None
    if block := re.fullmatch(r"blocks\.(\d+)\.(?:sa\.heads\.(\d{1,6})\.)?(.+)", name):
        return f"model.layers.{block[1]}.{_WIKIGPT_NAMES.get(block[3])}", _number(block[2])
    return _WIKIGPT_NAMES.get(name, name), None


def _listed(names: Iterable[str]) -> str:
    names = iter(names)
    shown, others = list(islice(names, _SHOWN)), sum(1 for _ in names)
    return ", ".join(name[:100] for name in shown) + (f" and {others:,} more" if others else "")


def _split(config: ModelConfig, tensor: Tensor) -> tuple[int, tuple[int, ...]]:
    """Into how many pieces a file may split this tensor, and their shape."""
    if tensor.stacked:
        return config.experts, tensor.shape[1:]
    return (config.heads, (config.head_dim, config.dim)) if tensor.role == "attention" else (0, ())


def _fitted(source: Path, name: str, part: ops.Part, shape: tuple[int, ...], may_turn: bool) -> ops.Part:
    if isinstance(part, ops.Quantized):
        # A file holds whole groups; the config knows how many columns are padding.
        if 0 <= part.columns - shape[-1] < ops.GROUP:
            part = ops.Quantized(part.codes, part.scales, part.biases, shape[-1])
    elif part.dtype not in (np.float32, np.float16, ops.BF16):
        raise InputError(f"{source}: {name} holds {part.dtype}. Save the model in float32, bfloat16 or float16.")
    elif may_turn and part.shape != shape and part.ndim > 1 and part.swapaxes(-1, -2).shape == shape:
        part = part.swapaxes(-1, -2)
    if part.shape != shape:
        raise InputError(
            f"{source}: {name} has the shape {list(part.shape)}, but the config needs {list(shape)}. "
            "Check that the config is this model's."
        )
    return part


def _whole(source: Path, name: str, tensor: Tensor, found: dict[int | None, ops.Part]) -> ops.Stored | Heads:
    if None in found:
        part = found[None]
        # Experts stacked as `[in, out]` are taken apart, since a kernel reads only single matrices transposed.
        return tuple(part) if isinstance(part, np.ndarray) and tensor.stacked and not part.flags.c_contiguous else part
    parts = tuple(found[index] for index in range(len(found)))
    if len(set(map(ops.dtype_of, parts))) > 1:
        raise InputError(f"{source}: the pieces of {name} differ in precision. Save them all in one.")
    return parts if tensor.stacked else Heads([np.asarray(part) for part in parts], 0)


def place_tensors(source: Path, config: ModelConfig, named: Mapping[str, ops.Part]) -> Pieces:
    """The model's tensors from a file's, in whichever of the three namings its embedding shows."""
    namings = {CHECKPOINT_EMBEDDING: _checkpoint_place, _WIKIGPT_EMBEDDING: _wikigpt_place}
    place = next((naming for sign, naming in namings.items() if sign in named), _gab_place)
    table = tensors(config)
    found: dict[str, dict[int | None, ops.Part]] = {name: {} for name in table}
    left_over = []
    for theirs, part in named.items():
        if (placed := place(theirs)) is None:
            continue
        name, index = placed
        if name not in table:
            left_over.append(theirs)
            continue
        tensor, taken = table[name], found[name]
        count, shape = (1, tensor.shape) if index is None else _split(config, tensor)
        if (index or 0) >= count or index in taken or None in taken or (taken and index is None):
            left_over.append(theirs)
        else:
            taken[index] = _fitted(source, theirs, part, shape, may_turn=tensor.stacked or tensor.role == "router")

    # Some savers write the tied output matrix out a second time.
    embedding, output = found[EMBEDDING].get(None), named[OUTPUT] if OUTPUT in left_over else None
    if isinstance(embedding, np.ndarray) and isinstance(output, np.ndarray) and np.array_equal(embedding, output):
        left_over.remove(OUTPUT)

    def missing() -> Iterable[str]:
        for name, tensor in table.items():
            if None not in found[name]:
                indices = range(_split(config, tensor)[0]) if found[name] or tensor.stacked else [None]
                yield from (file_name(name, index) for index in indices if index not in found[name])

    faults = {"Missing": _listed(missing()), "Left over": _listed(left_over)}
    if any(faults.values()):
        details = " ".join(f"{fault}: {names}." for fault, names in faults.items() if names)
        raise InputError(f"{source} does not fit its config. Check that both are one model's.\n{details}")
    return {name: _whole(source, name, tensor, found[name]) for name, tensor in table.items()}
