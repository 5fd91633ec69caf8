"""A tensor's name in a file, to and from its name in `model.tensors`."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gabctl import ops
from gabctl.formats.families import SPELLINGS
from gabctl.formats.families.spelling import Names, Spelling
from gabctl.formats.model_file import file_name
from gabctl.model import ModelConfig, tensors

_BUFFER = re.compile(r"opt\..*|(.*\.)?(tril|freqs_cis|rotary_emb\.inv_freq)")
_BLOCK = re.compile(r"(?:model\.)?(?:layers|blocks)\.(\d{1,6})\.")
_PIECE = re.compile(r"(?<=[._])\d{1,6}(?=\.)")


class Found(NamedTuple):
    """A tensor of a file, or one of those that are fused in it."""

    theirs: str
    name: str
    layer: int | None
    piece: int | None  # the expert or head, if the file keeps them apart
    part: ops.Part


def _each(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names


@lru_cache(256)
def _ours(name: str) -> tuple[str, ...]:
    """No name means one tensor in one family and another in the next, so all families' names are tried."""
    for spelling in SPELLINGS:
        matches = (ours for pattern, ours in spelling.patterns.items() if re.fullmatch(pattern, name))
        if ours := spelling.tensors.get(name) or next(matches, None):
            return _each(ours)
    return (name.replace("experts.N.", "experts."),)


def rename(named: Mapping[str, ops.Part]) -> Iterator[Found]:
    """A file's tensors, less its buffers. Fused ones are split into views."""
    for theirs, part in named.items():
        if _BUFFER.fullmatch(theirs):
            continue
        if not (block := _BLOCK.match(theirs)):
            yield Found(theirs, _ours(theirs)[0], None, None, part)
            continue
        layer, rest = int(block[1]), theirs[block.end() :]
        names, piece = _ours(_PIECE.sub("N", rest)), _PIECE.search(rest)
        parts: list[ops.Part] = [part] * len(names)
        if len(names) > 1 and isinstance(part, np.ndarray) and part.ndim > 1:
            parts = list(np.array_split(part, len(names), -2))
        for name, own in zip(names, parts, strict=True):
            yield Found(theirs, f"model.layers.{layer}.{name}", layer, int(piece[0]) if piece else None, own)


def published_names(spelling: Spelling, config: ModelConfig) -> dict[str, list[str]]:
    """The tensors that a family's own files name differently. Each comes with what it is made of, in order, by their
    names in gabctl's `model.safetensors`."""
    table, names = tensors(config), dict[str, list[str]]()
    for block in (f"model.layers.{layer}." for layer in range(config.layers)):
        for theirs, ours in spelling.tensors.items():
            fused = [block + name for name in _each(ours)]
            for expert in range(config.experts) if table[fused[0]].stacked else [None]:
                name = block + theirs.replace(".N.", f".{expert}.")
                names.setdefault(name, []).extend(file_name(own, expert) for own in fused)
    return names
