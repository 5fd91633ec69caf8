"""The author's flat file: float32 without a header, matrices as `[in, out]`, attention head by head."""

import json
import logging
import mmap
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import lru_cache, partial
from itertools import product
from math import prod
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np

from gabctl import ops
from gabctl.errors import InputError
from gabctl.files import write_whole
from gabctl.formats.families import NoConfigError, parse_config
from gabctl.formats.json_files import read_json
from gabctl.formats.memory_maps import map_file, release, write_arrays
from gabctl.formats.model_file import (
    Format,
    Heads,
    ModelFile,
    Pieces,
    RouterPlace,
    StoredModel,
    cast_releasing,
)
from gabctl.formats.model_record import parse_record, record_text
from gabctl.model import FAMILIES, GAB_1B, GAB_100M, ModelConfig, count_parameters, family_of, tensors
from gabctl.model.tensors import EMBEDDING
from gabctl.progress import ShowProgress, no_progress

log = logging.getLogger(__name__)

_FLOAT = np.dtype("<f4")
_LEAST_BIAS_SCORE = 5
_LEAST_LEAD = 2
_MOST_NUMBERS = 32


class _Slot(NamedTuple):
    name: str
    number: int | None  # the head of an attention matrix, or the expert
    shape: tuple[int, ...]
    offset: int

    def read(self, data: mmap.mmap) -> np.ndarray:
        """Its values, with a matrix seen as `[out, in]`."""
        array: np.ndarray = np.ndarray(self.shape, _FLOAT, data, self.offset)
        return array if self.name == EMBEDDING else array.T


def _order(config: ModelConfig, router: RouterPlace) -> Iterator[tuple[str, int | None, tuple[int, ...]]]:
    dim, head, hidden = config.dim, config.head_dim, config.hidden
    yield EMBEDDING, None, (config.vocab, dim)
    for layer in range(config.layers):
        block = f"model.layers.{layer}"
        yield f"{block}.input_layernorm.weight", None, (dim,)
        for index in range(config.heads):
            for letter in "qkvo":
                yield f"{block}.self_attn.{letter}_proj.weight", index, (head, dim) if letter == "o" else (dim, head)
        yield f"{block}.post_attention_layernorm.weight", None, (dim,)
        routers = [(f"{block}.mlp.router.weight", None, (dim, config.experts))] if config.experts else []
        mlp = f"{block}.mlp.experts" if config.experts else f"{block}.mlp"
        yield from routers if router == "before" else []
        for expert in range(config.experts) if config.experts else [None]:
            yield f"{mlp}.up_proj.weight", expert, (dim, hidden)
            yield f"{mlp}.down_proj.weight", expert, (hidden, dim)
            yield f"{mlp}.up_bias", expert, (hidden,)
        yield from routers if router == "after" else []
    yield "model.norm.weight", None, (dim,)


def _slots(config: ModelConfig, router: RouterPlace) -> Iterator[_Slot]:
    offset = 0
    for name, index, shape in _order(config, router):
        yield _Slot(name, index, shape, offset)
        offset += prod(shape) * _FLOAT.itemsize


def _head_axis(name: str) -> int:
    return int(name.endswith("o_proj.weight"))


def flat_size(config: ModelConfig) -> int:
    return count_parameters(config) * _FLOAT.itemsize


def published_config(size: int) -> ModelConfig | None:
    return next((config for config in (GAB_1B, GAB_100M) if flat_size(config) == size), None)


def record_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def _bias_score(path: Path, config: ModelConfig, router: RouterPlace) -> float:
    """How much the bias slots of this placement look like biases, whose mean is far from zero, and not like weights."""
    offsets = [slot.offset for slot in _slots(config, router) if slot.name.endswith("up_bias")]
    biases = np.empty((len(offsets), config.hidden), _FLOAT)
    with path.open("rb", buffering=0) as file:  # touching the map would bring in megabytes around each slot
        for bias, offset in zip(biases, offsets, strict=True):
            file.seek(offset)
            file.readinto(bias.data)
    with np.errstate(all="ignore"):
        scores = np.abs(biases.mean(1, np.float64)) / biases.std(1, np.float64) * config.hidden**0.5
    constant = (biases == biases[:, :1]).all(1)
    return float(np.median(np.where(constant, np.inf, np.nan_to_num(scores))))


def _find_router(path: Path, config: ModelConfig) -> RouterPlace:
    before, after = (_bias_score(path, config, place) for place in get_args(RouterPlace.__value__))
    evidence = f"its bias slots score {before:.1f} with the router before the experts and {after:.1f} with it after"
    if max(before, after) > max(_LEAST_BIAS_SCORE, _LEAST_LEAD * min(before, after)):
        place: RouterPlace = "before" if before > after else "after"
        log.info(f"Reading {path} with each router {place} its experts: {evidence}.")
        return place
    raise InputError(
        f"{path} does not show where its routers lie: {evidence}, and a place needs more than {_LEAST_BIAS_SCORE} "
        f"and twice the other.\nIf you know the place, run `gabctl convert {path} model.safetensors --router "
        "before|after`."
    )


