"""One model file into another."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from gabctl import ops
from gabctl.errors import InputError
from gabctl.files import check_link, check_output, remove_abandoned
from gabctl.formats.exports import is_to_be_calibrated
from gabctl.formats.families import NoConfigError
from gabctl.formats.memory_maps import same_bits
from gabctl.formats.model_file import Format, ModelFile, RouterPlace, StoredModel, WriteOptions
from gabctl.formats.provenance import provenance_of
from gabctl.formats.reader import open_model_file
from gabctl.formats.safetensors.model import file_arrays
from gabctl.progress import ShowProgress, no_progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Conversion:
    dtype: str
    weights: Path
    written: bool  # False if the same model was there already


class Calibrator(Protocol):
    """Makes a `q4` model by watching the float one at work, which takes a layer above this one."""

    def checksum(self, stored: StoredModel) -> str:
        """Of all that decides the result."""

    def quantize(self, stored: StoredModel, bits: tuple[int, ...]) -> StoredModel: ...


def _same_tensors(there: ModelFile, stored: StoredModel, options: WriteOptions) -> bool:
    size = sum(file.stat().st_size for file in there.files)
    with options.progress(f"Comparing with {there.files[0].name}", size, "B") as advance:
        pairs = zip(file_arrays(stored, options.dtype), file_arrays(there.stored(), None), strict=True)
        for (_, ours), (_, theirs) in pairs:
            if not same_bits(ours, theirs):
                return False
            advance(ours.nbytes)
    stored.check()
    return True


def is_there(path: Path, stored: StoredModel, options: WriteOptions) -> bool:
    """Whether `path` already holds this model: bit for bit or, if it is yet to be calibrated, by its checksum."""
    dtype, router = options.dtype, options.router
    try:
        try:
            there = open_model_file(path, router=router)
        except NoConfigError:
            there = open_model_file(path, config=stored.config, router=router)
    except InputError:
        return False
    if there.config != stored.config or there.dtype != (dtype or stored.dtype):
        return False
    pending = is_to_be_calibrated(stored)
    if not (there.calibration == stored.calibration if pending else _same_tensors(there, stored, options)):
        return False
    if stored.vocabulary and (there.vocabulary and there.vocabulary.to_json()) != stored.vocabulary.to_json():
        raise InputError(f"{path} holds the same tensors, but not this vocabulary. Pass --force to write it again.")
    return there.sampling == stored.sampling


def convert(
    source: ModelFile,
    destination: Path,
    target: Format,
    *,
    dtype: ops.Dtype | None = None,
    router: RouterPlace = "before",
    force: bool = False,
    other_inputs: Iterable[Path] = (),
    progress: ShowProgress = no_progress,
    calibrator: Calibrator | None = None,
) -> Conversion:
    """Write `source` as `target`, whole or not at all. `router` is where a flat destination gets its routers."""
    assert target.write is not None
    dtype, files = target.admit(source, dtype), target.outputs(destination)
    check_link(destination)
    is_folder = destination not in files
    if is_folder and destination.exists() and not destination.is_dir():
        raise InputError(f"{destination} is a file, and --to {target.name} writes a folder. Choose another output.")
    inputs = [*source.files, *other_inputs]
    for file in files:
        check_output(file, force=True, inputs=inputs)
        if file.is_dir():
            raise InputError(f"{file} is a folder. Name a file to write.")
        if file.exists() and not target.owns(destination):
            raise InputError(f"{file} is not from a gabctl export, and would be replaced. Choose another output.")

    remove_abandoned(files[0].parent)  # also if nothing turns out to need writing
    stored = replace(source.stored(), provenance=provenance_of(source))
    options, result_dtype = WriteOptions(dtype, router, progress), dtype or source.dtype
    if not target.calibrates(source, dtype):
        calibrator = None
    if calibrator or result_dtype != "q4":
        stored = replace(stored, calibration=calibrator.checksum(stored) if calibrator else "")
    if not force and files[0].is_file():
        holds, path = (target.holds, destination) if target.holds else (is_there, files[0])
        if holds(path, stored, options):
            return Conversion(result_dtype, files[0], written=False)

    for path in [destination] if is_folder and any(destination.glob("*")) else files:
        check_output(path, force=force)
    if calibrator:
        stored, options = calibrator.quantize(stored, target.bits), replace(options, dtype=None)
    target.write(destination, stored, options)
    if source.dtype in ("q8", "q4") and dtype not in (None, source.dtype):
        log.warning(f"{source.files[0]} was rounded to {source.dtype}, and {destination} keeps that loss.")
    return Conversion(result_dtype, files[0], written=True)
