"""One continuation of a prompt, from the request to its finished text."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from gabctl import ops
from gabctl.infer.logprobs import TokenLogprob
from gabctl.infer.settings import SettingError, Settings
from gabctl.infer.text import TextStream
from gabctl.tokenizer import ChatTemplate, Vocabulary
from gabctl.tokenizer.markers import END_THINK, THINK

Finish = Literal["stop", "length", "cancelled"]

REPETITION_WINDOW = 64  # the latest tokens, which the repetition penalty looks at
_OPENING = THINK.encode()


class Piece(NamedTuple):
    """A stretch of a reply's text, ready to show."""

    text: str
    thinking: bool
    tokens: range  # the positions in the reply of the answer's tokens that it completes


class Reply:
    """The engine feeds it tokens; it decides where the trace and the text end, and appends to `pieces`."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Sequence[int],
        settings: Settings,
        *,
        room: int | None = None,
        chat: bool = False,
        variant: int = 0,
        logprobs: int | None = None,
        score_prompt: bool = False,
    ) -> None:
        """Without a `room` to stay in, it goes on past the context. Each `variant` of a seed is another sample.

        `logprobs` asks for every token's log-probability, with that many alternatives.
        """
        self.vocabulary, self.prompt, self.settings = vocabulary, prompt, settings
        self.limit = settings.max_tokens if room is None else min(settings.max_tokens, room)
        self.logprobs, self.score_prompt = logprobs, score_prompt
        self.tokens: list[int] = []  # without the one that ends it
        self.pieces: list[Piece] = []
        self.offsets: dict[int, int] = {}  # by position: where in the answer a token's text starts
        self.token_logprobs: list[TokenLogprob] = []
        self.prompt_logprobs: list[TokenLogprob] = []  # from the second token on
        self.cached = 0  # tokens of the prompt that were not computed again
        self.finish: Finish | None = None
        self.end_token: int | None = None
        self.has_trace = False  # one that was closed

        self._template = template = vocabulary.template if chat else None
        self._ends = (template or vocabulary).stop_ids
        self._answer = TextStream(settings.stop, template.lead(prompt) if template else "")
        self._answer_start = self._shown = 0
        self._trace: TextStream | None = None  # while it is open
        self._closing: list[int] = []  # the ids that close it
        self._may_think = chat  # until the first tokens show that no trace opens
        self.primed = template is not None and template.primes(prompt)
        self._budget = _trace_budget(settings.think_budget, self.limit)
        self._random = np.random.default_rng(None if settings.seed is None else [settings.seed % 2**64, variant])
        self._shifts = _first_shifts(settings, vocabulary.size)
        self._top_k = min(settings.top_k or vocabulary.size, vocabulary.size)
        if template and self.primed:
            self._open_trace(template)

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces if not piece.thinking)

    @property
    def thinking(self) -> str | None:
        return "".join(piece.text for piece in self.pieces if piece.thinking) if self.has_trace else None

    @property
    def token_ids(self) -> list[int]:
        """The new ids, less those that hold nothing but a stop string."""
        return self.tokens[: self._shown] if self.met_stop_string else self.tokens

    @property
    def met_stop_string(self) -> bool:
        return self._answer.stopped

    @property
    def history_ids(self) -> list[int]:
        """The ids as generated, for the turn in a conversation. A trace that was never closed loses its marker."""
        if self.has_trace:
            return [self.prompt[-1]] * self.primed + self.tokens
        return self.tokens[self._answer_start :]

    @property
    def forced(self) -> int | None:
        """The token that comes next whatever the model says."""
        over = len(self.tokens) - max(self._budget, self._answer_start)
        return self._closing[min(over, len(self._closing) - 1)] if self._trace is not None and over >= 0 else None

    @property
    def can_run_ahead(self) -> bool:
        """Whether the draw after next can be made without knowing the next token."""
        settings = self.settings
        penalised = settings.repetition_penalty != 1 or settings.frequency_penalty or settings.presence_penalty
        return not (self.finish or penalised or self.forced is not None) and len(self.tokens) + 1 < self.limit

    def draw(self) -> ops.Draw:
        settings, repeated = self.settings, None
        if settings.repetition_penalty != 1:
            recent = [*self.prompt[-REPETITION_WINDOW:], *self.tokens[-REPETITION_WINDOW:]][-REPETITION_WINDOW:]
            repeated = np.fromiter(set(recent) - self._ends, np.int32)  # else earlier turns would discourage ending
        return ops.Draw(
            float(settings.temperature),
            self._top_k,
            float(settings.top_p),
            float(settings.min_p),
            self._random.random(),
            repeated if repeated is not None and repeated.size else None,
            settings.repetition_penalty,
            self._shifts,
        )

    def accept(self, token: int) -> None:
        if not self.limit:
            return self.end("length")
        if token in self._ends:
            self.end_token = token
            return self.end("stop")
        if self._shifts is not None:
            self._shifts[token] -= self.settings.frequency_penalty
            if self.settings.presence_penalty and token not in self.tokens:
                self._shifts[token] -= self.settings.presence_penalty
        self.tokens.append(token)
        if self._template and self._may_think:
            self._look_for_trace(self._template)
        elif self._template and self._trace is not None:
            self._add_to_trace(self._template, self._trace, token)
        else:
            self._add_to_answer(len(self.tokens) - 1)
        if self._answer.stopped or len(self.tokens) >= self.limit:
            self.end("length")
        return None

    def end(self, reason: Finish) -> None:
        if self._may_think or self._trace is not None:
            self._answer_after_all()
        self._release(self._answer.add(b"", last=True), last=True)
        self.finish = "stop" if self._answer.stopped else reason

    def _look_for_trace(self, template: ChatTemplate) -> None:
        """Hold the first tokens back for as long as they may be spelling the start of a trace."""
        if template.spells_traces:
            start = self.vocabulary.decode(self.tokens).lstrip()
            if start.startswith(_OPENING):
                return self._open_trace(template, start.removeprefix(_OPENING))
            if _OPENING.startswith(start) and len(self.tokens) <= len(_OPENING):
                return None
        elif template.trace and self.tokens == [template.trace.open]:
            return self._open_trace(template)
        return self._answer_after_all()

    def _answer_after_all(self) -> None:
        """The tokens that were held back, or were taken for a trace that was never closed, are the answer."""
        self._may_think, self._trace = False, None
        for position in range(self._answer_start, len(self.tokens)):
            self._add_to_answer(position)

    def _open_trace(self, template: ChatTemplate, start: bytes = b"") -> None:
        stops = (template.padding.after_trace + END_THINK, END_THINK) if template.spells_traces else ()
        self._trace = TextStream(stops, template.padding.before_trace)
        self._closing = self.vocabulary.encode_utf8(END_THINK.encode(), continues=True).tolist()
        self._may_think, self._answer_start = False, len(self.tokens)
        self._show_trace(self._trace.add(start))

    def _add_to_trace(self, template: ChatTemplate, trace: TextStream, token: int) -> None:
        is_marker = not template.spells_traces and [token] == self._closing
        self._show_trace(trace.add(b"" if is_marker else self.vocabulary.tokens[token], last=is_marker))
        if is_marker or trace.stopped:
            self._trace, self.has_trace, self._answer_start = None, True, len(self.tokens)
            self._answer = TextStream(self.settings.stop, template.padding.before_answer)
            self._release(self._answer.add(trace.rest.partition(END_THINK.encode())[2]))

    def _show_trace(self, text: str) -> None:
        if text:
            self.pieces.append(Piece(text, True, range(0)))

    def _add_to_answer(self, position: int) -> None:
        self.offsets[position] = self._answer.length
        self._release(self._answer.add(self.vocabulary.tokens[self.tokens[position]]))

    def _release(self, text: str, *, last: bool = False) -> None:
        first = max(self._shown, self._answer_start)
        positions = range(first, self._answer_start + len(self.offsets))
        if self._answer.stopped or not last:
            positions = positions[: bisect_left(positions, self._answer.released, key=self.offsets.__getitem__)]
        self._shown = first + len(positions)
        if text or positions:
            self.pieces.append(Piece(text, False, positions))


def _trace_budget(wanted: int | None, limit: int) -> int:
    """The tokens that a trace may take: those asked for if an answer fits after them, or three quarters of all."""
    return wanted if wanted is not None and wanted < limit - 1 else (limit - 1) * 3 // 4


def _first_shifts(settings: Settings, size: int) -> np.ndarray | None:
    if not (settings.logit_bias or settings.frequency_penalty or settings.presence_penalty):
        return None
    shifts = np.zeros(size, np.float32)
    for token, bias in settings.logit_bias.items():
        if not 0 <= token < size:
            raise SettingError("logit_bias", f"names the id {token}, but the vocabulary ends at {size - 1}.")
        shifts[token] = bias
    return shifts