def _fitting(path: Path, size: int, published: ModelConfig | None) -> ModelConfig:
    """The config in `path`. A mixture's keys are unconfirmed, so any two of its numbers may be the experts' count and
    size, if they give exactly the file's size."""
    fields = read_json(path)
    numbers = sorted({value for value in fields.values() if type(value) is int})[:_MOST_NUMBERS]
    guesses = [{}, *({"experts": count, "hidden": hidden} for count, hidden in product(numbers, repeat=2))]
    if published:
        guesses = [{name: getattr(published, name) for name in ("vocab", "dim", "layers", "hidden", "experts")}]
    for sizes in guesses:
        with suppress(InputError):
            if flat_size(config := parse_config(fields, path, sizes)) == size:
                return config
    return parse_config(fields, path)


def _bare_config(path: Path, size: int) -> tuple[ModelConfig, Path | None]:
    """The config beside the file, unless that does not describe it and the size is a published one."""
    published, beside = published_config(size), path.with_name("config.json")
    if beside.exists():
        with suppress(InputError) if published else nullcontext():
            config = _fitting(beside, size, published)
            if published is None or flat_size(config) == size:
                return config, beside
        log.warning(f"{beside} does not describe {path}, which is read as the published shape of its size.")
    if published is None:
        raise NoConfigError(
            f"{path} has {size:,} bytes, but Gab 1B has {flat_size(GAB_1B):,} and Gab 100M {flat_size(GAB_100M):,}. "
            "If it is cut off, download it again; if it has another shape, put its config.json beside it."
        )
    return published, None


def _pieces(path: Path, data: mmap.mmap, config: ModelConfig, router: RouterPlace | None) -> Pieces:
    found = defaultdict(list)
    for slot in _slots(config, router or (_find_router(path, config) if config.experts else "before")):
        found[slot.name].append(slot.read(data))
    pieces: Pieces = {}
    for name, tensor in tensors(config).items():
        if tensor.role == "attention":
            pieces[name] = Heads(found[name], _head_axis(name))
        else:
            pieces[name] = tuple(found[name]) if tensor.stacked else found[name][0]
    return pieces


def _open(path: Path, config: ModelConfig | None, router: RouterPlace | None) -> ModelFile:
    data, record, described_by = map_file(path), None, None
    if record_path(path).exists():
        described_by = record_path(path)
        record = parse_record(json.dumps(read_json(described_by)), described_by)
    named = "the config given" if config else described_by
    config = config or (record.config if record else None)
    if config is None:
        config, described_by = _bare_config(path, len(data))
        named = described_by
    if family_of(config) != "gab":
        raise InputError(f"{path} is a flat file, which holds only Gab, but {named} describes another family.")
    if len(data) != flat_size(config):
        raise InputError(
            f"{path} has {len(data):,} bytes, but {named} needs {flat_size(config):,}. "
            "Either the file is cut off, and must be downloaded again, or the config is another model's."
        )
    router = (router or (record.fields.router if record else None)) if config.experts else None
    pieces = partial(_pieces, path, data, config, router)
    files = (path, described_by) if described_by else (path,)
    file = ModelFile("flat", files, config, "f32", pieces, router=router)
    return record.describe(file) if record else file


def _placed(stored: StoredModel, router: RouterPlace) -> Iterator[tuple[int, np.ndarray]]:
    table = tensors(stored.config)

    @lru_cache(4)
    def heads(name: str) -> list[np.ndarray]:
        weight = stored.weights[name]
        assert not isinstance(weight, tuple)
        matrix = np.array(ops.to_float32(weight))
        release(weight)
        return np.split(matrix, stored.config.heads, _head_axis(name))

    for name, index, _, offset in _slots(stored.config, router):
        weight = stored.weights[name]
        if index is not None:
            weight = weight[index] if table[name].stacked else heads(name)[index]
        assert not isinstance(weight, tuple)
        values = ops.to_float32(cast_releasing(weight, "f32"))
        yield offset, values if name == EMBEDDING else values.T


def write_flat(
    path: Path, stored: StoredModel, router: RouterPlace = "before", *, progress: ShowProgress = no_progress
) -> None:
    """Write the weights, and beside them the record that a flat file has no room for."""
    size = flat_size(stored.config)
    with write_whole(record_path(path), sync=False) as record:
        record.write(record_text(stored, router if stored.config.experts else None).encode() + b"\n")
        record.flush()  # a full disk must show before the weights take their place
        with write_whole(path, sync=False) as file, progress(f"Writing {path.name}", size, "B") as advance:
            write_arrays(file, size, _placed(stored, router), advance, stored.check)


def _admit(source: ModelFile, dtype: ops.Dtype | None) -> ops.Dtype:
    if (family := family_of(source.config)) != "gab":
        raise InputError(
            f"{source.files[0]} is {FAMILIES[family].title}, and a flat file has places only for Gab's tensors. "
            "Convert it to .safetensors, or pass --to transformers."
        )
    if dtype not in (None, "f32"):
        raise InputError(f"a flat file holds only float32. For --dtype {dtype}, write a .safetensors file.")
    return "f32"


FLAT = Format(
    "flat",
    (".weights",),
    _open,
    write=lambda path, stored, options: write_flat(path, stored, options.router, progress=options.progress),
    outputs=lambda path: [path, record_path(path)],
    admit=_admit,
)
