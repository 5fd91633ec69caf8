"""The chat template, for training data and for prompts alike."""

from collections.abc import Iterable

import msgspec
import numpy as np

from gabctl.errors import InputError
from gabctl.tokenizer.texts import STAND_INS
from gabctl.tokenizer.vocabulary import Vocabulary, to_utf8

USER, ASSISTANT, END, THINK, END_THINK = "<|user|>", "<|assistant|>", "<|end|>", "<think>", "</think>"
ROLES = ("system", "user", "assistant")
_USER_TURN = STAND_INS[USER] + b"%b" + STAND_INS[END]
_REPLY = STAND_INS[ASSISTANT] + b"%b" + STAND_INS[END]
_TRACE = STAND_INS[THINK] + b"%b" + STAND_INS[END_THINK] + b"%b"


class Message(msgspec.Struct, frozen=True, gc=False):
    """`role` is one of `ROLES`. Only the assistant has `thinking`, its trace."""

    role: str
    content: str
    thinking: str | None = None


def _joined(first: Message, second: Message) -> Message:
    content = "\n\n".join(filter(None, (first.content, second.content)))
    thinking = "\n\n".join(filter(None, (first.thinking, second.thinking)))
    return Message(second.role, content, thinking or None)


def arrange(messages: Iterable[Message]) -> list[Message]:
    """Alternating turns: system messages open the first user turn, neighbours of one role join, traces are found."""
    turns: list[Message] = []
    system = role = None
    for message in messages:
        if message.role == "system":
            system = _joined(system, message) if system else message
            continue
        if message.role == "assistant" and not message.thinking and message.content.startswith(THINK):
            thinking, closed, answer = message.content.removeprefix(THINK).partition(END_THINK)
            message = Message("assistant", answer, thinking) if closed else message
        if message.role == role:
            turns[-1] = _joined(turns[-1], message)
        else:
            turns.append(message)
            role = message.role
    if system and system.content:
        first = next((index for index, turn in enumerate(turns) if turn.role == "user"), None)
        if first is None:
            turns.insert(0, Message("user", system.content))
        else:
            turns[first] = _joined(system, turns[first])
    return turns


def render(messages: Iterable[Message]) -> bytes:
    """A conversation as UTF-8, with stand-ins for its markers."""
    parts = []
    for turn in arrange(messages):
        text = to_utf8(turn.content)
        if turn.role == "user":
            parts.append(_USER_TURN % text)
        else:
            parts.append(_REPLY % (text if turn.thinking is None else _TRACE % (to_utf8(turn.thinking), text)))
    return b"".join(parts)


def parse_rendered(rendered: bytes) -> list[Message]:
    """The inverse of `render`."""
    turns = []
    for turn in rendered.split(STAND_INS[END])[:-1]:
        trace, _, content = turn[1:].rpartition(STAND_INS[END_THINK])
        role = "user" if turn.startswith(STAND_INS[USER]) else "assistant"
        turns.append(Message(role, content.decode(), trace[1:].decode() if trace else None))
    return turns


def require_markers(vocabulary: Vocabulary, rendered: bytes) -> None:
    """Refuse rendered text that uses a marker which the vocabulary lacks."""
    for name, stand_in in STAND_INS.items():
        if vocabulary.marker(name) is None and stand_in in rendered:
            raise InputError(f"the vocabulary has no {name} marker, which chat needs. Use a BPE one from train-bpe.")


def _encode(vocabulary: Vocabulary, rendered: bytes) -> np.ndarray:
    require_markers(vocabulary, rendered)
    return vocabulary.encode_utf8(rendered, plain=True)


def scored_mask(vocabulary: Vocabulary, ids: np.ndarray) -> np.ndarray:
    """Which ids of whole turns are scored: those after `<|assistant|>`, up to and including its `<|end|>`."""
    opens = np.flatnonzero(ids == vocabulary.marker(ASSISTANT))
    ends = np.flatnonzero(ids == vocabulary.marker(END))
    edges = np.stack([opens, ends[np.searchsorted(ends, opens)]], axis=1).ravel() + 1
    lengths = np.diff(edges, prepend=0, append=len(ids))
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)


def encode_conversation(vocabulary: Vocabulary, messages: Iterable[Message]) -> tuple[np.ndarray, np.ndarray]:
    """A conversation's ids, and the mask of those that fine-tuning scores."""
    ids = _encode(vocabulary, render(messages))
    return ids, scored_mask(vocabulary, ids)


def encode_turn(vocabulary: Vocabulary, message: Message) -> np.ndarray:
    """One turn's ids, from its role's marker to its `<|end|>`."""
    return _encode(vocabulary, render([message]))


def open_reply(vocabulary: Vocabulary, *, think: bool = False) -> np.ndarray:
    """The ids that a reply is generated after."""
    return _encode(vocabulary, STAND_INS[ASSISTANT] + STAND_INS[THINK] * think)
