"""Small corpora, and reading back what `shard` made of them."""

import json
import random
from pathlib import Path

import numpy as np

from gabctl.data import open_shards
from gabctl.tokenizer import read_vocabulary
from tests.conftest import FIXTURES

INPUTS = Path(__file__).parent / "inputs"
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


def learnt(gabctl, *arguments, **options):
    """The rows that `shard` makes, as text with the scored tokens in «»."""
    texts = []
    for ids, scored in shard(gabctl, *arguments, "--val-fraction", 0, **options).train:
        if scored is None:
            texts.append(VOCABULARY.decode(ids[:-1]).decode())
            continue
        runs = np.split(ids, np.flatnonzero(np.diff(scored)) + 1)
        parts = [VOCABULARY.decode(run).decode() for run in runs]
        texts.append("".join(f"«{part}»" if index % 2 else part for index, part in enumerate(parts)))
    return texts


def exchange(question, reply, scored=True):
    return f"<|user|>{question}<|end|><|assistant|>" + (f"«{reply}<|end|>»" if scored else f"{reply}<|end|>")


def turns(*pairs, role="role", content="content"):
    return [{role: who, content: what} for who, what in pairs]


def rows(split):
    return [tuple(row.ids.tolist()) for row in split]


def stream(documents):
    return [number for text in documents for number in (*VOCABULARY.encode(text, plain=True).tolist(), END_OF_TEXT)]


def folder_bytes(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}
