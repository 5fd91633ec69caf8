import http.client
import json
import os
import subprocess
import time
import warnings
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import openai
import pytest

from tests.conftest import command
from tests.infer import models

CONTEXT = 256


class Server:
    def __init__(self, model, process, url, key):
        self.model, self.process, self.url = model, process, url
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0, timeout=60)

    def chat(self, content="Hi", **more):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        return self.client.chat.completions.create(model="any", messages=messages, **more)

    def complete(self, prompt, **more):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # OpenAI's own service retires it
            return self.client.completions.create(model="any", prompt=prompt, **more)

    def send(self, path, body=None, headers=None):
        """A connection on which a request has been sent, as it is given."""
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=60)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def fetch(self, path, body=None, headers=None):
        with closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read()

    def wait_for_replies(self, count):
        deadline = time.monotonic() + 60
        while json.loads(self.fetch("/health")[1])["replies"] != count:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@contextmanager
def serving(model, *flags, key=None, environment=None, status=0):
    env = {name: value for name, value in os.environ.items() if name != "GABCTL_API_KEY"} | (environment or {})
    flags += ("--api-key", key) if key else ()
    line = command("serve", "-m", model, "--port", 0, "--threads", 1, "--json", *flags)
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=env) as process:
        try:
            ready = process.stdout.readline()
            assert ready, process.stderr.read().decode()
            yield Server(model, process, json.loads(ready)["url"], key)
        finally:
            process.terminate()
            try:
                log = process.communicate(timeout=60)[1].decode()
            finally:
                process.kill()
    assert process.returncode == status and "Traceback" not in log, log


@pytest.fixture(scope="package")
def polite(tmp_path_factory):
    with serving(models.polite(tmp_path_factory.mktemp("serve") / "polite.safetensors", CONTEXT)) as server:
        yield server


@pytest.fixture(scope="package")
def chaotic(tmp_path_factory):
    with serving(
        models.chaotic(tmp_path_factory.mktemp("serve") / "m.safetensors", CONTEXT), "--parallel", 4
    ) as server:
        yield server
