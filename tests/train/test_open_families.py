"""Pre-training a tiny model of an open family, and going on from it as from a published one."""

import shutil

import numpy as np
import pytest

from gabctl import ops
from gabctl.formats import load_model, read_model, read_tensors
from gabctl.model import FAMILIES, family_of
from gabctl.model.tensors import EMBEDDING, OUTPUT
from tests.tokenizer.open_models import write_tokenizer
from tests.train.conftest import (
    column,
    exchanges,
    resolved,
    run_quietly,
    sentences,
    sets,
    shard,
    tensor_bytes,
    write_records,
)

CONTEXT = 131_072


@pytest.fixture(scope="module", params=["granitemoe", "llama"])
def open_base(request, tiny, tmp_path_factory):
    """A base model that has a chat template, but has never seen its markers."""
    folder = tmp_path_factory.mktemp("open")
    data = shard(folder / "text", sentences(0, 100), vocab=write_tokenizer(folder / "tokenizer", "dated"))
    own = sets(model_experts=8, model_experts_per_token=4, model_logits_divisor=0.5)
    own = sets(model_experts=0, model_tied_embeddings="false") if request.param == "llama" else own
    shape = sets(
        model_family=request.param, model_kv_heads=1, model_context=CONTEXT, train_context_schedule="[[0, 32]]"
    )
    run_quietly("pretrain", tiny, "--data", data, *shape, *own, *sets(train_steps=40), "-o", folder / "run")
    return folder / "run"


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"gab", "wikigpt"}))
def test_a_recipe_can_name_any_family(gabctl, pretrain, family, tmp_path):
    own = sets(model_residual_multiplier=0.5) if "granite" in family else []
    experts = 4 if FAMILIES[family].mixture else 0
    line = *pretrain, *sets(model_family=family, model_experts=experts, train_steps=4), *own, "-o", "run"
    gabctl(*line, "--stop-after", 2)
    gabctl("pretrain", "run/recipe.toml")
    losses = column(tmp_path / "run", "loss")
    assert losses[-1] < losses[0] and family_of(read_model("run").config) == family


def test_a_feature_that_the_family_lacks_is_refused(gabctl, pretrain):
    assert "Gab's kv_heads is always 2" in gabctl(*pretrain, *sets(model_kv_heads=1), status=2).stderr


def test_lora_learns_the_markers_rows_alone_so_that_replies_stop(gabctl, open_base, tmp_path):
    faq = write_records(tmp_path / "faq.jsonl", exchanges(0, 200))
    gabctl("finetune", "lora", "--from", open_base, "--data", faq, *sets(train_steps=120), "-o", "run")
    before, after = read_model(open_base), read_model("run")
    markers = sorted(before.vocabulary.template.marker_ids)
    for name in before.weights.keys() & {EMBEDDING, OUTPUT}:
        changed = np.flatnonzero((ops.to_float32(before.weights[name]) != after.weights[name]).any(axis=1))
        assert len(changed) and set(changed) <= set(markers)
    reply = gabctl(
        "chat", "-m", "run", "--temperature", 0, "--max-tokens", 40, "--json", stdin="the king is good time\n"
    )
    assert len(reply.json["token_ids"]) < 40


def test_a_lora_checkpoint_holds_adapters_alone_and_is_the_model_that_the_run_ends_with(gabctl, open_base, tmp_path):
    faq = write_records(tmp_path / "faq.jsonl", exchanges(0, 50))
    start = shutil.copy(open_base / "model.safetensors", tmp_path / "start.safetensors")
    line = "finetune", "lora", "--from", start, "--data", faq, *sets(train_steps=4)
    gabctl(*line, "-o", "whole")
    gabctl(*line, "-o", "run", "--stop-after", 2)
    assert gabctl("chat", "-m", "run", "--max-tokens", 2, "--json", stdin="the king\n").json["token_ids"]
    gabctl(*line, "-o", "run")
    assert tensor_bytes(tmp_path / "run") == tensor_bytes(tmp_path / "whole")

    checkpoint, ids = tmp_path / "run/checkpoints/step-00000004/model.safetensors", list(range(250, 290))
    assert all(name.endswith((".reduce", ".expand")) for name in read_tensors(checkpoint)[0])
    adapted = np.array(load_model(checkpoint).transformer.logits(ids))
    start.unlink()
    np.testing.assert_allclose(load_model("run").transformer.logits(ids), adapted, atol=1e-4)


def test_a_long_context_costs_nothing_and_a_long_conversation_is_kept_whole(gabctl, open_base, tmp_path):
    records = [*exchanges(0, 100), {"question": "the king " * 400, "answer": "no"}]
    line = "finetune", "--from", open_base, "--data", write_records(tmp_path / "faq.jsonl", records)
    result = gabctl(*line, *sets(train_epochs=1), "-o", "run")
    settings = resolved(tmp_path / "run")["train"]
    assert settings["tokens_per_step"] <= 512 < settings["longest_row"] < 4096 and "longer than" not in result.stderr
    assert read_model("run").config.context == CONTEXT
    assert "1 skipped" in gabctl(*line, *sets(train_longest_row=512), "--dry-run").stderr


def test_pretraining_goes_on_from_an_open_model_gently(gabctl, open_base, tmp_path):
    (tmp_path / "notes").mkdir()
    for number, record in enumerate(sentences(1, 60)):
        (tmp_path / f"notes/{number}.txt").write_text(record["text"].replace("the", "thy"))
    gabctl("pretrain", "--from", open_base, "--data", "notes")
    run = tmp_path / "runs/pretrain"
    losses, recipe = column(run, "loss"), resolved(run)
    assert losses[-1] < losses[0] and set(column(run, "context")) == {512}
    assert recipe["routing"] == {"capacity_factor": 0, "balance_loss": 0.001, "z_loss": 0}
    assert set(column(run, "dropped")) <= {0, None}
    gabctl("pretrain", "mini", "--from", open_base, "--data", "notes", *sets(train_steps=1, routing_z_loss=0.5))
    assert resolved(tmp_path / "runs/mini")["routing"] == recipe["routing"] | {"z_loss": 0.5}
