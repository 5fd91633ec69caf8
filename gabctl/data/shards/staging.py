"""Putting a shard folder in place: whole or not at all, and never over files that are not its own."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
lazy from filelock import FileLock, Timeout  # it imports asyncio, which readers of shards do without

from gabctl.data.corpus.sources import file_source
from gabctl.data.shards.manifest import MANIFEST, VOCABULARY, Manifest, is_shard_folder, staging_folder
from gabctl.data.shards.plan import ShardPlan
from gabctl.errors import InputError
from gabctl.files import check_link, sync_folder, write_whole
from gabctl.tokenizer import Vocabulary

JOURNAL, _LOCK = "progress.json", "lock"
_SHARD_NAME = re.compile(r"(train|val)-\d{5,}\.arrow")


def _own_files(folder: Path) -> list[Path]:
    """The files in a folder that have the names which gabctl gives, the manifest first."""
    named = [path for name in (MANIFEST, VOCABULARY) if (path := folder / name).exists()]
    return named + [path for path in folder.glob("*.arrow") if _SHARD_NAME.fullmatch(path.name)]


def check_folder(folder: Path, plan: ShardPlan, force: bool) -> None:
    """Refuse to write over anything but shards, and without `force` to write among other files."""
    check_link(folder)
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{folder} is a file, and shards need a folder. Choose another output.")
    inputs = {source.identity for source in plan.all_sources}
    ours = is_shard_folder(folder) or (staging_folder(folder) / MANIFEST).exists()
    for path in _own_files(folder):
        if file_source(path).identity in inputs:
            raise InputError(f"{path} is also an input, and writing would destroy it. Choose another output.")
        if not ours and not (path.name == VOCABULARY and path.read_bytes() == plan.vocabulary.to_json().encode()):
            raise InputError(f"{path} is in the way, and is not from gabctl shard. Choose another output.")
    if not (force or ours) and any(path.name != staging_folder(folder).name for path in folder.iterdir()):
        raise InputError(
            f"{folder} already exists. Choose another output, or pass --force to write the shards into it."
        )


def publish(staging: Path, folder: Path, manifest: Manifest, vocabulary: Vocabulary) -> None:
    """Move the finished files into place. The folder is a corpus only while it has a manifest, so that goes last."""
    described = {
        VOCABULARY: vocabulary.to_json().encode(),
        MANIFEST: msgspec.json.format(msgspec.json.encode(manifest)) + b"\n",
    }
    for name, content in described.items():
        with write_whole(staging / name) as file:
            file.write(content)
    names = [*(file.name for file in manifest.train + manifest.val), *described]
    for path in set(staging.iterdir()) - {staging / name for name in names}:
        path.unlink()
    if folder.exists():
        for path in _own_files(folder):
            path.unlink()
        for name in names:
            (staging / name).replace(folder / name)
        sync_folder(folder)
    else:
        staging.rename(folder)
    sync_folder(folder.parent)


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """The staging folder, for this process alone. It stays only if it holds work to go on from."""
    staging = staging_folder(folder)
    staging.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(staging / _LOCK).acquire(timeout=0)
    except Timeout:
        raise InputError(f"another gabctl shard is writing {folder}. Wait for it, or choose another output.") from None
    with lock:
        try:
            yield staging
        finally:
            if not any((staging / name).exists() for name in (JOURNAL, MANIFEST)):
                shutil.rmtree(staging, ignore_errors=True)
