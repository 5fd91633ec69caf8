import json
import subprocess
import sys
from pathlib import Path

import pytest

from gabctl.tokenizer import read_vocabulary
from tests.conftest import FIXTURES
from tests.tokenizer import literal

VOCAB = FIXTURES / "shakespeare-1000.vocab.json"
STORY = "The keeper lit the lamp. The ships saw the lamp, and the keeper saw the ships.\n" * 3


@pytest.mark.parametrize("text", ["", "\ufeffa\r\nb\0 😀<|end|>\n", "naïve 你好 " * 9000], ids=["empty", "odd", "long"])
@pytest.mark.parametrize("flags", [(), ("--json",), ("--plain",)])
def test_decode_returns_what_encode_was_given(gabctl, text, flags):
    ids = gabctl("encode", "-v", VOCAB, *flags, stdin=text).stdout
    assert gabctl("decode", "-v", VOCAB, stdin=ids).stdout == text.encode()


def test_encode_prints_ids_json_or_tokens(gabctl):
    arguments = "encode", "-v", VOCAB, "--text", "Hello<|end|>\x1b"
    assert gabctl(*arguments).text == "72 456 111 278 27\n"
    assert gabctl(*arguments, "--json").json == {"ids": [72, 456, 111, 278, 27]}
    assert gabctl(*arguments, "--show").text == "H│ell│o│<|end|>│\\x1b│\n"


def test_a_short_text_is_encoded_without_the_compiler():
    program = "import sys; from gabctl.cli import app; app.run(sys.argv[1:]); print('numba' in sys.modules)"
    arguments = [sys.executable, "-c", program, "encode", "-v", VOCAB, "--text", "Hello"]
    assert subprocess.check_output(arguments, text=True).split() == ["72", "456", "111", "False"]


@pytest.mark.parametrize(
    ("command", "given", "cause"),
    [
        ("encode", b"ok \xff", "stdin, byte offset 3"),
        ("encode", "hi".encode("utf-16"), "UTF-16"),
        ("decode", b"1 two", "'two' is not an id"),
        ("decode", b"-1", "'-1' is not an id"),
        ("decode", b"1000", "ids are 0 to 999"),
    ],
)
def test_bad_input_is_explained(gabctl, command, given, cause):
    assert cause in gabctl(command, "-v", VOCAB, stdin=given, status=2).stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"reserved": [], "merges": [[1, 256]]}', "two earlier ids"),
        (json.dumps({"reserved": [], "merges": [[n, n] for n in range(255, 300)]}), "MiB of text"),
        ('{"a": 0, "b": 2}', "once each"),
        ('{"hello": 0}', "neither"),
    ],
)
def test_a_bad_vocabulary_is_refused(gabctl, content, cause):
    Path("vocab.json").write_text(content)
    assert cause in gabctl("encode", "-v", "vocab.json", "--text", "a", status=2).stderr


def test_train_bpe_writes_the_published_format_and_keeps_an_existing_file(gabctl):
    arguments = "train-bpe", "-", "-o", "vocab.json", "--vocab-size", 330, "--reserve", "<|tool|>"
    gabctl(*arguments, stdin=STORY)
    reserved = [*literal.USUAL, "<|tool|>"]
    merges = [list(pair) for pair in literal.train([STORY], 330, reserved)]
    expected = {"reserved": sorted(reserved, key=len, reverse=True), "merges": merges}
    assert json.loads(Path("vocab.json").read_text()) == expected
    assert "--force" in gabctl(*arguments, stdin=STORY + " zebra" * 9, status=2).stderr
    assert "from 305" in gabctl("train-bpe", "-", "-o", "small.json", "--vocab-size", 300, status=2).stderr


def test_train_bpe_learns_from_conversations_too(gabctl):
    record = json.dumps({"question": STORY, "answer": "zebra zebra zebra"})
    gabctl("train-bpe", "-", "--vocab-size", 500, stdin=record)
    assert read_vocabulary("vocab.json").pairs == literal.train([STORY, "zebra zebra zebra"], 500)


def test_a_sample_comes_from_across_the_inputs(gabctl):
    Path("first.txt").write_text("apple pie\n" * 50_000)
    arguments = "train-bpe", "first.txt", "-", "--vocab-size", 400, "--max-bytes", "100kB", "--json"
    assert 80_000 < gabctl(*arguments, stdin="zebra run\n" * 50_000).json["bytes"] < 133_000
    assert {b"apple", b"zebra"} <= set(read_vocabulary("vocab.json").tokens)


def test_a_character_vocabulary_turns_unknown_characters_into_newlines(gabctl):
    gabctl("train-bpe", "-", "--chars", stdin="cabé")
    assert json.loads(Path("vocab.json").read_text()) == {"\n": 0, "a": 1, "b": 2, "c": 3, "é": 4}
    assert gabctl("encode", "-v", "vocab.json", "--text", "é?😀a").text == "4 0 0 1\n"


def test_encode_counts_the_characters_that_a_vocabulary_lacks(gabctl):
    done = gabctl("encode", "-v", FIXTURES / "tiny-wikigpt", "--text", "a 你好你")
    assert "lacks 3 of the text's characters, such as '你', '好'" in done.stderr
    assert not gabctl("encode", "-v", FIXTURES / "tiny-wikigpt", "--text", "a\na").stderr
