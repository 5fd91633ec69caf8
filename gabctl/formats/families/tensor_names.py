"""Placing a file's tensors in the model by their names and shapes, with nothing missing and nothing left over."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import TypeAlias

import numpy as np

from gabctl import ops
from gabctl.errors import InputError
from gabctl.formats.families import SPELLINGS
from gabctl.formats.model_file import Heads, Pieces, file_name
from gabctl.model import ModelConfig, Tensor, tensors
from gabctl.model.tensors import EMBEDDING, OUTPUT

# A name in `model.tensors` and the number of the expert or head, if the file keeps them apart; None for a buffer.
Place: TypeAlias = tuple[str, int | None] | None

_SHOWN = 6
_BUFFER = re.compile(r"opt\..*|(.*\.)?(tril|freqs_cis|rotary_emb\.inv_freq)")
_BLOCK = re.compile(r"(?:model\.)?(?:layers|blocks)\.(\d{1,6})\.")
_PIECE = re.compile(r"(?<=[._])\d{1,6}(?=\.)")


@lru_cache(256)
def _renamed(name: str) -> str:
    for spelling in SPELLINGS:
        matches = (ours for pattern, ours in spelling.patterns.items() if re.fullmatch(pattern, name))
        if ours := spelling.tensors.get(name) or next(matches, None):
            return ours
    return name


def _place(name: str) -> Place:
    """No name means one tensor in one family and another in the next, so all families' names are tried."""
    if _BUFFER.fullmatch(name):
        return None
    if not (block := _BLOCK.match(name)):
        return _renamed(name), None
    rest = name[block.end() :]
    piece = _PIECE.search(rest)
    return f"model.layers.{block[1]}.{_renamed(_PIECE.sub('N', rest))}", piece and int(piece[0])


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
    """The model's tensors from a file's."""
    table = tensors(config)
    found: dict[str, dict[int | None, ops.Part]] = {name: {} for name in table}
    left_over = []
    for theirs, part in named.items():
        if (placed := _place(theirs)) is None:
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
