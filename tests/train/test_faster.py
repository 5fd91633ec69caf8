import numpy as np
import pytest

from gabctl import ops
from gabctl.model import GAB_1B, ModelConfig, Transformer, count_parameters, initial_weights
from gabctl.train import fit_to_time
from gabctl.train.optimizers import make_optimizer
from gabctl.train.parameters import zeros
from gabctl.train.recipe import load_recipe, sizing
from gabctl.train.schedule import learning_rate
from tests.conftest import spawn
from tests.train.conftest import WIKIGPT, column, sets, tensor_bytes

MUON = sets(optimizer_name="muon", train_init="identity", optimizer_schedule="linear", optimizer_hold_until=0.4)
SMALL = ModelConfig(vocab=50, dim=16, layers=2, heads=2, hidden=24, experts=4, context=8)


def test_gab1b_fast_is_gab_1b_on_half_the_tokens_in_less_memory(gabctl):
    fast, published = (gabctl("pretrain", name, "--dry-run", "--json").json for name in ("gab1b-fast", "gab1b"))
    assert load_recipe("gab1b-fast").model == load_recipe("gab1b").model
    assert fast["tokens"] == pytest.approx(published["tokens"] / 2, rel=1e-5)
    assert published["memory_bytes"] - fast["memory_bytes"] > 4e9


def test_the_rules_for_other_sizes_lead_to_gab1b_fast():
    fast = load_recipe("gab1b-fast")
    assert sizing.shape(768, GAB_1B.vocab, dense=False) == GAB_1B
    tables = sizing.fast_tables(GAB_1B, fast.train.steps * fast.train.tokens_per_step)
    assert tables["train"]["steps"] == fast.train.steps
    assert tables["optimizer"]["lr"] == pytest.approx(fast.optimizer.lr, rel=0.05)


def test_the_rate_rises_holds_and_falls_in_a_line():
    settings = load_recipe("gab1b-fast", ["optimizer.lr=1", "optimizer.warmup=0.2", "optimizer.hold_until=0.6"])
    rates = [learning_rate(settings.optimizer, step, 10) for step in range(1, 11)]
    assert rates == pytest.approx([0.5, 1, 1, 1, 1, 1, 0.755, 0.51, 0.265, 0.02])


def test_blocks_add_nothing_at_the_identity_start():
    logits = np.array(Transformer(SMALL, initial_weights(SMALL, 0, "identity")).logits([1, 2, 3, 1]))
    assert np.array_equal(logits[0], logits[3]) and not np.array_equal(logits[0], logits[1])


def test_experts_take_turns_and_end_as_far_as_if_they_moved_in_every_step():
    def after(steps, every):
        optimizer = make_optimizer(load_recipe("gab1b-fast", [f"optimizer.experts_every={every}"]))
        gradients = {name: np.array(values) for name, values in initial_weights(SMALL, 0).items()}
        shapes = {name: values.shape for name, values in gradients.items()}
        weights, state = zeros(shapes), {name: zeros(tree) for name, tree in optimizer.state_shapes(shapes).items()}
        for number in range(1, steps + 1):
            step_gradients = {name: ops.own(values) for name, values in gradients.items()}
            weights, _, state = optimizer.update(
                weights, step_gradients, state, ops.AdamWStep(number, 0.01, weight_decay=0)
            )
        return {name: np.array(values) for name, values in weights.items() if not name.endswith("bias")}

    still = [name for name, values in after(1, 4).items() if not values.any()]
    assert len(still) == 3 and all(".experts." in name for name in still)
    for turns, always in zip(after(4, 4).values(), after(4, 1).values(), strict=True):
        assert np.vdot(turns, always) / np.vdot(always, always) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("model", [[], WIKIGPT], ids=["mixture", "wikigpt"])
def test_muon_learns_and_resumes_to_the_same_bytes(gabctl, pretrain, model, tmp_path):
    gabctl(*pretrain, *MUON, *model, "-o", "whole")
    gabctl(*pretrain, *MUON, *model, "-o", "parts", "--stop-after", 5)
    gabctl(*pretrain, *MUON, *model, "-o", "parts")
    assert tensor_bytes(tmp_path / "parts") == tensor_bytes(tmp_path / "whole")
    losses = column(tmp_path / "whole", "loss")
    assert losses[-1] < losses[0] - 1


def test_two_workers_match_one_with_muon(gabctl, pretrain, tmp_path):
    line = *pretrain, *MUON, *sets(train_precision="f32")
    gabctl(*line, "-o", "one")
    gabctl(*line, "-o", "two", "--stop-after", 3)
    assert "with 2 workers" in spawn(*line, "-o", "two", "--workers", 2).stderr
    assert column(tmp_path / "two", "loss") == pytest.approx(column(tmp_path / "one", "loss"), abs=1e-4)


