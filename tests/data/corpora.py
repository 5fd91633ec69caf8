"""Small corpora, and reading back what `shard` made of them."""

import json
import random
from pathlib import Path

from gabctl.data import open_shards
from gabctl.tokenizer import read_vocabulary
from tests.conftest import FIXTURES

VOCAB = FIXTURES / "shakespeare-1000.vocab.json"
VOCABULARY = read_vocabulary(VOCAB)
END_OF_TEXT = 286
_WORDS = ["the", "king", "of", "naïve", "Привет", "你好", "😀", "1234", "so,", "end.\n", '"why?"\n\n', "\\", "[a]", "{"]


def prose(seed, words):
    return " ".join(random.Random(seed).choices(_WORDS, k=words))


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write_documents(name, documents):
    Path(name).write_text(json_lines({"text": document} for document in documents))
    return name


def shard(gabctl, *arguments, out="out", **options):
    result = gabctl("shard", *arguments, "-v", VOCAB, "-o", out, "--force", "--json", **options)
    return result if options.get("status") else open_shards(out)


def rows(split):
    return [tuple(row.ids.tolist()) for row in split]


def stream(documents):
    return [number for text in documents for number in (*VOCABULARY.encode(text, plain=True).tolist(), END_OF_TEXT)]


def folder_bytes(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}
