"""Placing a file's tensors in the model by their names and shapes, with nothing missing and nothing left over."""

from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path

import numpy as np

from gabctl import ops
from gabctl.errors import InputError
from gabctl.formats.families import NoConfigError, parse_config
from gabctl.formats.families.spelling import MisfitError, Sizes
from gabctl.formats.families.tensor_names import Found, rename
from gabctl.formats.json_files import read_json
from gabctl.formats.memory_maps import same_bits
from gabctl.formats.model_file import Heads, ModelFile, Pieces, file_name, model_dtype
from gabctl.model import ModelConfig, Tensor, tensors
from gabctl.model.tensors import EMBEDDING, OUTPUT

_SHOWN = 6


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


def _place(source: Path, config: ModelConfig, renamed: list[Found]) -> Pieces:
    table = tensors(config)
    found: dict[str, dict[int | None, ops.Part]] = {name: {} for name in table}
    left_over = {}
    for theirs, name, _, index, part in renamed:
        if name not in table:
            left_over[theirs] = part
            continue
        tensor, taken = table[name], found[name]
        count, shape = (1, tensor.shape) if index is None else _split(config, tensor)
        if (index or 0) >= count or index in taken or None in taken or (taken and index is None):
            left_over[theirs] = part
        else:
            taken[index] = _fitted(source, theirs, part, shape, may_turn=tensor.stacked or tensor.role == "router")

    # Some savers write a tied matrix under both of its names, and some only under the output's.
    if isinstance(output := left_over.get(OUTPUT), np.ndarray):
        if not found[EMBEDDING]:
            found[EMBEDDING][None] = _fitted(source, OUTPUT, output, table[EMBEDDING].shape, may_turn=False)
        embedding = found[EMBEDDING][None]
        if embedding is output or (isinstance(embedding, np.ndarray) and same_bits(embedding, output)):
            del left_over[OUTPUT]

    def missing() -> Iterable[str]:
        for name, tensor in table.items():
            if None not in found[name]:
                indices = range(_split(config, tensor)[0]) if found[name] or tensor.stacked else [None]
                yield from (file_name(name, index) for index in indices if index not in found[name])

    faults = {"Missing": _listed(missing()), "Left over": _listed(left_over)}
    if any(faults.values()):
        details = " ".join(f"{fault}: {names}." for fault, names in faults.items() if names)
        raise InputError(
            f"{source} does not fit its config, or names its tensors in a way unknown to gabctl.\n{details}"
        )
    return {name: _whole(source, name, tensor, found[name]) for name, tensor in table.items()}


def _measure(renamed: list[Found]) -> Sizes:
    """The sizes that float tensors show, whichever way round a router or an expert is stored."""
    arrays = {found.name: found.part for found in renamed if isinstance(found.part, np.ndarray) and found.part.size}
    if EMBEDDING not in arrays or arrays[EMBEDDING].ndim != 2:
        return {}
    vocab, dim = arrays[EMBEDDING].shape
    sizes = {"vocab": vocab, "dim": dim, "layers": 1 + max(found.layer or 0 for found in renamed)}
    block = "model.layers.0.mlp"
    if (router := arrays.get(f"{block}.router.weight")) is not None:
        sizes["experts"] = router.size // dim
    if (down := arrays.get(f"{block}.experts.down_proj.weight", arrays.get(f"{block}.down_proj.weight"))) is not None:
        sizes["hidden"] = (down[0] if down.ndim > 2 else down).size // dim
    return sizes


def fit_tensors(format: str, files: list[Path], config: ModelConfig | None, named: Mapping[str, ops.Part]) -> ModelFile:
    """The model that a file's tensors make. Without a config, the `config.json` beside the file is read."""
    source, renamed = files[0], list(rename(named))
    beside = source.with_name("config.json")
    if config is None and not beside.exists():
        raise NoConfigError(f"{source} does not say what shape it has. Put the model's config.json beside it.")
    try:
        if config is None:
            config, files = parse_config(read_json(beside), beside, _measure(renamed)), [*files, beside]
        pieces = _place(source, config, renamed)
    except InputError as error:
        raise MisfitError(str(error)) from None
    return ModelFile(format, tuple(files), config, model_dtype(pieces), lambda: pieces)
