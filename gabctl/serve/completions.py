"""`/v1/completions`: continuing a text."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

from msgspec import Meta

from gabctl.infer.conversation import TooLongError
from gabctl.infer.logprobs import TokenLogprob
from gabctl.infer.prompts import encode_prompt
from gabctl.infer.reply import Piece, Reply
from gabctl.infer.text import TextStream
from gabctl.serve.refusals import Refusal, refuse_if
from gabctl.serve.requests import MOST_REPLIES, Alternatives, Sampled
from gabctl.serve.responses import Completion, Json, spell
from gabctl.serve.service import Service

COMPLETION_TOKENS = 16  # OpenAI's default


class CompletionRequest(Sampled, kw_only=True):
    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    logprobs: Alternatives | None = None
    echo: bool | None = None
    suffix: str | None = None
    best_of: int | None = None

    def plan(self, service: Service) -> TextCompletion:
        count = self.n or 1
        refuse_if(self.suffix, "suffix", "write towards a suffix")
        refuse_if(self.best_of not in (None, 1, count), "best_of", "choose among its own samples")
        settings = self.settings(service.defaults(COMPLETION_TOKENS), self.max_tokens, self.constraint(service))
        prompts = self._prompts()
        if len(prompts) * count > MOST_REPLIES:
            raise Refusal(f"one request may ask for {MOST_REPLIES} completions at most. Split it.", param="prompt")
        scored = bool(self.echo) and self.logprobs is not None
        owner, replies = self.caller or object(), []
        for prompt in prompts:
            ids = encode_prompt(service.vocabulary, prompt) if isinstance(prompt, str) else prompt
            room = service.context - len(ids)
            if room < min(settings.max_tokens, 1):
                raise TooLongError("the prompt", len(ids), service.context)
            service.vocabulary.decode(ids)  # refuses an id that it lacks
            reply = partial(Reply, service.vocabulary, ids, settings, room=room, owner=owner)
            replies += [reply(variant=n, logprobs=self.logprobs, score_prompt=scored) for n in range(count)]
        return TextCompletion(replies, service.name, count, bool(self.echo))

    def _prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        ids = [item for item in self.prompt if isinstance(item, int)]
        prompts = [item for item in self.prompt if not isinstance(item, int)]
        if (ids and prompts) or [] in prompts:
            raise Refusal("a prompt is a string or a list of one or more ids.", param="prompt")
        return prompts or [ids]


class TextCompletion(Completion):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, replies: list[Reply], model: str, per_prompt: int, echo: bool) -> None:
        super().__init__(replies, model, per_prompt)
        self._echo = echo
        self._prompts: dict[Reply, tuple[str, list[int]]] = {}

    def _prompt(self, reply: Reply) -> tuple[str, list[int]]:
        """Its text, and where each of its tokens starts."""
        if reply not in self._prompts:
            stream, parts, offsets = TextStream(), [], []
            for token in reply.prompt:
                offsets.append(stream.length)
                parts.append(stream.add(reply.vocabulary.tokens[token]))
            self._prompts[reply] = "".join(parts) + stream.add(b"", last=True), offsets
        return self._prompts[reply]

    def _choice(self, reply: Reply) -> Json:
        positions = [position for piece in reply.pieces for position in piece.tokens]
        parts = [*self._opening(reply), self._part(reply, reply.text, positions), *self._closing(reply)]
        lists = [part["logprobs"] for part in parts if part["logprobs"]]
        logprobs = {key: [item for one in lists for item in one[key]] for key in lists[0]} if lists else None
        return {"text": "".join(part["text"] for part in parts), "logprobs": logprobs, "finish_reason": reply.finish}

    def _opening(self, reply: Reply) -> list[Json]:
        if not self._echo:
            return []
        text, offsets = self._prompt(reply)
        return [{"text": text, "logprobs": _logprobs(reply, reply.prompt, [None, *reply.prompt_logprobs], offsets)}]

    def _deltas(self, reply: Reply, piece: Piece) -> list[Json]:
        return [self._part(reply, piece.text, piece.tokens)]

    def _part(self, reply: Reply, text: str, positions: Sequence[int]) -> Json:
        if reply.logprobs is None:
            return {"text": text, "logprobs": None}
        tokens = [reply.tokens[position] for position in positions]
        logprobs = [reply.token_logprobs[position] for position in positions]
        offsets = [len(self._prompt(reply)[0]) + reply.offsets[position] for position in positions]
        return {"text": text, "logprobs": _logprobs(reply, tokens, logprobs, offsets)}

    def _closing(self, reply: Reply) -> list[Json]:
        logprobs = None
        # Scorers ask for one token after an echo and drop the last entry, so even an end marker must have one.
        if reply.score_prompt and reply.end_token is not None:
            offset = len(self._prompt(reply)[0]) + len(reply.text)
            logprobs = _logprobs(reply, [reply.end_token], reply.token_logprobs[-1:], [offset])
        return [{"text": "", "logprobs": logprobs, "finish_reason": reply.finish}]


def _logprobs(
    reply: Reply, tokens: Sequence[int], logprobs: Sequence[TokenLogprob | None], offsets: list[int]
) -> Json | None:
    if reply.logprobs is None:
        return None
    table = reply.vocabulary.tokens
    return {
        "tokens": [spell(table[token]) for token in tokens],
        "token_logprobs": [entry and entry.logprob for entry in logprobs],
        "top_logprobs": [
            entry and {spell(table[other]): value for other, value in [*entry.top, (token, entry.logprob)]}
            for token, entry in zip(tokens, logprobs, strict=True)
        ],
        "text_offset": offsets,
    }
