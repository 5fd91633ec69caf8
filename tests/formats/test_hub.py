"""The real Hub client, against a stand-in server on this machine."""

import hashlib
import json
import os
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pexpect
import pytest

from tests.conftest import command, spawn
from tests.formats.helpers import (
    DENSE,
    MOE,
    WIKIGPT,
    described,
    expected,
    open_folder,
    published,
    published_arrays,
    sharded,
)


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)/revision/.+", path)
        asked = listing or re.fullmatch(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)", path)
        if not asked or asked[1] not in self.server.repositories:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        self.server.requests += 1
        files = {file.name: file.read_bytes() for file in sorted(self.server.repositories[asked[1]].iterdir())}
        commit = digest(b"".join(files.values()))
        if listing:
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            return self.answer(200, json.dumps({"id": asked[1], "sha": commit, "siblings": siblings}).encode(), {})
        if self.command == "GET":
            self.server.downloads.append(asked[2])
        data = files[asked[2]]
        return self.answer(200, data, {"X-Repo-Commit": commit, "ETag": f'"{digest(data)}"'})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: self.server.breaks_at])

    def log_message(self, *arguments):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.repositories, self.downloads, self.breaks_at = folder, {}, [], None
        self.requests = 0  # about a repository
        self.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(folder / "home"),
            "HF_HUB_CACHE": str(folder / "cache"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "NO_PROXY": "127.0.0.1",
            "GABCTL_MODEL": "",
        }

    def gabctl(self, *arguments, status=0, **environment):
        return spawn(*arguments, status=status, env=self.environment | environment, cwd=self.folder)

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def hub(tmp_path):
    server = Hub(tmp_path)
    folder = server.repositories["gszauer/Gab1B"] = published(tmp_path / "repository", MOE)
    shutil.copyfile(MOE / "model.weights", folder / "gab1b.weights")
    (folder / "modeling_gab.py").write_text("raise SystemExit('the code of a repository ran')")
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.stop()


def test_only_the_files_needed_are_downloaded_once_and_then_work_offline(hub):
    hub.gabctl("convert", "gszauer/Gab1B", "out/first.weights")
    assert (hub.folder / "out/first.weights").read_bytes() == (MOE / "model.weights").read_bytes()
    hub.requests = 0
    assert (hub.gabctl("inspect", "gszauer/Gab1B").stderr, hub.requests) == ("", 1)
    assert sorted(hub.downloads) == ["config.json", "model.safetensors", "vocab.json"]

    hub.stop()
    assert hub.gabctl("inspect", "gszauer/Gab1B", "--json", HF_HUB_OFFLINE="1").json["vocabulary_size"] == 384
    assert "cached copy" in hub.gabctl("inspect", "gszauer/Gab1B").stderr
    assert "Gab 1B in the Hub's cache" in hub.gabctl("inspect").stderr


def test_the_cache_follows_a_branch_back_to_a_commit_that_it_has(hub):
    first = hub.repositories["gszauer/Gab1B"]
    for folder in first, DENSE, first:
        hub.repositories["gszauer/Gab1B"] = folder
        hub.gabctl("inspect", "gszauer/Gab1B")
    assert hub.gabctl("inspect", "gszauer/Gab1B", "--json", HF_HUB_OFFLINE="1").json["format"] == "safetensors"


def test_shards_flat_files_and_wikigpt_download(hub, tmp_path):
    wiki = described(tmp_path / "wiki", WIKIGPT, model_type="gpt")
    shutil.copy(WIKIGPT / "pytorch_model.bin", wiki)
    hub.repositories |= {"a/shards": sharded(tmp_path / "shards", MOE), "a/flat": DENSE, "a/wiki": wiki}
    for name, kind in {"a/shards": "safetensors", "a/flat@v1": "flat", "a/wiki": "pytorch"}.items():
        assert hub.gabctl("inspect", name, "--json").json["format"] == kind
    assert "logits.npy" not in hub.downloads


def test_a_vocabulary_is_fetched_without_the_weights(hub):
    case = expected(MOE)
    assert hub.gabctl("encode", "-v", "gszauer/Gab1B", "--text", case["text"], "--json").json["ids"] == case["ids"]
    assert "model.safetensors" not in hub.downloads


