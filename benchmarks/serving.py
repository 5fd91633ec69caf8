"""`chat` and `serve` as their users meet them: through a terminal and over HTTP, with default sampling."""

import http.client
import json
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import pexpect

from benchmarks import llama
from benchmarks.harness import GABCTL, Contender, Figure, Measure, Row
from benchmarks.models import model_file
from gabctl.model import GAB_1B

REPLY_TOKENS = 128
TURN_TOKENS = 100  # in each of the nine replies before the tenth
CLIENTS, CLIENT_TOKENS = 16, 64
PEER_STEPS = 16  # its contexts stay shorter than the clients', and it reads no prompts and samples nothing

_PROMPT = "\x1b[?2004h"  # the line editor turns bracketed paste on whenever it is ready
_SENT = "\x1b[?2004l"
_ANSWER = "The king has gone down to the river, and he will not come back before the night is over. " * 3


def _questions() -> Iterator[str]:
    return (f"{number}: and what did the king say to his people when he came home again?" for number in count())


class _Timed(NamedTuple):
    began: float
    first: float  # when the first token arrived
    ended: float
    tokens: int

    @property
    def rate(self) -> float:
        return (self.tokens - 1) / (self.ended - self.first)


def _launch(*arguments: object) -> pexpect.spawn:
    """A command on a terminal of its own, which hangs it up when this process ends."""
    words = [*GABCTL[1:], *map(str, arguments), "-m", str(model_file(GAB_1B, "q8")), "--device", "cpu"]
    environment = {name: value for name, value in os.environ.items() if name != "GABCTL_API_KEY"} | {"TERM": "xterm"}
    child = pexpect.spawn(GABCTL[0], words, env=environment, encoding="utf-8", timeout=120)
    child.delaybeforesend = child.delayafterread = None
    return child


def _warmed(measure: Measure) -> Measure:
    """Enough tokens to reach every expert, so that no round waits for a page of the file."""
    measure()
    measure()
    return measure


def bare_engine() -> Measure:
    from gabctl import ops
    from gabctl.formats import load_model
    from gabctl.infer.engine import Engine
    from gabctl.infer.prompts import encode_prompt
    from gabctl.infer.reply import Reply
    from gabctl.infer.settings import Settings

    ops.use_device("cpu")
    model, questions = load_model(model_file(GAB_1B, "q8")), _questions()
    engine = Engine(model.transformer, model.vocabulary)

    def measure() -> float:
        prompt = encode_prompt(model.vocabulary, next(questions))
        engine.start(reply := Reply(model.vocabulary, prompt, Settings(max_tokens=REPLY_TOKENS)))
        engine.step()
        first = time.perf_counter()
        while engine.busy:
            engine.step()
        return _Timed(first, first, time.perf_counter(), len(reply.tokens)).rate

    return _warmed(measure)


def _chat(max_tokens: int) -> Callable[[str, str], _Timed]:
    """Returns a function that asks a question, and then runs a command."""
    child = _launch("chat", "--no-history", "--max-tokens", max_tokens)
    child.expect_exact(_PROMPT)

    def ask(question: str, command: str) -> _Timed:
        child.send(f"\x1b[200~{question}\x1b[201~")
        child.expect_exact(question[-6:])
        began = time.perf_counter()
        child.send("\r")
        child.expect_exact(_SENT)
        child.expect(".")
        first = time.perf_counter()
        child.expect(r"(\d+) tokens? · ", searchwindowsize=300)
        timed = _Timed(began, first, time.perf_counter(), int(child.match[1]))
        child.expect_exact(_PROMPT)
        child.send(command + "\r")
        child.expect_exact(_PROMPT)
        return timed

    return ask


def chat_decoding() -> Measure:
    ask, questions = _chat(REPLY_TOKENS), _questions()
    return _warmed(lambda: ask(next(questions), "/reset").rate)


def chat_tenth_turn() -> Measure:
    ask, questions = _chat(TURN_TOKENS), _questions()
    for _ in range(9):
        ask(next(questions), "")

    def measure() -> float:
        timed = ask(next(questions), "/undo")
        return timed.first - timed.began

    return measure


