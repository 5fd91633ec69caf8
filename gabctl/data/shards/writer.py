"""Tokenizing a corpus into a shard folder, in a way that survives interruption."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from gabctl import __version__
from gabctl.data.corpus.pipeline import Corpus, Cursor, Encoded, TextBatch, reporting
from gabctl.data.corpus.sources import stored_bytes
from gabctl.data.corpus.tally import Tally
from gabctl.data.corpus.thread_pool import ThreadPool
from gabctl.data.shards.holdout import USUAL_FRACTION, HoldOut, choose_for_conversations, choose_hold_out, row_keys
from gabctl.data.shards.manifest import FORMAT, VERSION, Manifest, SourceFile
from gabctl.data.shards.plan import ShardPlan
from gabctl.data.shards.shard_file import ShardFile, ShardIndex, ShardReader, write_shard
from gabctl.data.shards.staging import JOURNAL, publish, staged
from gabctl.errors import FileChangedError, InputError
from gabctl.files import write_whole
from gabctl.progress import ShowProgress
from gabctl.tokenizer.texts import CLOSES

log = logging.getLogger(__name__)

SHARD_TOKENS = 1 << 23
_SPLITS = "train", "val"


class _Journal(msgspec.Struct):
    """All that is needed to go on after the last files that were written."""

    stamp: str | None  # of the plan
    release: str = __version__  # another may count a file's blocks differently
    cursor: Cursor | None = None
    hold_out: HoldOut = msgspec.field(default_factory=HoldOut)
    documents: int = 0
    val_documents: int = 0
    last_val_document: int = -1
    duplicates: int = 0
    tally: Tally = msgspec.field(default_factory=Tally)
    val_tally: Tally = msgspec.field(default_factory=Tally)
    files: dict[str, list[ShardFile]] = msgspec.field(default_factory=lambda: {split: [] for split in _SPLITS})

    def count(self, batch: TextBatch, held: np.ndarray, val_tally: Tally) -> None:
        closes = batch.rows.flags & CLOSES != 0
        held_documents = np.unique((self.documents + closes.cumsum() - closes)[held])
        self.val_documents += int(np.count_nonzero(held_documents > self.last_val_document))
        self.last_val_document = int(held_documents.max(initial=self.last_val_document))
        self.documents += int(closes.sum())
        self.tally += batch.tally
        self.val_tally += val_tally


def _write_parts(path: Path, parts: list[Encoded]) -> tuple[ShardFile, ShardIndex]:
    ids = np.concatenate([part.ids for part in parts])
    offsets = np.cumsum(np.concatenate([[0], *(np.diff(part.offsets) for part in parts)]))
    masks = [part.scored for part in parts if part.scored is not None]
    scored = np.concatenate(masks) if masks else None
    return write_shard(path, ids, offsets, scored, sum(part.text_bytes for part in parts))


class _Writer(ThreadPoolExecutor):
    """Gathers tokens, and writes each shard and then the journal while the next is being encoded."""

    def __init__(self, staging: Path, journal: _Journal, indexes: dict[str, ShardIndex]) -> None:
        super().__init__(1)
        self.staging, self.journal, self.indexes = staging, journal, indexes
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
                name = f"{split}-{len(files):05}.arrow"
                listed, self.indexes[name] = _write_parts(self.staging / name, parts[split])
                files.append(listed)
        if journal.stamp and journal.cursor:
            with write_whole(self.staging / JOURNAL, sync=False) as file:
                file.write(msgspec.json.encode(journal))


def _resume(staging: Path, plan: ShardPlan) -> tuple[_Journal, dict[str, ShardIndex]]:
    """The work of an interrupted run with the same inputs and settings, if its files are intact."""
    stamp = plan.stamp()
    with suppress(FileNotFoundError, msgspec.DecodeError, InputError):
        journal = msgspec.json.decode((staging / JOURNAL).read_bytes(), type=_Journal)
        same = (journal.stamp, journal.release) == (stamp, __version__)
        if journal.cursor and same and (plan.reading.skip_bad or not journal.tally.skipped):
            files = (file for split in journal.files.values() for file in split)
            indexes = {file.name: ShardReader(staging, file, None, plan.vocabulary.dtype).index for file in files}
            log.info(f"Resuming an interrupted run, after {journal.cursor.stored / 1e6:,.0f} MB of input.")
            return journal, indexes
        log.info("The inputs or settings differ from those of the unfinished run, so this one starts again.")
    (staging / JOURNAL).unlink(missing_ok=True)
    return _Journal(stamp), {}


def _shard_held_out(plan: ShardPlan, pool: ThreadPool, writer: _Writer) -> np.ndarray:
    """Write the rows of `--val`, unless an earlier run did, and return their keys in order."""
    corpus = Corpus(plan.val_sources, plan.reading, plan.vocabulary)
    written = writer.journal.cursor is not None
    keys = []
    for batch in corpus.batches(pool):
        keys.append(row_keys(batch.rows))
        if not written:
            writer.journal.count(batch, np.ones(len(batch.rows), bool), batch.tally)
            writer.add(val=corpus.encode(batch.rows, separate=True))
    writer.journal.val_tally.require_meaning(corpus.name)
    plan.digests.update(corpus.digests)
    return np.unique(np.concatenate(keys))


def _shard(plan: ShardPlan, pool: ThreadPool, writer: _Writer, advance: Callable[[int], object]) -> None:
    journal, vocabulary, chat = writer.journal, plan.vocabulary, bool(plan.reading.chat)
    held_keys = _shard_held_out(plan, pool, writer) if plan.val_sources else None
    corpus = Corpus(plan.sources, replace(plan.reading, training=True), vocabulary)
    batches = corpus.batches(pool, journal.cursor)
    if journal.cursor is None and held_keys is None:
        if plan.val_fraction is None and chat:
            journal.hold_out, batches = choose_for_conversations(batches, stored_bytes(plan.sources))
        else:
            fraction = USUAL_FRACTION if plan.val_fraction is None else plan.val_fraction
            journal.hold_out, batches = choose_hold_out(batches, fraction, chat)

    def encode(batch: TextBatch) -> tuple[TextBatch, int, np.ndarray, Tally, Encoded, Encoded]:
        rows = batch.rows
        if held_keys is not None:
            keys = row_keys(rows)
            rows = rows.take(held_keys.take(np.searchsorted(held_keys, keys), mode="clip") != keys)
        train, val, held = journal.hold_out.divide(rows, vocabulary)
        val_tally = Tally(lacking=dict(vocabulary.lacking(b"".join(val))) if batch.tally.lacking else {})
        sides = corpus.encode(train, separate=True), corpus.encode(val, separate=True)
        return replace(batch, rows=rows), len(batch.rows) - len(rows), held, val_tally, *sides

    encoded = pool.in_order(encode, reporting(batches, advance), lambda batch: batch.size)
    for batch, duplicates, held, val_tally, train, val in encoded:
        journal.count(batch, held, val_tally)
        journal.duplicates += duplicates
        journal.cursor = batch.cursor
        writer.add(train=train, val=val)
    writer.flush()
    writer.wait()
    plan.digests.update(corpus.digests)
    try:
        journal.tally.require_meaning(corpus.name)
        if not journal.files["train"]:
            raise InputError(f"{corpus.name}: every document is held out, so none is left to train on. Hold out less.")
    except InputError:
        (writer.staging / JOURNAL).unlink(missing_ok=True)  # there is nothing to go on with
        raise


def _key(plan: ShardPlan, progress: ShowProgress) -> str | None:
    """None if a file that is only now hashed has been replaced or deleted since it was read."""
    with suppress(FileChangedError, FileNotFoundError):
        return plan.key(progress)
    return None


def write_shards(plan: ShardPlan, folder: Path, progress: ShowProgress) -> Manifest:
    """Shard a corpus into `folder`, going on from where an interrupted run with the same plan stopped."""
    with staged(folder) as staging:
        journal, indexes = _resume(staging, plan)
        showing = progress("Sharding", stored_bytes(plan.sources), "B")
        with showing as advance, ThreadPool() as pool, _Writer(staging, journal, indexes) as writer:
            _shard(plan, pool, writer, advance)
        manifest = Manifest(
            format=FORMAT,
            version=VERSION,
            chat=bool(plan.reading.chat),
            vocabulary=plan.vocabulary.fingerprint,
            vocabulary_size=plan.vocabulary.size,
            documents=journal.documents,
            skipped=journal.tally.skipped,
            duplicates=journal.duplicates,
            val_fraction=plan.val_fraction,
            sources=[SourceFile(source.name, source.size) for source in plan.sources],
            val_sources=[SourceFile(source.name, source.size) for source in plan.val_sources],
            train=journal.files["train"],
            val=journal.files["val"],
            val_documents=journal.val_documents,
            tally=journal.tally,
            val_lacking=journal.val_tally.lacking,
            inputs_key=_key(plan, progress),
            indexes=dict(sorted(indexes.items())),
        )
        publish(staging, folder.resolve(), manifest, plan.vocabulary)
    return manifest
