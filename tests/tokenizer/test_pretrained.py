import io
import json
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gabctl.errors import InputError
from gabctl.infer.prompts import encode_prompt
from gabctl.tokenizer import Chat, Message, parse_vocabulary, read_tokenizer_folder, read_vocabulary, streams
from gabctl.tokenizer.texts import CLOSES, CONTINUES, MARKED, Texts
from tests.tokenizer.conversations import WORDS
from tests.tokenizer.open_models import library, write_tokenizer

MARKERS = ["<|im_end|>", "<|endoftext|>", "</s>", "<s>"]
texts = st.lists(st.sampled_from(WORDS) | st.characters(codec="utf-8", exclude_characters="▁"), max_size=20).map(
    "".join
)


@pytest.fixture(scope="module", params=["dated", "bracketed", "headed"])
def pair(request, tmp_path_factory):
    folder = write_tokenizer(tmp_path_factory.mktemp("tokenizer"), request.param)
    return read_tokenizer_folder(folder), library(folder / "tokenizer.json")


def edit(path, change):
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields))


@given(text=texts)
def test_ids_are_the_librarys_and_their_bytes_spell_the_text(pair, text):
    vocabulary, reference = pair
    ids = vocabulary.encode("a" + text).tolist()
    assert ids == reference("a" + text)
    assert vocabulary.decode(ids) == f"a{text}".encode()
    assert (
        vocabulary.decode(vocabulary.encode_utf8(f" {text}".encode(), continues=True), continues=True).decode()
        == f" {text}"
    )


def test_a_marker_in_plain_text_stays_text(pair):
    vocabulary, text = pair[0], "So" + " ".join(MARKERS)
    ids = vocabulary.encode(text, plain=True)
    assert vocabulary.decode(ids) == text.encode()
    assert set(ids.tolist()).isdisjoint(vocabulary.markers.values())
    assert len(set(vocabulary.encode(text).tolist()) & set(vocabulary.markers.values())) == 2


def test_sections_and_streams_give_the_ids_of_the_whole_text(pair, monkeypatch):
    vocabulary, reference = pair
    text = "".join(random.Random(0).choices([*WORDS, *MARKERS, "storms.\n", "1234567"], k=20_000))
    expected = reference(text)
    sections = vocabulary.cut(text.encode(), marked=True)
    assert len(sections) > 8
    assert vocabulary.cut(text.encode()[:50_000], marked=True)[:4] == sections[:4]
    flags = [MARKED, *[MARKED | CONTINUES] * (len(sections) - 1)]
    assert vocabulary.encode_rows(Texts.of(sections, flags))[0].tolist() == expected
    monkeypatch.setattr(streams, "CHUNK_BYTES", 5000)
    assert np.concatenate(list(streams.encode_stream(vocabulary, io.BytesIO(text.encode()), ""))).tolist() == expected


def test_a_document_and_a_prompt_get_the_start_token_once(tmp_path):
    vocabulary = read_tokenizer_folder(write_tokenizer(tmp_path, "bracketed"))
    the, keeper = vocabulary.encode("The keeper").tolist()
    assert encode_prompt(vocabulary, "The keeper") == encode_prompt(vocabulary, "<s> The keeper") == [1, the, keeper]
    assert encode_prompt(vocabulary, "") == [1]
    rows = Texts.of([b"The", b" keeper", b"<s> The"], [0, CONTINUES | CLOSES, MARKED | CLOSES])
    assert vocabulary.encode_rows(rows, separate=True)[0].tolist() == [1, the, keeper, 2, 1, the, 2]


def test_every_file_of_a_folder_is_read_and_survives_storing_and_export(tmp_path):
    folder = write_tokenizer(tmp_path / "model", "thinking", eos_token=None, chat_template="old")
    (folder / "chat_template.jinja").write_text("\ufeff{{ eos_token }}{{ messages[-1].content }}")
    (folder / "special_tokens_map.json").write_text('{"eos_token": {"content": "<|im_end|>"}}')
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    vocabulary = read_tokenizer_folder(folder)
    assert vocabulary.stop_ids == {7, 9, vocabulary.marker("<|im_end|>"), vocabulary.marker("<|endoftext|>")}
    assert vocabulary.separator == vocabulary.marker("<|endoftext|>")
    stored = parse_vocabulary(vocabulary.to_json(), "stored")
    assert stored.stop_ids == vocabulary.stop_ids
    for name, text in vocabulary.files().items():
        (tmp_path / name).write_text(text)
    for copy in (stored, read_tokenizer_folder(tmp_path)):
        assert copy.fingerprint == vocabulary.fingerprint
        assert copy.template.jinja == "{{ eos_token }}{{ messages[-1].content }}"
    with pytest.raises(InputError, match="Upgrade gabctl"):
        parse_vocabulary(json.dumps(json.loads(vocabulary.to_json()) | {"version": 2}), "stored")


def test_the_fingerprint_follows_the_ids_and_not_the_layout(tmp_path):
    before = read_tokenizer_folder(write_tokenizer(tmp_path, "dated")).fingerprint
    path = write_tokenizer(tmp_path, "base") / "tokenizer.json"
    edit(path, lambda file: file["model"].update(merges=[" ".join(pair) for pair in file["model"]["merges"]]))
    assert read_tokenizer_folder(tmp_path).fingerprint == before
    edit(path, lambda file: file["model"]["merges"].pop())
    assert read_tokenizer_folder(tmp_path).fingerprint != before


def test_a_stored_vocabulary_of_version_1_keeps_its_ids_and_fingerprints():
    vocabulary = read_vocabulary(Path(__file__).with_name("pretrained-version-1.json"))
    ids = vocabulary.template.prompt(Chat([Message("user", "The keeper")]))
    assert (vocabulary.fingerprint, vocabulary.template.fingerprint, ids) == (
        "32f8d78a0b10c02f",
        "b690807f00b0f6e9",
        [1, 431, 415, 426, 312, 281, 263, 347, 417],
    )


def test_a_files_own_truncation_and_padding_are_not_applied(tmp_path):
    expected = read_tokenizer_folder(write_tokenizer(tmp_path, "base")).encode("one two three").tolist()
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 50}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "!"}
    edit(tmp_path / "tokenizer.json", lambda file: file.update(truncation=truncation, padding=padding))
    assert read_tokenizer_folder(tmp_path).encode("one two three").tolist() == expected


def test_encode_reports_a_byte_that_has_no_token(gabctl, tmp_path):
    path = write_tokenizer(tmp_path, "base") / "tokenizer.json"
    edit(path, lambda file: file["model"]["vocab"].update({"unused": file["model"]["vocab"].pop("Ą")}))
    assert r"lacks 2 of the text's characters, such as '\x04'" in gabctl("encode", "-v", path, stdin="a\4b\4").stderr


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda file: file["model"].update(type="Unigram"), "Unigram"),
        (lambda file: file.update(decoder=None), "neither byte-level"),
        (lambda file: file["model"]["vocab"].update(huge=10**9), "vocab"),
        (lambda file: file["model"]["merges"].append(["no", "such"]), "cannot be used"),
        (lambda file: file.pop("model"), "model"),
    ],
)
def test_a_tokenizer_that_cannot_be_run_is_refused_with_the_cause(gabctl, tmp_path, change, cause):
    path = write_tokenizer(tmp_path, "base") / "tokenizer.json"
    edit(path, change)
    assert cause in gabctl("encode", "-v", path, "--text", "a", status=2).stderr
