import io
import json
import random
import unicodedata
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gabctl.errors import InputError
from gabctl.tokenizer import BytePairs, read_vocabulary, streams
from gabctl.tokenizer.gab import training
from gabctl.tokenizer.gab.counting import PieceCounts
from gabctl.tokenizer.gab.kernels import kernel
from gabctl.tokenizer.gab.letters import LETTERS
from gabctl.tokenizer.gab.splitting import split
from gabctl.tokenizer.texts import MARKED, Texts
from tests.conftest import FIXTURES
from tests.tokenizer import literal

SHAKESPEARE = read_vocabulary(FIXTURES / "shakespeare-1000.vocab.json")
# Markers that start with each kind of character, hold white space, and are prefixes of one another.
ODD_MARKERS = ["END!", "7up", " <a>", "\n### b:", "é→", "😀!", "<|end|>x"]
RESERVED = literal.USUAL + ODD_MARKERS
AWKWARD = [*RESERVED, *" \n\r\t\v\0a1.<|é你😀\u0301\u00a0", "  ", "aaa", "the", "<|end", "Привет", "ab" * 30, "1234"]
# Newer versions of Unicode have a few more letters than the tokenizer's fixed list.
KNOWN = {chr(point) for letters in LETTERS for point in letters}
SAME_UNICODE = unicodedata.unidata_version.startswith(("14.", "15."))
characters = st.characters(codec="utf-8").filter(lambda c: SAME_UNICODE or literal.is_letter(c) == (c in KNOWN))
texts = st.lists(st.sampled_from(AWKWARD) | characters, max_size=60).map("".join)


def learn(documents, size, extra=(), weight=1):
    start = training.reserve(extra)
    counts = PieceCounts(start.rules)
    for document in documents:
        part = PieceCounts(start.rules)
        part.add(Texts.of([document.encode()], [MARKED]))
        part.counts[:] *= weight
        counts.absorb(part)
    return training.learn_merges(counts, start, size)


@kernel
def compiled_split(text, begin, end, rules, marked, bounds):
    return split(text, begin, end, rules, marked, bounds)


def compiled_pieces(text, rules, room):
    data, bounds, pieces, done = text.encode(), np.empty(room, np.int64), [], 0
    while done < len(data):
        count = compiled_split(np.frombuffer(data, np.uint8), done, len(data), rules, True, bounds)
        pieces += [data[bounds[i] : bounds[i + 1]].decode() for i in range(count)]
        done = int(bounds[count])
    return pieces


def compiled_ids(vocabulary, text, plain=False):
    return vocabulary.encode_rows(Texts.of([text.encode()], [0 if plain else MARKED]))[0].tolist()


@pytest.fixture(scope="module")
def odd():
    return learn(["".join(random.Random(0).choices(AWKWARD, k=3000))], 520, ODD_MARKERS)


@pytest.mark.parametrize("case", json.loads((FIXTURES / "tokenizer-cases.json").read_text()), ids=lambda c: c["text"])
def test_published_cases(case):
    text = case["text"]
    assert [piece.decode() for piece in SHAKESPEARE.pieces(text.encode())] == case["pieces"]
    assert literal.split(text, literal.USUAL) == case["pieces"]
    assert SHAKESPEARE.encode(text).tolist() == compiled_ids(SHAKESPEARE, text) == case["ids"]
    assert SHAKESPEARE.encode(text, plain=True).tolist() == compiled_ids(SHAKESPEARE, text, True) == case["ids_plain"]
    assert SHAKESPEARE.decode(case["ids"]) == text.encode()


def test_every_character_of_unicode_splits_by_the_rules():
    every = [chr(point) for point in range(0x110000) if not 0xD800 <= point < 0xE000]
    basic = "".join(f" {c}a" for c in every[:0xF800] if SAME_UNICODE or literal.is_letter(c) == (c in KNOWN))
    assert compiled_pieces(basic, SHAKESPEARE.rules, 1024) == literal.split(basic)
    assert compiled_pieces("".join(every[0xF800:]), SHAKESPEARE.rules, 1024) == every[0xF800:]


@given(text=texts, room=st.integers(2, 9))
def test_splitting_follows_the_rules(odd, text, room):
    expected = literal.split(text, RESERVED)
    assert [piece.decode() for piece in odd.pieces(text.encode())] == expected
    assert compiled_pieces(text, odd.rules, room) == expected


@given(text=texts, plain=st.booleans())
def test_encoding_follows_the_rules(odd, text, plain):
    text *= 3  # a piece is merged, and then found in the cache
    expected = literal.encode(text, () if plain else RESERVED, odd.pairs)
    assert odd.encode(text, plain=plain).tolist() == compiled_ids(odd, text, plain) == expected
    assert odd.decode(expected) == text.encode()


