"""A `pytorch_model.bin`, read without PyTorch and without running anything that the file names."""

import io
import mmap
import pickle
import pickletools
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gabctl import ops
from gabctl.errors import InputError
from gabctl.formats.families import read_config
from gabctl.formats.memory_maps import map_file
from gabctl.formats.model_file import Format, ModelFile, RouterPlace
from gabctl.formats.tensor_placement import fit_tensors
from gabctl.model import ModelConfig

_STORAGES: dict[str, np.dtype] = {
    "FloatStorage": np.dtype("<f4"),
    "HalfStorage": np.dtype("<f2"),
    "BFloat16Storage": ops.BF16,
    "DoubleStorage": np.dtype("<f8"),
    "ComplexFloatStorage": np.dtype("<c8"),
    "LongStorage": np.dtype("<i8"),
    "IntStorage": np.dtype("<i4"),
    "ByteStorage": np.dtype("u1"),
    "BoolStorage": np.dtype(bool),
}
_MAX_PICKLE_BYTES = 16_000_000
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip member: it ends with the lengths of the name and the extra field


class _Tensor(NamedTuple):
    """Plain data, so that a pickle's instructions never reach an array."""

    storage: tuple[str, str, str, str, int]  # "storage", its type, its key, its device, its length
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def __init__(self, path: Path, data: bytes) -> None:
        # The unpickler grows its memo to any index that it meets, so one wrong byte could take all the memory.
        if any("PUT" in step.name and int(index or 0) > len(data) for step, index, _ in pickletools.genops(data)):
            raise ValueError("its pickle refers to more objects than it has bytes")
        super().__init__(io.BytesIO(data))
        self.path = path

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *unused: _Tensor(storage, offset, shape, strides)
        if module == "torch" and name in _STORAGES:
            return name
        raise InputError(
            f"{self.path} asks to run {module[:60]}.{name[:60]}, and gabctl allows a pickle only to build tensors. "
            "Nothing was run. Use a file saved with `torch.save(model.state_dict())`."
        )

    def persistent_load(self, storage: Any) -> Any:
        return storage


def _member(data: mmap.mmap, archive: zipfile.ZipFile, name: str) -> np.ndarray:
    member = archive.getinfo(name)
    if member.compress_type != zipfile.ZIP_STORED:
        raise ValueError(f"{name} is compressed, which torch.save never does")
    start = member.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(data, member.header_offset))
    return np.ndarray(member.file_size, np.uint8, data, start)


def _read_state(path: Path, data: mmap.mmap, archive: zipfile.ZipFile) -> dict[str, np.ndarray]:
    root = archive.namelist()[0].partition("/")[0]
    order = f"{root}/byteorder"
    if order in archive.namelist() and _member(data, archive, order)[:8].tobytes() != b"little":
        raise ValueError("it was saved on a big-endian machine")
    pickled = _member(data, archive, f"{root}/data.pkl")
    if pickled.size > _MAX_PICKLE_BYTES:
        raise ValueError(f"its table of tensors is over {_MAX_PICKLE_BYTES:,} bytes")
    state = _Unpickler(path, pickled.tobytes()).load()
    if not isinstance(state, dict) or not all(isinstance(k, str) and isinstance(v, _Tensor) for k, v in state.items()):
        raise InputError(f"{path} holds more than named tensors. Save it with `torch.save(model.state_dict())`.")
    arrays = {}
    for name, ((_, kind, key, *_), offset, shape, strides) in state.items():
        dtype, storage = _STORAGES[kind], _member(data, archive, f"{root}/data/{key}")
        start, *steps = (int(count) * dtype.itemsize for count in (offset, *strides))
        # NumPy refuses a shape, offset or strides that reach outside the storage.
        array = np.ndarray(shape, dtype, storage, start, steps)
        if array.nbytes > storage.size:
            raise ValueError(f"{name} is larger than its storage")
        arrays[name] = array if array.flags.forc else np.ascontiguousarray(array)
    return arrays


def read_torch_zip(path: Path) -> dict[str, np.ndarray]:
    """The tensors of a `torch.save`d state dict, as read-only maps."""
    data = map_file(path)
    if data[:4] != b"PK\x03\x04":
        raise InputError(
            f"{path} is not the zip that torch.save writes, and gabctl loads no other pickle. "
            "Save it again with PyTorch 1.6 or later; a flat file's name must end in .weights."
        )
    try:
        with zipfile.ZipFile(path) as archive:
            return _read_state(path, data, archive)
    except InputError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"{path} is cut off or damaged ({str(error)[:200]}). Download or copy it again.") from None


def _open(path: Path, config: ModelConfig | None, router: RouterPlace | None) -> ModelFile:
    try:
        arrays = read_torch_zip(path)
    except InputError:
        if config is None and (beside := path.with_name("config.json")).exists():
            read_config(beside)  # another architecture is the likelier cause
        raise
    return fit_tensors("pytorch", [path], config, arrays)


PYTORCH = Format("pytorch", (".bin", ".pt", ".pth"), _open, found_as=("pytorch_model.bin",))
