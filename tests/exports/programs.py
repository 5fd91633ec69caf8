"""The real llama.cpp, Ollama and mlx-lm, on one thread and on loopback only."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

from gabctl import formats
from gabctl.tokenizer import Chat, Message

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_LOWEST_LOGIT = -16  # below the highest: llama-perplexity stores none lower
MOST_TOKENS = 64


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name} on the PATH, which .ci/run installs from conda-forge")


def run(name, *arguments, **options):
    done = subprocess.run([program(name), *map(str, arguments)], capture_output=True, errors="replace", **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def llama_tokenize(gguf, text):
    return json.loads(run("llama-tokenize", "-m", gguf, "--stdin", "--ids", "--no-escape", "--log-disable", input=text))


def _normalised(logits):
    logits = np.maximum(logits - logits.max(-1, keepdims=True), _LOWEST_LOGIT)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def llama_kl(model, gguf, text, context=64):
    """The mean KL divergence of llama.cpp's predictions from gabctl's, over the second half of a window of text."""
    saved = f"{gguf}.logits"
    flags = "-c", context, "-b", context, "--chunks", 1, "-t", 1, "--no-warmup", "--kl-divergence-base", saved
    run("llama-perplexity", "-m", gguf, "-p", text, *flags)
    size, _, *ids = np.fromfile(saved, "<i4", 2 + context, offset=12).tolist()
    # A row is a scale and a least log-probability in float32, and then a 16-bit code for each token.
    rows = np.fromfile(saved, "<u2", offset=20 + 4 * context).reshape(context // 2 - 1, -1)
    theirs = _normalised(rows[:, :2].copy().view("<f4") * rows[:, 4 : 4 + size].astype(float))
    logits = formats.load_model(model, "f32").transformer.logits(ids)
    ours = _normalised(np.array(logits, float)[context // 2 : -1, :size])
    return (np.exp(ours) * (ours - theirs)).sum(-1).mean()


def _request(port, path, body=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"})
    try:
        with _DIRECT.open(request, timeout=300) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        with error:
            raise ConnectionError(error.read().decode()) from None


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def _serving(arguments, port, ready, log, env=None):
    with log.open("wb") as file, subprocess.Popen(arguments, stdout=file, stderr=file, env=env) as process:
        try:
            deadline = time.monotonic() + 120
            while True:
                try:
                    _request(port, ready)
                    break
                except OSError:
                    assert process.poll() is None and time.monotonic() < deadline, log.read_text(errors="replace")
                    time.sleep(0.05)
            yield partial(_request, port)
        finally:
            process.terminate()


class Ollama:
    def __init__(self, request, env):
        self.request, self._env = request, env

    def create(self, gabctl, model, folder, *flags):
        """Export a model, and run the first of the commands that this prints. Returns the second's model."""
        printed = gabctl("convert", "--to", "ollama", *flags, "--", model, folder).text
        create, start = map(shlex.split, printed.splitlines())
        run(*create, env=self._env)
        assert start[:2] == ["ollama", "run"]
        return start[2]

    def chat(self, name, messages, **fields):
        options = {"temperature": 0, "num_predict": MOST_TOKENS, "num_thread": 1}
        body = {"model": name, "messages": messages, "stream": False, "options": options}
        return self.request("/api/chat", body | fields)


@contextmanager
def ollama_server(folder):
    port = _free_port()
    own = {"HOME": str(folder), "OLLAMA_MODELS": str(folder / "models"), "OLLAMA_HOST": f"127.0.0.1:{port}"}
    env = {"PATH": os.environ["PATH"], "OLLAMA_NO_CLOUD": "1", **own}
    with _serving([program("ollama"), "serve"], port, "/api/version", folder / "log", env) as request:
        yield Ollama(request, env)


@contextmanager
def llama_server(gguf):
    port = _free_port()
    flags = ["--host", "127.0.0.1", "--port", str(port), "-t", "1", "-np", "1", "--no-warmup", "--offline"]
    with _serving([program("llama-server"), "-m", gguf, *flags], port, "/health", gguf.with_suffix(".log")) as request:
        yield request


def load_mlx(folder):
    mlx_lm = pytest.importorskip("mlx_lm", reason="needs the parity extra")
    own_code = "model_file" in json.loads((folder / "config.json").read_text())
    return mlx_lm.load(str(folder), {"trust_remote_code": False}, trust_remote_code=own_code)


# Each of these exports a model and yields `ask(messages)`, which gives a greedy reply's trace and answer, and the
# length of its prompt. It asks for nothing but greed, and checks that the reply stopped by itself.


@contextmanager
def asking_llama_server(gabctl, model, folder, *flags):
    program("llama-server")
    gabctl("convert", model, folder / "model.gguf", *flags)

    def ask(messages):
        reply = request("/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": MOST_TOKENS})
        (choice,) = reply["choices"]
        assert choice["finish_reason"] == "stop"
        return choice["message"].get("reasoning_content"), choice["message"]["content"], reply["usage"]["prompt_tokens"]

    with llama_server(folder / "model.gguf") as request:
        yield ask


@contextmanager
def asking_ollama(gabctl, model, folder, *flags):
    def ask(messages):
        reply = ollama.chat(name, messages)
        assert reply["done_reason"] == "stop"
        return reply["message"].get("thinking"), reply["message"]["content"], reply["prompt_eval_count"]

    with ollama_server(folder) as ollama:
        name = ollama.create(gabctl, model, folder / "exported", *flags)
        yield ask


@contextmanager
def asking_mlx_lm(gabctl, model, folder, *flags):
    stream_generate = pytest.importorskip("mlx_lm", reason="needs the parity extra").stream_generate
    gabctl("convert", model, folder / "exported", "--to", "mlx", *flags)
    loaded, tokenizer = load_mlx(folder / "exported")

    def ask(messages):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        steps = list(stream_generate(loaded, tokenizer, prompt, max_tokens=MOST_TOKENS))
        assert steps[-1].finish_reason == "stop"
        parts = re.fullmatch(r"(?s)(?:(.*)</think>)?(.*)", "".join(step.text for step in steps))
        return parts[1], parts[2], len(prompt)

    yield ask


ASKING = [asking_llama_server, asking_ollama, asking_mlx_lm]


def assert_chats_as_gabctl(gabctl, model, ask, questions, system, *, think=None):
    """Returns the traces."""
    flags = "--temperature", 0, "--json", *["--think"] * bool(think), *["--system", system] * bool(system)
    printed = gabctl("chat", "-m", model, *flags, stdin="\n".join(questions)).text
    template, messages, traces = formats.find_vocabulary(model).template, [Message("system", system)] * bool(system), []
    for question, ours in zip(questions, map(json.loads, printed.splitlines()), strict=True):
        messages.append(Message("user", question))
        given = [
            {"role": one.role, "content": one.content}
            | dict.fromkeys(("thinking", "reasoning_content") if one.thinking else (), one.thinking)
            for one in messages
        ]
        trace, answer, length = ask(given)
        assert (trace or None, answer) == (ours["thinking"] or None, ours["text"])
        assert length == len(template.prompt(Chat(messages), think))
        messages.append(Message("assistant", answer, trace or None))
        traces.append(trace)
    return traces
