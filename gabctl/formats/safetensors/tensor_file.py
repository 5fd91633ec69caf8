"""Any safetensors file: read as maps, written as a stream.

The safetensors library checks and parses the header. It does not move the tensors, because it copies on reading, holds
every tensor on writing, and has no bfloat16 for NumPy.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from math import gcd, prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from gabctl import ops
from gabctl.errors import InputError
from gabctl.files import write_whole
from gabctl.formats.memory_maps import map_file, write_arrays
from gabctl.progress import ShowProgress, no_progress

_DTYPES: dict[str, np.dtype] = {
    "BF16": ops.BF16,
    "BOOL": np.dtype(bool),
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 32, 64)},
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_ALIGNMENT = 64
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


def read_tensors(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Every tensor as a read-only map, and the metadata. Only the header is read. BF16 arrives as `ops.BF16`."""
    data = map_file(path)
    position = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
    if position > _MAX_HEADER_BYTES:
        raise InputError(f"{path} is not a safetensors file. Check its suffix, or download it again.")
    tensors = {}
    try:
        with safe_open(path, "numpy") as file:
            for name in file.offset_keys():  # the library has checked that they follow each other without a gap
                entry = file.get_slice(name)
                if entry.get_dtype() not in _DTYPES:
                    raise InputError(f"{path}: {name} is stored as {entry.get_dtype()}. Save it in F32, BF16 or F16.")
                tensors[name] = np.ndarray(entry.get_shape(), _DTYPES[entry.get_dtype()], data, position)
                position += tensors[name].nbytes
            metadata = file.metadata() or {}
    except (SafetensorError, ValueError) as error:
        raise InputError(
            f"{path} is cut off or damaged: it has {len(data):,} bytes ({error}). Download or copy it again."
        ) from None
    # The library opened the path for itself, and its header is of no use if that was another file by then.
    return (tensors, metadata) if data.is_at_its_path() else read_tensors(path)


def stream_tensors(
    path: Path,
    layouts: Mapping[str, Layout],
    values: Iterable[tuple[str, np.ndarray]],
    metadata: Mapping[str, str] | None = None,
    *,
    sync: bool = True,
    progress: ShowProgress = no_progress,
    check: Callable[[], None] = lambda: None,
) -> None:
    """Write a file whole or not at all from `values`, which may come in any order and be made one at a time."""
    entries: dict[str, dict[str, Any]] = {}
    size = 0
    # The format allows no gaps, so the tensors that leave their successors best aligned go first.
    for name in sorted(layouts, key=lambda name: -gcd(layouts[name].nbytes, _ALIGNMENT)):
        layout = layouts[name]
        entries[name] = {
            "dtype": _DTYPE_NAMES[layout.dtype],
            "shape": layout.shape,
            "data_offsets": (size, size + layout.nbytes),
        }
        size += layout.nbytes
    described = {"__metadata__": dict(metadata)} if metadata else {}
    text = json.dumps(described | entries, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % _ALIGNMENT)
    header = np.frombuffer(len(text).to_bytes(_LENGTH_BYTES, "little") + text, np.uint8)
    size += header.size

    def placed() -> Iterable[tuple[int, np.ndarray]]:
        for name, array in values:
            if (array.shape, array.dtype) != layouts[name]:
                raise ValueError(f"{name} is {array.dtype} {array.shape}, not {layouts[name]}")
            yield header.size + entries.pop(name)["data_offsets"][0], array
        if entries:
            raise ValueError(f"no value came for {', '.join(entries)}")

    with write_whole(path, sync=sync) as file, progress(f"Writing {path.name}", size, "B") as advance:
        write_arrays(file, size, chain([(0, header)], placed()), advance, check)


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str] | None = None) -> None:
    """Write arrays that already exist, without copying them. `ops.BF16` is stored as BF16."""
    layouts = {name: Layout(array.shape, array.dtype) for name, array in tensors.items()}
    stream_tensors(path, layouts, tensors.items(), metadata)
