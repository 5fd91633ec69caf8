"""The demo's model in the real llama.cpp, Ollama and mlx-lm."""

import json

import pytest

from tests.exports.programs import ASKING, assert_chats_as_gabctl

QUESTIONS = ["What is 33 + 12?", "One day Omar went to the park. There Omar met a cat. Where did Omar go?", "Hello!"]


@pytest.mark.parametrize("asking", ASKING)
def test_the_demos_model_chats_thinks_and_scores_as_in_gabctl(gabctl, demo_folder, tmp_path, asking):
    model, questions = demo_folder / "runs/chat", demo_folder / "questions.jsonl"
    with asking(gabctl, model, tmp_path) as ask:
        for system in None, "Hello!":
            assert all(assert_chats_as_gabctl(gabctl, model, ask, QUESTIONS, system, think=True))
        records = [json.loads(line)["messages"] for line in questions.read_text().splitlines()]
        correct = sum(ask(said[:-1])[1] == said[-1]["content"].rpartition("</think>")[2] for said in records)
    assert correct >= gabctl("eval", "--answers", questions, "-m", model, "--json").json["correct"]
