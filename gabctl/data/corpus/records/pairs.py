"""A record with a chosen and a rejected reply, as the ids of both sides."""

import re
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace as changed

from gabctl.data.corpus.records.conversations import read_conversation
from gabctl.data.corpus.records.layout import Layout
from gabctl.data.corpus.records.messages import is_message
from gabctl.data.corpus.records.reading import Reading
from gabctl.data.corpus.records.values import BadRecord, LeftOut, as_json, as_text, is_empty
from gabctl.tokenizer import Chat, Message, Vocabulary
from gabctl.tokenizer.texts import shared_length

type Side = tuple[np.ndarray, np.ndarray]  # the ids of a prompt and a reply, and which of them are the reply's

# A list whose objects have a role and a content, in either order.
_WRITTEN_MESSAGES = re.compile(
    r"""\s*\[\s*\{\s*['"]((role|from)\W+\w+\W+(content|value)|(content|value)\b.*['"](role|from))['"]""", re.DOTALL
)


class Pair(NamedTuple):
    prompt: str  # pairs that have the same one are held out together
    chosen: Side
    rejected: Side
    plain: bool = False  # it is running text, outside the chat template
    as_chat: Pair | None = None  # for running text that may as well be a question and its replies


def _running_text(record: dict[str, Any], layout: Layout, vocabulary: Vocabulary) -> tuple[str, ...] | None:
    """A prompt and two continuations, unless they are a question and two replies.

    They are if they have no field for the prompt, if it is in the model's template already, or if both begin with the
    space that joins them to it.
    """
    names = *layout.question, str(layout.answer), str(layout.rejected)
    if layout.messages or len(names) > 3 or any(type(record[name]) is not str for name in names):
        return None
    *asked, chosen, rejected = (as_text(record[name], name) for name in names)
    if not asked:
        return "", chosen, rejected
    goes_on = chosen[:1] == rejected[:1] == " " and not (layout.system and not is_empty(record[layout.system]))
    return (*asked, chosen, rejected) if goes_on or asked[0].startswith(tuple(vocabulary.markers)) else None


@lru_cache(1)
def _end_of_turn(vocabulary: Vocabulary) -> int:
    ids, scored = vocabulary.template.encode(Chat([Message("user", "a"), Message("assistant", "b")]))
    return int(ids[scored][-1])


def _text_pair(prompt: str, chosen: str, rejected: str, vocabulary: Vocabulary) -> Pair:
    if not chosen.strip() or not rejected.strip():
        raise BadRecord("a reply is empty. Fill it in or remove the record")
    written_out = (prompt + chosen).startswith(tuple(vocabulary.markers))
    end = _end_of_turn(vocabulary) if written_out and vocabulary.can_chat else vocabulary.separator

    def encode(text: str, *, closed: bool) -> np.ndarray:
        ids = vocabulary.with_start(vocabulary.encode(text, plain=not written_out).tolist())
        ended = written_out and not vocabulary.stop_ids.isdisjoint(ids[-2:])  # a line break may follow the marker
        is_open = closed and not ended and end is not None
        return np.array([*ids, end] if is_open else ids, np.int32)

    sides = [encode(prompt + reply, closed=True) for reply in (chosen, rejected)]
    opening = encode(prompt, closed=False) if prompt else sides[0]
    common = min(shared_length(opening.data, side.data) for side in sides)
    if common <= (0 if prompt else len(vocabulary.start_ids)):
        raise BadRecord("the two sides do not begin with a prompt. Name the question's field with --prompt-field")
    first, second = ((ids, np.arange(len(ids)) >= common) for ids in sides)
    return Pair(prompt or vocabulary.decode(sides[0][:common]).decode(errors="replace"), first, second, plain=True)


def _chat_pair(chosen: Chat, rejected: Chat, vocabulary: Vocabulary) -> Pair:
    """The prompt is the messages that both begin with. Every turn of the assistant's after it is scored."""
    first, second = ([changed(message, scored=True) for message in chat.messages] for chat in (chosen, rejected))
    common = next((index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other), None)
    if common is None:
        raise LeftOut("whose replies are the same" if first == second else "in which one side only adds turns")
    if not first[common].role == second[common].role == "assistant":
        raise BadRecord("the two sides have different prompts. Give both the same messages before the reply")
    prompt = [changed(message, scored=message.role != "assistant") for message in first[:common]]
    one, other = (
        vocabulary.template.encode(changed(chosen, messages=prompt + own[common:])) for own in (first, second)
    )
    return Pair("\n".join(message.content.strip() for message in prompt), one, other)


def _messages_or_text(value: Any, name: str) -> Any:
    """A table's cell holds a list of messages as JSON. A reply may be JSON of another kind."""
    if type(value) is str and _WRITTEN_MESSAGES.match(value) and is_message((listed := as_json(value, name))[0]):
        return listed
    return value


def read_pair(record: dict[str, Any], layout: Layout, reading: Reading, vocabulary: Vocabulary) -> Pair:
    sides = str(layout.answer), str(layout.rejected)
    record = record | {name: _messages_or_text(record[name], name) for name in (*layout.question, *sides)}

    def as_chat() -> Pair:
        chosen, rejected = (
            read_conversation(record, layout._replace(answer=name), replace(reading, pairs=False, reply_field=name))
            for name in sides
        )
        return _chat_pair(chosen, rejected, vocabulary)

    texts = _running_text(record, layout, vocabulary)
    pair = _text_pair(texts[0], texts[1], texts[2], vocabulary) if texts else as_chat()
    if np.array_equal(pair.chosen[0], pair.rejected[0]):
        raise LeftOut("whose replies are the same")
    if texts and texts[0].strip() and vocabulary.can_chat and not texts[0].startswith(tuple(vocabulary.markers)):
        return pair._replace(as_chat=as_chat())
    return pair


def read_alike(pairs: list[Pair]) -> list[Pair]:
    """A space before both replies makes no running text where most pairs are conversations, or ask a question."""
    conversations = sum(not pair.plain or pair.prompt.rstrip().endswith("?") for pair in pairs)
    is_chat = 2 * conversations >= len(pairs)
    return [pair.as_chat if is_chat and pair.as_chat else pair._replace(as_chat=None) for pair in pairs]
