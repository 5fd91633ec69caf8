"""The questions of a run, as prompts, and which of them are held out."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64

from gabctl.data import Reading, read_conversations, read_records
from gabctl.errors import InputError
from gabctl.infer.answers.asking import Question, usual_thinking
from gabctl.infer.conversation import Conversation, TooLongError
from gabctl.infer.one_shot import last_question
from gabctl.infer.prompts import read_prompts
from gabctl.infer.question_files import is_plain_list
from gabctl.tokenizer import Chat, Message, Vocabulary
from gabctl.train.recipe.grpo_table import GrpoSettings
from gabctl.train.recipe.schema import Notes


class Entry(NamedTuple):
    """A question as its file has it."""

    number: int  # from 1
    chat: Chat  # up to the reply
    expected: Message | None
    record: dict[str, Any]

    @property
    def text(self) -> str:
        return last_question(self.chat)

    @property
    def wording(self) -> str:
        return "\n".join(message.content for message in self.chat.messages)

    @property
    def place(self) -> str:
        return f"question {self.number:,} ({self.text[:60]!r})"


class Prompted(NamedTuple):
    entry: Entry
    ids: np.ndarray
    think: bool | None


def answered_questions(files: Sequence[str], reading: Reading) -> Iterator[Entry]:
    for number, chat in enumerate(read_conversations(files, reading), 1):
        entry = Entry(number, *(question := Question.of(chat)), {})
        if question.expected.tool_calls:
            raise InputError(f"the reply to {entry.place} calls a tool, which --match cannot judge. Use --reward.")
        yield entry


def open_questions(files: Sequence[str], reading: Reading) -> Iterator[Entry]:
    """With their records, for a reward function. A text file has a question on each line."""
    records: Iterable[tuple[Chat, dict[str, Any]]]
    if len(files) == 1 and is_plain_list(path := Path(files[0])) and path.is_file():
        records = ((Chat([Message("user", line)]), {"question": line}) for line in read_prompts(path))
    else:
        records = read_records(files, reading)
    for number, (chat, record) in enumerate(records, 1):
        last = chat.messages[-1]
        asked, expected = Question.of(chat) if last.role == "assistant" and last.scored else (chat, None)
        yield Entry(number, asked, expected, record)


def prompted(
    entries: Sequence[Entry], vocabulary: Vocabulary, context: int, settings: GrpoSettings, notes: Notes
) -> Iterator[Prompted]:
    """Those that fit the context, asked as `eval --answers` asks them."""
    vocabulary.template.check_think(settings.think)
    too_long = []
    for entry in entries:
        think = usual_thinking(vocabulary.template, entry.expected) if settings.think is None else settings.think
        conversation = Conversation(vocabulary, context, entry.chat.messages, entry.chat.tools, entry.chat.date)
        try:
            ids = conversation.prompt(settings.max_tokens, think=think).ids
        except TooLongError:
            too_long.append(entry)
        except InputError as error:
            raise InputError(f"{entry.place}: {error}") from None
        else:
            yield Prompted(entry, np.array(ids, np.int32), think)
    if too_long:
        cause = f"too long for the context of {context:,} tokens, and left out: {len(too_long):,}"
        notes.append((logging.WARNING, f"{cause}, from {too_long[0].place}."))


def fingerprint(entries: Sequence[Entry], held_out: np.ndarray) -> str:
    digest = xxh3_64(held_out.tobytes())
    for entry in entries:
        digest.update(ascii([entry.wording, entry.expected and entry.expected.content, entry.record]).encode())
    return digest.hexdigest()
