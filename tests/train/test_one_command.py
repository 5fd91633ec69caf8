"""`finetune --from MODEL --data FILES`, and what it works out by itself."""

import json
import shutil

import pytest

from gabctl.formats import read_model
from gabctl.train import budget, fit_to_memory
from tests.conftest import FIXTURES, spawn
from tests.train.conftest import column, exchanges, resolved, sets, tensor_bytes, write_records


@pytest.fixture
def faq(tmp_path):
    return write_records(tmp_path / "faq.jsonl", exchanges(0, 200))


def test_files_train_as_their_shards_do_and_the_run_keeps_them(gabctl, base, faq, tmp_path):
    gabctl("shard", faq, "--chat", "-v", base, "-o", "shards")
    gabctl("finetune", "--from", base, "--data", "shards", "-o", "from-shards")
    result = gabctl("finetune", "--from", base, "--data", faq.name, "--json").json
    run = tmp_path / "runs/finetune"
    assert tensor_bytes(run) == tensor_bytes(tmp_path / "from-shards")
    assert resolved(run)["data"]["files"] == [str(faq)]
    faq.unlink()
    moved = run.rename(tmp_path / "moved")
    assert gabctl("eval", "-m", moved, "--json").json["loss"] == pytest.approx(result["val_loss"], abs=0.02)


def test_the_corpus_flags_are_recorded_so_the_run_resumes_from_its_recipe(gabctl, base, tmp_path):
    rows = [{"ticket": row["question"], "team": row["answer"]} for row in exchanges(0, 60)]
    first, second = write_records(tmp_path / "a.jsonl", rows[:30]), write_records(tmp_path / "b.jsonl", rows[30:])
    line = "finetune", "--from", base, "--prompt-field", "ticket", "--reply-field", "team"
    gabctl(*line, "--data", first, "--data", second, "-o", "whole")
    gabctl(*line, "--data", "*.jsonl", "-o", "run", "--stop-after", 2)
    assert gabctl("finetune", "run/recipe.toml", "--json").json["finished"]
    assert tensor_bytes(tmp_path / "run") == tensor_bytes(tmp_path / "whole")


def test_changed_files_are_refused_or_restart_and_each_run_keeps_its_own_shards(gabctl, base, faq, tmp_path):
    line, run = ("finetune", "--from", base, "--data", faq, *sets(train_steps=2), "-o", "run"), tmp_path / "run"
    gabctl(*line)
    (before,) = run.glob("shards-*")
    write_records(faq, exchanges(1, 100))
    assert f"the data in {faq}" in gabctl(*line, status=2).stderr
    assert list(run.glob("shards-*")) == [before]
    gabctl(*line, "--restart-if-changed")
    (after,) = run.glob("shards-*")
    assert after != before and (tmp_path / "run.old-1" / before.name).is_dir()


def test_a_dry_run_or_bad_data_leaves_nothing(gabctl, base, faq, chats, tmp_path):
    assert gabctl("finetune", "--from", base, "--data", faq, "--dry-run", "--json").json["steps"] > 1
    assert "nowhere.csv" in gabctl("finetune", "--from", base, "--data", "nowhere.csv", status=2).stderr
    assert "not shards" in gabctl("finetune", "--from", base, "--data", chats, "--field", "x", status=2).stderr
    assert "once for each file" in gabctl("finetune", "--from", base, "--data", faq, faq, status=2).stderr
    assert "name a recipe" in gabctl("pretrain", "--data", faq, status=2).stderr
    faq.write_text(faq.read_text() + "{broken\n")
    assert "line 201" in gabctl("finetune", "--from", base, "--data", faq, status=2).stderr
    assert list(tmp_path.iterdir()) == [faq]


def test_a_run_that_is_given_its_length_holds_little_out_but_an_extended_one_keeps_its_split(gabctl, base, faq):
    def held_out(*flags):
        result = gabctl("finetune", "--from", base, "--data", faq, "--stop-after", 1, *flags)
        return int(result.stderr.split(" held out")[0].split()[-1])

    judged = held_out()
    assert held_out(*sets(train_epochs=40), "-o", "faq") <= 5 and judged >= 10
    assert held_out(*sets(train_epochs=40), "--extend") == judged


def test_adapters_or_all_weights_follow_the_memory_and_stay_on_a_resume(gabctl, base, faq, monkeypatch, tmp_path):
    line = "finetune", "--from", base, "--data", faq, "--stop-after", 1
    plan = gabctl(*line, "--dry-run", "--json").json
    assert plan["trained_parameters"] == plan["parameters"]
    with monkeypatch.context() as patch:
        patch.setattr(budget, "memory_available", lambda: 1.1 * plan["memory_bytes"])
        assert "LoRA adapters are trained" in gabctl(*line).stderr
    assert gabctl(*line, "--json").json["step"] == 2 and resolved(tmp_path / "runs/finetune")["lora"]["rank"] == 16


def test_a_large_model_gets_shorter_rows_on_a_cpu(gabctl, base, faq, monkeypatch):
    line = "finetune", "lora", "--from", base, "--data", faq, "--dry-run", "--json"
    line += (*sets(model_context=1024, train_tokens_per_step=1024),)
    assert gabctl(*line).json["micro_tokens"] == 1024
    monkeypatch.setattr(budget, "token_bytes", lambda config: 12_000_000)
    plan = gabctl(*line).json
    assert plan["schedule"][0]["context"] == plan["micro_tokens"] < 128


def test_a_large_model_gets_adapters_for_little_data(gabctl, base, faq, monkeypatch):
    monkeypatch.setattr(fit_to_memory, "_LARGE_MODEL", 1000)
    assert "LoRA adapters are" in gabctl("finetune", "--from", base, "--data", faq, "--dry-run").stderr
    monkeypatch.setattr(fit_to_memory, "_LITTLE_DATA", 1000)
    assert "All weights are" in gabctl("finetune", "--from", base, "--data", faq, "--dry-run").stderr


def test_two_workers_train_on_files_as_one_does(gabctl, base, faq, tmp_path):
    line = "finetune", "--from", base, "--data", faq, *sets(train_steps=3, train_micro_tokens=64, train_precision="f32")
    gabctl(*line, "-o", "one")
    spawn(*line, "-o", "two", "--workers", 2)
    assert column(tmp_path / "two", "val_loss") == pytest.approx(column(tmp_path / "one", "val_loss"), abs=1e-4)


def test_a_stored_version_1_lora_run_resumes_with_its_old_defaults(gabctl, tmp_path):
    sample = shutil.copytree(FIXTURES / "run-v1-lora", tmp_path / "sample")
    line = "finetune", "lora", "--from", sample / "base.safetensors", "--data", sample / "data", "-o", sample / "run"
    result, expected = gabctl(*line, "--json").json, json.loads((sample / "expected.json").read_text())
    assert result["steps_run"] == expected["step"] - 2
    assert result["val_loss"] == pytest.approx(expected["val_loss"], abs=0.02)
    assert read_model(sample / "run").config == read_model(sample / "base.safetensors").config
