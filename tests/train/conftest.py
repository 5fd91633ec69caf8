import json
import random
import subprocess
import time
import tomllib

import pytest

from gabctl.cli import app
from gabctl.formats import read_tensors
from tests.conftest import FIXTURES, command

VOCAB = FIXTURES / "shakespeare-1000.vocab.json"
SUBJECTS, VERBS = ["king", "queen", "lord", "man", "father"], ["hath", "shall", "will", "was", "is"]
THINGS = ["love", "death", "heart", "time", "more", "good"]

TINY = """
[model]
dim = 32
layers = 2
heads = 2
hidden = 32
experts = 4
context = 32

[train]
steps = 12
tokens_per_step = 256
micro_tokens = 64
eval_every = 4

[optimizer]
lr = 1e-2
"""
WIKIGPT = ["--set", "model.family=wikigpt", "--set", "model.experts=0", "--set", "model.dropout=0.1"]


def sets(**changes):
    """`sets(train_steps=3)` is `--set train.steps=3`."""
    return [f"--set={key.replace('_', '.', 1)}={value}" for key, value in changes.items()]


def run_quietly(*arguments):
    assert app.run([*map(str, arguments), "--quiet"]) == 0


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def shard(folder, records, *flags, vocab=VOCAB):
    source = write_records(folder.with_suffix(".jsonl"), records)
    run_quietly("shard", source, "-v", vocab, "-o", folder, *(flags or ["--val-fraction", "0.1"]))
    return folder


def sentences(seed, count):
    pick = random.Random(seed).choice
    return [
        {"text": " ".join(f"the {pick(SUBJECTS)} {pick(VERBS)} {pick(THINGS)}." for _ in range(6))}
        for _ in range(count)
    ]


def exchanges(seed, count):
    pick = random.Random(seed).choice
    asked = [f"the {pick(SUBJECTS)} {pick(VERBS)} {pick(THINGS)} {pick(THINGS)}" for _ in range(count)]
    return [{"question": question, "answer": "my good " + question.split()[1]} for question in asked]


@pytest.fixture(scope="session")
def shelf(tmp_path_factory):
    return tmp_path_factory.mktemp("shelf")


@pytest.fixture(scope="session")
def text(shelf):
    return shard(shelf / "text", sentences(0, 400))


@pytest.fixture(scope="session")
def other_text(shelf):
    return shard(shelf / "other", [{"text": f"{n} and {n + 1} and {n + 2}"} for n in range(1500)])


@pytest.fixture(scope="session")
def chats(shelf):
    return shard(shelf / "chats", exchanges(0, 300), "--chat", "--val-fraction", "0.1")


@pytest.fixture(scope="session")
def tiny(shelf):
    (shelf / "tiny.toml").write_text(TINY)
    return shelf / "tiny.toml"


@pytest.fixture(scope="session")
def pretrain(tiny, text):
    """A tiny run's command line. It writes to runs/tiny."""
    return "pretrain", tiny, "--data", text


@pytest.fixture(scope="session")
def base(shelf, pretrain):
    """That run, never interrupted."""
    run_quietly(*pretrain, "-o", shelf / "base")
    return shelf / "base"


@pytest.fixture
def start(tmp_path):
    """Start a command as a process, which does not outlive the test."""
    processes = []

    def begin(*arguments, before=(), **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen([*before, *command(*arguments)], cwd=tmp_path, **pipes, **options))
        return processes[-1]

    yield begin
    for process in processes:
        process.kill()
        process.communicate()


def wait_for(condition, *processes):
    deadline = time.monotonic() + 120
    while not condition():
        for process in processes:
            assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.001)


def steps_logged(run):
    path = run / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def resolved(run):
    return tomllib.loads((run / "recipe.toml").read_text())


def column(run, key):
    return [line.get(key) for line in metrics(run)]


def tensor_bytes(run):
    return {name: array.tobytes() for name, array in read_tensors(run / "model.safetensors")[0].items()}


def saved_steps(run):
    return sorted(int(path.name.removeprefix("step-")) for path in run.glob("checkpoints/step-*"))
