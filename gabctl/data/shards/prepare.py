"""Making sure that a folder holds the shards of some inputs, with no work if it does already."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from gabctl.data.corpus.inputs import find_inputs
from gabctl.data.corpus.records import Reading
from gabctl.data.shards.folder import Shards, open_shards
from gabctl.data.shards.manifest import Manifest, is_shard_folder, read_manifest
from gabctl.data.shards.plan import ShardPlan
from gabctl.data.shards.staging import check_folder
from gabctl.errors import InputError
from gabctl.progress import ShowProgress, no_progress
from gabctl.tokenizer import Vocabulary
lazy from gabctl.data.shards.writer import write_shards  # it loads Numba

log = logging.getLogger(__name__)


def _why_stale(folder: Path, key: str | None, skip_bad: bool) -> str | None:
    manifest = read_manifest(folder)
    stored = manifest.inputs_key
    if key is None:
        return "a pipe cannot be compared with what it was made from"
    if stored != key or (manifest.skipped and not skip_bad):
        return "it was made from other inputs or settings" if stored else "it does not say what it was made from"
    with suppress(InputError):
        shards = open_shards(folder)
        shards.train.check()
        shards.val.check()
        return None
    return "it is damaged"


def update_shards(
    plan: ShardPlan, folder: Path, replace: Literal["never", "stale", "always"], progress: ShowProgress = no_progress
) -> tuple[Manifest, bool]:
    """The folder's manifest, and whether it was up to date. `replace` says which shards that are there may go."""
    check_folder(folder, plan, force=replace == "always")
    compare = replace != "always" and is_shard_folder(folder)
    stale = _why_stale(folder, plan.key(progress), plan.reading.skip_bad) if compare else None
    if stale and replace == "never":
        raise InputError(
            f"{folder} already exists, and {stale}. "
            "Choose another output, or pass --restart-if-changed or --force to replace its shards."
        )
    if current := compare and not stale:
        log.info(f"{folder} is up to date: its inputs and settings have not changed.")
    elif stale:
        log.info(f"Making {folder} again, because {stale}.")
    manifest = read_manifest(folder) if current else write_shards(plan, folder, progress)
    if tally := manifest.tally:
        if current and tally.first_fault:
            log.warning(f"skipped bad input, first at {tally.first_fault}")
        tally.warn()
    if manifest.duplicates:
        log.warning(f"left {manifest.duplicates:,} rows out of the training split, because --val has them too.")
    if plan.val_fraction != 0 and not manifest.val:
        log.warning("the corpus is too small to hold anything out.")
    return manifest, current


def inputs_key(
    inputs: Sequence[str | Path], vocabulary: Vocabulary, reading: Reading, val_fraction: float | None = None
) -> str:
    """A short hash that changes when the shards of these files would."""
    if key := ShardPlan(find_inputs(inputs, reading, warn=False).sources, vocabulary, reading, val_fraction).key():
        return key
    raise InputError("a pipe cannot be read again when a run goes on. Save the data to a file, or use gabctl shard.")


def prepare_shards(
    inputs: Sequence[str | Path],
    vocabulary: Vocabulary,
    folder: Path,
    reading: Reading,
    val_fraction: float | None = None,
    progress: ShowProgress = no_progress,
) -> Shards:
    """The shards of these files, made in `folder` unless it holds them already."""
    plan = ShardPlan(find_inputs(inputs, reading).sources, vocabulary, reading, val_fraction)
    update_shards(plan, folder, "stale", progress)
    return open_shards(folder)
