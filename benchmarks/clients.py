"""`chat` and `serve` as their users meet them: through a terminal and over HTTP."""

import http.client
import json
import os
import time
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import pexpect

from benchmarks.harness import GABCTL

_PROMPT = "\x1b[?2004h"  # the line editor turns bracketed paste on whenever it is ready
_SENT = "\x1b[?2004l"


class Timed(NamedTuple):
    began: float
    first: float  # when the first token arrived
    ended: float
    tokens: int
    text: str = ""

    @property
    def wait(self) -> float:
        return self.first - self.began

    @property
    def rate(self) -> float:
        return (self.tokens - 1) / (self.ended - self.first)


def _launch(command: str, model: Path, *options: object) -> pexpect.spawn:
    """A command on a terminal of its own, which hangs it up when this process ends."""
    words = [*GABCTL[1:], command, "-m", str(model), "--device", "cpu", *map(str, options)]
    environment = {name: value for name, value in os.environ.items() if name != "GABCTL_API_KEY"} | {"TERM": "xterm"}
    child = pexpect.spawn(GABCTL[0], words, env=environment, encoding="utf-8", timeout=600)
    child.delaybeforesend = child.delayafterread = None
    return child


class Terminal:
    def __init__(self, model: Path, *options: object) -> None:
        self._child = _launch("chat", model, "--no-history", *options)
        self._child.expect_exact(_PROMPT)

    def ask(self, question: str, command: str = "") -> Timed:
        """Ask a question, and then run a command."""
        child = self._child
        child.send(f"\x1b[200~{question}\x1b[201~")
        child.expect_exact(question[-6:])
        began = time.perf_counter()
        child.send("\r")
        child.expect_exact(_SENT)
        child.expect(".")
        first = time.perf_counter()
        child.expect(r"(\d+) tokens? · ", searchwindowsize=300)
        timed = Timed(began, first, time.perf_counter(), int(child.match[1]))
        child.expect_exact(_PROMPT)
        child.send(command + "\r")
        child.expect_exact(_PROMPT)
        return timed


class Server:
    """`gabctl serve` on a free port of this machine. Further arguments of a call are fields of its request."""

    def __init__(self, model: Path, *options: object) -> None:
        self._child = _launch("serve", model, "--port", 0, "--json", *options)
        self._child.expect(r'\{"url".*\}')
        self._address = urlsplit(json.loads(self._child.after)["url"]).netloc

    def chat(self, texts: list[str], max_tokens: int, **fields: object) -> Timed:
        """The reply to alternating messages."""
        messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
        return self._stream("chat/completions", messages=messages, max_tokens=max_tokens, **fields)

    def complete(self, ids: list[int], max_tokens: int, **fields: object) -> Timed:
        return self._stream("completions", prompt=ids, max_tokens=max_tokens, **fields)

    def _stream(self, route: str, **fields: object) -> Timed:
        body = json.dumps(fields | {"stream": True, "stream_options": {"include_usage": True}, "user": "benchmark"})
        began, connection = time.perf_counter(), http.client.HTTPConnection(self._address)
        connection.request("POST", f"/v1/{route}", body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != http.HTTPStatus.OK:
            raise RuntimeError(f"the server refused: {response.read().decode()}")
        opening = response.readline()  # even a chat's first event leaves only together with the first token
        first = time.perf_counter()
        lines = [opening, *response]
        ended = time.perf_counter()
        connection.close()
        events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
        choices = [choice for event in events for choice in event["choices"]]
        text = "".join(choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in choices)
        return Timed(began, first, ended, events[-1]["usage"]["completion_tokens"], text)
