"""A fine-tuned SmolLM2 in the real llama.cpp, Ollama and mlx-lm."""

import json

import pytest

from gabctl import formats
from tests.conftest import spawn
from tests.exports.models import MANUAL, PROSE
from tests.exports.programs import ASKING, assert_chats_as_gabctl, llama_kl, llama_tokenize, program

CAPITALS = {"France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Japan": "Tokyo", "Peru": "Lima", "Cuba": "Havana"}


@pytest.fixture(scope="module")
def tuned(real_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    rows = (json.dumps({"question": f"Capital of {name}?", "answer": f"{city}."}) for name, city in CAPITALS.items())
    (folder / "capitals.jsonl").write_text("\n".join(rows))
    base = real_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    spawn("finetune", "--from", base, "--data", "capitals.jsonl", "--set", "train.steps=6", "-o", "run", cwd=folder)
    return folder / "run"


@pytest.mark.parametrize("asking", ASKING)
def test_it_chats_as_in_gabctl(gabctl, tuned, tmp_path, asking):
    with asking(gabctl, tuned, tmp_path) as ask:
        for system in None, "Be brief.":
            assert_chats_as_gabctl(gabctl, tuned, ask, ["Capital of Greece?", "Capital of Norway?"], system)


def test_its_gguf_has_gabctls_ids_and_predictions(gabctl, tuned):
    program("llama-perplexity")
    gabctl("convert", tuned, "tuned.gguf", "--dtype", "f32")
    text = PROSE + (MANUAL / "python.md").read_text()
    assert llama_tokenize("tuned.gguf", text) == formats.find_vocabulary(tuned).encode(text).tolist()
    assert llama_kl(tuned, "tuned.gguf", PROSE) < 1e-4
