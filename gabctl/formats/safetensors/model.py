"""Models in safetensors: the published file, its shards, gabctl's own, and the author's `.checkpoint`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import msgspec
import numpy as np

from gabctl import ops
from gabctl.errors import InputError
from gabctl.formats.families.gab import CHECKPOINT, CHECKPOINT_EMBEDDING
from gabctl.formats.json_files import checked, parse_json, read_json
from gabctl.formats.memory_maps import release
from gabctl.formats.model_file import Format, ModelFile, RouterPlace, StoredModel, WriteOptions, cast_releasing, parts
from gabctl.formats.model_record import parse_record, record_text
from gabctl.formats.safetensors.tensor_file import Layout, read_tensors, stream_tensors
from gabctl.formats.tensor_placement import fit_tensors
from gabctl.model import ModelConfig
from gabctl.progress import ShowProgress, no_progress

INDEX_SUFFIX = ".safetensors.index.json"
RECORD_KEY = "gabctl"
_FLOATS: dict[str, np.dtype] = {"f32": np.dtype(np.float32), "f16": np.dtype(np.float16), "bf16": ops.BF16}
_WORD_BITS = 32


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def shard_names(index: Path) -> list[str]:
    names = sorted(set(checked(read_json(index), _Index, index).weight_map.values()))
    for name in names:
        if Path(name).name != name or not name.isprintable() or not name.lower().endswith(".safetensors"):
            raise InputError(f"{index} lists {name!r}, which is not a safetensors file beside it. Correct the index.")
    return names


def _read_shards(index: Path) -> tuple[list[Path], dict[str, np.ndarray]]:
    shards, arrays = [index.with_name(name) for name in shard_names(index)], dict[str, np.ndarray]()
    for shard in shards:
        if not shard.exists():
            raise InputError(f"{shard} is missing, and {index.name} lists it. Download or copy every shard.")
        own, _ = read_tensors(shard)
        if twice := own.keys() & arrays.keys():
            raise InputError(f"{shard} holds {min(twice)}, as another shard does. Download the model again.")
        arrays |= own
    return shards, arrays


def _quantized_names(name: str) -> tuple[str, str, str]:
    """Where a quantised matrix's codes, scales and biases go; the names are those of MLX's quantised layers."""
    stem = name.removesuffix(".weight")
    return name, f"{stem}.scales", f"{stem}.biases"


def _gather_quantized(path: Path, arrays: dict[str, np.ndarray]) -> dict[str, ops.Part]:
    named: dict[str, ops.Part] = dict(arrays)
    for name, codes in arrays.items():
        if codes.dtype != np.uint32:
            continue
        found = {own: arrays[own] for own in _quantized_names(name) if own in arrays}
        groups = np.atleast_1d(found.get(_quantized_names(name)[1], codes)).shape[-1]
        shape = (*codes.shape[:-1], groups * ops.GROUP)
        stored = {own: Layout(array.shape, array.dtype) for own, array in found.items()}
        if codes.ndim < 2 or stored not in (layouts(name, shape, f"q{bits}") for bits in ops.CODE_BITS):
            raise InputError(
                f"{path}: {name} is not quantised as gabctl does it (4, 5, 6 or 8 bits in groups of {ops.GROUP}, "
                "with bf16 scales and biases). Convert the float model with `gabctl convert --dtype q8`."
            )
        codes, scales, biases = (np.asarray(named.pop(own)) for own in found)
        named[name] = ops.Quantized(codes, scales, biases, shape[-1])
    return named


def _open_checkpoint(
    path: Path, arrays: dict[str, np.ndarray], metadata: dict[str, str], config: ModelConfig | None
) -> ModelFile:
    if config is None:
        bias = arrays.get("model.blocks.0.bias")
        if "config" not in metadata or bias is None:
            raise InputError(f"{path} is a checkpoint without its config or first block. Save or copy it again.")
        place = f"the config in {path}"
        config = CHECKPOINT.read(parse_json(metadata["config"], place), place, {"hidden": bias.size})
    turned = {name: array if name == CHECKPOINT_EMBEDDING else array.T for name, array in arrays.items()}
    return fit_tensors("checkpoint", [path], config, turned)


def _open(path: Path, config: ModelConfig | None, router: RouterPlace | None) -> ModelFile:
    files, metadata = [path], dict[str, str]()
    if path.name.lower().endswith(INDEX_SUFFIX):
        shards, arrays = _read_shards(path)
        files += shards
    else:
        arrays, metadata = read_tensors(path)
    if CHECKPOINT_EMBEDDING in arrays:
        return _open_checkpoint(path, arrays, metadata, config)
    if RECORD_KEY not in metadata:
        return fit_tensors("safetensors", files, config, _gather_quantized(path, arrays))
    record = parse_record(metadata[RECORD_KEY], path)
    if record.fields.base:
        return record.describe(ModelFile("adapters", (path,), record.config, "f32", lambda: dict(arrays)))
    return record.describe(fit_tensors("safetensors", files, config or record.config, _gather_quantized(path, arrays)))


def layouts(name: str, shape: tuple[int, ...], dtype: str) -> dict[str, Layout]:
    """What a tensor of this shape takes in a file, in any precision."""
    if dtype in _FLOATS:
        return {name: Layout(shape, _FLOATS[dtype])}
    groups = -(-shape[-1] // ops.GROUP)
    codes = Layout((*shape[:-1], groups * ops.GROUP * ops.BITS[dtype] // _WORD_BITS), np.dtype(np.uint32))
    side = Layout((*shape[:-1], groups), ops.BF16)
    return dict(zip(_quantized_names(name), (codes, side, side), strict=True))


def file_arrays(stored: StoredModel, dtype: ops.Dtype | None) -> Iterator[tuple[str, np.ndarray]]:
    """The model's arrays as a file holds them, cast one at a time."""
    for name, original, wanted in parts(stored, dtype):
        part = cast_releasing(original, wanted)
        if isinstance(part, ops.Quantized):
            yield from zip(_quantized_names(name), (part.codes, part.scales, part.biases), strict=True)
        else:
            yield name, part