@given(documents=st.lists(texts, min_size=1, max_size=4), size=st.integers(335, 420))
def test_training_follows_the_rules(documents, size):
    assert learn(documents, size, ODD_MARKERS).pairs == literal.train(documents, size, RESERVED)


@pytest.mark.parametrize("plain", [False, True])
def test_no_chunk_boundary_changes_the_ids(odd, plain, monkeypatch):
    text = "".join(random.Random(0).choices(AWKWARD, k=60_000))
    monkeypatch.setattr(streams, "CHUNK_BYTES", 1001)
    chunks = list(streams.encode_stream(odd, io.BytesIO(text.encode()), "", plain=plain))
    assert sum(len(chunk) > 0 for chunk in chunks) > 10
    assert np.concatenate(chunks).tolist() == odd.encode(text, plain=plain).tolist()


@given(text=texts, size=st.sampled_from([7, 16, 23]))
def test_no_chunk_boundary_changes_the_decoded_text(odd, text, size):
    printed = io.BytesIO(" ".join(map(str, odd.encode(text))).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "CHUNK_BYTES", size)
        assert b"".join(streams.decode_stream(odd, printed, "")) == text.encode()


def test_more_pieces_than_the_cache_holds_keep_their_ids():
    letters = np.random.default_rng(0).integers(ord("a"), ord("z"), (700_000, 6), np.uint8)
    letters[:, 0] = ord(" ")
    text = letters.tobytes().decode()
    ids = SHAKESPEARE.encode(text * 2)
    assert SHAKESPEARE.decode(ids[: len(ids) // 2]) == text.encode()
    assert np.array_equal(*np.split(ids, 2))


@pytest.mark.parametrize("letters", ["ab", "aбé", "的一是了"])
def test_new_pieces_of_every_length_merge_by_the_rules(letters):
    chance = random.Random(0)
    words = ["".join(chance.choices(letters, k=chance.randint(1, 50))) for _ in range(1500)]
    vocabulary = learn([" ".join(words[:500])], 700)
    expected = [number for word in words for number in vocabulary.encode(" " + word).tolist()]
    text = "".join(" " + word for word in words)
    assert compiled_ids(vocabulary, text * 4) == expected * 4
    assert compiled_ids(vocabulary, text[:1000]) == literal.encode(text[:1000], (), vocabulary.pairs)


def test_merges_across_the_edges_of_characters_keep_their_turn():
    chance = random.Random(0)
    for _ in range(30):
        words = ["".join(chance.choices(chance.choice(["aбé", "的一是了"]), k=chance.randint(1, 4))) for _ in range(80)]
        pairs = []
        for word in words[:50]:
            ids = literal.encode(f" {word}", (), pairs)
            pairs += [chance.choice(list(pairwise(ids)))] if len(ids) > 1 else []
        text = " ".join(words)
        assert compiled_ids(BytePairs((), pairs), text) == literal.encode(text, (), pairs)


def test_a_word_of_a_million_letters_is_learnt_and_encoded():
    word = "a" * (1 << 20)
    vocabulary = learn([word], 400)
    assert vocabulary.pairs[49:] == [(97, 97), *((number, number) for number in range(305, 323))]
    assert vocabulary.encode(word + "a").tolist() == [323, 323, 97]


def test_counts_beyond_32_bits_do_not_wrap_around():
    documents = ["ab ab ab ab cd cd cd", "xy xy"]
    assert learn(documents, 310, weight=1 << 30).pairs == literal.train(documents * 2, 310)


def test_ids_beyond_16_bits_do_not_wrap_around():
    pairs = [(left, right) for left in range(256) for right in range(256)]
    vocabulary = BytePairs((), [*pairs, (256 + 97 * 256 + 98, 99)])
    text = "abc,abcabcabcabc,ÿ," * 9
    assert compiled_ids(vocabulary, text) == vocabulary.encode(text).tolist()
    assert compiled_ids(BytePairs((), [*pairs[:97], *[(0, 0)] * 70_000, (97, 98)]), "ab," * 9) == [70_353, 44] * 9


def test_the_usual_markers_get_their_published_ids():
    assert [training.reserve().marker(name) for name in literal.USUAL] == [262, 273, 278, 286, 292, 299, 304]


@pytest.mark.parametrize(("name", "cause"), [("####", "one id"), ("SYSTEM", "plain text"), ("", "1 to 128")])
def test_unusable_markers_are_refused(name, cause):
    with pytest.raises(InputError, match=cause):
        training.reserve([name])
