"""Gab's chat template."""

import json
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from gabctl.errors import InputError
from gabctl.tokenizer.gab.turns import arrange, render
from gabctl.tokenizer.markers import ASSISTANT, END, END_THINK, STAND_INS, THINK, USER
from gabctl.tokenizer.messages import Chat, Message, write_trace
from gabctl.tokenizer.template import ChatTemplate, Trace
from gabctl.tokenizer.texts import Texts
lazy from gabctl.tokenizer.gab.vocabulary import BytePairs

# A noncharacter. The Jinja text puts it inside a marker that someone typed, so that the marker is not matched; an
# exported tokenizer's normalizer, which runs after that matching, takes it out again.
ESCAPE = "\ufdd0"
_LONGEST_CACHED = 8 << 10  # bytes of a turn
_NO_TOOLS = "Gab's chat template cannot hold {}. Use a model whose template has tools, or leave them out."


class GabTemplate(ChatTemplate):
    def __init__(self, vocabulary: BytePairs) -> None:
        self._vocabulary, markers = vocabulary, vocabulary.markers
        self._assistant, self._end = markers[ASSISTANT], markers[END]
        self.stop_ids = vocabulary.stop_ids
        self._encode_cached = lru_cache(2048)(self._encode_text)
        self.trace = Trace(markers[THINK], markers[END_THINK]) if markers.keys() >= {THINK, END_THINK} else None
        self.marker_ids = frozenset([markers[USER], self._assistant, self._end, *(self.trace or ())])
        listed = json.dumps(vocabulary.standalone_markers, ensure_ascii=False)  # llama.cpp's Jinja has no \u escapes
        settings = f'{{%- set markers, escape = {listed}, "{ESCAPE}" -%}}'
        self.jinja = f"{settings}\n{Path(__file__).with_name('chat_template.jinja').read_text('utf-8')}"
        self.fingerprint = "gab"  # shards store it, so it must outlast any rewording of the Jinja text

    def generated(self, message: Message, ids: list[int]) -> Message:
        return replace(message, ids=[self._assistant, *ids, self._end])

    def restored(self, message: Message, ids: list[int]) -> Message:
        spelt = self._vocabulary.decode(ids).decode(errors="replace")
        return replace(message, ids=ids) if spelt == ASSISTANT + write_trace(message) + END else message

    def prompt(self, chat: Chat, think: bool | None = None) -> list[int]:
        self.check_think(think)
        self.prepare(chat)
        turns = arrange(chat.messages)
        ids: list[int] = []
        for turn in turns:
            ids += turn.ids or self._encode_turn(turn)
        if turns and turns[-1].role == "assistant":
            return ids[:-1]
        return [*ids, self._assistant, self.trace.open] if think and self.trace else [*ids, self._assistant]

    def _encode_turn(self, turn: Message) -> list[int]:
        text = render([turn])
        self._check_traces(text)
        return (self._encode_text if len(text) > _LONGEST_CACHED else self._encode_cached)(text).tolist()

    def _encode_text(self, text: bytes) -> np.ndarray:
        return self._vocabulary.encode_utf8(text, plain=True)

    def _check_traces(self, text: bytes) -> None:
        if self.trace is None and STAND_INS[THINK] in text:
            raise InputError(f"the vocabulary has no {THINK} marker, which a trace needs. Make one with train-bpe.")

    def prepare(self, chat: Chat) -> list[bool] | None:
        """Whether each reply is scored, unless all are."""
        if chat.tools:
            raise InputError(_NO_TOOLS.format("tool definitions"))
        all_scored = True
        for message in chat.messages:
            if message.tool_calls or message.role == "tool":
                raise InputError(_NO_TOOLS.format("tool calls or their results"))
            if not message.scored:
                all_scored = False
        return None if all_scored else _scored_replies(chat.messages)

    def encode_rows(self, rows: Texts) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        self._check_traces(rows.text)
        ids, offsets = self._vocabulary.encode_rows(rows)
        # A reply is scored from after its <|assistant|>, up to and including its <|end|>.
        opens, ends = np.flatnonzero(ids == self._assistant), np.flatnonzero(ids == self._end)
        edges = np.stack([opens, ends[np.searchsorted(ends, opens)]], axis=1).ravel() + 1
        scored = np.arange(len(edges) + 1) % 2 == 1  # by stretch between two edges
        for row in np.flatnonzero(rows.prepared).tolist() if len(rows) else ():
            first = np.searchsorted(opens, offsets[row])
            scored[2 * first + 1 :: 2][: len(rows.prepared[row])] = rows.prepared[row]
        return ids, offsets, np.repeat(scored, np.diff(edges, prepend=0, append=len(ids)))


def _scored_replies(messages: Iterable[Message]) -> list[bool]:
    spoken = [message for message in messages if message.role != "system"]
    if any(one.role == other.role == "assistant" and one.scored != other.scored for one, other in pairwise(spoken)):
        raise InputError("two replies in a row make one turn, but only one of them is scored. Give them one weight.")
    return [turn.scored for turn in arrange(spoken) if turn.role == "assistant"]
