"""One model file into another."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np

from gabctl import ops
from gabctl.errors import InputError
from gabctl.files import check_output
from gabctl.formats.families import NoConfigError
from gabctl.formats.flat import record_path, write_flat
from gabctl.formats.memory_maps import ProgressBar, no_progress, release, row_major
from gabctl.formats.model_file import ModelFile, RouterPlace, StoredModel
from gabctl.formats.provenance import provenance_of
from gabctl.formats.reader import open_model_file
from gabctl.formats.safetensors.model import file_arrays, write_safetensors
from gabctl.formats.transformers.export import check_export_folder, is_export, write_export
from gabctl.model import family_of
from gabctl.runs.folder import MODEL_FILE

log = logging.getLogger(__name__)

Target: TypeAlias = Literal["safetensors", "flat", "transformers"]

_SUFFIXES: dict[str, Target] = {".safetensors": "safetensors", ".weights": "flat"}


@dataclass(frozen=True)
class Conversion:
    dtype: str
    written: bool  # False if the same model was there already


def target_of(destination: Path) -> Target:
    if destination.suffix.lower() not in _SUFFIXES:
        raise InputError(
            f"{destination} names no format that gabctl writes. End it in .safetensors or .weights, "
            "or pass --to transformers for a folder."
        )
    return _SUFFIXES[destination.suffix.lower()]


def _dtype_for(target: Target, source: ModelFile, dtype: ops.Dtype | None) -> ops.Dtype | None:
    """The precision to write, or None to keep each tensor's. Refuses what the target cannot hold."""
    if target == "flat":
        if family_of(source.config) != "gab":
            raise InputError(
                f"{source.files[0]} is WikiGPT, and a flat file has no place for its norm biases, gate or output "
                "matrix. Convert it to .safetensors, or pass --to transformers."
            )
        if dtype not in (None, "f32"):
            raise InputError(f"a flat file holds only float32. For --dtype {dtype}, write a .safetensors file.")
        return "f32"
    if target == "transformers":
        if (dtype or source.dtype) in ("q8", "q4"):
            raise InputError(
                f"Transformers cannot load gabctl's {dtype or source.dtype} weights. Pass --dtype f32 or --dtype bf16."
            )
        if source.vocabulary is None:
            raise InputError(f"{source.files[0]} comes without a vocabulary, which the tokenizer needs. Pass -v VOCAB.")
    return dtype


def _same_bits(ours: np.ndarray, theirs: np.ndarray) -> bool:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    first, second = (ours.T, theirs.T) if ours.flags.f_contiguous else (ours, theirs)
    bits = f"u{ours.itemsize}"  # so that NaN equals itself
    same = np.array_equal(row_major(first).view(bits), row_major(second).view(bits))
    release(ours)
    release(theirs)
    return same


def _is_there(
    path: Path, stored: StoredModel, dtype: ops.Dtype | None, router: RouterPlace, progress: ProgressBar
) -> bool:
    """Whether `path` already holds this model, bit for bit."""
    try:
        try:
            there = open_model_file(path, router=router)
        except NoConfigError:
            there = open_model_file(path, config=stored.config, router=router)
    except InputError:
        return False
    if there.config != stored.config or there.dtype != (dtype or stored.dtype):
        return False
    with progress(f"Comparing with {path.name}", sum(file.stat().st_size for file in there.files), "B") as advance:
        pairs = zip(file_arrays(stored, dtype), file_arrays(there.stored(), None), strict=True)
        for (_, ours), (_, theirs) in pairs:
            if not _same_bits(ours, theirs):
                return False
            advance(ours.nbytes)
    stored.check()
    if stored.vocabulary and (there.vocabulary and there.vocabulary.fingerprint) != stored.vocabulary.fingerprint:
        raise InputError(f"{path} holds the same tensors, but not this vocabulary. Pass --force to write it again.")
    return True


def convert(
    source: ModelFile,
    destination: Path,
    target: Target,
    *,
    dtype: ops.Dtype | None = None,
    router: RouterPlace = "before",
    force: bool = False,
    other_inputs: Iterable[Path] = (),
    progress: ProgressBar = no_progress,
) -> Conversion:
    """Write `source` as `target`, whole or not at all. `router` is where a flat destination gets its routers."""
    dtype = _dtype_for(target, source, dtype)
    inputs = [*source.files, *other_inputs]
    weights = destination / MODEL_FILE if target == "transformers" else destination
    files = [weights, record_path(weights)] if target == "flat" else [weights]
    for file in files:
        check_output(file, force=True, inputs=inputs)
        if file.is_dir():
            raise InputError(f"{file} is a folder. Name a file to write.")

    stored = replace(source.stored(), provenance=provenance_of(source))
    comparable = weights.is_file() and (target != "transformers" or is_export(destination))
    if not force and comparable and _is_there(weights, stored, dtype, router, progress):
        return Conversion(dtype or source.dtype, written=False)

    if target == "transformers":
        check_export_folder(destination, force=force, inputs=inputs)
        write_export(destination, stored, dtype, progress)
    else:
        for file in files:
            check_output(file, force=force)
        # Like `cp`, this leaves flushing to the system: the source is still there.
        if target == "flat":
            write_flat(destination, stored, router, progress=progress)
        else:
            write_safetensors(destination, stored, dtype, sync=False, progress=progress)
    if source.dtype in ("q8", "q4") and dtype not in (None, source.dtype):
        log.warning(f"{source.files[0]} was rounded to {source.dtype}, and {destination} keeps that loss.")
    return Conversion(dtype or source.dtype, written=True)
