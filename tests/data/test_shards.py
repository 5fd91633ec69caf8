import json
import shutil
from pathlib import Path

import pyarrow as pa
import pytest

from gabctl.data import describe_shards, open_shards
from gabctl.data.corpus import pipeline
from gabctl.data.corpus.readers import buffer
from gabctl.data.shards import holdout, writer
from gabctl.errors import InputError
from gabctl.tokenizer import read_vocabulary
from tests.conftest import FIXTURES
from tests.data.corpora import VOCAB, VOCABULARY, folder_bytes, json_lines, prose, rows, shard, stream, write_documents

DOCUMENTS = [prose(seed, 30) for seed in range(600)]
CHATS = json_lines({"question": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(9))
STORED = Path(__file__).parent / "shards-v1"


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr(writer, "SHARD_TOKENS", 9000)
    for module in (pipeline, buffer):
        monkeypatch.setattr(module, "BLOCK_BYTES", 4096)


def test_the_stream_and_the_rows_can_be_read_across_files(gabctl, small_files):
    made = shard(gabctl, write_documents("a.jsonl", DOCUMENTS), "--val-fraction", 0)
    expected = stream(DOCUMENTS)
    assert len(made.manifest.train) > 3
    assert made.train.read(5, 10**6).tolist() == expected[5:]
    assert made.train[-1].ids.tolist() == stream(DOCUMENTS[-1:])
    assert made.train.lengths().sum() == made.manifest.counts()["tokens"] == len(expected)


def test_any_number_of_threads_gives_the_same_bytes(gabctl, small_files):
    write_documents("a.jsonl", DOCUMENTS)
    for threads in (1, 5):
        shard(gabctl, "a.jsonl", "--threads", threads, out=f"out{threads}")
    assert folder_bytes("out1") == folder_bytes("out5")


def test_pyarrow_and_datasets_open_the_files(gabctl, tmp_path):
    import datasets

    ids, scored = shard(gabctl, "-", "--chat", stdin=CHATS).train[3]
    expected = {"input_ids": ids.tolist(), "scored": scored.tolist()}
    assert pa.ipc.open_file("out/train-00000.arrow").read_all().to_pylist()[3] == expected
    loaded = datasets.load_dataset("./out", cache_dir=str(tmp_path / "cache"))
    assert loaded["train"][3] == expected
    assert len(loaded["validation"]) == 1


def test_held_out_documents_stay_so_as_the_corpus_grows_and_have_no_twin_in_training(gabctl):
    before = shard(gabctl, write_documents("a.jsonl", DOCUMENTS[:300]), "--val-fraction", 0.1, out="before")
    after = shard(gabctl, write_documents("b.jsonl", DOCUMENTS[::-1] * 2), "--val-fraction", 0.1)
    assert 15 < len(before.val) < 45
    assert set(rows(before.val)) < set(rows(after.val))
    assert set(rows(before.train)) < set(rows(after.train))
    assert not set(rows(after.val)) & set(rows(after.train))


def test_one_long_file_is_split_by_content_too(gabctl):
    text = prose(0, 200_000)
    before = shard(gabctl, "-", "--val-fraction", 0.1, stdin=text, out="before")
    after = shard(gabctl, "-", "--val-fraction", 0.1, stdin=prose(1, 500) + text)
    assert before.manifest.documents == 1
    assert before.train.tokens + before.val.tokens == len(stream([text]))
    assert 0.05 < before.val.tokens / before.train.tokens < 0.2
    assert len(set(rows(before.val)) & set(rows(after.val))) > 0.8 * len(before.val)


@pytest.mark.parametrize(
    "documents", [DOCUMENTS[:1], DOCUMENTS[:1] * 2, DOCUMENTS[:2], DOCUMENTS[:9], [prose(0, 3000)]]
)
def test_a_small_corpus_holds_out_a_small_part(gabctl, documents):
    made = shard(gabctl, write_documents("a.jsonl", documents))
    assert 0 < made.val.tokens < made.train.tokens / 3
    assert made.val.tokens + made.train.tokens == len(stream(documents))
    assert not set(rows(made.val)) & set(rows(made.train))


def test_what_val_names_is_held_out_and_left_out_of_training(gabctl):
    inputs = write_documents("a.jsonl", DOCUMENTS[:5]), "--val", write_documents("b.jsonl", DOCUMENTS[4:7])
    made = shard(gabctl, *inputs)
    assert made.train.read(0, 10**6).tolist() == stream(DOCUMENTS[:4])
    assert made.val.read(0, 10**6).tolist() == stream(DOCUMENTS[4:7])
    assert "none is left" in shard(gabctl, "a.jsonl", "--val", "a.jsonl", status=2).stderr


@pytest.mark.parametrize("flags", [(), ("--val", "b.jsonl")])
@pytest.mark.parametrize("changed", [False, True])
def test_an_interrupted_run_goes_on_unless_its_input_changed(gabctl, small_files, monkeypatch, flags, changed):
    inputs = write_documents("b.jsonl", DOCUMENTS[:20]), write_documents("a.jsonl", DOCUMENTS), *flags
    write, written = writer.write_shard, []

    def interrupt_once(path, *columns):
        written.append(path.name)
        if path.name == "train-00002.arrow" and written.count(path.name) == 1:
            raise KeyboardInterrupt
        return write(path, *columns)

    monkeypatch.setattr(writer, "write_shard", interrupt_once)
    shard(gabctl, *inputs, status=130)
    assert not Path("out").exists()
    with pytest.raises(InputError, match="unfinished"):
        open_shards("out")
    if changed:
        write_documents("a.jsonl", DOCUMENTS[::-2])
    shard(gabctl, *inputs)
    assert written.count("train-00000.arrow") == 1 + changed
    shard(gabctl, *inputs, out="whole")
    assert folder_bytes("out") == folder_bytes("whole")
    assert not list(Path().glob(".*"))


def test_force_replaces_only_what_gabctl_wrote_and_only_on_success(gabctl, small_files):
    shard(gabctl, write_documents("a.jsonl", DOCUMENTS))
    Path("out/notes.txt").write_text("mine")
    before = folder_bytes("out")
    assert "--force" in gabctl("shard", "a.jsonl", "--val-fraction", 0, "-v", VOCAB, "-o", "out", status=2).stderr
    assert "also an input" in shard(gabctl, "out/train-00000.arrow", status=2).stderr
    shard(gabctl, "-", stdin=b"\xff", status=2)
    assert folder_bytes("out") == before
    shard(gabctl, "-", "--val-fraction", 0, stdin="short")
    assert sorted(folder_bytes("out")) == ["manifest.json", "notes.txt", "train-00000.arrow", "vocab.json"]
    Path("manifest.json").write_text("{}")
    assert "not from gabctl" in shard(gabctl, "a.jsonl", out=".", status=2).stderr


def test_version_1_shards_open_and_are_still_what_shard_makes(gabctl):
    stored = open_shards(STORED)
    assert describe_shards(stored)["sample"] == "<|user|>What is 0 + 1?<|end|><|assistant|>«1<|end|>»"
    gabctl("shard", "-", "--chat", "-v", STORED, "-o", "out", stdin=CHATS)
    assert open_shards("out").fingerprint == stored.fingerprint


def test_newer_or_damaged_shards_and_another_vocabulary_are_refused(tmp_path):
    folder = Path(shutil.copytree(STORED, tmp_path / "copy"))
    with pytest.raises(InputError, match=f"{open_shards(folder).vocabulary.fingerprint}.*{VOCABULARY.fingerprint}"):
        open_shards(folder).require_vocabulary(read_vocabulary(FIXTURES / "shakespeare-1000.vocab.json"), "model")
    (folder / "train-00000.arrow").write_bytes((STORED / "train-00000.arrow").read_bytes()[:-20])
    with pytest.raises(InputError, match=r"train-00000\.arrow is damaged"):
        open_shards(folder).train.read(0, 1)
    (folder / "manifest.json").write_text(json.dumps({"format": "gabctl-shards", "version": 2}))
    with pytest.raises(InputError, match="version 2"):
        open_shards(folder)


def questions(count):
    return json_lines({"question": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(count))


@pytest.mark.parametrize(("count", "held_out"), [(9, 1), (300, 30), (5000, 200)])
def test_enough_conversations_are_held_out_to_judge_by(gabctl, count, held_out):
    made = shard(gabctl, "-", "--chat", stdin=questions(count))
    assert (len(made.train), len(made.val), made.manifest.val_documents) == (count - held_out, held_out, held_out)


def test_many_conversations_hold_out_the_usual_fraction_and_long_ones_enough(gabctl, monkeypatch, small_files):
    Path("a.jsonl").write_text(questions(3000))
    monkeypatch.setattr(holdout, "_LOOK_AHEAD_BYTES", 10_000)
    assert 150 < len(shard(gabctl, "a.jsonl", "--chat").val) < 250
    monkeypatch.setattr(holdout, "_ENOUGH_CONVERSATIONS", 2)
    usual = shard(gabctl, "a.jsonl", "--chat", "--val-fraction", 0.01).fingerprint
    assert shard(gabctl, "a.jsonl", "--chat").fingerprint == usual


def test_a_document_counts_once_however_many_of_its_sections_are_held_out(gabctl, small_files):
    documents = write_documents("a.jsonl", [prose(seed, 20_000) for seed in range(3)])
    made = shard(gabctl, documents, "--val-fraction", 0.5)
    assert len(made.val) > made.manifest.val_documents == 3


@pytest.mark.parametrize("out", ["loop", "loop/x"])
def test_an_output_that_is_a_link_to_itself_is_refused(gabctl, out):
    Path("loop").symlink_to("loop")
    assert "Check the link" in shard(gabctl, "-", stdin="text", out=out, status=2).stderr
