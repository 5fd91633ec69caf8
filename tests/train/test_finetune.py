import shutil

import numpy as np
import pytest

from gabctl import ops
from gabctl.formats import load_model, read_model, read_tensors
from gabctl.model import Transformer
from gabctl.train import budget
from gabctl.train.job import Request, resolve
from gabctl.train.parameters import Adapters, trainable
from gabctl.train.recipe import load_recipe
from tests.train.conftest import column, exchanges, metrics, sets, shard, tensor_bytes


@pytest.fixture
def tune(base, chats):
    return "--from", base, "--data", chats


def test_fine_tuning_measures_first_drops_nothing_and_learns(gabctl, tune, tmp_path):
    result = gabctl("finetune", "finetune", *tune, "--json").json
    run = tmp_path / "runs/finetune"
    first, *steps = metrics(run)
    assert (first["step"], first["loss"]) == (0, None)
    assert result["val_loss"] < first["val_loss"] - 0.5
    assert {line["dropped"] for line in steps} == {0}
    assert gabctl("eval", "-m", run, "--json").json["loss"] == pytest.approx(result["val_loss"], abs=0.02)


def test_steps_are_sized_from_the_data(gabctl, base, chats, tmp_path):
    many = shard(tmp_path / "many", [{"question": f"{n}", "answer": "the king " * 9} for n in range(12_000)], "--chat")
    small, large = (
        gabctl("finetune", "finetune", "--from", base, "--data", data, "--dry-run", "--json").json
        for data in (chats, many)
    )
    assert (small["tokens_per_step"], large["tokens_per_step"]) == (96, 2048)
    assert small["steps"] < large["steps"]


def test_conversations_longer_than_the_context_are_counted(gabctl, base, tmp_path):
    records = [*exchanges(0, 20), {"question": "the king " * 40, "answer": "no"}]
    data = shard(tmp_path / "data", records, "--chat", "--val-fraction", "0")
    line = "finetune", "finetune", "--from", base, "--data", data
    assert "0 cut at a turn, 1 skipped" in gabctl(*line).stderr
    assert "model.context" in gabctl(*line, *sets(model_context=4), "--restart", status=2).stderr


def test_fine_tuning_needs_a_model_and_never_writes_over_it(gabctl, base, chats, tmp_path):
    assert "--from" in gabctl("finetune", "finetune", "--data", chats, status=2).stderr
    copy = shutil.copytree(base, tmp_path / "copy")
    gabctl("finetune", "finetune", "--from", copy, "--data", chats, "-o", copy, "--restart", status=2)
    assert tensor_bytes(copy) == tensor_bytes(base)


def test_a_fine_tuning_that_cannot_fit_names_lora(monkeypatch):
    monkeypatch.setattr(budget, "memory_available", lambda: 8e9)
    full, adapted = (resolve(Request("finetune", name), dry=True).parameters for name in ("finetune", "lora"))
    assert "`lora` recipe" in budget.memory_shortfall(full, 1)
    assert budget.memory_shortfall(adapted, 1) is None


@pytest.mark.parametrize(("dtype", "embedding"), [("f32", "true"), ("q4", "true"), ("f32", "false")])
def test_the_merged_model_gives_the_adapters_logits(gabctl, base, chats, dtype, embedding, tmp_path):
    gabctl("convert", base, "start.safetensors", "--dtype", dtype)
    changes = sets(train_steps=6, lora_embedding=embedding)
    gabctl("finetune", "lora", "--from", "start.safetensors", "--data", chats, *changes, "-o", "run")
    start, merged, ids = read_model("start.safetensors"), load_model("run"), list(range(300, 330))
    stored, _ = read_tensors(tmp_path / "run/checkpoints/step-00000006/model.safetensors")
    adapters = {name: trainable(array) for name, array in stored.items()}
    with ops.use_definitions():
        assemble = Adapters(start, load_recipe("lora", ["train.precision=f32"])).assembler()
        adapted = np.array(Transformer(start.config, assemble(adapters)).logits(ids))
    np.testing.assert_allclose(merged.transformer.logits(ids), adapted, atol=1e-4)

    after = read_model("run").weights
    changed = {
        name for name, old in start.weights.items() if (ops.to_float32(old) != ops.to_float32(after[name])).any()
    }
    trained = ("_proj.weight", "embed_tokens.weight") if embedding == "true" else "_proj.weight"
    assert changed == {name for name in after if name.endswith(trained)}


def test_adapters_resume_exactly(gabctl, tune, tmp_path):
    line = "finetune", "lora", *tune, *sets(train_steps=8)
    gabctl(*line, "-o", "whole")
    gabctl(*line, "-o", "run", "--stop-after", 3)
    assert gabctl("chat", "-m", "run", "--max-tokens", 2, "--temperature", 0, "--json", stdin="the king\n").json[
        "token_ids"
    ]
    gabctl(*line, "-o", "run")
    assert tensor_bytes(tmp_path / "run") == tensor_bytes(tmp_path / "whole")
    assert column(tmp_path / "run", "loss") == column(tmp_path / "whole", "loss")
