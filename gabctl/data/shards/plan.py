"""What a shard folder is made from, and the key that tells whether a folder was made from just that."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace

import msgspec
from xxhash import xxh3_64

from gabctl.data.corpus.readers import format_of, suffix_of
from gabctl.data.corpus.records import Reading
from gabctl.data.corpus.sources import Source, open_source, stored_bytes
from gabctl.tokenizer import Vocabulary

# Given a title, a total and a unit, it yields a function to call with each amount that is done.
type ShowProgress = Callable[[str, float | None, str], AbstractContextManager[Callable[[int], object]]]

_READ_BYTES = 256 << 10  # which stays in the processor's cache


def no_progress(title: str, total: float | None, unit: str) -> AbstractContextManager[Callable[[int], object]]:
    return nullcontext(lambda amount: None)


def _outline(source: Source) -> tuple[str, str | None, int | None]:
    """What a file's name says about how it is read, and its size."""
    known = format_of(source.name)
    return suffix_of(source.name), known.name if known else None, source.size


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
        key = xxh3_64(msgspec.json.encode(self._settings(), order="sorted"))
        with progress("Comparing", total, "B") as advance:
            for source in self.all_sources:
                with open_source(source) as file:
                    while data := file.read(_READ_BYTES):
                        key.update(data)
                        advance(len(data))
        return key.hexdigest()

    def is_untouched(self) -> bool:
        """Whether the files are still as they were when they were listed."""
        with suppress(OSError):
            return all(file.path and file.path.stat().st_ctime_ns == file.changed for file in self.all_sources)
        return False
