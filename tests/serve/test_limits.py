"""Who may call, how much they may ask, and what happens under load."""

import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import openai
import psutil
import pytest

from gabctl.formats import load_model
from gabctl.serve.app import BODY_BYTES
from gabctl.serve.connections import HEADER_SECONDS
from gabctl.serve.running import SPARE_CONNECTIONS
from tests.infer import models
from tests.serve.conftest import serving

CHAT = "/v1/chat/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}]}
MALFORMED = [b"", b"{", b"[]", b"null", b'{"messages": 3}', b"\xff\xfe{}", b'{"x":' + b"[" * 100_000, b'{"n": 1e999}']
MALFORMED += [
    b'{"messages": [{"role": "user", "content": "\\ud800"}]}',
    json.dumps(HI | {"top_p": float("nan")}).encode(),
]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "other.example", "Origin": "http://other.example", "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "host.docker.internal:8000"}, 200),
    ],
)
def test_only_its_own_page_and_programs_may_call(polite, headers, status):
    assert polite.fetch(CHAT, HI, headers)[0] == polite.fetch("/v1/models", None, headers)[0] == status


def test_an_address_beyond_loopback_needs_a_key_and_a_taken_port_is_named(polite, gabctl, monkeypatch):
    monkeypatch.delenv("GABCTL_API_KEY", raising=False)
    assert "needs a key" in gabctl("serve", "-m", polite.model, "--host", "0.0.0.0", status=2).stderr
    assert "API key must be" in gabctl("serve", "-m", polite.model, "--api-key", "", status=2).stderr
    port = polite.url.rpartition(":")[2]
    assert f"port {port}" in gabctl("serve", "-m", polite.model, "--port", port, status=2).stderr


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        *((CHAT, body, 400) for body in MALFORMED),
        (CHAT, b" " * (BODY_BYTES + 1), 413),
        (CHAT, None, 405),
        ("/v2", None, 404),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_every_error_has_openais_body(polite, path, body, status):
    found, answer = polite.fetch(path, body)
    assert (found, set(json.loads(answer)["error"])) == (status, {"message", "type", "param", "code"})


def test_a_key_is_checked_a_full_queue_refuses_and_a_client_that_leaves_frees_its_slot(tmp_path):
    model = models.endless(tmp_path / "m.safetensors", 1_000_000)
    with serving(model, "--parallel", 2, "--queue", 1, key="secret") as server:
        allowed = {"Authorization": "Bearer secret", "Host": "gab.example"}
        for wrong in {}, {"Authorization": "Bearer secre"}, {"Authorization": "Bearer é"}, {"Authorization": "secret"}:
            assert server.fetch(CHAT, HI, wrong)[0] == server.fetch("/tokenize", {"prompt": ""}, wrong)[0] == 401
        assert server.fetch("/v1/models", None, allowed)[0] == 200
        for stream in True, False:
            leaving = [server.send(CHAT, HI | {"stream": stream}, allowed)]
            server.wait_for_replies(1)
            assert server.chat(max_tokens=2).choices[0].message.content == "on and "  # beside one that never ends
            server.wait_for_replies(1)
            leaving += [server.send(CHAT, HI | {"stream": stream}, allowed) for _ in range(2)]
            server.wait_for_replies(3)
            with pytest.raises(openai.RateLimitError):
                server.chat()
            for connection in leaving:
                connection.close()
            server.wait_for_replies(0)
            assert len(server.chat(max_tokens=2, n=3).choices) == 3
            server.wait_for_replies(0)


def test_clients_that_stall_block_nobody_and_are_dropped(tmp_path):
    with (
        serving(models.polite(tmp_path / "m.safetensors"), "--parallel", 1, "--queue", 0) as server,
        ExitStack() as stack,
    ):
        url, head = urlsplit(server.url), f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\n".encode()
        for sent in head + b"Content-Length: 9\r\n\r\n", head:
            stack.close()
            stalled = [stack.enter_context(socket.socket()) for _ in range(SPARE_CONNECTIONS + 10)]
            for connection in stalled:
                connection.connect((url.hostname, url.port))
                connection.sendall(sent)
            assert server.chat().choices[0].message.content == models.ANSWER_TEXT
        stalled[-1].settimeout(HEADER_SECONDS + 30)
        assert stalled[-1].recv(1) == b""


def test_the_time_to_build_a_prompt_grows_no_faster_than_its_turns(polite):
    def seconds(turns):
        messages = [{"role": ("user", "assistant")[n % 2], "content": f"Turn {n}"} for n in range(turns + 1)]
        process = psutil.Process(polite.process.pid)
        before = sum(process.cpu_times()[:2])
        assert polite.chat([{"role": "system", "content": "Be brief."}, *messages]).dropped_messages > turns - 100
        return sum(process.cpu_times()[:2]) - before

    seconds(200)
    assert seconds(8000) < 1


def test_a_thousand_mixed_requests_get_their_own_replies_in_steady_memory(chaotic):
    model = load_model(chaotic.model)
    questions = [f"{'Once more, my good lord, I ask you this. ' * (n % 2)}Who is number {n}?" for n in range(40)]
    prompts = [model.vocabulary.encode(f"<|user|>{text}<|end|><|assistant|>").tolist() for text in questions]
    answers = [models.uncached(model, prompt, 12) for prompt in prompts]

    def request(number):
        choose = random.Random(number)
        which, limit, kind = choose.randrange(40), choose.randint(1, 12), choose.randrange(10)
        body = {"messages": [{"role": "user", "content": questions[which]}], "temperature": 0, "max_tokens": limit}
        expected = model.vocabulary.decode(answers[which][:limit]).decode(errors="replace")
        if kind == 0:
            assert chaotic.fetch(CHAT, choose.choice(MALFORMED))[0] == 400
        elif kind == 1:
            size, status = choose.choice([(300, 400), (BODY_BYTES // 5, 413)])
            assert chaotic.fetch(CHAT, {"messages": [{"role": "user", "content": "word " * size}]})[0] == status
        elif kind == 2:
            chaotic.send(CHAT, b'{"mess', {"Content-Length": "99"}).close()
            chaotic.send(CHAT, body | {"max_tokens": 200, "n": 2}).close()
        elif kind == 3:
            with closing(chaotic.send(CHAT, body | {"max_tokens": 200, "stream": True})) as connection:
                assert connection.getresponse().readline().startswith(b"data: ")
        elif kind < 6:
            events = chaotic.fetch(CHAT, body | {"stream": True})[1].split(b"\n\n")[:-2]
            assert "".join(json.loads(e[6:])["choices"][0]["delta"].get("content", "") for e in events) == expected
        elif kind == 6:
            answer = chaotic.fetch("/v1/completions", body | {"prompt": prompts[which], "logprobs": 1})[1]
            assert json.loads(answer)["choices"][0]["text"] == expected
        else:
            choices = json.loads(chaotic.fetch(CHAT, body | {"n": kind - 6})[1])["choices"]
            assert [choice["message"]["content"] for choice in choices] == [expected] * (kind - 6)

    memory = []
    with ThreadPoolExecutor(12) as pool:
        for numbers in range(300), range(300, 1300):
            list(pool.map(request, numbers))
            chaotic.wait_for_replies(0)
            memory.append(psutil.Process(chaotic.process.pid).memory_info().rss)
    assert memory[1] - memory[0] < 4 << 20
