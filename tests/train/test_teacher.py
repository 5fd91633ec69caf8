"""`--teacher`"""

import json

import mlx.core as mx
import numpy as np
import pytest

from gabctl import ops
from tests.conftest import spawn
from tests.train.conftest import column, resolved, sets, shard, tensor_bytes


def taught(x, weight, targets, teacher):
    """The loss, its two parts, and the gradients of the states and of the output matrix."""

    def objective(weights):
        h = ops.embed(weights["x"], mx.arange(len(x)))
        loss, hard, kl = ops.distillation(h, weights["weight"], mx.array(targets), mx.array(0.1), "f32", teacher)
        return loss, {"loss": loss, "hard": hard, "kl": kl}

    weights = {"x": ops.own(x), "weight": ops.own(weight)}
    report, gradients = ops.accumulator(objective)(weights, {name: ops.zeros(w.shape) for name, w in weights.items()})
    return {name: np.array(value) for name, value in (report | gradients).items()}


@pytest.mark.parametrize("teacher_rows", [29, 37, 70])
def test_rows_of_padding_get_no_probability_from_the_teacher(backend, uncompiled, teacher_rows):
    random, tokens = np.random.default_rng(0), 1100  # more than one chunk on either back end
    x, weight, states, theirs = (
        random.normal(size=shape).astype(np.float32) for shape in [(tokens, 8), (37, 8), (tokens, 5), (teacher_rows, 5)]
    )
    targets = random.integers(-5, 29, tokens, np.int32).clip(-1)
    found = taught(x, weight, targets, ops.Teacher(mx.array(states), ops.place(theirs), "f32", 0.7))

    q, p = np.exp(x @ weight.T, dtype=float), np.zeros((tokens, 37))
    p[:, :teacher_rows] = np.exp(states @ theirs[:37].T)
    q, p, scale = q / q.sum(1, keepdims=True), p / p.sum(1, keepdims=True), 0.1 * (targets >= 0)
    hard, kl = -np.log(q[range(tokens), targets]) @ scale, (p * np.log(p.clip(1e-300) / q)).sum(1) @ scale
    dlogits = (q - 0.7 * p - 0.3 * np.eye(37)[targets]) * scale[:, None]
    wanted = {"loss": 0.3 * hard + 0.7 * kl, "hard": hard, "kl": kl, "x": dlogits @ weight, "weight": dlogits.T @ x}
    for name, value in wanted.items():
        np.testing.assert_allclose(found[name], value, rtol=2e-5, atol=2e-5, err_msg=name)


def test_a_student_comes_nearer_to_its_teacher_than_it_does_alone(gabctl, tmp_path, pretrain, base, other_text, tiny):
    student = "pretrain", tiny, "--data", other_text, *sets(train_seed=1)
    result = gabctl(*student, "-o", "taught", "--teacher", base, *sets(train_teacher_share=1), "--json").json
    gabctl(*student, "-o", "alone")
    scores = gabctl("eval", other_text, "-m", base, "-m", "taught", "-m", "alone", "--json").text.splitlines()
    near, far = (json.loads(line)["kl"] for line in scores[1:])
    assert near < far / 3
    assert result["teacher_kl"] == column(tmp_path / "taught", "teacher_kl")[-1]


def test_a_model_has_nothing_to_learn_from_itself(gabctl, tmp_path, base, chats):
    changes = sets(train_steps=1, train_precision="f32", lora_rank=2)
    gabctl("finetune", "--from", base, "--teacher", base, "--data", chats, "-o", "run", *changes)
    assert column(tmp_path / "run", "teacher_kl")[1] == pytest.approx(0, abs=1e-5)
    assert column(tmp_path / "run", "loss")[1] > 1


def test_a_run_goes_on_only_with_its_own_teacher(gabctl, tmp_path, pretrain, base):
    gabctl(*pretrain, "--teacher", base, "-o", "whole")
    gabctl(*pretrain, "--teacher", base, "--stop-after", 3)
    assert "the teacher" in gabctl(*pretrain, "--teacher", "whole", status=2).stderr
    assert "the teacher (none)" in gabctl(*pretrain, status=2).stderr
    gabctl("convert", base, "moved.safetensors")
    gabctl(*pretrain, "--teacher", "moved.safetensors")
    assert tensor_bytes(tmp_path / "runs/tiny") == tensor_bytes(tmp_path / "whole")
    assert resolved(tmp_path / "whole")["train"]["teacher_share"] > 0


def test_two_workers_learn_from_a_teacher_what_one_does(gabctl, tmp_path, pretrain, base):
    line = *pretrain, "--teacher", base, *sets(train_steps=4, train_micro_tokens=32, train_precision="f32")
    gabctl(*line, "-o", "one")
    spawn(*line, "-o", "two", "--workers", 2)
    for key in "loss", "teacher_kl", "gradient_norm":
        assert column(tmp_path / "two", key) == pytest.approx(column(tmp_path / "one", key), rel=1e-4)


def test_an_unfit_teacher_is_refused(gabctl, tmp_path, pretrain, base, tiny):
    assert "context is 32" in gabctl(*pretrain, "--teacher", base, *sets(model_context=64), status=2).stderr
    assert "no teacher" in gabctl(*pretrain, *sets(train_teacher_share=1), status=2).stderr
    (tmp_path / "a.txt").write_text("abc " * 50)
    gabctl("train-bpe", "a.txt", "--chars", "-o", "chars.json")
    letters = shard(tmp_path / "letters", [{"text": "abc " * n} for n in range(1, 40)], vocab="chars.json")
    assert "generate --chat" in gabctl("pretrain", tiny, "--data", letters, "--teacher", base, status=2).stderr


def test_a_dry_run_counts_the_teachers_memory(gabctl, pretrain, base):
    alone, both = (gabctl(*pretrain, *flags, "--dry-run", "--json").json for flags in ([], ["--teacher", base]))
    assert both["memory_bytes"] - alone["memory_bytes"] == 4 * alone["parameters"]
