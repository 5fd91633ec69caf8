"""What a shard folder is made from, and the key that tells whether a folder was made from just that."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import msgspec
from xxhash import xxh3_128

from gabctl.data.corpus.readers import format_of, suffix_of
from gabctl.data.corpus.records import Reading
from gabctl.data.corpus.sources import Source, stored_bytes
from gabctl.data.corpus.thread_pool import ThreadPool
from gabctl.tokenizer import Vocabulary

# Given a title, a total and a unit, it yields a function to call with each amount that is done.
type ShowProgress = Callable[[str, float | None, str], AbstractContextManager[Callable[[int], object]]]
type _Span = tuple[Path, int, int]

_SPAN_BYTES = 16 << 20
_READ_BYTES = 64 << 10  # which stays in the processor's cache


def no_progress(title: str, total: float | None, unit: str) -> AbstractContextManager[Callable[[int], object]]:
    return nullcontext(lambda amount: None)


def _outline(source: Source) -> tuple[str, str | None, int | None]:
    """What a file's name says about how it is read, and its size."""
    known = format_of(source.name)
    return suffix_of(source.name), known.name if known else None, source.size


def _span_groups(sources: Sequence[Source]) -> Iterator[list[_Span]]:
    """The files' bytes in portions for a thread each: parts of a large file, or many small files."""
    group: list[_Span] = []
    size = 0
    for source in sources:
        assert source.path
        for begin in range(0, source.size or 0, _SPAN_BYTES):
            group.append((source.path, begin, min((source.size or 0) - begin, _SPAN_BYTES)))
            if (size := size + group[-1][2]) >= _SPAN_BYTES:
                yield group
                group, size = [], 0
    yield group


def _digest(spans: list[_Span]) -> tuple[bytes, int]:
    digest = xxh3_128()
    for path, begin, size in spans:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            for at in range(begin, begin + size, _READ_BYTES):
                digest.update(os.pread(descriptor, min(_READ_BYTES, begin + size - at), at))
        finally:
            os.close(descriptor)
    return digest.digest(), sum(size for _, _, size in spans)


@dataclass(frozen=True)
class ShardPlan:
    sources: Sequence[Source]
    vocabulary: Vocabulary
    reading: Reading
    val_fraction: float | None = None  # None is the default for the kind and the size of the corpus
    val_sources: Sequence[Source] = ()  # held out in place of a fraction

    @property
    def all_sources(self) -> list[Source]:
        return [*self.sources, *self.val_sources]

    def _settings(self) -> object:
        vocabulary, usual = self.vocabulary, asdict(Reading())
        framing = vocabulary.template.fingerprint if self.reading.chat else (vocabulary.start_ids, vocabulary.separator)
        # A flag that a later release adds changes no key until it is used. These three change no token of the sources.
        reading = replace(self.reading, include=(), exclude=(), skip_bad=False)
        flags = {name: value for name, value in asdict(reading).items() if value != usual[name]}
        files = [list(map(_outline, split)) for split in (self.sources, self.val_sources)]
        return vocabulary.fingerprint, framing, flags, self.val_fraction, files

    def key(self, progress: ShowProgress = no_progress) -> str | None:
        """A hash of the settings and of every byte of the inputs, but not their paths or times. A pipe has none."""
        if (total := stored_bytes(self.all_sources)) is None:
            return None
        key = hashlib.sha256(msgspec.json.encode(self._settings(), order="sorted"))
        with ThreadPool() as pool, progress("Comparing", total, "B") as advance:
            for digest, size in pool.in_order(_digest, _span_groups(self.all_sources), lambda spans: 0):
                key.update(digest)
                advance(size)
        return key.hexdigest()[:16]

    def is_untouched(self) -> bool:
        """Whether the files are still as they were when they were listed."""
        with suppress(OSError):
            return all(file.path and file.path.stat().st_ctime_ns == file.changed for file in self.all_sources)
        return False
