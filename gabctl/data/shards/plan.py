"""What a shard folder is made from, and the key that tells whether a folder was made from just that."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace

import msgspec
from xxhash import xxh3_64

from gabctl.data.corpus.readers import format_of, suffix_of
from gabctl.data.corpus.records import Reading
from gabctl.data.corpus.sources import Source, open_source, stored_bytes
from gabctl.progress import ShowProgress, no_progress
from gabctl.tokenizer import Vocabulary

_READ_BYTES = 256 << 10  # which stays in the processor's cache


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
    digests: dict[Source, bytes] = field(default_factory=dict)  # of the files that have been read whole so far

    @property
    def all_sources(self) -> list[Source]:
        return [*self.sources, *self.val_sources]

    def _hash(self, files: object) -> str:
        """Of the settings, and of what stands for the files."""
        vocabulary, usual = self.vocabulary, asdict(Reading())
        framing = vocabulary.template.fingerprint if self.reading.chat else (vocabulary.start_ids, vocabulary.separator)
        # A flag that a later release adds changes no key until it is used. These three change no token of the sources.
        reading = replace(self.reading, include=(), exclude=(), skip_bad=False)
        flags = {name: value for name, value in asdict(reading).items() if value != usual[name]}
        outlines = [list(map(_outline, split)) for split in (self.sources, self.val_sources)]
        parts = vocabulary.fingerprint, framing, flags, self.val_fraction, outlines, files
        return xxh3_64(msgspec.json.encode(parts, order="sorted")).hexdigest()

    def key(self, progress: ShowProgress = no_progress) -> str | None:
        """A hash of the settings and of every byte of the inputs, but not their paths or times. A pipe has none."""
        if stored_bytes(self.all_sources) is None:
            return None
        if unread := [source for source in self.all_sources if source not in self.digests]:
            with progress("Hashing", stored_bytes(unread), "B") as advance:
                for source in unread:
                    digest = xxh3_64()
                    with open_source(source) as file:
                        while data := file.read(_READ_BYTES):
                            digest.update(data)
                            advance(len(data))
                    self.digests[source] = digest.digest()
        return self._hash([self.digests[source] for source in self.all_sources])

    def stamp(self) -> str | None:
        """Like `key`, but known before any file is read, since it goes by their names and times."""
        if stored_bytes(self.all_sources) is None:
            return None
        return self._hash([(source.name, source.modified, source.changed) for source in self.all_sources])
