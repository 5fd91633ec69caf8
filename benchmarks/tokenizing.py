"""Learning a vocabulary, sharding and encoding, beside the Rust tokenizers."""

import gc
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path

lazy import tiktoken
lazy from transformers import AutoTokenizer

from benchmarks import corpora, peers
from benchmarks.harness import CACHE, GABCTL, Contender, Figure, Measure, Row, Sample, run_command, seconds, warmed
from benchmarks.open_models import SMOLLM2_135M
from gabctl import threads
lazy from gabctl.cli import app
lazy from gabctl.tokenizer import read_vocabulary

# Gab's splitting, without the look-ahead that would put the peers on their slower regular-expression engine.
_PATTERN = r" ?\p{Cased}+|[0-9]{1,3}|\s{1,4}|[\x{10000}-\x{10FFFF}]|[^\s0-9\p{Cased}\x{10000}-\x{10FFFF}]{1,4}"
_PEER_TRAINERS = {
    "rustbpe": "import rustbpe; texts = open(path, encoding='utf-8').read().split(separator); "
    "rustbpe.Tokenizer().train_from_iterator(iter(texts), size, pattern=pattern)",
    "gigatoken": "import gigatoken; gigatoken.train_bpe(gigatoken.TextFileSource([path], separator), size, [])",
}
_NEWEST = CACHE / "newest-tokenizers"
_FORMS: dict[str, Callable[[], Path]] = {
    "text": corpora.one_document,
    "jsonl": partial(corpora.records_file, "jsonl", False),
    "parquet": partial(corpora.records_file, "parquet", False),
    "chat-jsonl": partial(corpora.records_file, "jsonl", True),
    "chat-parquet": partial(corpora.records_file, "parquet", True),
}


def _train() -> Measure:
    def measure() -> float:
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            options = "-o", Path(folder, "vocab.json"), "--vocab-size", corpora.VOCABULARY_SIZE
            return run_command(*GABCTL, "train-bpe", corpora.text_file("english"), *options).seconds

    return warmed(measure)


def _train_peer(name: str) -> Measure:
    given = str(corpora.text_file("english")), corpora.SEPARATOR, corpora.VOCABULARY_SIZE, _PATTERN
    program = f"path, separator, size, pattern = {given!r}; {_PEER_TRAINERS[name]}"
    return lambda: run_command(sys.executable, "-c", program).seconds


def _shard_arguments(path: Path, vocabulary: Path, folder: str) -> list[str]:
    options = ["-v", str(vocabulary), "-o", f"{folder}/shards", "--quiet"]
    return ["shard", str(path), *options, *["--chat"] * ("chat" in path.name)]


def _shard(source: Callable[[], Path], language: str, vocabulary: Callable[[], Path]) -> Measure:
    """The whole command, less what it takes on one line. Its caches of pieces start empty each time."""
    megabytes, ids = corpora.text_file(language).stat().st_size / 1e6, vocabulary()

    def run(path: Path) -> float:
        os.sync()  # or this run's flush to disk would wait for other files too
        gc.collect()  # earlier rounds' garbage, which a command of its own would not have
        with tempfile.TemporaryDirectory(dir=CACHE) as folder, redirect_stdout(StringIO()):
            began = time.perf_counter()
            if app.run(_shard_arguments(path, ids, folder)):
                raise RuntimeError("gabctl shard failed")
            return time.perf_counter() - began

    line = corpora.one_line()
    starting = min(run(line) for _ in range(5))
    return warmed(lambda: megabytes / (run(source()) - starting))


def _tiktoken(language: str) -> Measure:
    """The same merges, on documents that are already in memory, with nothing written."""
    tokens = read_vocabulary(corpora.vocabulary_file(language)).tokens
    ranks = {token: rank for rank, token in enumerate(dict.fromkeys(tokens))}
    encoding = tiktoken.Encoding("gab", pat_str=_PATTERN, mergeable_ranks=ranks, special_tokens={})
    documents = corpora.documents(language)
    texts = ["".join(documents[first : first + 16]) for first in range(0, len(documents), 16)]
    megabytes = corpora.text_file(language).stat().st_size / 1e6
    pool = ThreadPoolExecutor(threads.count())
    encode = partial(encoding.encode_to_numpy, disallowed_special=())
    return lambda: megabytes / seconds(lambda: list(pool.map(encode, texts)))


def _install_newest_tokenizers() -> None:
    """Transformers holds the tokenizers library at an old release. A plain install of gabctl gets the newest."""
    if not _NEWEST.exists():
        run_command(sys.executable, "-m", "pip", "install", "--no-deps", "--target", _NEWEST, "tokenizers")


def _shard_pretrained(newest: bool) -> Measure:
    if newest:
        sys.path.insert(0, str(_NEWEST))
    return _shard(partial(corpora.text_file, "manual"), "manual", SMOLLM2_135M.folder)


