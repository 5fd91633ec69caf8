"""One continuation of a prompt, from the request to its finished text."""

from bisect import bisect_left
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

from gabctl import ops
from gabctl.infer.logprobs import TokenLogprob
from gabctl.infer.sampler import Sampler
from gabctl.infer.settings import Settings
from gabctl.infer.text import TextStream
from gabctl.tokenizer import ChatTemplate, Vocabulary
from gabctl.tokenizer.markers import END_THINK, THINK
lazy from gabctl.infer.constraints.guide import Guide

Finish = Literal["stop", "length", "cancelled"]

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
        think: bool | None = None,
        owner: Hashable = None,
        variant: int = 0,
        logprobs: int | None = None,
        score_prompt: bool = False,
    ) -> None:
        """Without a `room` to stay in, it goes on past the context. Each `variant` of a seed is another sample.

        `logprobs` asks for every token's log-probability, with that many alternatives. If `think` is False, no trace
        starts. Only replies with equal `owner`s reuse each other's cached tokens.
        """
        self.vocabulary, self.prompt, self.settings = vocabulary, prompt, settings
        self.limit = settings.max_tokens if room is None else min(settings.max_tokens, room)
        self.logprobs, self.score_prompt, self.owner = logprobs, score_prompt, owner
        self.tokens: list[int] = []  # without the one that ends it
        self.pieces: list[Piece] = []
        self.offsets: dict[int, int] = {}  # by position: where in the answer a token's text starts
        self.token_logprobs: list[TokenLogprob] = []
        self.prompt_logprobs: list[TokenLogprob] = []  # from the second token on
        self.cached = 0  # tokens of the prompt that were not computed again
        self.drafted = self.accepted = 0  # tokens that speculation guessed, and guessed right
        self.finish: Finish | None = None
        self.end_token: int | None = None
        self.has_trace = False  # one that was closed

        self._template = template = vocabulary.template if chat else None
        self._ends = (template or vocabulary).stop_ids
        self._sampler = Sampler(settings, vocabulary.size, prompt, self._ends, variant)
        self._guide = Guide(settings.constraint, self._ends) if settings.constraint else None
        self._start_answer(template.lead(prompt) if template else "")
        self._answer_start = self._shown = 0
        self._trace: TextStream | None = None  # while it is open
        self._closing = vocabulary.encode_utf8(END_THINK.encode(), continues=True).tolist() if chat else []
        self._may_think = chat  # until the first tokens show that no trace opens
        self._thinking_off = settings.thinks(think) is False
        self.primed = template is not None and template.primes(prompt)
        self._budget = 0 if self._thinking_off else _trace_budget(settings.think_budget, self.limit)
        if self._guide:
            self._budget = min(self._budget, self.limit - self._guide.reserve - len(self._closing))
        if template and self.primed:
            self._open_trace(template)
        elif template and template.trace and self._thinking_off and not template.spells_traces:
            self._sampler.forbid(template.trace)

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces if not piece.thinking)

    @property
    def thinking(self) -> str | None:
        if self._thinking_off or not self.has_trace:
            return None
        return "".join(piece.text for piece in self.pieces if piece.thinking)

    @property
    def error(self) -> str | None:
        """Why its constraint could not be followed to the end."""
        return self._guide.error if self._guide else None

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

    def draw(self) -> ops.Draw:
        if not self._guide or self._trace is not None:
            return self._sampler.draw()
        shifts = self._guide.shifts(spaced=self._spaced)
        if self._may_think and self._template and self._template.trace and self._budget > 0:
            shifts[self._template.trace.open] = 0
        return self._sampler.draw(shifts)

    def settle(self, drawn: int) -> int:
        """The token to `accept`: the one drawn, unless a trace or a constrained answer has to be closed."""
        if self._trace is not None:
            if self._guide and drawn in self._ends:  # the answer is still owed
                self._budget = min(self._budget, len(self.tokens))
            return drawn if (forced := self.forced) is None else forced
        if not self._guide or self._opens_trace(drawn):
            return drawn
        return self._guide.take(drawn, self.limit - len(self.tokens) - 1)

    def accept(self, token: int) -> None:
        guide = self._guide
        if not self.limit or self.error:
            return self.end("length")
        if token in self._ends:
            self.end_token = token
            return self.end("length" if guide and guide.took_over else "stop")
        self._sampler.note(token)
        self.tokens.append(token)
        if self._template and self._may_think:
            self._look_for_trace(self._template)
        elif self._template and self._trace is not None:
            self._add_to_trace(self._template, self._trace, token)
        else:
            self._add_to_answer(len(self.tokens) - 1)
        if guide and guide.done:
            self.end("length" if guide.took_over else "stop")
        elif self._answer.stopped or len(self.tokens) >= self.limit:
            self.end("length")
        return None

    def end(self, reason: Finish) -> None:
        if self._may_think or self._trace is not None:
            self._answer_after_all()
        self._release(self._answer.add(b"", last=True), last=True)
        self.finish = "stop" if self._answer.stopped else reason

    def _opens_trace(self, token: int) -> bool:
        trace = self._template.trace if self._template else None
        return self._may_think and trace is not None and token == trace.open

    def _look_for_trace(self, template: ChatTemplate) -> None:
        """Hold the first tokens back for as long as they may be spelling the start of a trace."""
        if template.spells_traces and not self._guide:
            start = self.vocabulary.decode(self.tokens).lstrip()
            if start.startswith(_OPENING):
                return self._open_trace(template, start.removeprefix(_OPENING))
            if _OPENING.startswith(start) and len(self.tokens) <= len(_OPENING):
                return None
        elif self._opens_trace(self.tokens[0]):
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
        self._may_think, self._answer_start = False, len(self.tokens)
        self._show_trace(self._trace.add(start))

    def _add_to_trace(self, template: ChatTemplate, trace: TextStream, token: int) -> None:
        is_marker = not template.spells_traces and [token] == self._closing
        self._show_trace(trace.add(b"" if is_marker else self.vocabulary.tokens[token], last=is_marker))
        if is_marker or trace.stopped:
            # A model whose trace was cut short may yet close it itself.
            cut_short = len(self.tokens) > max(self._budget, self._answer_start)
            self._trace, self.has_trace, self._answer_start = None, True, len(self.tokens)
            self._start_answer(template.padding.before_answer, END_THINK * cut_short)
            if not self._guide:
                self._release(self._answer.add(trace.rest.partition(END_THINK.encode())[2]))

    def _show_trace(self, text: str) -> None:
        if text and not self._thinking_off:
            self.pieces.append(Piece(text, True, range(0)))

    def _start_answer(self, padding: str, omitted: str = "") -> None:
        """A constrained answer may start with white space only where a model expects to, and it is never shown."""
        self._spaced, stops = bool(padding) or not self._template, self.settings.stop
        self._answer = TextStream(stops, trim=True) if self._guide else TextStream(stops, padding, omitted)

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