def _stacking(
    arrays: Iterable[tuple[str, np.ndarray]], groups: Mapping[str, list[str]], planned: Mapping[str, Layout]
) -> Iterator[tuple[str, np.ndarray]]:
    """Each group's arrays as one, as soon as the last of them has come."""
    group_of, waiting = {own: name for name, group in groups.items() for own in group}, dict[str, np.ndarray]()
    for own, array in arrays:
        name, waiting[own] = group_of[own], array
        if all(member in waiting for member in groups[name]):
            pieces = tuple(waiting.pop(member) for member in groups[name])
            if len(pieces) > 1:
                array = np.concatenate(pieces).reshape(planned[name].shape)
                release(pieces)
            yield name, array


def write_safetensors(
    path: Path,
    stored: StoredModel,
    dtype: ops.Dtype | None = None,
    *,
    sync: bool = True,
    progress: ShowProgress = no_progress,
    adjust: Callable[[str, np.ndarray], np.ndarray] = lambda name, array: array,
    names: Mapping[str, list[str]] | None = None,
) -> None:
    """Write a model file that describes itself, with its matrices in `dtype` or as they are.

    `adjust` may replace each array on its way out. `names` are the file's own for float tensors, each with the one
    that it renames, or with the experts' matrices that it fuses.
    """
    planned: dict[str, Layout] = {}
    for name, part, wanted in parts(stored, dtype):
        planned |= layouts(name, tuple(part.shape), wanted or ops.dtype_of(part))
    groups = {name: [name] for name in planned}
    for name, group in (names or {}).items():
        (rows, columns), kind = planned[group[0]]
        for own in group:
            del planned[own], groups[own]
        shape = (stored.config.experts, rows * len(group) // stored.config.experts) if len(group) > 1 else (rows,)
        planned[name], groups[name] = Layout((*shape, columns), kind), group
    metadata = {"format": "pt", RECORD_KEY: record_text(stored)}  # Transformers asks for the first
    arrays = _stacking(((name, adjust(name, array)) for name, array in file_arrays(stored, dtype)), groups, planned)
    stream_tensors(path, planned, arrays, metadata, sync=sync, progress=progress, check=stored.check)


def _write(path: Path, stored: StoredModel, options: WriteOptions) -> None:
    # Like `cp`, a conversion leaves flushing to the system: the source is still there.
    write_safetensors(path, stored, options.dtype, sync=False, progress=options.progress)


SAFETENSORS = Format("safetensors", (".safetensors",), _open, write=_write, bits=ops.CODE_BITS)
SHARDS = Format("shards", (INDEX_SUFFIX,), _open)
AUTHORS_CHECKPOINT = Format("checkpoint", (".checkpoint",), _open)