def test_a_missing_repository_and_an_uncached_one_offline_are_bad_input(hub):
    assert "no such model" in hub.gabctl("inspect", "gszauer/Gab2B", status=2).stderr
    assert "HF_HUB_OFFLINE" in hub.gabctl("inspect", "gszauer/Gab1B", status=2, HF_HUB_OFFLINE="1").stderr


def test_another_architecture_is_refused_before_its_weights_are_fetched(hub, tmp_path):
    hub.repositories["a/gemma"] = published(tmp_path / "gemma", DENSE, model_type="gemma")
    assert 'a/gemma on the Hub describes a "gemma"' in hub.gabctl("inspect", "a/gemma", status=2).stderr
    assert hub.downloads == ["config.json"]


def test_an_open_model_brings_its_tokenizer_and_licence_and_then_works_offline(hub, tmp_path):
    folder = hub.repositories["a/open"] = open_folder(tmp_path / "open")
    (folder / "README.md").write_text("---\nlicense: other\nlicense_name: own-terms\n---\n")
    (folder / "generation_config.json").write_text('{"do_sample": false}')
    hub.gabctl("encode", "-v", "a/open", "--text", "Hello")
    assert "model.safetensors" not in hub.downloads
    hub.gabctl("inspect", "a/open")
    model = hub.gabctl("inspect", "a/open", "--json", HF_HUB_OFFLINE="1").json
    assert (model["base_model"], model["license"], model["sampling"]) == ("a/open", "own-terms", {"temperature": 0})
    assert model["vocabulary_size"]


def test_a_key_that_is_not_implemented_is_refused_before_the_weights_are_fetched(hub, tmp_path):
    hub.repositories["a/window"] = open_folder(tmp_path / "window", sliding_window=8)
    assert "sliding_window" in hub.gabctl("inspect", "a/window", status=2).stderr
    assert hub.downloads == ["config.json"]


def test_a_name_chooses_a_file(hub):
    assert hub.gabctl("inspect", "gszauer/Gab1B:gab1b.weights", "--json").json["format"] == "flat"
    assert "model.safetensors" not in hub.downloads
    assert "only gab1b.weights, model.safetensors" in hub.gabctl("inspect", "gszauer/Gab1B:a.weights", status=2).stderr


def test_the_flat_file_is_fetched_if_the_tensors_names_are_unknown(hub):
    arrays = {name.replace("router", "switch"): array for name, array in published_arrays(MOE).items()}
    published(hub.repositories["gszauer/Gab1B"], MOE, arrays, intermediate_size=None, expert_size=48)
    for offline in "0", "1":
        assert hub.gabctl("inspect", "gszauer/Gab1B", "--json", HF_HUB_OFFLINE=offline).json["format"] == "flat"


def test_a_broken_connection_leaves_nothing_and_the_next_try_works(hub):
    hub.breaks_at = 50_000
    error = hub.gabctl("convert", "gszauer/Gab1B", "out.weights", "--quiet", status=1).stderr
    assert re.fullmatch("error: .*downloading .* failed.*\n", error)
    assert not (hub.folder / "out.weights").exists()
    hub.breaks_at = None
    hub.gabctl("convert", "gszauer/Gab1B", "out.weights")
    assert (hub.folder / "out.weights").read_bytes() == (MOE / "model.weights").read_bytes()


def test_an_unreachable_hub_is_a_failed_run(hub):
    hub.stop()
    assert "Check the name and the connection" in hub.gabctl("inspect", "gszauer/Gab1B", status=1).stderr


def test_a_terminal_without_a_model_offers_gab_1b_and_shows_progress(hub):
    program, *arguments = command("inspect")
    environment = os.environ | hub.environment | {"TERM": "xterm"}
    with pexpect.spawn(program, arguments, cwd=hub.folder, env=environment, encoding="utf-8") as terminal:
        terminal.expect("Download Gab 1B")
        terminal.sendline("y")
        terminal.expect("model.safetensors [^\n]*━")
        terminal.expect("45,856")
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 0
