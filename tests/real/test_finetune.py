"""Fine-tuning published models."""

from tests.train.conftest import sets, write_records

COLOURS = {"grass": "green", "snow": "white", "coal": "black", "blood": "red", "lemons": "yellow", "the sky": "blue"}
QUESTIONS = "What colour is {}?", "Name the colour of {}.", "Which colour has {}?", "The colour of {}, please."


def test_a_base_model_learns_to_answer_and_to_stop(gabctl, real_model, tmp_path):
    records = [{"question": q.format(thing), "answer": colour} for thing, colour in COLOURS.items() for q in QUESTIONS]
    data = write_records(tmp_path / "colours.jsonl", records)
    length = sets(train_steps=16, train_tokens_per_step=128)
    result = gabctl(
        "finetune", "--from", real_model("HuggingFaceTB/SmolLM2-135M"), "--data", data, *length, "-o", "run"
    )
    assert "LoRA adapters" in result.stderr
    assert max(path.stat().st_size for path in tmp_path.glob("run/checkpoints/*/*")) < 50e6
    reply = gabctl(
        "chat", "-m", "run", "--temperature", 0, "--max-tokens", 30, "--json", stdin="What colour is snow?\n"
    )
    assert reply.json["text"] == "white"
