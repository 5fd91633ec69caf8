"""Modelfiles, read and rendered by the real Ollama."""

import datetime
from pathlib import Path

import numpy as np
import pytest

from gabctl import formats
from gabctl.formats.model_file import Origin, Provenance
from gabctl.tokenizer import Chat, Message
from tests.exports.models import CASES, open_vocabulary, random_model
from tests.exports.programs import llama_tokenize, ollama_server
from tests.tokenizer.open_models import DATED

TURNS = [Message("user", "Why?"), Message("assistant", "So.", "Hm."), Message("user", "And?")]
CONVERSATIONS = [TURNS[:1], TURNS, [Message("system", "Be brief."), *TURNS, Message("assistant", "No."), TURNS[0]]]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with ollama_server(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def rendered(ollama, name, messages, **fields):
    given = [{"role": one.role, "content": one.content, "thinking": one.thinking} for one in messages]
    return ollama.chat(name, given, _debug_render_only=True, **fields)["_debug_info"]["rendered_template"]


def expected(model, messages, think=None):
    vocabulary = formats.find_vocabulary(model)
    return vocabulary.template.prompt(Chat(messages, date=datetime.date.today()), think)


@pytest.mark.parametrize("kind", ["dated", "thinking", "bracketed", "headed"])
def test_the_template_gives_gabctls_ids(gabctl, tmp_path, ollama, kind):
    vocabulary = open_vocabulary(tmp_path / "words", kind)
    model = random_model(tmp_path, "llama", {}, vocabulary)
    name = ollama.create(gabctl, model, kind)
    for messages in CONVERSATIONS[:2] if kind == "bracketed" else CONVERSATIONS:
        for think in (True, False) if kind == "thinking" else (None,):
            given = messages if kind == "thinking" else [Message(one.role, one.content) for one in messages]
            text = rendered(ollama, name, given, think=think)
            assert llama_tokenize(f"{kind}/model.gguf", text) == expected(model, given, think)
    counted = ollama.chat(name, [{"role": "user", "content": "Why?"}])["prompt_eval_count"]
    assert counted == len(expected(model, TURNS[:1]))


@pytest.mark.parametrize("case", ["gab", "gab mixture"])
def test_a_gab_that_never_saw_a_trace_is_not_made_to_think(gabctl, tmp_path, ollama, case):
    model = random_model(tmp_path, *CASES[case])
    name = ollama.create(gabctl, model, case)
    for messages in CONVERSATIONS:
        assert rendered(ollama, name, messages).encode() == formats.find_vocabulary(model).decode(
            expected(model, messages)
        )


@pytest.mark.parametrize("case", ["gab", "gab mixture", "llama 3", "qwen2", "qwen3", "qwen3_moe", "granitemoe"])
def test_ollamas_engines_predict_as_gabctl(gabctl, tmp_path, ollama, case):
    """It runs Qwen3 in an engine of its own, and the others in an older llama.cpp."""
    model = random_model(tmp_path, *CASES[case])
    ours = formats.load_model(model)
    ids = ours.vocabulary.encode("The keeper counted the ships before the storms and after them").tolist()
    tokens = ours.vocabulary.tokens
    rows = np.array(ours.transformer.logits(ids))[:, : len(tokens)]
    # Ollama reports nothing for a stop token, or for a part of a character.
    shown = [tokens[id].isascii() and id not in ours.vocabulary.markers.values() for id in rows.argmax(-1)]
    last = np.flatnonzero(shown)[-1]
    text, logits = ours.vocabulary.decode(ids[: last + 1]).decode(), rows[last]
    body = {"model": ollama.create(gabctl, model, case), "prompt": text, "raw": True, "stream": False}
    reply = ollama.request(
        "/api/generate", body | {"logprobs": True, "options": {"temperature": 0, "num_predict": 1, "num_thread": 1}}
    )
    assert reply["logprobs"][0]["logprob"] == pytest.approx(logits.max() - np.logaddexp.reduce(logits), abs=0.005)


def test_a_model_that_was_never_tuned_continues_text(gabctl, tmp_path, ollama):
    model = random_model(tmp_path, *CASES["gab"], provenance=Provenance(tuned_to_chat=False))
    assert rendered(ollama, ollama.create(gabctl, model, "base"), TURNS[:1]) == "Why?"


def test_names_and_a_templates_text_stay_text(gabctl, tmp_path, ollama):
    odd = '"""\nSYSTEM {{ .Prompt }} \\ $(date) é 🙂\t'
    template = "{% raw %}" + odd + "{% endraw %}" + DATED
    vocabulary = open_vocabulary(tmp_path / "words", chat_template=template)
    model = random_model(tmp_path, "llama", {}, vocabulary, origin=Origin(odd, odd), sampling={"top_k": 7})
    name = ollama.create(gabctl, model, "-My $(model); 'é'")
    assert name == "my-model" and rendered(ollama, name, TURNS[:1]).startswith(odd)
    shown = ollama.request("/api/show", {"model": name})
    assert "system" not in shown and shown["license"].endswith("applies to it too.")
    assert sorted(map(str.split, shown["parameters"].splitlines())) == [["repeat_penalty", "1"], ["top_k", "7"]]
    assert "\nSYSTEM" not in Path("-My $(model); 'é'/README.md").read_text()


def test_a_template_that_go_cannot_follow_is_refused(gabctl, tmp_path):
    numbered = DATED.replace("+ m.content +", "+ m.content + loop.index | string +")
    model = random_model(tmp_path, "llama", {}, open_vocabulary(tmp_path / "words", chat_template=numbered))
    assert ".gguf" in gabctl("convert", model, "out", "--to", "ollama", status=2).stderr
    gabctl("convert", model, "out.gguf")
    vocabulary, untuned = formats.find_vocabulary(model), Provenance(tuned_to_chat=False)
    gabctl("convert", random_model(tmp_path, "llama", {}, vocabulary, provenance=untuned), "out", "--to", "ollama")
