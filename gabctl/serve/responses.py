"""Replies in the shapes of OpenAI's API, whole or as server-sent events."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Any

import msgspec

from gabctl.infer.logprobs import TokenLogprob
from gabctl.infer.reply import Piece, Reply
from gabctl.infer.text import TextStream
from gabctl.serve.requests import Plan
from gabctl.serve.service import Submission

Json = dict[str, Any]


def _spell(token: bytes) -> str:
    """A token's text, or its bytes if it holds part of a character."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def _positions(pieces: Sequence[Piece]) -> list[int]:
    return [position for piece in pieces for position in piece.tokens]


class Completion(ABC):
    prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, plan: Plan, model: str, per_prompt: int) -> None:
        self._replies, self._per_prompt = plan.replies, per_prompt
        self._head: Json = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        if plan.dropped:
            self._head["dropped_messages"] = plan.dropped

    async def whole(self, submission: Submission) -> Json:
        await submission.news.wait()
        if submission.failure:
            raise submission.failure
        choices = [
            {"index": index, **self._choice(reply), "finish_reason": reply.finish}
            for index, reply in enumerate(self._replies)
        ]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    async def events(self, submission: Submission, with_usage: bool) -> AsyncIterator[bytes]:
        """An event for each piece; those that are ready together leave in one write."""
        head = {**self._head, "object": self.chunk_object} | ({"usage": None} if with_usage else {})
        sent: dict[int, int | None] = dict.fromkeys(range(len(self._replies)))  # pieces, by unfinished reply
        while sent:
            await submission.news.wait()
            submission.news.clear()
            if submission.failure:
                yield b"data: %b\n\n" % msgspec.json.encode(submission.failure.body)
                return
            choices = []
            for index, count in list(sent.items()):
                reply = self._replies[index]
                finish = reply.finish  # read first: once it is set, no piece follows
                pieces = reply.pieces[count:]
                if not (pieces or finish):
                    continue
                parts = self._opening(reply) if count is None else []
                parts += [self._delta(reply, piece) for piece in pieces]
                choices += [{"index": index, **part, "finish_reason": None} for part in parts]
                sent[index] = (count or 0) + len(pieces)
                if finish:
                    choices.append({"index": index, **self._closing(reply), "finish_reason": finish})
                    del sent[index]
            chunks = [{**head, "choices": [choice]} for choice in choices]
            if with_usage and not sent:
                chunks.append({**head, "choices": [], "usage": self._usage()})
            events = [*map(msgspec.json.encode, chunks), *([] if sent else [b"[DONE]"])]
            yield b"".join(b"data: %b\n\n" % event for event in events)

    def _usage(self) -> Json:
        firsts = self._replies[:: self._per_prompt]
        prompt, written = sum(len(reply.prompt) for reply in firsts), sum(len(reply.tokens) for reply in self._replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": sum(reply.cached for reply in firsts)},
        }

    @abstractmethod
    def _choice(self, reply: Reply) -> Json: ...

    @abstractmethod
    def _opening(self, reply: Reply) -> list[Json]: ...

    @abstractmethod
    def _delta(self, reply: Reply, piece: Piece) -> Json: ...

    @abstractmethod
    def _closing(self, reply: Reply) -> Json: ...


class ChatCompletion(Completion):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _choice(self, reply: Reply) -> Json:
        message = {"role": "assistant", "content": reply.text, "reasoning_content": reply.thinking, "refusal": None}
        return {"message": message, "logprobs": self._logprobs(reply, reply.pieces)}

    def _opening(self, reply: Reply) -> list[Json]:
        return [{"delta": {"role": "assistant", "content": ""}, "logprobs": None}]

    def _delta(self, reply: Reply, piece: Piece) -> Json:
        if piece.thinking:
            return {"delta": {"reasoning_content": piece.text}, "logprobs": None}
        return {"delta": {"content": piece.text}, "logprobs": self._logprobs(reply, [piece])}

    def _closing(self, reply: Reply) -> Json:
        return {"delta": {}, "logprobs": None}

    def _logprobs(self, reply: Reply, pieces: Sequence[Piece]) -> Json | None:
        if reply.logprobs is None:
            return None

        def entry(token: int, logprob: float) -> Json:
            data = reply.vocabulary.tokens[token]
            return {"token": _spell(data), "logprob": logprob, "bytes": list(data)}

        content = []
        for position in _positions(pieces):
            logprob, top = reply.token_logprobs[position]
            content.append(entry(reply.tokens[position], logprob) | {"top_logprobs": [entry(*one) for one in top]})
        return {"content": content, "refusal": None}


class TextCompletion(Completion):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, plan: Plan, model: str, per_prompt: int, echo: bool) -> None:
        super().__init__(plan, model, per_prompt)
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
        parts = [*self._opening(reply), self._part(reply, reply.text, _positions(reply.pieces)), self._closing(reply)]
        lists = [part["logprobs"] for part in parts if part["logprobs"]]
        logprobs = {key: [item for one in lists for item in one[key]] for key in lists[0]} if lists else None
        return {"text": "".join(part["text"] for part in parts), "logprobs": logprobs}

    def _opening(self, reply: Reply) -> list[Json]:
        if not self._echo:
            return []
        text, offsets = self._prompt(reply)
        return [{"text": text, "logprobs": _logprobs(reply, reply.prompt, [None, *reply.prompt_logprobs], offsets)}]

    def _delta(self, reply: Reply, piece: Piece) -> Json:
        return self._part(reply, piece.text, piece.tokens)

    def _part(self, reply: Reply, text: str, positions: Sequence[int]) -> Json:
        if reply.logprobs is None:
            return {"text": text, "logprobs": None}
        tokens = [reply.tokens[position] for position in positions]
        logprobs = [reply.token_logprobs[position] for position in positions]
        offsets = [len(self._prompt(reply)[0]) + reply.offsets[position] for position in positions]
        return {"text": text, "logprobs": _logprobs(reply, tokens, logprobs, offsets)}

    def _closing(self, reply: Reply) -> Json:
        # Scorers ask for one token after an echo and drop the last entry, so even an end marker must have one.
        if not reply.score_prompt or reply.end_token is None:
            return {"text": "", "logprobs": None}
        offset = len(self._prompt(reply)[0]) + len(reply.text)
        return {"text": "", "logprobs": _logprobs(reply, [reply.end_token], reply.token_logprobs[-1:], [offset])}


def _logprobs(
    reply: Reply, tokens: Sequence[int], logprobs: Sequence[TokenLogprob | None], offsets: list[int]
) -> Json | None:
    if reply.logprobs is None:
        return None
    table = reply.vocabulary.tokens
    return {
        "tokens": [_spell(table[token]) for token in tokens],
        "token_logprobs": [entry and entry.logprob for entry in logprobs],
        "top_logprobs": [
            entry and {_spell(table[other]): value for other, value in [*entry.top, (token, entry.logprob)]}
            for token, entry in zip(tokens, logprobs, strict=True)
        ],
        "text_offset": offsets,
    }
