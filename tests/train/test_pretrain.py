import math
import tomllib

import numpy as np
import pytest

from gabctl.formats import read_model
from tests.conftest import FIXTURES
from tests.train.conftest import column, metrics, saved_steps, sets, shard


def test_a_run_learns_and_leaves_a_model_a_recipe_and_metrics(gabctl, pretrain, text, tmp_path):
    result = gabctl(*pretrain, "--json").json
    run = tmp_path / "runs/tiny"
    lines = metrics(run)
    assert [line["step"] for line in lines] == list(range(1, 13))
    assert [line["step"] for line in lines if "val_loss" in line] == [4, 8, 12]
    assert lines[0]["loss"] == pytest.approx(math.log(1000), abs=0.05)
    assert result["loss"] == lines[-1]["loss"] < 5
    assert (result["step"], result["steps_run"], result["tokens"]) == (12, 12, 12 * 256)
    assert read_model(run).config.vocab == 1000
    resolved = tomllib.loads((run / "recipe.toml").read_text())
    assert resolved["data"]["path"] == str(text)
    assert resolved["optimizer"]["betas"] == [0.9, 0.999]


def test_the_held_out_loss_is_what_eval_gives(gabctl, base):
    assert gabctl("eval", "-m", base, "--json").json["loss"] == pytest.approx(column(base, "val_loss")[-1], abs=0.02)


def test_metrics_show_gradients_and_routing(base):
    for line in metrics(base):
        assert line["gradient_norm"] > 0 and line["z_loss"] > 0 and line["balance_loss"] > 0.9
        assert line["expert_load"] == sorted(line["expert_load"], reverse=True)
        assert sum(line["expert_load"]) == pytest.approx(1, abs=1e-3)
    assert max(column(base, "dropped")) > 0


def test_the_context_and_the_rate_follow_their_schedules(gabctl, pretrain, tmp_path):
    schedule = "[[0.0, 8], [0.6, 16], [0.85, 32]]"
    gabctl(*pretrain, *sets(train_steps=20, train_context_schedule=schedule, optimizer_warmup=0.1), "-o", "run")
    assert column(tmp_path / "run", "context") == [8] * 12 + [16] * 5 + [32] * 3
    assert column(tmp_path / "run", "tokens") == list(range(256, 21 * 256, 256))
    rates = column(tmp_path / "run", "lr")
    assert [rates[0], rates[1], rates[10], rates[19]] == pytest.approx([5e-3, 1e-2, 5.5e-3, 1e-3])


def test_the_seed_changes_the_run(gabctl, pretrain, base, tmp_path):
    gabctl(*pretrain, *sets(train_seed=1), "-o", "run")
    assert not set(column(tmp_path / "run", "loss")) & set(column(base, "loss"))


def test_mixed_folders_each_get_a_held_out_loss(gabctl, tiny, text, other_text, tmp_path):
    gabctl("pretrain", tiny, *sets(data_mix=f'{{"{text}" = 3, "{other_text}" = 1}}'), "-o", "run")
    last = metrics(tmp_path / "run")[-1]
    own, other = last["val_losses"][str(text)], last["val_losses"][str(other_text)]
    assert own != other and last["val_loss"] == pytest.approx(0.75 * own + 0.25 * other)
    assert gabctl("eval", "-m", "run", "--json").json["loss"] == pytest.approx(last["val_loss"], abs=0.02)


def test_passing_over_the_data_again_is_told(gabctl, pretrain):
    assert "passes over" not in gabctl(*pretrain, *sets(train_epochs=1), "--dry-run").stderr
    assert "warning: This run passes over" in gabctl(*pretrain, *sets(train_steps=999), "--stop-after", 1).stderr


def test_text_shorter_than_the_context_still_trains(gabctl, tiny, tmp_path):
    short = shard(tmp_path / "short", [{"text": "the king is good"}], "--val-fraction", "0")
    result = gabctl("pretrain", tiny, "--data", short, "--json")
    assert result.json["val_loss"] is None and result.json["loss"] < 5
    assert "no held-out loss" in result.stderr


@pytest.mark.parametrize("name", ["tiny-moe", "tiny-dense", "tiny-wikigpt"])
def test_pretraining_starts_from_any_weights(gabctl, name, tmp_path):
    data = shard(tmp_path / "data", [{"text": f"The old road is {n} feet"} for n in range(90)], vocab=FIXTURES / name)
    changes = sets(train_steps=1, train_tokens_per_step=64, optimizer_lr=1e-6)
    gabctl("pretrain", "mini", "--from", FIXTURES / name, "--data", data, *changes)
    before, after = read_model(FIXTURES / name), read_model(tmp_path / "runs/mini")
    assert after.config == before.config
    for key, weight in before.weights.items():
        assert 0 < np.abs(np.array(after.weights[key]) - np.array(weight)).max() < 2e-6


def test_missing_data_names_the_commands_that_make_it(gabctl, tmp_path):
    stderr = gabctl("pretrain", "recipes/gab1b.toml", status=2).stderr
    assert "gabctl train-bpe" in stderr and "--vocab-size 20000" in stderr and "gabctl shard" in stderr
    assert not (tmp_path / "runs").exists()


def test_data_that_does_not_suit_is_refused(gabctl, pretrain, tiny, text, chats, base):
    assert "holds conversations" in gabctl("pretrain", tiny, "--data", chats, status=2).stderr
    assert "holds plain text" in gabctl("finetune", "finetune", "--from", base, "--data", text, status=2).stderr
    assert "model.vocab" in gabctl(*pretrain, *sets(model_vocab=500), status=2).stderr
    stderr = gabctl(*pretrain, "--from", FIXTURES / "tiny-moe", status=2).stderr
    assert str(text) in stderr and "tiny-moe" in stderr


def test_a_run_too_large_for_memory_or_disk_does_not_start(gabctl, pretrain, tmp_path):
    assert "model.experts" in gabctl(*pretrain, *sets(model_hidden=2**24, model_experts=512), status=2).stderr
    wide = sets(train_micro_tokens=2**24, train_tokens_per_step=2**24, model_layers=1000)
    assert "Lower train.micro_tokens" in gabctl(*pretrain, *wide, status=2).stderr
    many = sets(model_dim=512, model_hidden=512, train_keep_checkpoints=2**24)
    assert "train.keep_checkpoints" in gabctl(*pretrain, *many, status=2).stderr
    assert not (tmp_path / "runs").exists()


def test_a_diverging_run_stops_with_its_last_good_checkpoint(gabctl, pretrain, tmp_path):
    changes = sets(optimizer_lr=1e5, train_checkpoint_minutes=0, train_steps=50)
    stderr = gabctl(*pretrain, *changes, "-o", "run", status=1).stderr
    run = tmp_path / "run"
    assert "finite" in stderr and not (run / "model.safetensors").exists()
    assert len(metrics(run)) < 20 and saved_steps(run)
    assert all(np.isfinite(weight).all() for weight in read_model(run).weights.values())


def test_a_folder_that_holds_another_model_is_not_trained_into(gabctl, pretrain, tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    for flags in [], ["--restart"]:
        assert "not a run" in gabctl(*pretrain, "-o", ".", *flags, status=2).stderr
    assert (tmp_path / "model.safetensors").read_text() == "mine"


def test_a_run_folder_that_is_a_link_to_itself_is_refused(gabctl, pretrain, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    assert "link" in gabctl(*pretrain, "-o", "loop", status=2).stderr
    assert "loop" in gabctl(*pretrain, "-o", "loop/run", status=None).stderr