@pytest.mark.parametrize("narrow", [{"model_hidden": 1}, {"model_dim": 1, "model_heads": 1, "model_head_dim": 2}])
def test_muon_takes_a_dimension_of_1(gabctl, pretrain, narrow):
    assert gabctl(*pretrain, *MUON, *sets(train_steps=5, **narrow), "--json").json["loss"] < 8


def test_muon_trains_adapters(gabctl, base, chats, tmp_path):
    gabctl("finetune", "lora", "--from", base, "--data", chats, *sets(optimizer_name="muon", train_steps=8), "-o", "a")
    first, *_, last = column(tmp_path / "a", "val_loss")
    assert last < first


@pytest.mark.parametrize(
    ("size", "parameters"), [("600k", 6e5), ("10.5M", 10.5e6), ("25_000_000", 25e6), ("3e8", 3e8), ("1 b", 1e9)]
)
@pytest.mark.parametrize("dense", [[], ["--dense"]])
def test_a_new_recipe_has_about_the_size_asked_for(gabctl, tmp_path, size, parameters, dense):
    (tmp_path / "mine.toml").write_bytes(gabctl("recipe", "new", "--size", size, *dense).stdout)
    plan = gabctl("pretrain", "mine.toml", "--dry-run", "--json").json
    assert plan["parameters"] == pytest.approx(parameters, rel=0.052)
    assert (plan["parameters"] == plan["active_parameters"]) == bool(dense)
    assert plan["tokens"] == pytest.approx(20 * plan["active_parameters"], rel=0.01)


def test_a_new_recipe_is_commented_stops_at_four_passes_and_trains(gabctl, text, tmp_path):
    line = "recipe", "new", "--size", "300k", "--data", text, "-o", "mine.toml"
    made = gabctl(*line, "--json").json
    settings = [line for line in (tmp_path / "mine.toml").read_text().split("[model]")[1].splitlines() if " = " in line]
    assert all("  # " in line for line in settings) and "4 passes" in (tmp_path / "mine.toml").read_text()
    assert gabctl("pretrain", "mine.toml", "--json").json["tokens"] == made["tokens"]
    assert "--force" in gabctl(*line, status=2).stderr


def test_a_new_recipe_is_dense_when_there_is_too_little_text_or_time_for_experts(gabctl, text, monkeypatch):
    def experts(*flags):
        return gabctl("recipe", "new", *flags, "--json").json["recipe"]["model"]["experts"]

    monkeypatch.setattr(fit_to_time, "tokens_per_second", lambda job: 10_000)
    assert [experts("--time", time) for time in ("1m", "20m")] == [0, 8]
    little = "--time", "20m", "--data", text
    assert [experts(*little, *flags) for flags in ([], ["--mixture"], ["--size", "300k"])] == [0, 8, 8]


def test_a_time_is_filled_by_the_largest_model_that_gets_its_tokens(gabctl, monkeypatch):
    monkeypatch.setattr(fit_to_time, "tokens_per_second", lambda job: 1e11 / count_parameters(job.config, active=True))
    short, long = (gabctl("recipe", "new", "--time", time, "--json").json for time in ("10 min", "1h30m"))
    assert [made["recipe"]["model"]["dim"] for made in (short, long)] == [128, 256]
    assert [made["seconds"] for made in (short, long)] == pytest.approx([0.9 * 600, 0.9 * 5400], rel=0.01)
    both = gabctl("recipe", "new", "--time", "10m", "--size", "10.5M", "--json").json
    assert both["recipe"]["model"]["dim"] == 256 and both["seconds"] == pytest.approx(short["seconds"], rel=0.01)
    assert "Raise --time" in gabctl("recipe", "new", "--time", "2s", status=2).stderr


def test_a_timed_recipe_trains(gabctl, text, monkeypatch):
    monkeypatch.setattr(fit_to_time, "_TIMED_SECONDS", 0)
    made = gabctl("recipe", "new", "--time", "1d", "--data", text, "-o", "mine.toml", "--json").json
    assert made["seconds"] > 0 and gabctl("pretrain", "mine.toml", "--json").json["tokens"] == made["tokens"]


@pytest.mark.parametrize(
    "flags",
    [
        *(["--size", size] for size in ("", "big", "-5M", "0", "7", "1,5B", "9e99", "5M5M", "nan")),
        *(["--time", time] for time in ("20", "0m", "2 fortnights", "1h30", "400d")),
        ["--size", "200B", "--time", "1h"],
        [],
    ],
    ids=" ".join,
)
def test_a_bad_size_or_time_is_refused_by_its_flag(gabctl, flags):
    result = gabctl("recipe", "new", *flags, status=2)
    assert (flags or ["--size"])[0] in result.stderr and not result.stdout


def test_a_new_recipe_is_not_for_conversations(gabctl, chats):
    assert "finetune" in gabctl("recipe", "new", "--size", "1M", "--data", chats, status=2).stderr
