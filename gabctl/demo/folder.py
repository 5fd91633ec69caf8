"""The files that the demo starts from, in the formats that a user's own would have."""

import json
from collections.abc import Callable, Iterable
from importlib.resources import files
from itertools import islice
from pathlib import Path
from random import Random

from gabctl.demo import corpus
from gabctl.errors import InputError
from gabctl.files import write_whole

_DOCUMENTS = 30_000
_CONVERSATIONS = 20_000
_QUESTIONS = 200
_NOTE = """This folder was made by `gabctl demo`, and is safe to delete.

stories.jsonl       text to pre-train on
chats.jsonl         conversations to fine-tune on
questions.jsonl     questions that neither of them holds
base.toml           the pre-training recipe
chat.toml           the fine-tuning recipe
vocab.json          the learnt vocabulary
data/               the text and the conversations as tokens
runs/               both training runs
model.safetensors   the finished model, in 8 bits
"""


def _chat(exchanges: Iterable[corpus.Exchange]) -> dict[str, object]:
    messages = []
    for question, trace, answer in exchanges:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": f"<think>{trace}</think>{answer}" if trace else answer})
    return {"messages": messages}


def _json_lines(records: Iterable[object], count: int) -> str:
    return "".join(f"{json.dumps(record)}\n" for record in islice(records, count))


def write_inputs(folder: Path, *, force: bool) -> None:
    """Write the files that are missing, or all of them with `force`. Someone else's folder is refused either way."""
    note = folder / "README.txt"
    ours = note.is_file() and note.read_bytes().startswith(_NOTE.splitlines()[0].encode())
    if folder.exists() and not ours and any(folder.iterdir()):
        raise InputError(f"{folder} holds files that the demo did not write. Choose a new folder with -o.")
    contents: dict[str, Callable[[], str]] = {
        note.name: lambda: _NOTE,
        "base.toml": files(__package__).joinpath("base.toml").read_text,
        "chat.toml": files(__package__).joinpath("chat.toml").read_text,
        "stories.jsonl": lambda: _json_lines(({"text": text} for text in corpus.documents(Random(1))), _DOCUMENTS),
        "chats.jsonl": lambda: _json_lines(map(_chat, corpus.conversations(Random(2))), _CONVERSATIONS),
        "questions.jsonl": lambda: _json_lines(
            (_chat([one]) for one in corpus.unseen_questions(Random(3))), _QUESTIONS
        ),
    }
    for name, make in contents.items():
        if force or not (folder / name).exists():
            with write_whole(folder / name, sync=False) as file:
                file.write(make().encode())
