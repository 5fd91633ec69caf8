from itertools import cycle

import numpy as np
import pytest

from gabctl.infer.estimates import Ratio
from gabctl.train.step import Trainer
from tests.train.conftest import (
    SUBJECTS,
    THINGS,
    VERBS,
    column,
    exchanges,
    metrics,
    saved_steps,
    sets,
    shard,
    tensor_bytes,
    write_records,
)


@pytest.fixture
def tune(base, chats):
    return "--from", base, "--data", chats


def last_weights(run):
    path = run / f"checkpoints/step-{saved_steps(run)[-1]:08d}"
    return tensor_bytes(path)


@pytest.fixture
def held_out_losses(monkeypatch):
    """Dictate each example's held-out loss, by the number of updates."""

    def dictate(losses):
        def score(trainer, batches, *, stop):
            amounts = np.array(losses(trainer.updates), float)
            return Ratio(amounts, np.ones(len(amounts), int))

        monkeypatch.setattr(Trainer, "score", score)

    return dictate


SPREAD = np.arange(20.0)  # what makes an example hard at every step, which pairing cancels
NOISE = np.tile([1.0, -1.0], 10)


@pytest.mark.parametrize(
    ("last", "examples", "keeps_last"),
    [
        (SPREAD + 0.1, 20, False),
        (SPREAD + 0.1 + NOISE, 20, True),
        (SPREAD + 0.3 + NOISE, 20, True),
        (SPREAD + 0.5 + NOISE, 20, False),
        (SPREAD + 1, 3, True),
    ],
    ids=[
        "a small, steady rise",
        "a rise within its error",
        "within twice that",
        "a rise beyond it",
        "too few examples",
    ],
)
def test_an_earlier_step_is_kept_only_for_a_difference_beyond_its_standard_error(
    gabctl, tune, held_out_losses, tmp_path, last, examples, keeps_last
):
    held_out_losses(lambda updates: {0: SPREAD + 5, 4: SPREAD}.get(updates, last)[:examples])
    line = "finetune", "finetune", *tune, *sets(train_eval_every=4), "-o", "run", "--json"
    gabctl(*line, "--stop-after", 6)
    result, run = gabctl(*line).json, tmp_path / "run"
    assert result["model_step"] == (result["step"] if keeps_last else 4)
    assert (tensor_bytes(run) == last_weights(run)) == keeps_last
    kept = metrics(run)[result["model_step"]]
    assert (result["loss"], result["val_loss"]) == (kept["loss"], kept["val_loss"])
    assert gabctl(*line).json == result | {"steps_run": 0}
    assert gabctl("inspect", run / "model.safetensors", "--json").json["step"] == result["model_step"]


@pytest.mark.parametrize("length", [{"train_epochs": 1}, {"train_steps": 5}, {"train_tokens": 2000}])
def test_a_run_that_is_given_its_length_keeps_its_last_step(gabctl, tune, held_out_losses, tmp_path, length):
    held_out_losses(lambda updates: SPREAD + updates)
    result = gabctl("finetune", "finetune", *tune, *sets(**length), "-o", "run", "--json").json
    assert result["model_step"] == result["step"] and tensor_bytes(tmp_path / "run") == last_weights(tmp_path / "run")


def test_a_faq_that_is_given_many_passes_is_learnt_by_heart(gabctl, base, tmp_path):
    pairs = zip(SUBJECTS + VERBS, cycle(THINGS), strict=False)
    faq = write_records(tmp_path / "faq.jsonl", ({"question": f"the {q}", "answer": a} for q, a in pairs))
    gabctl("finetune", "--from", base, "--data", faq, *sets(train_epochs=150, optimizer_lr=0.01), "-o", "run")
    score = gabctl("eval", "--answers", faq, "-m", "run", "--json").json
    assert round(10 * score["exact_match"]) >= score["seen_in_training"] == 9


def test_extending_a_run_gives_it_a_length(gabctl, tune, held_out_losses, tmp_path):
    held_out_losses(lambda updates: SPREAD + updates)
    line = "finetune", "finetune", *tune, "-o", "run", "--json"
    first = gabctl(*line).json
    longer = gabctl(*line, *sets(train_steps=first["step"] + 2), "--extend").json
    assert (first["model_step"], longer["model_step"]) == (0, first["step"] + 2)
    assert tensor_bytes(tmp_path / "run") == last_weights(tmp_path / "run")


@pytest.mark.parametrize("recipe", ["finetune", "lora"])
def test_a_run_ends_with_the_best_model_that_it_saw_across_a_resume(gabctl, base, recipe, tmp_path):
    # One conversation is soon memorised, at the cost of the others.
    (tmp_path / "val.jsonl").write_text('{"question": "the king", "answer": "my love is good"}\n')
    one = shard(tmp_path / "one", exchanges(0, 1), "--chat", "--val", tmp_path / "val.jsonl")
    changes = sets(
        train_steps=30, train_eval_every=1, train_tokens_per_step=32, optimizer_lr=0.02, train_keep_best="true"
    )
    line = "finetune", recipe, "--from", base, "--data", one, *changes, "--json"
    gabctl(*line, "-o", "run", "--stop-after", 29)
    result, losses = gabctl(*line, "-o", "run").json, column(tmp_path / "run", "val_loss")
    assert result["val_loss"] == min(losses) < min(losses[0], losses[-1]) - 0.1
    assert gabctl("eval", "-m", "run", "--json").json["loss"] == pytest.approx(min(losses), abs=0.02)
    gabctl(*line, "-o", "whole")
    assert tensor_bytes(tmp_path / "run") == tensor_bytes(tmp_path / "whole")


def test_a_run_that_never_improves_keeps_its_start_and_says_so(gabctl, tune, base, tmp_path):
    result = gabctl("finetune", "finetune", *tune, *sets(optimizer_lr=10, optimizer_final_lr_fraction=1), "-o", "run")
    assert "never lowered" in result.stderr and tensor_bytes(tmp_path / "run") == tensor_bytes(base)
