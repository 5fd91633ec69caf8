import gzip
import io
import json
import lzma
import random
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gabctl.data import Continuation, Reading, read_documents
from gabctl.data.corpus.readers.text import _is_utf8
from tests.data.corpora import END_OF_TEXT, VOCABULARY, json_lines, prose, rows, shard, stream, turns

DOCUMENTS = [prose(seed, 20_000 if seed == 3 else 40) for seed in range(12)]
RECORDS = [{"prompt": "not this", "text": text, "id": 1} for text in DOCUMENTS]
TEXT, LINES = "<|endoftext|>".join(DOCUMENTS).encode(), json_lines(RECORDS).encode()


def windows(data):
    return b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def table_bytes(records, opener=pq.ParquetWriter):
    table, file = pa.Table.from_pylist(records), io.BytesIO()
    with opener(file, table.schema) as writer:
        writer.write_table(table, 5)
    return file.getvalue()


FORMS = {
    "a.txt": TEXT,
    "a.MD": windows(TEXT),
    "a.jsonl": LINES,
    "windows.JSONL": windows(LINES.replace(b"\n", b"\n\n")),
    "joined.jsonl": windows(json_lines(RECORDS[:2]).encode()) + windows(json_lines(RECORDS[2:]).encode()),
    "capitals.ndjson": json_lines({"Content": text, "score": float("nan")} for text in DOCUMENTS).encode(),
    "crlf-inside.jsonl": json_lines({"text": text.replace("\n", "\r\n")} for text in DOCUMENTS).encode(),
    "lines.json": LINES,
    "array.jsonl": json.dumps(RECORDS, indent=1).encode(),
    "indented.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "commas.jsonl": ",\n".join(map(json.dumps, RECORDS)).encode(),
    "mac.jsonl": LINES.replace(b"\n", b"\r"),
    "hanging.jsonl": LINES.replace(b'"not this", ', b'"not this",\n  '),
    "a.json": json.dumps(RECORDS).encode(),
    "windows.json": windows(json.dumps(RECORDS, indent=2, ensure_ascii=False).encode() + b"\n"),
    "strings.json": json.dumps(DOCUMENTS).encode(),
    "a.parquet": table_bytes(RECORDS),
    "a.arrow": table_bytes(RECORDS, pa.ipc.new_file),
    "stream.arrow": table_bytes(RECORDS, pa.ipc.new_stream),
    "joined.txt.gz": gzip.compress(TEXT[:999]) + gzip.compress(TEXT[999:]),
    "joined.jsonl.zst": zstd(LINES[:999]) + zstd(LINES[999:]),
    "a.parquet.gz": gzip.compress(table_bytes(RECORDS)),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows_from_a_file_or_a_pipe(gabctl, name):
    Path("clean.txt").write_bytes(TEXT)
    Path(name).write_bytes(FORMS[name])
    clean = shard(gabctl, "clean.txt", "--val-fraction", 0.3, out="clean")
    assert shard(gabctl, name, "--val-fraction", 0.3).fingerprint == clean.fingerprint
    assert shard(gabctl, "-", "--val-fraction", 0.3, stdin=FORMS[name]).fingerprint == clean.fingerprint


@pytest.mark.parametrize("name", ["a.MD", "windows.JSONL", "windows.json", "indented.jsonl"])
@pytest.mark.parametrize("size", [5, 1021, 40_000])
def test_no_block_boundary_changes_the_rows(gabctl, monkeypatch, name, size):
    Path(name).write_bytes(FORMS[name])
    whole = rows(shard(gabctl, name, "--val-fraction", 0).train)
    assert [number for row in whole for number in row] == stream(DOCUMENTS)
    monkeypatch.setattr("gabctl.data.corpus.readers.buffer.BLOCK_BYTES", size)
    assert rows(shard(gabctl, name, "--val-fraction", 0).train) == whole


@pytest.mark.parametrize("parts", ["1", " ", "你好😀", "ab ", ["<|end|>", "<|", ".", "é", "7"], ["a" * 50_000, "\r\n"]])
def test_text_with_few_places_to_cut_keeps_its_ids(gabctl, monkeypatch, parts):
    text = "x" + "".join(random.Random(0).choices(parts, k=120_000 // len(parts[0]) + 5))
    monkeypatch.setattr("gabctl.data.corpus.readers.buffer.BLOCK_BYTES", 9001)
    train = shard(gabctl, "-", "--val-fraction", 0, stdin=text).train
    assert train.read(0, train.tokens).tolist() == [*VOCABULARY.encode(text.replace("\r\n", "\n")), END_OF_TEXT]


def test_folders_and_globs_leave_out_what_is_no_corpus(gabctl):
    Path("corpus/deep").mkdir(parents=True)
    for name, text in {"b.txt": "two", "a.TXT": "one", "deep/c.md": "three", ".x.txt": "no", "d.png": "no"}.items():
        Path("corpus", name).write_text(text)
    Path("corpus/empty.txt").touch()
    assert "left out 2" in gabctl("train-bpe", "corpus", "--vocab-size", 305).stderr
    for _ in range(2):  # the second time, the output lies inside the input
        train = shard(gabctl, "corpus", "--val-fraction", 0, out="corpus/out").train
        assert train.read(0, 99).tolist() == stream(["one", "two", "three"])
    assert shard(gabctl, "corpus/**/*.md", "--val-fraction", 0).train.read(0, 99).tolist() == stream(["three"])


def test_a_marker_is_a_marker_in_a_text_file_and_text_in_a_field(gabctl):
    assert rows(shard(gabctl, "-", "--val-fraction", 0, stdin="<|end|>").train) == [(278, END_OF_TEXT)]
    field = shard(gabctl, "-", "--val-fraction", 0, "--field", "x", stdin='{"x": "<|endoftext|>", "text": "no"}')
    assert rows(field.train) == [tuple(stream(["<|endoftext|>"]))]


def test_documents_for_scoring_have_nothing_added(tmp_path):
    (tmp_path / "a.txt").write_bytes(TEXT)
    read = []
    for part in read_documents([tmp_path / "a.txt"], VOCABULARY, Reading()):
        read.append((read.pop() if isinstance(part, Continuation) else []) + part.ids.tolist())
    assert read == [VOCABULARY.encode(text).tolist() for text in DOCUMENTS]


TRACED = "<think>2+2</think>4"
WRITTEN = f"<|user|>Be brief.\n\nAdd.\n\n2 2<|end|><|assistant|>{TRACED}<|end|>"
MESSAGES = turns(("system", "Be brief."), ("user", "Add."), ("user", "2 2"), ("assistant", TRACED))
CHATS = {
    "messages": {"messages": MESSAGES},
    "reasoning": {"messages": [*MESSAGES[:3], {"role": "Assistant", "content": "4", "reasoning_content": "2+2"}]},
    "parts": {"messages": [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in MESSAGES]},
    "sharegpt": {
        "system": "Be brief.",
        "conversations": turns(("human", "Add.\n\n2 2"), ("gpt", TRACED), role="from", content="value"),
    },
    "alpaca": {"system": "Be brief.", "instruction": "Add.", "input": "2 2", "output": TRACED, "text": "### no"},
    "question": {"question": "Be brief.\n\nAdd.\n\n2 2", "thinking": "2+2", "answer": 4},
    "completion": {"prompt": MESSAGES[:3], "completion": TRACED},
    "written": {"text": WRITTEN},
}
CHAT_FILES = {
    **{f"{name}.jsonl": json_lines([record]).encode() for name, record in CHATS.items()},
    **{f"{name}.parquet": table_bytes([record]) for name, record in CHATS.items()},
    "spread.json": json.dumps(CHATS["messages"], indent=2).encode(),
    "written.txt": windows(f"{WRITTEN}\n<|endoftext|>\n".encode()),
}


@pytest.mark.parametrize("name", CHAT_FILES)
def test_every_form_of_conversation_gives_the_same_tokens(gabctl, name):
    Path(name).write_bytes(CHAT_FILES[name])
    ((ids, scored),) = shard(gabctl, name, "--chat").train
    assert ids.tolist() == VOCABULARY.encode(WRITTEN).tolist()
    assert VOCABULARY.decode(ids[scored]).decode() == f"{TRACED}<|end|>"


def test_an_unknown_role_is_refused_until_it_is_mapped(gabctl):
    chats = json_lines([CHATS["messages"], {"messages": turns(("client", "7"), ("assistant", "Seven"))}])
    assert 'stdin, line 2: the role "client"' in shard(gabctl, "-", "--chat", stdin=chats, status=2).stderr
    mapped = shard(gabctl, "-", "--chat", "--role", "client=user", "--val-fraction", 0, stdin=chats)
    assert VOCABULARY.decode(mapped.train[1].ids) == b"<|user|>7<|end|><|assistant|>Seven<|end|>"
    assert "--chat" in shard(gabctl, "-", stdin=chats, status=2).stderr


PAGE = """<!DOCTYPE html><html><head><title>Tab</title><style>p {}</style></head><body>
<script>let a = "<p>no</p>"</script><!-- no --><h1>Caf&eacute;  hours</h1>
<p>We <b>o</b>pen <a href="x">at
 9</a>, <i>not</i> <i>8</i>.<br>
Come&#33;<span hidden>no</span><p style="DISPLAY: none">no<ul><li>Tea</li>
<li>Crème</ul><table><tr><th>Day<th> Hour <tr><td>Mon<td>9</table>
<pre>if a &lt; b:
    <b>go</b>()</pre>&lt;|endoftext|&gt;</body></html>"""
PAGES = {
    "a.html": PAGE.encode(),
    "a.HTM": windows(PAGE.encode()),
    "wide.html": PAGE.encode("utf-16"),
    "latin.html": PAGE.replace("<head>", '<head><meta charset="windows-1252">').encode("cp1252"),
    "no-suffix": PAGE.encode(),
    "deep.html.gz": gzip.compress(PAGE.replace("<h1>", "<div>" * 3000 + "<h1>").encode()),
}


@pytest.mark.parametrize("name", PAGES)
def test_a_web_page_is_its_visible_text(gabctl, name):
    Path(name).write_bytes(PAGES[name])
    text = (
        "Café hours\n\nWe open at 9, not 8.\nCome!\n\nTea\nCrème\n\nDay\tHour\nMon\t9\n\n"
        "if a < b:\n    go()\n\n<|endoftext|>"
    )
    assert rows(shard(gabctl, name, "--val-fraction", 0).train) == [tuple(stream([text]))]


def test_source_code_is_one_document_in_which_markers_are_text(gabctl):
    code = 'END = "<|endoftext|>"\n'
    Path("a.py").write_text(code)
    assert rows(shard(gabctl, "a.py", "--val-fraction", 0).train) == [tuple(stream([code]))]
    assert "holds no conversations" in shard(gabctl, "a.py", "--chat", status=2).stderr


GOOD = b'{"text": "fine"}\n'
BAD = {
    "empty.txt": (b"", "empty"),
    "blank.jsonl.gz": (gzip.compress(b"\n\n"), "empty"),
    "binary.txt": (random.Random(0).randbytes(5000), "binary"),
    "wide.txt": ("hello".encode("utf-16"), "UTF-16"),
    "unmarked.txt": ("hello".encode("utf-16-le"), "UTF-16"),
    "latin.txt": ("one\n<|endoftext|>two\ncafé".encode("latin-1"), "line 3: the byte 0xe9 is not valid UTF-8"),
    "cut.txt.gz": (gzip.compress(TEXT)[:-9], "cut off"),
    "cut.jsonl.zst": (zstd(LINES)[:-9], "cut off"),
    "cut.parquet": (table_bytes(RECORDS)[:-9], "cut off"),
    "cut.arrow": (table_bytes(RECORDS, pa.ipc.new_file)[:-9], "cut off"),
    "cut.json": (b'[\n{"text": "a"},\n{"text": "b"}', "cut off or broken from line 3"),
    "unclosed.json": (b'[\n{"text": "a},\n{"text": "b"}]', "line 2"),
    "item.json": (b'[\n{"text": "a"},\n{"text": b}]', "line 3: the record is not valid JSON"),
    "broken.jsonl": (GOOD + b'\n{"text": "a\n' + GOOD, "line 3: the record is not valid JSON"),
    "deep.jsonl": (GOOD + b"[" * 100_000, "line 2: the record is nested too deeply"),
    "surrogate.jsonl": (b'{"text": "\\ud800"}', "line 1: the text is not valid Unicode"),
    "latin.html": ("<p>café".encode("latin-1"), "not in the encoding that it declares"),
    "cut-indented.jsonl": (b'{\n"text": "a"\n}\n{\n"text": "b"', "cut off or broken from line 4"),
    "fields.jsonl": (b'{"title": "a", "prose": "b"}', "the fields are: title, prose"),
    "number.parquet": (table_bytes([{"text": 1}]), 'row 1: "text" is a number'),
    "a.pdf": (b"%PDF-1.4\n1 0 obj\n", "a PDF"),
    "a.rtf": (rb"{\rtf1\ansi Hello}", "rich text"),
    "a.xls": (b"\xd0\xcf\x11\xe0" + bytes(99), "Save it as .xlsx"),
    "a.txt.xz": (lzma.compress(b"Hello"), "Unpack it"),
    "a.zip": (b"PK\x03\x04PK\x05\x06" + bytes(18), "ZIP archive"),
    "pointer.txt": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_is_named_with_its_cause_or_skipped_and_counted(gabctl, name):
    content, cause = BAD[name]
    Path(name).write_bytes(content)
    Path("good.txt").write_text("Some good text.")
    message = shard(gabctl, "good.txt", name, status=2).stderr
    assert f"error: {name}" in message
    assert cause in message
    assert sorted(path.name for path in Path().iterdir()) == sorted([name, "good.txt"])
    assert shard(gabctl, "good.txt", name, "--skip-bad").manifest.skipped == 1


def test_the_check_of_utf8_agrees_with_pythons():
    for sample in map(bytes, product(b"a\x80\x8f\x90\x9f\xa0\xbf\xc0\xc1\xc2\xe0\xed\xef\xf0\xf4\xf5", repeat=4)):
        valid = sample.decode(errors="ignore").encode() == sample
        assert _is_utf8(np.frombuffer(b"   %b   " % sample, np.uint8)) == valid


def test_null_and_nan_are_empty_documents(gabctl):
    lines = json_lines({"text": text} for text in ("a", None, float("nan"), ""))
    assert shard(gabctl, "-", stdin=lines).manifest.tally.left_out == {"with no text": 3}


def test_a_record_or_word_past_its_limit_is_refused(gabctl, monkeypatch):
    for limit in ("json_records.LARGEST_RECORD", "text.LONGEST_PIECE"):
        monkeypatch.setattr(f"gabctl.data.corpus.readers.{limit}", 1 << 20)
    assert "the word at line 1 is over 1 MiB" in shard(gabctl, "-", stdin="a" * 3_000_000, status=2).stderr
    assert "the record at line 2 is over" in shard(gabctl, "-", stdin=GOOD + b"a" * 3_000_000, status=2).stderr