def _serve() -> Callable[[list[str], int], _Timed]:
    """Returns a function that streams a reply to alternating messages."""
    child = _launch("serve", "--port", 0, "--json")
    child.expect(r"\{.*\}")
    address = urlsplit(json.loads(child.after)["url"]).netloc

    def ask(texts: list[str], max_tokens: int, _keeps_server_alive: object = child) -> _Timed:
        messages = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]
        body: dict[str, Any] = {"messages": messages, "max_tokens": max_tokens, "stream": True}
        began, connection = time.perf_counter(), http.client.HTTPConnection(address)
        connection.request(
            "POST", "/v1/chat/completions", json.dumps(body | {"stream_options": {"include_usage": True}})
        )
        lines = iter(connection.getresponse())
        next(lines)  # the role, which leaves together with the first token
        first = time.perf_counter()
        *_, last = (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))
        connection.close()
        return _Timed(began, first, time.perf_counter(), last["usage"]["completion_tokens"])

    return ask


def serve_decoding() -> Measure:
    ask, questions = _serve(), _questions()
    return _warmed(lambda: ask([next(questions)], REPLY_TOKENS).rate)


def serve_tenth_turn() -> Measure:
    """The worst case: the last answer comes back without its trace, so it is read again with the new question."""
    ask, questions = _serve(), _questions()

    def measure() -> float:
        texts = [text for _ in range(9) for text in (next(questions), _ANSWER)]
        ask(texts[:-1], 1)
        timed = ask([*texts, next(questions)], 1)
        return timed.first - timed.began

    return _warmed(measure)


def serve_clients(clients: int) -> Measure:
    """All the clients' tokens over the time from the first request to the last reply, prompts included."""
    ask, numbers = _serve(), count()

    def measure() -> tuple[float, float | None]:
        with ThreadPoolExecutor(clients) as pool:
            replies = list(pool.map(lambda _: ask([f"Why {next(numbers)}?"], CLIENT_TOKENS), range(clients)))
        took = max(reply.ended for reply in replies) - min(reply.began for reply in replies)
        rate = sum(reply.tokens for reply in replies) / took
        return rate, rate if clients > 1 else None

    return _warmed(measure)


def llama_clients(flash: bool, unified: bool) -> Measure:
    measure = llama.batched(GAB_1B, "q8", CLIENTS, PEER_STEPS, flash, unified)
    return lambda: (None, measure())


def _write_files() -> None:
    model_file(GAB_1B, "q8")
    llama.twin_file(GAB_1B, "q8")


def rows() -> list[Row]:
    setup, bare = partial(model_file, GAB_1B, "q8"), [Contender("the bare engine", bare_engine)]
    many = f"Gab 1B, 8-bit, {CLIENTS} clients of `serve`"
    return [
        *(
            Row(
                f"{name}-decode",
                [Figure(f"Decode Gab 1B, 8-bit, in `{name}`", "tokens/s", 0.95)],
                Contender("gabctl", prepare),
                bare,
                setup,
                rounds=21,
            )
            for name, prepare in (("chat", chat_decoding), ("serve", serve_decoding))
        ),
        *(
            Row(
                f"{name}-tenth-turn",
                [Figure(f"Gab 1B, 8-bit, tenth turn's first token in `{name}`", "s", limit=0.15)],
                Contender("gabctl", prepare),
                setup=setup,
            )
            for name, prepare in (("chat", chat_tenth_turn), ("serve", serve_tenth_turn))
        ),
        Row(
            "serve-clients",
            [
                Figure(f"{many}, against one", "tokens/s", 1.8),
                Figure(f"{many}, against batched decoding", "tokens/s", 1),
            ],
            Contender("gabctl", partial(serve_clients, CLIENTS)),
            [
                Contender("one client", partial(serve_clients, 1)),
                *(
                    Contender(
                        f"llama.cpp {attention}, {cache} cache",
                        partial(llama_clients, attention == "flash", cache == "one"),
                    )
                    for attention in ("plain", "flash")
                    for cache in ("one", "split")
                ),
            ],
            _write_files,
            rounds=3,
        ),
    ]
