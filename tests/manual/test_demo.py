import json
import re
import shlex
import subprocess

from gabctl.demo import examples


def questions_in(path):
    records = map(json.loads, path.read_text().splitlines())
    return [message["content"] for record in records for message in record["messages"] if message["role"] == "user"]


def subject(text):
    """What a question is about, in any wording: its story, or its two numbers."""
    return tuple(sorted(map(int, re.findall(r"\d+", text)[:2]))) or text.rpartition(". ")[0]


def test_the_demo_answers_nine_in_ten_unseen_questions(first_demo):
    right, asked = map(int, re.search(r"(\d+) of (\d+) unseen questions right", first_demo[1].text).groups())
    assert asked == 200
    assert right >= 0.9 * asked


def test_the_demo_shows_each_public_command(first_demo):
    shown = re.findall(r"^\$ gabctl (\S+)", first_demo[1].stderr, re.MULTILINE)
    assert shown == ["train-bpe", "shard", "shard", "pretrain", "finetune", "convert", "chat", "eval"]
    assert "warning" not in first_demo[1].stderr


def test_the_demos_last_line_starts_a_chat(first_demo):
    folder, result = first_demo
    command = [*shlex.split(result.text.splitlines()[-1]), "--temperature", "0"]
    chat = subprocess.run(command, cwd=folder, input="What is 20 + 22?\n", capture_output=True, text=True, check=True)
    assert chat.stdout == "That makes 42.\n"


def test_no_training_text_has_the_story_or_the_numbers_of_an_unseen_question(first_demo):
    folder = first_demo[0] / "gabctl-demo"
    documents = [json.loads(line)["text"] for line in (folder / "stories.jsonl").read_text().splitlines()]
    seen = {subject(text.partition("?")[0]) for text in [*documents, *questions_in(folder / "chats.jsonl")]}
    unseen = {subject(text) for text in [*questions_in(folder / "questions.jsonl"), *examples()]} - {""}
    assert len(seen) > 10_000 and len(unseen) > 150
    assert not seen & unseen


def test_a_second_demo_does_only_what_is_missing(gabctl, demo_folder):
    model = (demo_folder / "model.safetensors").read_bytes()
    (demo_folder / "model.safetensors").unlink()
    result = gabctl("demo", "--json")
    assert re.findall(r"^\$ gabctl (\S+)", result.stderr, re.MULTILINE) == ["convert", "chat", "eval"]
    assert (demo_folder / "model.safetensors").read_bytes() == model
    assert [exchange["question"] for exchange in result.json["exchanges"]] == examples()
    assert result.json["exact_match"] == result.json["correct"] / 200


def test_a_step_that_fails_stops_the_demo(gabctl, demo_folder):
    (demo_folder / "model.safetensors").write_bytes(b"damaged")
    result = gabctl("demo", "--quiet", status=1)
    assert "`gabctl chat` failed" in result.stderr
    assert not result.stdout


def test_someone_elses_folder_is_left_alone(gabctl, tmp_path):
    (tmp_path / "vocab.json").write_text("mine")
    assert "Choose a new folder" in gabctl("demo", "-o", ".", "--force", status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["vocab.json"]


def test_a_missing_gpu_stops_the_demo_before_it_starts(gabctl, monkeypatch, tmp_path):
    monkeypatch.setattr("gabctl.ops.backend.gpu_available", lambda: False)
    assert "--device cpu" in gabctl("demo", "--device", "gpu", status=2).stderr
    assert not any(tmp_path.iterdir())
