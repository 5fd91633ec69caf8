"""A GGUF file: the weights, the tokenizer, the chat template and the model's card, written as a stream."""

import re
from collections.abc import Iterator
from math import prod
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np
lazy import gguf

from gabctl import ops
from gabctl.errors import InputError
from gabctl.files import write_whole
from gabctl.formats.card import introduction, plain
from gabctl.formats.exports import as_argument, calibration_stamp, is_to_be_calibrated, require_vocabulary
from gabctl.formats.gguf import architecture, tokenizer
from gabctl.formats.gguf.architecture import Architecture, Tiled
from gabctl.formats.gguf.gab import gab_architecture
from gabctl.formats.memory_maps import map_file, same_bits, write_arrays
from gabctl.formats.model_file import Format, ModelFile, StoredModel, WriteOptions
from gabctl.formats.thinking import chat_template
from gabctl.model import count_parameters, family_of

_FILE_TYPES = {"f32": "ALL_F32", "f16": "MOSTLY_F16", "bf16": "MOSTLY_BF16", "q8": "MOSTLY_Q8_0", "q4": "MOSTLY_Q4_1"}
_SAMPLING_KEYS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
_STAMP_WITHIN = 4096  # bytes from the start of the file


def admit(source: ModelFile, dtype: ops.Dtype | None) -> ops.Dtype | None:
    vocabulary = require_vocabulary(source)
    if family_of(source.config) == "wikigpt":
        reason: str | None = "none of its architectures has both WikiGPT's norms and its bias on attention's output"
    else:
        reason = architecture.objection(source.config) or tokenizer.objection(vocabulary)
    if reason:
        raise InputError(f"llama.cpp cannot run {source.files[0]}: {reason}. Pass --to transformers or --to mlx.")
    return dtype


def differences(source: ModelFile) -> list[str]:
    found = tokenizer.differences(require_vocabulary(source))
    if family_of(source.config) != "gab":
        return found
    if not source.config.experts:
        return ["llama.cpp runs this Gab as starcoder2, whose GELU is the tanh approximation.", *found]
    return [
        "llama.cpp runs this Gab mixture as phimoe, where SiLU stands in for GELU: two units a neuron, which makes "
        "the file about three times as large, or in q4 one coarser unit.",
        *found,
    ]


def _card(name: str, stored: StoredModel, dtype: str) -> dict[str, Any]:
    origin = stored.origin
    keys = {
        "type": "model",
        "name": re.sub(r"(?i)(phi)-?3", r"\1 3", plain(name)),  # llama.cpp tokenizes otherwise if this says Phi-3
        "description": introduction(stored),
        "size_label": gguf.size_label(count_parameters(stored.config), 0, 0, 0),
        "file_type": int(gguf.LlamaFileType[_FILE_TYPES[dtype]]),
        "quantization_version": gguf.GGML_QUANT_VERSION,
    }
    for setting, value in stored.sampling.items():
        keys[f"sampling.{_SAMPLING_KEYS.get(setting, setting)}"] = int(value) if setting == "top_k" else float(value)
    if origin:
        keys |= {"license": origin.license, "license.name": origin.license_name}
        keys |= {"base_model.count": 1, "base_model.0.name": origin.name}
    return {f"general.{key}": value for key, value in keys.items()}


def _add(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    """llama.cpp wants counts and ids unsigned, and only `top_k` signed."""
    if type(value) is int and not key.endswith("top_k"):
        writer.add_uint32(key, value)
    elif value is not None:
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


class _File:
    """Its header is known at once. Its tensors are made as they are asked for."""

    def __init__(self, name: str, stored: StoredModel, dtype: ops.Dtype | None) -> None:
        assert stored.vocabulary is not None
        precision, self._dtype = dtype or stored.dtype, stored.cast_to(dtype)
        is_gab = family_of(stored.config) == "gab"
        self._model = gab_architecture(stored, precision) if is_gab else architecture.open_family(stored)
        keys = {"gabctl.calibration": calibration_stamp(stored)} | _card(name, stored, precision)
        keys |= {f"{self._model.name}.{key}": value for key, value in self._model.settings.items()}
        keys["tokenizer.chat_template"] = chat_template(stored) if stored.vocabulary.can_chat else None
        self._lay_out(self._model, keys | tokenizer.tokenizer_keys(stored.vocabulary))

    def _type(self, tensor: Tiled | np.ndarray) -> str:
        return (tensor.kind or tensor.strips[0][0].type_for(self._dtype)) if isinstance(tensor, Tiled) else "F32"

    def _lay_out(self, model: Architecture, keys: dict[str, Any]) -> None:
        with NamedTemporaryFile() as header:
            writer = gguf.GGUFWriter(header.name, model.name)
            for key, value in keys.items():
                _add(writer, key, value)
            self._sizes = []
            for name, tensor in model.tensors.items():
                kind = gguf.GGMLQuantizationType[self._type(tensor)]
                size = prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
                writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, kind)
                self._sizes.append(writer.ggml_pad(size, writer.data_alignment))
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            writer.close()
            text = header.read()
        self._header = np.frombuffer(text + bytes(-len(text) % writer.data_alignment), np.uint8)
        self.size = self._header.size + sum(self._sizes)

    def _pieces(self, tensor: Tiled | np.ndarray) -> Iterator[np.ndarray]:
        if isinstance(tensor, np.ndarray):
            yield np.ascontiguousarray(tensor, np.float32).view(np.uint8)
            return
        kind, previous = self._type(tensor), None
        for strip in tensor.strips:
            if strip is not previous:
                encoded = [matrix.encode(kind) for matrix in strip]
                piece, previous = np.hstack(encoded) if len(strip) > 1 else encoded[0], strip
            yield piece

    def placed(self) -> Iterator[tuple[int, np.ndarray]]:
        """All of its bytes, each array with its offset."""
        yield 0, self._header
        offset = self._header.size
        for tensor, size in zip(self._model.tensors.values(), self._sizes, strict=True):
            end = offset + size
            for piece in self._pieces(tensor):
                yield offset, piece.reshape(-1)
                offset += piece.size
            yield offset, np.zeros(end - offset, np.uint8)
            offset = end


def write_gguf(path: Path, name: str, stored: StoredModel, options: WriteOptions) -> None:
    made = _File(name, stored, options.dtype)
    with write_whole(path, sync=False) as file, options.progress(f"Writing {path.name}", made.size, "B") as advance:
        write_arrays(file, made.size, made.placed(), advance, stored.check)


def holds_gguf(path: Path, name: str, stored: StoredModel, options: WriteOptions) -> bool:
    with path.open("rb") as file:
        start = file.read(_STAMP_WITHIN)
    if not start.startswith(b"GGUF"):
        return False
    if is_to_be_calibrated(stored):
        return str(calibration_stamp(stored)).encode() in start
    made, there = _File(name, stored, options.dtype), map_file(path)
    if len(there) != made.size:
        return False
    with options.progress(f"Comparing with {path.name}", made.size, "B") as advance:
        for offset, piece in made.placed():
            if not same_bits(piece, np.ndarray(piece.size, np.uint8, there, offset)):
                return False
            advance(piece.size)
    stored.check()
    return True


GGUF: Format = Format(
    "gguf",
    (".gguf",),
    write=lambda path, stored, options: write_gguf(path, path.stem, stored, options),
    admit=admit,
    bits=(4, 5, 8),
    commands=lambda path, source: [["llama-server", "-m", as_argument(path)]],
    differences=differences,
    holds=lambda path, stored, options: holds_gguf(path, path.stem, stored, options),
)
