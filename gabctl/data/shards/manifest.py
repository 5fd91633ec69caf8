"""A shard folder's `manifest.json`."""

from pathlib import Path

import msgspec

from gabctl.data.corpus.tally import Tally
from gabctl.data.shards.shard_file import REMAKE, ShardFile, ShardIndex
from gabctl.errors import InputError, check_version
from gabctl.tokenizer.texts import fingerprint_of

FORMAT, VERSION = "gabctl-shards", 1
MANIFEST, VOCABULARY = "manifest.json", "vocab.json"


class SourceFile(msgspec.Struct):
    path: str
    bytes: int | None


class _Header(msgspec.Struct):
    format: str
    version: int


class Manifest(_Header):
    chat: bool
    vocabulary: str  # its fingerprint
    vocabulary_size: int
    documents: int
    skipped: int
    duplicates: int
    val_fraction: float | None
    sources: list[SourceFile]
    val_sources: list[SourceFile]
    train: list[ShardFile]
    val: list[ShardFile]
    # The first release wrote none of the rest.
    val_documents: int | None = None  # those that are held out, whole or in part
    tally: Tally | None = None
    val_lacking: dict[str, int] = {}  # the held-out rows' part of `tally.lacking`
    inputs_key: str | None = None  # stands for the inputs' content and the settings
    indexes: dict[str, ShardIndex] = {}

    @property
    def fingerprint(self) -> str:
        """Equal for folders that hold the same tokens, wherever they lie and whatever they were read from."""
        return fingerprint_of(msgspec.json.encode((self.vocabulary, self.train, self.val)))

    def counts(self) -> dict[str, int | None]:
        """`documents`, `tokens` and `scored_tokens` cover both splits."""
        train, val = (sum(file.tokens for file in files) for files in (self.train, self.val))
        counts = {"documents": self.documents, "val_documents": self.val_documents}
        counts |= {"tokens": train + val, "train_tokens": train, "val_tokens": val}
        if self.chat:
            counts["scored_tokens"] = sum(file.scored_tokens for file in self.train + self.val)
        return counts | (self.tally or Tally(skipped=self.skipped)).counts()


def staging_folder(folder: Path) -> Path:
    """Where the files of `folder` are written until all are done: hidden, and on the same file system."""
    folder = folder.resolve()
    return folder / ".shards.partial" if folder.is_dir() else folder.with_name(f".{folder.name}.partial")


def _header(folder: Path) -> _Header | None:
    try:
        header = msgspec.json.decode((folder / MANIFEST).read_text("utf-8-sig"), type=_Header)
    except FileNotFoundError, NotADirectoryError, ValueError, RecursionError:
        return None
    return header if header.format == FORMAT else None


def is_shard_folder(path: Path | str) -> bool:
    return _header(Path(path)) is not None


def read_manifest(folder: Path) -> Manifest:
    header = _header(folder)
    if header is None:
        if staging_folder(folder).exists():
            raise InputError(f"{folder} is unfinished. Run the same gabctl shard command again to complete it.")
        cause = f"is not a shard folder: it has no readable {MANIFEST}" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {cause}. Make shards with: gabctl shard INPUT -v VOCAB -o DIR")
    check_version(folder, header.version, VERSION)
    try:
        return msgspec.json.decode((folder / MANIFEST).read_text("utf-8-sig"), type=Manifest)
    except msgspec.ValidationError as error:
        raise InputError(f"{folder / MANIFEST} is damaged: {error}. {REMAKE}") from None
