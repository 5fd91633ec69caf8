"""Running `train-bpe` and `shard` again."""

import os
import shutil
from pathlib import Path

import pytest

from gabctl.data import Reading, inputs_key, open_shards, prepare_shards
from gabctl.data.shards import plan
from gabctl.errors import InputError
from tests.data.corpora import VOCAB, VOCABULARY, folder_bytes, json_lines, prose
from tests.data.recipe import RECIPE

SHARD = "shard", "corpus", "-v", VOCAB, "-o", "out", "--json"
LEARN = "train-bpe", "corpus", "--vocab-size", 330, "--json"


@pytest.fixture(autouse=True)
def corpus(gabctl, monkeypatch):
    monkeypatch.setattr(plan, "_READ_BYTES", 300)
    Path("corpus").mkdir()
    Path("corpus/a.jsonl").write_text(json_lines({"text": prose(seed, 30), "title": "x"} for seed in range(40)))
    Path("corpus/b.txt").write_text("The end.")


def times(folder):
    return {path.name: path.stat().st_mtime_ns for path in Path(folder).iterdir()}


def check_out_again():
    shutil.copytree("corpus", "fresh", copy_function=shutil.copy)
    shutil.rmtree("corpus")
    Path("fresh").rename("corpus")


def edit_unseen():
    """Change one byte, and neither the size nor the time."""
    path = Path("corpus/a.jsonl")
    before, (start, _, end) = path.stat(), path.read_bytes().rpartition(b"king")
    path.write_bytes(start + b"ring" + end)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("flags", [(), ("--restart-if-changed",)])
def test_shard_has_nothing_to_do_after_a_fresh_checkout(gabctl, flags):
    first, written = gabctl(*SHARD).json, times("out")
    check_out_again()
    again = gabctl(*SHARD, *flags)
    assert "out is up to date" in again.stderr
    assert (first["up_to_date"], again.json) == (False, first | {"up_to_date": True})
    assert times("out") == written
    assert not gabctl(*SHARD, "--force").json["up_to_date"]


def zero_a_shard():
    path = Path("out/train-00000.arrow")
    path.write_bytes(path.read_bytes()[:999] + bytes(99) + path.read_bytes()[1098:])


CHANGES = {
    "a byte": (edit_unseen, ()),
    "a new file": (lambda: Path("corpus/c.txt").write_text("More."), ()),
    "a lost file": (Path("corpus/b.txt").unlink, ()),
    "the order": (lambda: Path("corpus/b.txt").rename("corpus/0.txt"), ()),
    "damage": (zero_a_shard, ()),
    "the field": (tuple, ("--field", "title")),
    "the fraction": (tuple, ("--val-fraction", 0.3)),
    "val": (tuple, ("--val", "corpus/b.txt")),
    "exclude": (tuple, ("--exclude", "b.txt")),
    "the vocabulary": (tuple, ("-v", Path(__file__).parent / "shards-v1")),
}


@pytest.mark.parametrize("name", CHANGES)
def test_no_change_is_taken_for_none(gabctl, name):
    change, flags = CHANGES[name]
    gabctl(*SHARD)
    change()
    before = folder_bytes("out")
    assert "--restart-if-changed" in gabctl(*SHARD, *flags, status=2).stderr
    assert folder_bytes("out") == before
    assert not gabctl(*SHARD, *flags, "--restart-if-changed").json["up_to_date"]
    gabctl(*SHARD, *flags, "-o", "new")
    assert folder_bytes("out") == folder_bytes("new") != before


def test_a_pipe_is_never_up_to_date(gabctl):
    piped = "shard", "-", "-v", VOCAB, "-o", "piped"
    gabctl(*piped, stdin="One text.")
    assert "a pipe" in gabctl(*piped, stdin="Another!!", status=2).stderr


def test_new_shards_open_each_file_once(gabctl, monkeypatch):
    opened, open_path = [], Path.open
    monkeypatch.setattr(Path, "open", lambda path, *a, **k: opened.append(str(path)) or open_path(path, *a, **k))
    gabctl(*SHARD)
    assert opened.count("corpus/a.jsonl") == opened.count("corpus/b.txt") == 1


def test_what_was_skipped_is_reported_again_and_needs_its_flag_again(gabctl):
    Path("corpus/c.jsonl").write_text("{broken\n")
    gabctl(*SHARD, "--skip-bad")
    again = gabctl(*SHARD, "--skip-bad", "--quiet")
    assert again.json["up_to_date"]
    assert "c.jsonl, line 1" in again.stderr
    gabctl(*SHARD, status=2)


def test_train_bpe_leaves_its_own_result_and_replaces_another_only_when_asked(gabctl):
    gabctl(*LEARN)
    written = Path("vocab.json").stat().st_mtime_ns
    check_out_again()
    assert "vocab.json is up to date" in gabctl(*LEARN).stderr
    Path("corpus/c.txt").write_text("zebra " * 999)
    assert "another vocabulary" in gabctl(*LEARN, status=2).stderr
    assert Path("vocab.json").stat().st_mtime_ns == written
    assert not gabctl(*LEARN, "--restart-if-changed").json["up_to_date"]
    assert gabctl(*LEARN).json["up_to_date"]
    Path("vocab.json").write_text("my notes")
    assert "--force" in gabctl(*LEARN, "--restart-if-changed", status=2).stderr


def test_the_library_call_reuses_or_replaces_its_folder():
    def made():
        return prepare_shards(["corpus"], VOCABULARY, Path("out"), Reading())

    first, written, key = made(), times("out"), inputs_key(["corpus"], VOCABULARY, Reading())
    assert (made().fingerprint, times("out")) == (first.fingerprint, written)
    edit_unseen()
    assert made().fingerprint == open_shards("out").fingerprint != first.fingerprint
    assert first.manifest.inputs_key == key != inputs_key(["corpus"], VOCABULARY, Reading())
    with pytest.raises(InputError, match="pipe"):
        inputs_key(["-"], VOCABULARY, Reading())


def test_a_whole_pipeline_does_only_what_a_change_calls_for(gabctl):
    Path("tiny.toml").write_text(RECIPE)

    def worked():
        stages = LEARN, (*SHARD, "-v", "vocab.json"), ("pretrain", "tiny.toml", "--data", "out", "-o", "run", "--json")
        learnt, sharded, trained = (gabctl(*stage, "--restart-if-changed").json for stage in stages)
        return not learnt["up_to_date"], not sharded["up_to_date"], trained["steps_run"] > 0

    assert worked() == (True, True, True)
    check_out_again()
    assert worked() == (False, False, False)
    Path("corpus/b.txt").write_text("Q")
    assert worked()[1:] == (True, True)