def _transformers(language: str) -> Measure:
    """One batch call, on documents that are already in memory, with nothing written."""
    tokenizer, documents = AutoTokenizer.from_pretrained(SMOLLM2_135M.folder()), corpora.documents(language)
    megabytes = corpora.text_file(language).stat().st_size / 1e6
    return lambda: megabytes / seconds(lambda: tokenizer(documents, return_attention_mask=False, verbose=False))


def _scaling() -> Measure:
    def run(path: Path) -> tuple[float, float]:
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            finished = run_command(*GABCTL, *_shard_arguments(path, corpora.vocabulary_file("english"), folder))
        return finished.seconds, finished.peak_bytes / 1e9

    def measure() -> Sample:
        (once, small), (tenfold, large) = run(corpora.one_document()), run(corpora.tenfold())
        return {"value": once, "ratio": tenfold / once, "memory": max(small, large)}

    run(corpora.one_document())
    return measure


def _encode_line() -> Measure:
    arguments = "encode", "-v", corpora.vocabulary_file("english"), "--text", "How many tokens are in this line?"
    return warmed(lambda: run_command(*GABCTL, *arguments).seconds)


def _make(*sources: Callable[[], object]) -> None:
    for source in sources:
        source()


def _vocabulary(language: str) -> Callable[[], Path]:
    return partial(corpora.vocabulary_file, language)


def _shard_row(name: str, figure: Figure, source: Callable[[], Path], language: str, *rivals: Contender) -> Row:
    ours = Contender("gabctl", partial(_shard, source, language, _vocabulary(language)))
    return Row(f"shard-{name}", [figure], ours, rivals, partial(_make, _vocabulary(language), source), rounds=3)


def _form_rows() -> list[Row]:
    def plain(form: str) -> Contender:
        return Contender("gabctl, as documents", partial(_shard, _FORMS[form], "english", _vocabulary("english")))

    english = Contender("tiktoken", partial(_tiktoken, "english"))
    rows = [_shard_row("text", Figure("Shard one text file", "MB/s", limit=200), _FORMS["text"], "english", english)]
    for form, title in (("jsonl", "JSON Lines"), ("parquet", "Parquet")):
        rows.append(_shard_row(form, Figure(f"Shard {title}", "MB/s", limit=100), _FORMS[form], "english"))
        chat = Figure(f"Shard conversations from {title}", "MB/s", ratio=0.5)
        rows.append(_shard_row(f"chat-{form}", chat, _FORMS[f"chat-{form}"], "english", plain(form)))
    return rows


def rows() -> list[Row]:
    languages = {"chinese": "Chinese", "russian": "Russian", "code": "Python code", "emoji": "emoji-heavy text"}
    # Nothing is tuned on these.
    languages |= {"german": "a German dictionary", "tables": "tables of addresses"}
    manual = partial(corpora.text_file, "manual")
    return [
        Row(
            "train-bpe",
            [
                Figure("Learn 20,000 ids, beside rustbpe", "s", 2, against="rustbpe"),
                Figure("The same, beside gigatoken", "s", 1, against="gigatoken"),
            ],
            Contender("gabctl", _train),
            [Contender(name, partial(_train_peer, name), absent=peers.not_installed(name)) for name in _PEER_TRAINERS],
            partial(corpora.text_file, "english"),
            rounds=3,
        ),
        *_form_rows(),
        *(
            _shard_row(
                language,
                Figure(f"Shard {title}", "MB/s", ratio=5),
                partial(corpora.text_file, language),
                language,
                Contender("tiktoken", partial(_tiktoken, language)),
            )
            for language, title in languages.items()
        ),
        *(
            Row(
                f"shard-json-{name}",
                [Figure(f"Shard with SmolLM2's `tokenizer.json`, {title}", "MB/s", 1)],
                Contender("gabctl", partial(_shard_pretrained, name == "newest")),
                [Contender("Transformers", partial(_transformers, "manual"))],
                partial(_make, manual, SMOLLM2_135M.folder, _install_newest_tokenizers),
                rounds=3,
            )
            for name, title in (("newest", "on the newest tokenizers"), ("pinned", "on Transformers' tokenizers"))
        ),
        Row(
            "shard-tenfold",
            [
                Figure("Shard one text file, start to finish", "s"),
                Figure("Ten times as long a file, against that", "×", limit=11, quantity="ratio"),
                Figure("Peak memory of either", "GB", limit=1, quantity="memory"),
            ],
            Contender("gabctl", _scaling),
            setup=partial(_make, _vocabulary("english"), corpora.one_document, corpora.tenfold),
            rounds=3,
        ),
        Row(
            "encode-line",
            [Figure("Encode one line, start to finish", "s", limit=0.5)],
            Contender("gabctl", _encode_line),
            setup=_vocabulary("english"),
        ),
    ]
