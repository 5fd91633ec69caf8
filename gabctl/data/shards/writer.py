"""Tokenizing a corpus into a shard folder, in a way that survives interruption."""

import hashlib
import logging
import re
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np
from filelock import FileLock, Timeout

from gabctl import __version__
from gabctl.data.corpus.pipeline import Corpus, Cursor, Encoded, TextBatch, reporting
from gabctl.data.corpus.records import Reading
from gabctl.data.corpus.sources import Source
from gabctl.data.corpus.thread_pool import ThreadPool
from gabctl.data.shards.folder import (
    FORMAT,
    MANIFEST,
    VERSION,
    VOCABULARY,
    Manifest,
    ShardFile,
    SourceFile,
    is_shard_folder,
    staging_folder,
    write_shard,
)
from gabctl.data.shards.holdout import HoldOut, choose_hold_out
from gabctl.data.shards.row_keys import row_keys
from gabctl.errors import InputError
from gabctl.files import sync_folder, write_whole
from gabctl.tokenizer import Vocabulary
from gabctl.tokenizer.texts import CLOSES

log = logging.getLogger(__name__)

SHARD_TOKENS = 1 << 23
_SPLITS = "train", "val"
_JOURNAL, _LOCK = "progress.json", "lock"
_SHARD_NAME = re.compile(r"(train|val)-\d{5,}\.arrow")


@dataclass(frozen=True)
class ShardPlan:
    sources: Sequence[Source]
    vocabulary: Vocabulary
    reading: Reading = field(default_factory=Reading)
    val_fraction: float = 0
    val_sources: Sequence[Source] = ()  # held out in place of a fraction

    @property
    def identity(self) -> str | None:
        """What must be the same for unfinished work to be continued. A pipe's content cannot be known."""
        if any(source.size is None for source in (*self.sources, *self.val_sources)):
            return None
        settings = self.reading.chat, self.reading.field, dict(self.reading.roles), self.val_fraction
        described = __version__, self.sources, self.val_sources, self.vocabulary.fingerprint, settings
        return hashlib.sha256(ascii(described).encode()).hexdigest()


class _Journal(msgspec.Struct):
    """All that is needed to go on after the last files that were written."""

    plan: str | None
    version: int = VERSION
    cursor: Cursor | None = None
    hold_out: HoldOut = msgspec.field(default_factory=HoldOut)
    documents: int = 0
    skipped: int = 0
    duplicates: int = 0
    files: dict[str, list[ShardFile]] = msgspec.field(default_factory=lambda: {split: [] for split in _SPLITS})


def _write_parts(path: Path, parts: list[Encoded]) -> ShardFile:
    ids = np.concatenate([part.ids for part in parts])
    offsets = np.cumsum(np.concatenate([[0], *(np.diff(part.offsets) for part in parts)]))
    masks = [part.scored for part in parts if part.scored is not None]
    scored = np.concatenate(masks) if masks else None
    write_shard(path, ids, offsets, scored)
    scored_tokens = len(ids) if scored is None else int(np.count_nonzero(scored))
    text_bytes = sum(part.text_bytes for part in parts)
    return ShardFile(path.name, len(offsets) - 1, len(ids), scored_tokens, text_bytes, zlib.crc32(ids.data))


class _Writer(ThreadPoolExecutor):
    """Gathers tokens, and writes each shard and then the journal while the next is being encoded."""

    def __init__(self, staging: Path, journal: _Journal) -> None:
        super().__init__(1)
        self._staging, self.journal = staging, journal
        self._parts: dict[str, list[Encoded]] = {split: [] for split in _SPLITS}
        self._tokens = 0
        self._writing: Future[None] | None = None

    def add(self, **parts: Encoded) -> None:
        """`journal` must already count these."""
        for split, part in parts.items():
            self._parts[split] += [part] if len(part.ids) else []
            self._tokens += len(part.ids)
        if self._tokens >= SHARD_TOKENS:
            self.flush()

    def flush(self) -> None:
        self.wait()
        self._writing = self.submit(self._write, self._parts, msgspec.structs.replace(self.journal))
        self._parts, self._tokens = {split: [] for split in _SPLITS}, 0

    def wait(self) -> None:
        if self._writing:
            self._writing.result()

    def _write(self, parts: dict[str, list[Encoded]], journal: _Journal) -> None:
        for split, files in journal.files.items():
            if parts[split]:
                files.append(_write_parts(self._staging / f"{split}-{len(files):05}.arrow", parts[split]))
        if journal.plan and journal.cursor:
            with write_whole(self._staging / _JOURNAL, sync=False) as file:
                file.write(msgspec.json.encode(journal))


def _earlier_journal(staging: Path, plan: ShardPlan) -> _Journal | None:
    with suppress(FileNotFoundError, msgspec.DecodeError):
        journal = msgspec.json.decode((staging / _JOURNAL).read_bytes(), type=_Journal)
        intact = all((staging / file.name).exists() for files in journal.files.values() for file in files)
        if journal.plan == plan.identity and intact and (plan.reading.skip_bad or not journal.skipped):
            return journal
        log.info("The inputs or settings differ from those of the unfinished run, so this one starts again.")
    (staging / _JOURNAL).unlink(missing_ok=True)
    return None


def _count(journal: _Journal, batch: TextBatch) -> None:
    journal.documents += int(np.count_nonzero(batch.rows.flags & CLOSES))
    journal.skipped += batch.skipped


