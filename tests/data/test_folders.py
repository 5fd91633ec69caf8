"""Which files of a folder or a glob are read, and what is said of the others."""

import io
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gabctl.data import open_shards, read_documents
from tests.data.corpora import VOCAB, VOCABULARY

SAVED = Path(__file__).parent / "saved-dataset"


def make(*names, root="corpus"):
    """Each file holds its own name as its one document."""
    for name in names:
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        content = io.BytesIO()
        if path.suffix == ".parquet":
            pq.write_table(pa.table({"text": [name]}), content)
        else:
            forms = {".jsonl": json.dumps({"text": name}), ".csv": f"text\n{name}\n", ".html": f"<p>{name}</p>"}
            content.write(forms.get(path.suffix, name).encode())
        path.write_bytes(content.getvalue())


def texts(split):
    return [VOCABULARY.decode(row.ids[:-1]).decode().strip() for row in split]


def read(gabctl, *arguments):
    """The documents that are trained on, and the command's result."""
    held_out = () if "--val" in arguments else ("--val-fraction", 0)
    result = gabctl("shard", *arguments, *held_out, "-v", VOCAB, "-o", "out", "--force", "--json", "--quiet")
    return texts(open_shards("out").train), result


ORDINARY = ["a.rst", "b.TEX", "c.html", "d.md", "src/e.py", "src/f.rs", "src/g.js", "src/tests/test_e.py"]


@pytest.mark.parametrize("given", ["corpus", "corpus/**/*", "corpus/**", "corpus/*"])
def test_prose_and_code_are_read_and_the_other_suffixes_are_named_even_when_quiet(gabctl, given):
    make(*ORDINARY, "x.png", "src/y.PNG", "z.pdf", "src/blob")
    documents, result = read(gabctl, given)
    assert documents == ORDINARY
    assert (result.json["files"], result.json["files_left_out"]) == (8, 4)
    assert result.stderr.startswith("warning: left out 4 files: 1 without a suffix (corpus/src/blob), 2 .png, 1 .pdf.")


def test_a_folder_that_is_read_whole_gets_no_warning(gabctl):
    make("a.txt", "deep/b.txt")
    for given in ("corpus", "corpus/**/*", "corpus/**/*.txt"):
        documents, result = read(gabctl, given)
        assert (documents, result.json["files_left_out"], result.stderr) == (["a.txt", "deep/b.txt"], 0, "")


def test_hidden_files_packages_settings_and_earlier_results_are_counted(gabctl):
    make("a.txt", ".b.txt", ".git/HEAD", ".git/c.txt", "node_modules/d.js", "env/pyvenv.cfg", "package.json")
    make("runs/x/recipe.toml", "runs/x/metrics.jsonl", "vocab.json")
    documents, result = read(gabctl, "corpus")
    assert (documents, result.json["files_left_out"]) == (["a.txt"], 9)
    assert "3 hidden" in result.stderr


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--include", "*.md"], ["a.md", "drafts/c.MD"]),
        (["--include", "*.md", "--exclude", "drafts"], ["a.md"]),
        (["--exclude", "corpus/drafts/*", "--exclude", "*.md"], ["b.txt"]),
        (["--include", "drafts/**"], ["drafts/c.MD"]),
        (["--include", "*.odd", "--include", "b.*"], ["b.txt", "drafts/d.odd"]),
    ],
)
def test_include_and_exclude_choose(gabctl, flags, expected):
    make("a.md", "b.txt", "drafts/c.MD", "drafts/d.odd")
    documents, result = read(gabctl, "corpus", *flags)
    assert documents == expected
    assert result.json["files_left_out"] == 4 - len(expected)


def test_a_glob_that_names_a_suffix_reads_it_and_the_advice_for_a_folder_works(gabctl):
    make("a.odd", "b.odd")
    assert read(gabctl, "corpus/*.odd")[0] == ["a.odd", "b.odd"]
    refusal = gabctl("shard", "corpus", "-v", VOCAB, "-o", "new", status=2).stderr
    assert "2 .odd" in refusal
    assert "--include '*.odd'" in refusal
    assert "no corpus files" in gabctl("shard", "corpus", "typo/*.txt", "-v", VOCAB, "-o", "new", status=2).stderr


@pytest.mark.parametrize("given", [["corpus"], ["corpus/**/*"], ["corpus/**/*.txt"], ["corpus/sub/a.txt", "corpus"]])
def test_a_file_is_read_once_whatever_links_lead_to_it(gabctl, given):
    make("sub/a.txt")
    make("outside.txt", root=".")
    links = {"sub/up": "..", "above": "..", "again": "sub", "b.txt": "sub/a.txt", "loop": "loop", "gone.txt": "none"}
    for name, target in links.items():
        Path("corpus", name).symlink_to(target)
    Path("corpus/hard.txt").hardlink_to("corpus/sub/a.txt")
    documents, result = read(gabctl, *given)
    assert (documents, result.json["files"]) == (["sub/a.txt"], 1)
    assert "already read under another name" in result.stderr
    assert "broken links" in result.stderr


def test_a_link_to_a_folder_elsewhere_is_followed(gabctl):
    make("a.txt", root="elsewhere")
    make("z.txt")
    Path("corpus/link").symlink_to("../elsewhere")
    assert read(gabctl, "corpus")[0] == read(gabctl, "corpus/**/*.txt")[0] == ["a.txt", "z.txt"]


