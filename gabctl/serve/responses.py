"""Replies in the shapes of OpenAI's API, whole or as server-sent events."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from gabctl.infer.reply import Piece, Reply
from gabctl.serve.refusals import Refusal
from gabctl.serve.service import Submission

Json = dict[str, Any]


def spell(token: bytes) -> str:
    """A token's text, or its bytes if it holds part of a character."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


class Completion(ABC):
    """The replies that one request asks for. A stream sends each as an opening, its pieces' deltas, and a closing."""

    prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, replies: list[Reply], model: str, per_prompt: int) -> None:
        self.replies, self._per_prompt = replies, per_prompt
        self._head: Json = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    async def whole(self, submission: Submission) -> Json:
        await submission.news.wait()
        if failure := submission.failure or self._failure():
            raise failure
        choices = [{"index": index, **self._choice(reply)} for index, reply in enumerate(self.replies)]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    async def events(self, submission: Submission, with_usage: bool) -> AsyncIterator[bytes]:
        """An event for each piece; those that are ready together leave in one write."""
        head = {**self._head, "object": self.chunk_object} | ({"usage": None} if with_usage else {})
        sent: dict[int, int | None] = dict.fromkeys(range(len(self.replies)))  # pieces, by unfinished reply
        while sent:
            await submission.news.wait()
            submission.news.clear()
            choices = []
            for index, count in list(sent.items()):
                reply = self.replies[index]
                finish = reply.finish  # read first: once it is set, no piece follows
                pieces = reply.pieces[count:]
                if not (pieces or finish):
                    continue
                parts = self._opening(reply) if count is None else []
                parts += [part for piece in pieces for part in self._deltas(reply, piece)]
                sent[index] = (count or 0) + len(pieces)
                if finish:
                    parts += self._closing(reply)
                    del sent[index]
                choices += [{"index": index, "logprobs": None, "finish_reason": None} | part for part in parts]
            if failure := submission.failure or self._failure():
                yield b"data: %b\n\n" % msgspec.json.encode(failure.body)
                return
            chunks = [{**head, "choices": [choice]} for choice in choices]
            if with_usage and not sent:
                chunks.append({**head, "choices": [], "usage": self._usage()})
            events = [*map(msgspec.json.encode, chunks), *([] if sent else [b"[DONE]"])]
            yield b"".join(b"data: %b\n\n" % event for event in events)

    def _failure(self) -> Refusal | None:
        """A grammar can prove too complex in the middle of a reply."""
        return next((Refusal(reply.error) for reply in self.replies if reply.error), None)

    def _usage(self) -> Json:
        firsts = self.replies[:: self._per_prompt]
        prompt, written = sum(len(reply.prompt) for reply in firsts), sum(len(reply.tokens) for reply in self.replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": sum(reply.cached for reply in firsts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": sum(reply.accepted for reply in self.replies),
                "rejected_prediction_tokens": sum(reply.drafted - reply.accepted for reply in self.replies),
            },
        }

    @abstractmethod
    def _choice(self, reply: Reply) -> Json: ...

    @abstractmethod
    def _opening(self, reply: Reply) -> list[Json]: ...

    @abstractmethod
    def _deltas(self, reply: Reply, piece: Piece) -> list[Json]: ...

    @abstractmethod
    def _closing(self, reply: Reply) -> list[Json]:
        """The last of them has the `finish_reason`."""