def _shard_held_out(plan: ShardPlan, pool: ThreadPool, writer: _Writer) -> np.ndarray:
    """Write the rows of `--val`, unless an earlier run did, and return their keys in order."""
    corpus = Corpus(
        plan.val_sources, plan.reading, plan.vocabulary, plan.vocabulary.template if plan.reading.chat else None
    )
    written = writer.journal.cursor is not None
    keys = []
    for batch in corpus.batches(pool):
        keys.append(row_keys(batch.rows))
        if not written:
            _count(writer.journal, batch)
            writer.add(val=corpus.encode(batch.rows, plan.vocabulary, separate=True))
    return np.unique(np.concatenate(keys))


def _shard(plan: ShardPlan, pool: ThreadPool, writer: _Writer, advance: Callable[[int], object]) -> None:
    journal, vocabulary = writer.journal, plan.vocabulary
    held_keys = _shard_held_out(plan, pool, writer) if plan.val_sources else None
    corpus = Corpus(plan.sources, plan.reading, vocabulary, vocabulary.template if plan.reading.chat else None)
    batches = corpus.batches(pool, journal.cursor)
    if journal.cursor is None and held_keys is None:
        journal.hold_out, batches = choose_hold_out(batches, plan.val_fraction, bool(plan.reading.chat))

    def encode(batch: TextBatch) -> tuple[TextBatch, int, Encoded, Encoded]:
        rows = batch.rows
        if held_keys is not None:
            keys = row_keys(rows)
            rows = rows.take(held_keys.take(np.searchsorted(held_keys, keys), mode="clip") != keys)
        train, val = (
            corpus.encode(side, vocabulary, separate=True) for side in journal.hold_out.divide(rows, vocabulary)
        )
        return TextBatch(rows, batch.skipped, batch.cursor), len(batch.rows) - len(rows), train, val

    for batch, duplicates, train, val in pool.in_order(encode, reporting(batches, advance), lambda batch: batch.size):
        _count(journal, batch)
        journal.duplicates += duplicates
        journal.cursor = batch.cursor
        writer.add(train=train, val=val)
    writer.flush()
    writer.wait()
    if not journal.files["train"]:
        raise InputError(f"{corpus.name}: every document is held out, so none is left to train on. Hold out less.")


def _own_files(folder: Path) -> list[Path]:
    """The files in a folder that have the names which gabctl gives, the manifest first."""
    named = [path for name in (MANIFEST, VOCABULARY) if (path := folder / name).exists()]
    return named + [path for path in folder.glob("*.arrow") if _SHARD_NAME.fullmatch(path.name)]


def _check_folder(folder: Path, plan: ShardPlan, force: bool) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{folder} is a file, and shards need a folder. Choose another output.")
    inputs = {source.path.resolve() for source in (*plan.sources, *plan.val_sources) if source.path}
    ours = is_shard_folder(folder) or (staging_folder(folder) / MANIFEST).exists()
    for path in _own_files(folder):
        if path.resolve() in inputs:
            raise InputError(f"{path} is also an input, and writing would destroy it. Choose another output.")
        if not ours and not (path.name == VOCABULARY and path.read_bytes() == plan.vocabulary.to_json().encode()):
            raise InputError(f"{path} is in the way, and is not from gabctl shard. Choose another output.")
    if not force and any(path.name != staging_folder(folder).name for path in folder.iterdir()):
        raise InputError(f"{folder} already exists. Choose another output, or pass --force to replace its shards.")


def _publish(staging: Path, folder: Path, manifest: Manifest, vocabulary: Vocabulary) -> None:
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
def _staged(folder: Path) -> Iterator[Path]:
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
            if not any((staging / name).exists() for name in (_JOURNAL, MANIFEST)):
                shutil.rmtree(staging, ignore_errors=True)


def write_shards(
    plan: ShardPlan, folder: Path, *, force: bool = False, advance: Callable[[int], object] = lambda stored_bytes: None
) -> Manifest:
    """Shard a corpus into `folder`, going on from where an interrupted run of the same plan stopped."""
    _check_folder(folder, plan, force)
    with _staged(folder) as staging:
        journal = _earlier_journal(staging, plan) or _Journal(plan.identity)
        if journal.cursor:
            log.info(f"Resuming an interrupted run, after {journal.cursor.stored / 1e6:,.0f} MB of input.")
        with ThreadPool() as pool, _Writer(staging, journal) as writer:
            _shard(plan, pool, writer, advance)
        manifest = Manifest(
            format=FORMAT,
            version=VERSION,
            chat=bool(plan.reading.chat),
            vocabulary=plan.vocabulary.fingerprint,
            vocabulary_size=plan.vocabulary.size,
            documents=journal.documents,
            skipped=journal.skipped,
            duplicates=journal.duplicates,
            val_fraction=None if plan.val_sources else plan.val_fraction,
            sources=[SourceFile(source.name, source.size) for source in plan.sources],
            val_sources=[SourceFile(source.name, source.size) for source in plan.val_sources],
            train=journal.files["train"],
            val=journal.files["val"],
        )
        _publish(staging, folder.resolve(), manifest, plan.vocabulary)
    if manifest.duplicates:
        log.info(f"Left {manifest.duplicates:,} rows out of the training split, because --val has them too.")
    if plan.val_fraction and not manifest.val:
        log.warning("the corpus is too small to hold anything out.")
    return manifest