DATASETS = {
    "hub": ["data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet", "README.md", ".gitattributes"],
    "named splits": ["data/train_sft-00000-of-00002.parquet", "data/test_gen-00000-of-00001.parquet", "LICENSE.md"],
    "no train split": ["data/corpus-00000-of-00001.parquet", "data/validation-00000-of-00001.parquet"],
    "side by side": ["train.jsonl", "test.jsonl", "valid.jsonl", "Dev.csv", "README.md", "corpus.py"],
    "beside plain data": ["stories.jsonl", "test.jsonl"],
    "beside its namesake": ["tickets.csv", "tickets_test.csv", "~$tickets.xlsx"],
    "joined words": ["trainData.csv", "testData.csv", "valset.jsonl"],
    "text": ["wiki.train.txt", "wiki.valid.txt", "wiki.test.txt", "README.txt"],
    "folders": ["train/a.md", "test/a.md", "val/deep/b.txt"],
    "the library's cache": ["x-train.parquet", "x-test.parquet", "cache-0a1b.arrow", "dataset_info.json"],
    "records named like a card": ["citation.jsonl", "README.md"],
    "a card alone": ["rows.jsonl", "README.md"],
}


@pytest.mark.parametrize("name", DATASETS)
@pytest.mark.parametrize("given", ["corpus", "corpus/**/*"])
def test_only_the_training_split_of_a_data_set_is_trained_on(gabctl, name, given):
    make(*DATASETS[name])
    assert read(gabctl, given)[0] == DATASETS[name][:1]


def test_a_test_split_stays_out_through_a_shells_glob_a_link_or_a_suffix(gabctl):
    make("train.jsonl", "test.jsonl", "README.md", "more/train/a.txt", "more/test/b.txt")
    documents, result = read(gabctl, *sorted(Path("corpus").iterdir()))
    assert documents == ["more/train/a.txt", "train.jsonl"]
    assert "2 of a test or validation split" in result.stderr
    Path("corpus/a.jsonl").symlink_to("test.jsonl")
    Path("corpus/a").symlink_to("more/test")
    assert read(gabctl, "corpus")[0] == documents
    assert read(gabctl, "corpus", "--include", "*.jsonl")[0] == ["train.jsonl"]


def test_a_test_split_is_read_when_it_is_asked_for_by_name(gabctl):
    train, test, *_ = DATASETS["hub"]
    make(train, test)
    for arguments in [f"corpus/{test}"], ["corpus/data/test-*"], ["corpus", "--include", "test*"]:
        assert read(gabctl, *arguments)[0] == [test]
    assert read(gabctl, "corpus", "--include", "test*", "--include", "train*")[0] == [test, train]


def test_a_source_tree_and_a_manual_have_no_splits(gabctl):
    names = ["README.md", "docs/eval.md", "docs/training.md", "eval.py", "notes/dev-diary.txt", "notes/train-trip.txt"]
    names += ["test/a.py", "test/case.txt", "tests/b.py", "tests/rows.jsonl", "train/loop.py", "train.py"]
    make(*names)
    assert read(gabctl, "corpus")[0] == names


def test_a_saved_data_set_gives_its_training_rows_and_val_and_eval_take_its_test_rows(gabctl):
    def stored(split):
        table = pa.ipc.open_stream(SAVED / split / "data-00000-of-00001.arrow").read_all()
        return table["text"].to_pylist()

    documents, result = read(gabctl, SAVED)
    assert documents == stored("train")
    assert (result.json["documents"], result.json["files"], result.json["files_left_out"]) == (2, 1, 7)
    _, result = read(gabctl, SAVED, "--val", SAVED)
    assert texts(open_shards("out").val) == stored("test")
    assert (result.json["val_documents"], result.json["files_left_out"]) == (len(stored("test")), 6)
    assert "split" not in result.stderr
    assert [VOCABULARY.decode(ids).decode() for ids, _ in read_documents([SAVED], VOCABULARY)] == stored("test")


def test_a_saved_data_set_that_lacks_a_file_is_refused(gabctl):
    shutil.copytree(SAVED / "train", "copy")
    Path("copy/data-00000-of-00001.arrow").unlink()
    assert "state.json lists it" in gabctl("shard", "copy", "-v", VOCAB, "-o", "out", status=2).stderr


def test_conversations_are_not_looked_for_in_code(gabctl):
    make("make.py", "README.md")
    Path("corpus/chats.jsonl").write_text('{"question": "Why?", "answer": "So."}')
    assert "1 .py" in read(gabctl, "corpus", "--chat")[1].stderr


def test_train_bpe_reads_the_same_files(gabctl):
    make("train.jsonl", "test.jsonl", "x.png")
    result = gabctl("train-bpe", "corpus", "--chars", "--json", "--quiet")
    assert (result.json["files"], result.json["files_left_out"], result.json["bytes"]) == (1, 2, len("train.jsonl"))
    assert "1 .png" in result.stderr


def test_a_programs_json_is_left_out_but_records_never_are(gabctl):
    make("a.py")
    Path("corpus/browsers.json").write_text('{"browsers": [1, 2]}')
    Path("corpus/story.json").write_text('{"text": "story"}')
    documents, result = read(gabctl, "corpus")
    assert (documents, result.json["files_left_out"]) == (["a.py", "story"], 1)
    Path("corpus/rows.json").write_text('[{"prose": "lost?"}]')
    assert "--field" in gabctl("shard", "corpus", "-v", VOCAB, "-o", "new", status=2).stderr


def test_scripts_beside_the_data_do_not_hide_its_splits_or_its_card(gabctl):
    make("README.md", "clean.py", "train/a.jsonl", "train/make.py", "test/a.jsonl", "test/make.py")
    assert read(gabctl, "corpus")[0] == ["clean.py", "test/make.py", "train/a.jsonl", "train/make.py"]
