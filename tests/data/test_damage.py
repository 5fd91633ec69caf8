"""Inputs and shards that are damaged, before a command or while it runs."""

import json
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gabctl.data import open_shards
from gabctl.data.batches.feed import Feed
from gabctl.data.corpus import pipeline
from gabctl.data.corpus.readers import arrow
from gabctl.data.shards import folder, shard_file
from gabctl.errors import InputError
from tests.data.corpora import json_lines, learnt, prose, shard, write_documents
from tests.data.recipe import RECIPE

PRETRAIN = "pretrain", "tiny.toml", "--data", "out", "-o", "run", "--threads", 1
TRAIN_FILE = Path("out/train-00000.arrow")
CHATS = json_lines({"question": prose(seed, 9), "answer": prose(-seed, 9)} for seed in range(300))


def zero(path, begin, count):
    with path.open("r+b") as file:
        file.seek(begin)
        file.write(bytes(count))


def edit_manifest(change):
    path = Path("out/manifest.json")
    manifest = json.loads(path.read_text())
    change(manifest)
    path.write_text(json.dumps(manifest))


def as_the_first_release_wrote_it():
    later = "indexes", "inputs_key", "tally", "val_documents", "val_lacking"
    edit_manifest(lambda manifest: [manifest.pop(key) for key in later])


@pytest.fixture
def text(gabctl):
    Path("tiny.toml").write_text(RECIPE)
    documents = [prose(seed, 30) for seed in range(100)]
    shard(gabctl, write_documents("a.jsonl", documents[::-1]), "--val-fraction", 0.1, out="other")
    return shard(gabctl, write_documents("a.jsonl", documents), "--val-fraction", 0.1)


DAMAGE = {
    "zeroed": lambda: zero(TRAIN_FILE, 4096, 4096),
    "cut short": lambda: os.truncate(TRAIN_FILE, 100),
    "overwritten": lambda: shutil.copy("other/train-00000.arrow", TRAIN_FILE),
    "replaced": lambda: Path("other/train-00000.arrow").replace(TRAIN_FILE),
    "deleted": lambda: shutil.rmtree("out"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_run_whose_shard_changes_saves_and_stops_and_then_ends_as_if_nothing_had_happened(
    gabctl, text, monkeypatch, name
):
    take = Feed.take

    def damage_at_step_4(feed, position, *sizes):
        if position == 3 * 256:
            DAMAGE[name]()
        return take(feed, position, *sizes)

    with monkeypatch.context() as patch:
        patch.setattr(Feed, "take", damage_at_step_4)
        assert str(TRAIN_FILE) in gabctl(*PRETRAIN, status=2).stderr
    shard(gabctl, "a.jsonl", "--val-fraction", 0.1)
    resumed, whole = gabctl(*PRETRAIN, "--json").json, gabctl(*PRETRAIN, "-o", "whole", "--json").json
    assert (resumed["steps_run"], resumed["loss"]) == (3, whole["loss"])


@pytest.mark.parametrize("old", [False, True])
def test_zeroed_pages_are_neither_trained_on_nor_scored(gabctl, text, old):
    if old:
        as_the_first_release_wrote_it()
    gabctl(*PRETRAIN)
    zero(Path("out/val-00000.arrow"), 1000, 200)
    assert "val-00000.arrow is damaged" in gabctl("eval", "out", "-m", "run", status=2).stderr
    DAMAGE["zeroed"]()
    assert "train-00000.arrow is damaged" in gabctl(*PRETRAIN, "-o", "again", status=2).stderr


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("column", ["offsets_at", "ids_at", "scored_at"])
@pytest.mark.parametrize("in_use", [False, True])
def test_every_column_is_checked(gabctl, old, column, in_use):
    index = shard(gabctl, "-", "--chat", stdin=CHATS).manifest.indexes[TRAIN_FILE.name]
    if old:
        as_the_first_release_wrote_it()
    train = open_shards("out").train
    if in_use:
        train.read(0, 1)
    zero(TRAIN_FILE, getattr(index, column), 64)
    with pytest.raises(InputError, match="is damaged"):
        train[0]


@pytest.mark.parametrize("old", [False, True])
def test_the_crc_in_the_manifest_is_checked(gabctl, text, old):
    if old:
        as_the_first_release_wrote_it()
    edit_manifest(lambda manifest: manifest["train"][0].update(crc32=1))
    assert "is damaged" in gabctl("inspect", "out", status=2).stderr


def test_a_large_corpus_is_read_only_where_it_is_used(gabctl, monkeypatch):
    monkeypatch.setattr(shard_file, "_PAGE_BYTES", 256)
    monkeypatch.setattr(folder, "_CHECKED_AT_ONCE_TOKENS", 0)
    made = shard(gabctl, "-", "--chat", stdin=CHATS)
    rows = [(ids.tolist(), scored.tolist()) for ids, scored in made.train]
    assert rows == [tuple(row.values()) for row in pa.ipc.open_file(TRAIN_FILE.read_bytes()).read_all().to_pylist()]
    zero(TRAIN_FILE, made.manifest.indexes[TRAIN_FILE.name].ids_at + 2 * 5000, 8)
    train = open_shards("out").train
    assert [(train[row].ids.tolist(), train[row].scored.tolist()) for row in (0, 7, -1)] == [*rows[0:8:7], rows[-1]]
    with pytest.raises(InputError, match="checksum"):
        train.read(4990, 20)


def write_input(name, documents):
    table = pa.table({"text": pa.array(documents, pa.string_view() if "view" in name else None)})
    if "dictionary" in name:
        table = pa.table({"text": table["text"].dictionary_encode()})
    if name.endswith(".jsonl"):
        write_documents(name, documents)
    elif name.endswith(".parquet"):
        pq.write_table(table, name, row_group_size=50)
    else:
        with (pa.ipc.new_stream if "stream" in name else pa.ipc.new_file)(name, table.schema) as writer:
            writer.write_table(table)


@pytest.mark.parametrize("name", ["a.arrow", "stream.arrow", "dictionary.arrow", "view.arrow", "a.parquet", "a.jsonl"])
@pytest.mark.parametrize("change", ["cut short", "overwritten", "replaced"])
def test_an_input_that_changes_while_it_is_read_is_refused_unless_it_was_replaced(gabctl, monkeypatch, name, change):
    documents = [prose(seed, 30) for seed in range(200)]
    write_input(name, documents)
    write_input(other := f"other-{name}", [prose(seed, 40) for seed in range(200)])
    changes = {
        "cut short": lambda: os.truncate(name, 100),
        "overwritten": lambda: shutil.copyfile(other, name),
        "replaced": lambda: Path(other).replace(name),
    }
    read_blocks = pipeline.read_blocks

    def change_after_the_first_block(*given):
        blocks = read_blocks(*given)
        yield next(blocks)
        changes[change]()
        yield from blocks

    monkeypatch.setattr(arrow, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(pipeline, "read_blocks", change_after_the_first_block)
    if change == "replaced":
        assert learnt(gabctl, name) == documents
    else:
        assert "while it was in use" in shard(gabctl, name, "--skip-bad", status=1).stderr
        assert not Path("out").exists()


def test_an_arrow_input_that_is_cut_short_amid_a_read_gives_an_error_and_no_signal(gabctl, monkeypatch):
    write_input("a.arrow", [prose(seed, 30) for seed in range(200)])
    copy = pa.concat_batches
    monkeypatch.setattr(pa, "concat_batches", lambda parts: os.truncate("a.arrow", 0) or copy(parts))
    assert "while it was in use" in shard(gabctl, "a.arrow", status=1).stderr
