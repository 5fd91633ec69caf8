"""Real text, in every form that the rows read.

The text comes from Debian packages, fetched with `apt-get download`. Elsewhere, put the `.deb` files of `_PACKAGES`,
from packages.debian.org, in the cache's `text` folder; unpacking them needs `dpkg`.
"""

import gzip
import json
import random
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from benchmarks.harness import CACHE, GABCTL, run_command
from gabctl.files import write_whole

TEXT = CACHE / "text"
VOCABULARY_SIZE = 20_000
SEPARATOR = "<|endoftext|>"
# By language: packages, and the files in each that hold its text.
_PACKAGES = {
    "english": {
        "dict-gcide": "**/gcide.dict.dz",
        "linux-doc-6.1": "**/Documentation/**/*.gz",
        "python3.11-doc": "**/_sources/**/*.txt",
    },
    "chinese": {"fortunes-zh": "**/fortunes/*", "manpages-zh": "**/man/**/*.gz"},
    "russian": {"fortunes-ru": "**/fortunes/**/*", "manpages-ru": "**/man/**/*.gz"},
    "german": {"trans-de-en": "**/trans/de-en"},
    "tables": {"ieee-data": "usr/share/ieee-data/*"},
    "manual": {"python3.11-doc": "**/_sources/**/*.txt"},
}
_DOCUMENT_CHARACTERS = 4000  # about the mean of Cosmopedia and SmolTalk
_CODE_BYTES = 50_000_000


def package_texts(package: str, pattern: str) -> Iterator[str]:
    TEXT.mkdir(parents=True, exist_ok=True)
    try:
        if not any(TEXT.glob(f"{package}_*.deb")):
            subprocess.run(["apt-get", "download", "-qq", package], cwd=TEXT, check=True)
        with tempfile.TemporaryDirectory(dir=TEXT) as folder:
            subprocess.run(["dpkg", "-x", max(TEXT.glob(f"{package}_*.deb")), folder], check=True)
            for path in sorted(Path(folder).glob(pattern)):
                if path.is_file() and not path.is_symlink():
                    data = gzip.decompress(path.read_bytes()) if path.suffix in (".gz", ".dz") else path.read_bytes()
                    if b"\0" not in data:
                        yield data.decode(errors="ignore")
    except (OSError, subprocess.CalledProcessError) as error:
        raise RuntimeError(f"could not get the Debian package {package} into {TEXT}: {error}") from None


def _lines(language: str) -> Iterator[str]:
    if language == "code":
        size = 0
        for path in sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")):
            if (size := size + path.stat().st_size) < _CODE_BYTES:
                yield from path.read_text(errors="ignore").replace(SEPARATOR, "").splitlines(keepends=True)
    elif language == "emoji":  # English with a random emoji after every other word or so
        chance = random.Random(0)
        for document in documents("english"):
            for word in document.split():
                yield word + chr(chance.randrange(0x1F300, 0x1F650)) * chance.randrange(2) + " "
    else:
        texts = (text for package in _PACKAGES[language].items() for text in package_texts(*package))
        lines = (line for text in texts for line in text.splitlines(keepends=True))
        # Manual pages are much markup and boilerplate. Keep the lines that are mostly in the language, once each.
        native = (line for line in lines if len(line.encode()) > 1.5 * len(line))
        yield from dict.fromkeys(native) if language in ("chinese", "russian") else lines


def _made(name: str, content: Callable[[], Iterator[str]]) -> Path:
    path = TEXT / name
    if not path.exists():
        TEXT.mkdir(parents=True, exist_ok=True)
        with write_whole(path, sync=False) as file:
            file.writelines(part.encode() for part in content())
    return path


def text_file(language: str) -> Path:
    def content() -> Iterator[str]:
        size = 0
        for line in _lines(language):
            size += len(line)
            yield line + SEPARATOR * (size > _DOCUMENT_CHARACTERS)
            size *= size <= _DOCUMENT_CHARACTERS

    return _made(f"{language}.txt", content)


def documents(language: str) -> list[str]:
    return text_file(language).read_text().split(SEPARATOR)


def one_document() -> Path:
    return _made("english-whole.txt", lambda: iter(documents("english")))


def prose() -> Path:
    """The long paragraphs of "A Brief History of Debian": names, dates and plain prose, as in an encyclopedia."""

    def content() -> Iterator[str]:
        text = next(package_texts("debian-history", "**/project-history.en.txt.gz"))
        paragraphs = (" ".join(paragraph.split()) for paragraph in text.split("\n\n"))
        return (f"{paragraph}\n" for paragraph in paragraphs if len(paragraph) > 250 and paragraph.endswith("."))

    return _made("prose.txt", content)


def one_line() -> Path:
    return _made("line.txt", lambda: iter(["One line."]))


def tenfold() -> Path:
    return _made("english-tenfold.txt", lambda: iter([one_document().read_text()] * 10))


def _records(chat: bool) -> Iterator[dict[str, object]]:
    for text in documents("english"):
        ends = [len(text) * tenths // 10 for tenths in (0, 1, 5, 6, 10)]
        turns = [{"role": ("user", "assistant")[i % 2], "content": text[ends[i] : ends[i + 1]]} for i in range(4)]
        yield {"messages": turns} if chat else {"text": text}


def records_file(suffix: str, chat: bool) -> Path:
    """The English documents as JSON Lines or Parquet; for `chat`, each is cut into four turns."""
    name = f"english{'-chat' * chat}.{suffix}"
    if suffix == "jsonl":
        return _made(name, lambda: (json.dumps(record) + "\n" for record in _records(chat)))
    if not (TEXT / name).exists():
        with write_whole(TEXT / name, sync=False) as file:
            pq.write_table(pa.Table.from_pylist(list(_records(chat))), file)
    return TEXT / name


def vocabulary_file(language: str) -> Path:
    path = TEXT / f"{language}.vocab.json"
    if not path.exists():
        run_command(*GABCTL, "train-bpe", text_file(language), "-o", path, "--vocab-size", VOCABULARY_SIZE)
    return path
